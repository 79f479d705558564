"""Reads M3's tool calls. Every tag follows the marker NS, and nothing is escaped, so this is not XML.

    block   = NS<tool_call> invoke+ NS</tool_call>
    invoke  = NS<invoke name="NAME"> element* NS</invoke>
    element = NS<KEY> (text | element*) NS</KEY>

The entries of a list have the key `item`.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from msa_jax.frontend.chat.values import Element, Schema

NS = "]<]minimax[>["
BLOCK = NS + "<tool_call>"
MAX_DEPTH = 64

_TAG = re.compile(r"\s*<([^>]*)>")
_INVOKE = re.compile(r"""invoke\s+name\s*=\s*(?:"([^"]+)"|'([^']+)'|([^\s"']+))\s*""")
_BLANK = re.compile(r"\s*\Z")


@dataclasses.dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


def opening_of_call(name: str) -> str:
    return f'{BLOCK}\n{NS}<invoke name="{name}">'


class _Malformed(Exception):
    pass


class Block:
    """One block of calls, from just after its opening tag. It is read a segment at a time: from one NS to the next."""

    def __init__(self, schemas: Mapping[str, Any]) -> None:
        self.calls: list[ToolCall] = []
        self.ended = False
        self._schemas = schemas
        self._unused = [BLOCK]
        """The text since the last whole call, which goes back to the answer unless it makes another."""
        self._name = ""
        self._open: list[Element] = []
        """The invoke, and the elements in it that have not been closed."""
        self._in_text = False
        """Whether the innermost of them is known to hold text, so that only its own closing tag counts."""

    def read(self, segment: str) -> None:
        """Take text that holds no NS but at its start. Afterwards the block may have `ended`, well or not."""
        self._unused.append(segment)
        body = segment.removeprefix(NS)
        if self._in_text and not body.startswith(f"</{self._open[-1].key}>"):
            self._open[-1].text.append(segment)
            self.ended = body.startswith("</invoke>")
            return
        at = used = 0
        try:
            # The loop turns more than once only where the model left out an NS.
            while not self.ended and not _BLANK.match(body, at):
                if not (tag := _TAG.match(body, at)):
                    raise _Malformed
                at = tag.end()
                if self._obey(tag[1]):
                    used = at
                elif len(self._open) > 1 and not tag[1].startswith("/") and self._take_text(body, at):
                    break
        except _Malformed:
            self.ended = True
        if used:
            self._unused = [body[used:]]

    def leftover(self) -> str:
        """What followed the block's end, or the markup that was malformed or cut off."""
        text = "".join(self._unused)
        return text if self.ended or text.strip() else ""

    def _obey(self, tag: str) -> bool:
        """Act on a tag, and say whether that uses up all the text so far."""
        self._in_text = False
        if not self._open:
            if tag == "/tool_call" and self.calls:
                self.ended = True
                return True
            if not (invoke := _INVOKE.fullmatch(tag)):
                raise _Malformed
            self._name = invoke[1] or invoke[2] or invoke[3]
            schema = self._schemas.get(self._name)
            self._open.append(Element("invoke", Schema([schema], schema)))
        elif tag == "/" + self._open[-1].key:
            closed = self._open.pop()
            if not self._open:
                self.calls.append(ToolCall(self._name, closed.fields()))
                return True
        elif tag.startswith("/") or len(self._open) > MAX_DEPTH:
            raise _Malformed
        else:
            self._open.append(self._open[-1].add_child(tag))
        return False

    def _take_text(self, body: str, at: int) -> bool:
        """Give the element just opened the rest of `body`, unless that begins with a child's tag."""
        element = self._open[-1]
        types = element.schema.types
        nests = bool(types & {"array", "object"})
        if nests and "string" not in types and _TAG.match(body, at):
            return False
        element.text.append(body[at:])
        self._in_text = bool(types and not nests) or not _BLANK.match(body, at)
        return True
