"""Splits what a model writes into reasoning, answer and tool calls, in one pass, however the text is cut into pieces.

Tags are matched as text, since the model sometimes spells one with several tokens.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from msa_jax.frontend.chat.calls import BLOCK, END_BLOCK, NS, Block, ToolCall
from msa_jax.frontend.schemas.normal import Schema
from msa_jax.frontend.schemas.validation import Budget


class ThinkTags(NamedTuple):
    opening: str
    closing: str


M3_TAGS = ThinkTags("<mm:think>", "</mm:think>")
COMMON_TAGS = ThinkTags("<think>", "</think>")

type Start = Literal["undecided", "reasoning", "answer"]
"""Where the prompt leaves off. After "undecided" the model chooses whether to reason."""

_BLANKS = re.compile(r"\s{0,16}")
_NEWLINES = re.compile(r"\n{0,16}")
_BLOCK_WITHOUT_NS = BLOCK.removeprefix(NS) + "\n" + NS


@dataclasses.dataclass(frozen=True)
class ReplyFormat:
    """What the request says about the reply to come."""

    start: Start
    schemas: Mapping[str, Schema] = dataclasses.field(default_factory=dict)
    """Each tool's parameters, by its name."""
    find_calls: bool = True
    must_call: bool = False
    """Whether the answer must open with a call."""
    only_tools: tuple[str, ...] | None = None
    """If given, a call of any other tool is dropped."""
    calls_are_text: bool = False
    """Whether the model may call tools in a format of its own, which is not read."""
    think_tags: ThinkTags | None = M3_TAGS
    continued: bool = False
    """Whether the prompt holds the beginning of the reasoning or the answer, so that no tag is expected first."""
    verbatim: bool = False
    """Whether the answer follows a grammar, so that what looks like a tag in it is text."""
    split: bool = True
    """If not, the reasoning keeps its tags and calls stay in the answer, so that the two join up to the whole text."""

    @property
    def callable_tools(self) -> tuple[str, ...]:
        """The tools that a grammar lets the model call."""
        return () if not self.find_calls else tuple(self.schemas) if self.only_tools is None else self.only_tools


PLAIN = ReplyFormat("answer", find_calls=False, think_tags=None)


class Reply(NamedTuple):
    text: str
    reasoning: str
    tool_calls: list[ToolCall]


type _Actions = dict[str, Callable[[], None]]
"""What to do at each marker."""


