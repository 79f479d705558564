"""Splits what M3 writes into reasoning, answer and tool calls, in one pass, however the text is cut into pieces.

Tags are matched as text, since the model sometimes spells one with several tokens.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from msa_jax.frontend.chat.calls import BLOCK, NS, Block, ToolCall

THINK = "<mm:think>"
END_THINK = "</mm:think>"

type Start = Literal["undecided", "reasoning", "answer"]
"""Where the prompt leaves off. After "undecided" the model chooses whether to reason."""


@dataclasses.dataclass(frozen=True)
class ReplyFormat:
    """What the prompt says about the reply to come."""

    start: Start
    schemas: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Each tool's parameters, by its name."""
    find_calls: bool = True
    must_call: tuple[str, ...] = ()
    """If there are any, the answer must open with a call of one of these tools."""
    verbatim: bool = False
    """Whether the answer follows a grammar, so that what looks like a tag in it is text."""


class Reply(NamedTuple):
    text: str
    reasoning: str
    tool_calls: list[ToolCall]


class _State(NamedTuple):
    take_text: Callable[[str], None]
    markers: dict[str, Callable[[], None]]
    """What to do at each marker that counts in this state."""


class ReplyParser:
    def __init__(self, form: ReplyFormat) -> None:
        self._form = form
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[ToolCall] = []
        self._held = ""
        """An ending that may yet become a marker."""
        self._pending: list[str] = []
        """A segment of a block of calls, or such a block inside reasoning that has not been closed."""
        self._block: Block | None = None
        self._num_calls_taken = 0
        self._may_reason = not (form.verbatim and form.start == "answer")
        self._at_start = self._may_reason and form.start != "reasoning"
        if form.start == "reasoning":
            self._begin_reasoning()
        else:
            self._begin_answer()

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

    def _scan(self, text: str, last: bool) -> None:
        if self._at_start:
            if not last and any(tag.startswith(text) for tag in (THINK, END_THINK)):
                self._held = text
                return
            self._at_start = False
            if self._form.verbatim and not text.startswith(THINK):
                self._may_reason = False
                self._begin_answer()
            text = text.removeprefix(END_THINK)
        at = 0
        while found := _any_of(*self._state.markers).search(text, at):
            self._state.take_text(text[at : found.start()])
            at = found.end()
            self._state.markers[found[0]]()
            if found[0] == NS and self._block is None:
                at = found.start()  # The block has ended, and this NS may open the next.
        end = len(text) if last else _unfinished_marker(text, at, *self._state.markers)
        self._state.take_text(text[at:end])
        self._held = text[end:]

    def _begin_answer(self) -> None:
        self._pending = []
        markers = {THINK: self._begin_reasoning} if self._may_reason else {}
        if self._form.find_calls and not self._form.verbatim:
            markers[BLOCK] = self._begin_block
        self._state = _State(self._text.append, markers)

    def _begin_reasoning(self) -> None:
        self._may_reason = False
        markers = {END_THINK: self._begin_answer}
        if self._form.find_calls and not self._form.verbatim:
            markers[BLOCK] = self._doubt_block
        self._state = _State(self._reasoning.append, markers)

    def _doubt_block(self) -> None:
        """A block inside reasoning is mere prose if the closing tag follows, so it waits until that is known."""

        def as_prose() -> None:
            self._reasoning += self._pending
            self._begin_answer()

        self._pending = [BLOCK]
        self._state = _State(self._pending.append, {END_THINK: as_prose})

    def _begin_block(self) -> None:
        self._may_reason = False
        self._block = Block(self._form.schemas)
        self._num_calls_taken = 0
        self._state = _State(self._pending.append, {NS: self._end_segment})

    def _end_segment(self, last: bool = False) -> None:
        block = self._block
        assert block is not None
        block.read("".join(self._pending))
        self._pending[:] = [NS]
        self._calls += block.calls[self._num_calls_taken :]
        self._num_calls_taken = len(block.calls)
        if block.ended or last:
            self._text.append(block.leftover())
            self._block = None
            self._begin_answer()


@functools.cache
def _any_of(*markers: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")


@functools.cache
def _beginnings(*markers: str) -> re.Pattern[str]:
    starts = [re.escape(marker[:length]) for marker in markers for length in range(1, len(marker))]
    return re.compile(f"(?:{'|'.join(starts)})?\\Z")


def _unfinished_marker(text: str, at: int, *markers: str) -> int:
    """Where the longest ending of `text[at:]` that could become a marker begins."""
    found = _beginnings(*markers).search(text, max(at, len(text) - len(BLOCK)))
    assert found is not None
    return found.start()
