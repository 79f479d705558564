"""One sample's reply, token by token: its text is split, and its answer is searched for stop strings and checked."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from msa_jax.engine.host.request import Request
from msa_jax.frontend.chat.calls import ToolCall
from msa_jax.frontend.chat.reply import M3_TAGS, Reply, ReplyFormat, ReplyParser
from msa_jax.frontend.codec import Codec

if TYPE_CHECKING:
    from msa_jax.frontend.grammar.guides import Constraint


class ReplyStream:
    """Takes tokens with `push` and gives what they add to the reply with `take`."""

    def __init__(
        self,
        codec: Codec,
        request: Request,
        form: ReplyFormat,
        constraint: "Constraint | None",
        answer_stop_ids: Collection[int] = (),
    ) -> None:
        """`answer_stop_ids` are tokens that end the reply only where they stand in its answer."""
        params, tags = request.params, form.think_tags
        self._answer_stop_ids = answer_stop_ids
        # A stop string that names the closing tag asks for the reasoning alone, so it must be found before the split.
        self._splits_last = tags is not None and any(tags.closing in string for string in params.stop)
        self._form = form
        self._stop_ids = request.stop_ids
        self._parser = ReplyParser(form)
        self._markers = constraint.markers if constraint else {}
        self._fault_in: Callable[[str], str | None] | None = constraint.fault_in if constraint else None
        self._answer: list[str] = []
        self._num_taken = 0
        """Of the answer's pieces. They are all kept, for the check."""
        self._reasoning: list[str] = []
        self._calls: list[ToolCall] = []
        self._has_calls = False
        self._text = codec.stream(
            request.tokens[: request.prompt_len],
            params.stop,
            # Some of M3's special tokens, such as <filename>, also serve as tags in its tool calls.
            skip_special_tokens=params.skip_special_tokens and not (form.split and form.think_tags == M3_TAGS),
            stop_ids=request.stop_ids,
            min_tokens=params.min_tokens,
            keep_first_space=constraint is not None,
            always_shown=tags or (),
            answer_in=self._answer_in if tags and not self._splits_last else None,
        )

    def push(self, token: int) -> bool:
        """Take a token, and say whether it is a stop, or completes one, that the engine does not know of.

        Raises:
            ValueError: The token ends an answer that breaks its grammar. The engine then fails the request.
        """
        if self._form.verbatim and token not in self._markers:
            self._parser.expect_text()
        stopped = self._text.push(token)
        if self._splits_last:
            self._collect(final=False)
        stopped |= token in self._answer_stop_ids and self._parser.is_in_answer
        if self._fault_in and (stopped or token in self._stop_ids):
            self._collect(final=True)
            if not self._has_calls and (fault := self._fault_in("".join(self._answer))):
                raise ValueError(f"the answer does not follow structured_outputs: {fault}")
        return stopped

    def take(self, final: bool) -> Reply:
        """What has been settled since the last call."""
        self._collect(final)
        text, reasoning = "".join(self._answer[self._num_taken :]), "".join(self._reasoning)
        calls, self._calls, self._reasoning, self._num_taken = self._calls, [], [], len(self._answer)
        return Reply(text, reasoning, calls) if self._form.split else Reply(reasoning + text, "", [])

    def _collect(self, final: bool) -> None:
        text = self._text.take(final)
        self._answer.append(self._answer_in(text, final) if self._splits_last else text)

    def _answer_in(self, text: str, last: bool) -> str:
        reply = self._parser.feed(text, last)
        self._reasoning.append(self._text.unmarked(reply.reasoning))
        self._calls += reply.tool_calls
        self._has_calls |= bool(reply.tool_calls)
        return reply.text
