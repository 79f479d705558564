"""Reads M3's tool calls. Every tag follows the marker NS, and nothing is escaped, so this is not XML.

    block   = NS<tool_call> invoke+ NS</tool_call>
    invoke  = NS<invoke name="NAME"> element* NS</invoke>
    element = NS<KEY> (text | element*) NS</KEY>

The entries of a list have the key `item`. Text ends at the next NS, so no value holds one.

The model sometimes slips: it leaves out a bracket, an NS or a tag. A call that had to be mended counts only if its tool
is known and its arguments then fit the tool's schema. An element's closing tag is never guessed, as the value might go
on beyond it.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from msa_jax.frontend.chat.values import Element, read_arguments
from msa_jax.frontend.schemas.normal import Schema
from msa_jax.frontend.schemas.validation import Budget

NS = "]<]minimax[>["
BLOCK = NS + "<tool_call>"
END_BLOCK = NS + "</tool_call>"
MAX_DEPTH = 64

_TAG = re.compile(r"\s*<([^>]*)>")
_BROKEN_TAG = re.compile(r"([^<>\s][^<>\n]*)>|<(/[^<>\s]+|invoke [^<>\n]+|tool_call)\s*\Z")
"""Without its `<`, or without its `>` where no text can follow."""
_NAME = r"""\s+name\s*=\s*(?:"([^"]+)"|'([^'"]+)'|([^\s"']+))\s*"""
_INVOKE = re.compile("invoke" + _NAME)
_PARAMETER = re.compile("parameter" + _NAME)
"""How MiniMax's earlier models open an argument."""
_BLANK = re.compile(r"\s*\Z")
_ENDINGS = ("/invoke", "/tool_call")


@dataclasses.dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


def invoke_tag(name: str) -> str:
    return f'<invoke name="{name}">'


def check_writable(place: str, name: str, arguments: Any = None) -> None:
    """Refuses a tool's name, or a key of its arguments, that would be read as other markup than its own tag."""
    if re.search(r'["<>\n]', name):
        raise ValueError(f"{place} has the name {name!r:.60}; in M3's format a name cannot hold \", <, > or a newline")
    waiting = [("invoke", arguments)]
    while waiting:
        parent, value = waiting.pop()
        if isinstance(value, list):
            waiting += [("item", item) for item in value]
        elif isinstance(value, dict):
            for key in value:
                if ">" in key or key in (*_ENDINGS, "/" + parent) or _INVOKE.fullmatch(key):
                    raise ValueError(f"{place} has the key {key!r:.60}, which in M3's format would be read as markup")
            waiting += value.items()


class _Malformed(Exception):
    pass