class ReplyParser:
    def __init__(self, form: ReplyFormat) -> None:
        self._form = form
        self._finds_calls = form.find_calls and form.split
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[ToolCall] = []
        self._held = ""
        """An ending that may yet become a marker."""
        self._pending: list[str] = []
        """A segment of a block of calls, or such a block inside reasoning that has not been closed."""
        self._block: Block | None = None
        self._budget = Budget()
        self._trims = False
        """Whether newlines that come next only set the answer off from the reasoning."""

        # The state: where text goes, the markers that count anywhere, and those that count only before any text.
        self._take_text: Callable[[str], None]
        self._markers: _Actions
        self._leading: _Actions
        tags = form.think_tags
        if form.start == "reasoning":
            self._begin_reasoning()
        else:
            self._begin_answer()
            if tags and not form.continued and (form.start == "undecided" or not form.verbatim):
                self._leading |= {tags.opening: self._open_reasoning, tags.closing: self._close_reasoning}

    def feed(self, text: str, last: bool = False) -> Reply:
        """What `text` settles. The results join up to the same reply wherever the pieces are cut."""
        self._scan(self._held + text, last)
        if last and self._pending and self._block is None:
            # The model began its calls without closing its reasoning.
            calls = "".join(self._pending)
            self._begin_answer()
            self._scan(calls, last)
        if last and self._block is not None:
            self._end_segment(last)
        reply = Reply("".join(self._text), "".join(self._reasoning), self._calls.copy())
        for taken in (self._text, self._reasoning, self._calls):
            taken.clear()
        return reply

    @property
    def is_in_answer(self) -> bool:
        """Whether the text so far ends outside the reasoning and outside a block of calls."""
        return self._take_text == self._text.append

    def expect_text(self) -> None:
        """Says that what comes next opens no reasoning and no call, whatever it spells."""
        if not self._held:
            self._leading = {}

    def _scan(self, text: str, last: bool) -> None:
        at = 0
        while True:
            if self._leading:
                start = at if self._form.verbatim else _end_of(_BLANKS, text, at)
                if marker := next((marker for marker in self._leading if text.startswith(marker, start)), None):
                    self._keep_tag(text[at:start])
                    at = start + len(marker)
                    self._leading[marker]()
                    continue
                if not last and any(marker.startswith(text[start : start + len(marker)]) for marker in self._leading):
                    self._held = text[at:]
                    return
                self._leading = {}
                if self._trims:
                    start, at = at, _end_of(_NEWLINES, text, at)
                    self._keep_tag(text[start:at])
            if not (found := _any_of(*self._markers).search(text, at)):
                break
            self._take_text(text[at : found.start()])
            at = found.end()
            in_block = self._block is not None
            self._markers[found[0]]()
            if (in_block and self._block is None) or found[0] == _BLOCK_WITHOUT_NS:
                at -= len(NS)  # It belongs to what comes next.
        end = len(text) if last else _unfinished_marker(text, at, *self._markers)
        self._take_text(text[at:end])
        self._held = text[end:]

    def _keep_tag(self, text: str) -> None:
        if not self._form.split:
            self._reasoning.append(text)

    def _open_reasoning(self) -> None:
        assert self._form.think_tags is not None
        self._keep_tag(self._form.think_tags.opening)
        self._begin_reasoning()

    def _begin_reasoning(self) -> None:
        tags = self._form.think_tags
        assert tags is not None
        self._take_text, self._markers = self._reasoning.append, {tags.closing: self._close_reasoning}
        if self._finds_calls and not self._form.verbatim:
            self._markers[BLOCK] = self._doubt_block
        # The model may repeat the tag with which the prompt ends.
        self._leading = {} if self._form.continued else {tags.opening: self._open_reasoning}

    def _doubt_block(self) -> None:
        """A block inside reasoning is mere prose if the closing tag follows, so it waits until that is known."""
        self._pending = [BLOCK]
        self._take_text = self._pending.append
        del self._markers[BLOCK]

    def _close_reasoning(self) -> None:
        tags = self._form.think_tags
        assert tags is not None
        self._reasoning += self._pending
        self._keep_tag(tags.closing)
        self._begin_answer()
        if not self._form.verbatim:
            self._leading[tags.closing] = self._close_reasoning
            self._trims = tags == COMMON_TAGS

    def _begin_answer(self, after_malformed_block: bool = False) -> None:
        self._pending, self._take_text, self._markers, self._leading = [], self._text.append, {}, {}
        if not self._finds_calls:
            return
        if self._form.verbatim:
            self._leading = {BLOCK: lambda: self._begin_block(BLOCK)} if self._form.callable_tools else {}
        elif after_malformed_block or not self._form.schemas:
            # The rest of a malformed block must not pass for calls that only lack their block's opening tag.
            self._markers = {BLOCK: lambda: self._begin_block(BLOCK)}
        else:
            self._markers = {
                NS: lambda: self._begin_block(NS),
                _BLOCK_WITHOUT_NS: lambda: self._begin_block(_BLOCK_WITHOUT_NS.removesuffix(NS)),
            }

    def _begin_block(self, opening: str) -> None:
        self._block = Block(self._form.schemas, self._budget)
        self._pending = [opening]
        self._take_text, self._markers, self._leading = self._pending.append, {NS: self._end_segment}, {}

    def _end_segment(self, last: bool = False) -> None:
        block, only = self._block, self._form.only_tools
        assert block is not None
        calls = block.read("".join(self._pending), last)
        self._calls += [call for call in calls if only is None or call.name in only]
        self._pending[:] = [NS]
        if block.ended or last:
            self._text.append(block.leftover())
            self._block = None
            self._begin_answer(after_malformed_block=block.malformed)
        elif block.may_close:
            self._leading = {END_BLOCK.removeprefix(NS): self._close_block}

    def _close_block(self) -> None:
        """What follows the closing tag is the answer again, and need not wait for the segment's end."""
        self._pending[:] = [END_BLOCK]
        self._end_segment()


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    assert found is not None
    return found.end()


@functools.cache
def _any_of(*markers: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")


@functools.cache
def _beginnings(*markers: str) -> re.Pattern[str]:
    starts = [re.escape(marker[:length]) for marker in markers for length in range(1, len(marker))]
    return re.compile(f"(?:{'|'.join(starts)})?\\Z")


def _unfinished_marker(text: str, at: int, *markers: str) -> int:
    """Where the longest ending of `text[at:]` that could become a marker begins."""
    found = _beginnings(*markers).search(text, max(at, len(text) - max(map(len, markers), default=0)))
    assert found is not None
    return found.start()