class Block:
    """One block of calls. It is read a segment at a time: from one NS to the next."""

    def __init__(self, schemas: Mapping[str, Schema], budget: Budget) -> None:
        self.ended = False
        self.malformed = False
        self._schemas, self._budget = schemas, budget
        self._calls: list[ToolCall] = []
        """Those that the current segment completes."""
        self._has_calls = False
        self._unused: list[str] = []
        """The text since the last whole call, which goes back to the answer unless it makes another."""
        self._opened = False
        self._name = ""
        self._open: list[Element] = []
        """The invoke, and the elements in it that have not been closed."""
        self._text = ""
        """What followed the last tag. The next tag tells whether it is a value."""
        self._mended = False
        self._later = ""
        """While that text is being settled, the segment that follows it."""

    def read(self, segment: str, last: bool) -> list[ToolCall]:
        """Take text that holds no NS but at its start, and give the calls that it completes."""
        self._unused.append(segment)
        self._budget.earn(len(segment))
        self._calls = []
        try:
            self._read(segment)
            if last:
                self._mend_text(before=None)
        except _Malformed:
            self.ended = self.malformed = True
        return self._calls

    @property
    def may_close(self) -> bool:
        """Whether the block has calls, and none of them is under way."""
        return self._has_calls and not self._open

    def leftover(self) -> str:
        """What followed the block's end, or the markup that was malformed or cut off."""
        text = "".join(self._unused)
        return text if self.ended or text.strip() else ""

    def _read(self, segment: str) -> None:
        body = segment.removeprefix(NS)
        if found := _TAG.match(body):
            tag = found[1]
        elif found := _BROKEN_TAG.match(body):
            tag = found[1] or found[2].rstrip()
        elif _BLANK.match(self._text) and self._open:
            self._text, self._mended = body, True  # A value without its opening tag.
            return
        else:
            raise _Malformed
        self._later = segment
        tag_is_used = self._mend_text(before=tag)
        self._later = ""
        if tag_is_used:
            at = found.end()
        elif self.ended:
            return
        else:
            self._mended |= found.re is _BROKEN_TAG
            at = self._obey(tag, body, found.end())
        self._text = body[self._obey_further_tags(body, at) :]

    def _obey_further_tags(self, text: str, at: int) -> int:
        """Where no value can stand, a tag is one even without its NS. Returns where the tags end."""
        while not self.ended and not self._may_hold_text():
            if not (found := _TAG.match(text, at)):
                if not self._open and not _BLANK.match(text, at):
                    raise _Malformed
                break
            at = self._obey(found[1], text, found.end())
        return len(text) if self.ended else at

    def _may_hold_text(self) -> bool:
        return len(self._open) > 1 and not self._open[-1].children

    def _mend_text(self, before: str | None) -> bool:
        """Settles the text that stands `before` a tag, or before the end. Says whether that uses up the tag.

        Unless the tag closes the text's own element, the model has slipped: the text holds tags without their NS, or
        its opening tag is missing.
        """
        text, at, self._text = self._text, 0, ""
        while not self.ended:
            if self._may_hold_text() and before is not None and self._closes(before):
                self._open[-1].text = text[at:]
                break
            if _BLANK.match(text, at):
                break
            self._mended = True
            closing = f"</{self._open[-1].key}>"
            if self._may_hold_text() and (end := text.find(closing, at)) >= 0:
                self._open.pop().text = text[at:end]
                at = self._obey_further_tags(text, end + len(closing))
            elif found := _TAG.match(text, at):
                at = self._obey_further_tags(text, self._obey(found[1], text, found.end()))
            elif before and before.startswith("/") and before not in _ENDINGS and not self._closes(before):
                self._open[-1].children.append(Element(before[1:], text[at:].removeprefix(before[1:] + ">")))
                return True
            else:
                raise _Malformed
        return False

    def _closes(self, tag: str) -> bool:
        return tag == "/" + self._open[-1].key or (tag == "/parameter" and self._open[-1].is_parameter)

    def _obey(self, tag: str, text: str, end: int) -> int:
        """Act on a tag that reaches to `end` in `text`."""
        invoke = _INVOKE.fullmatch(tag)
        if len(self._open) == 1 and (invoke or tag == "/tool_call"):
            self._mended = True  # The closing tag of the call is missing.
            self._end_call(f"{NS}<{tag}>{text[end:]}")
        if not self._open:
            self._obey_between_calls(tag, invoke, text[end:])
        elif self._closes(tag):
            if len(self._open) == 1:
                self._end_call(text[end:])
            else:
                self._open.pop()
        elif invoke or tag in _ENDINGS or len(self._open) > MAX_DEPTH:
            raise _Malformed
        else:
            parameter = _PARAMETER.fullmatch(tag)
            self._mended |= bool(parameter)
            child = Element(_name_in(parameter) if parameter else tag, is_parameter=bool(parameter))
            self._open[-1].children.append(child)
            self._open.append(child)
        return end

    def _obey_between_calls(self, tag: str, invoke: re.Match[str] | None, rest: str) -> None:
        if tag == "tool_call" and not self._opened:
            self._opened = True
        elif tag == "/tool_call" and self._has_calls:
            self.ended, self._unused = True, [rest, self._later]
        elif invoke:
            self._mended |= not self._opened
            self._name, self._open = _name_in(invoke), [Element("invoke")]
        else:
            raise _Malformed

    def _end_call(self, rest: str) -> None:
        schema = self._schemas.get(self._name)
        arguments, fits = read_arguments(self._open.pop(), schema or Schema([{}]), self._budget)
        if self._mended and not (schema and fits):
            raise _Malformed
        self._calls.append(ToolCall(self._name, arguments))
        self._has_calls, self._mended, self._unused = True, False, [rest, self._later]


def _name_in(tag: re.Match[str]) -> str:
    return tag[1] or tag[2] or tag[3]
