"""What the scheduler asks of the device, and what it gets back."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from msa_jax.engine.host.buckets import Bucket
from msa_jax.engine.host.request import Embedded, Request

NOT_FINITE = -1
"""In place of a token, where the logits hold NaN or an infinity."""


@dataclasses.dataclass(slots=True)
class Span:
    """One request's run of rows in a call: prefill, decode or verification.

    From the prompt, it runs `count` tokens from `start`. Otherwise the request's seat supplies its last token and its
    drafts in each step: up to `count` of them, from `start` or, if drafts are accepted meanwhile, from further on.
    """

    request: Request
    start: int
    count: int
    from_prompt: bool
    sealed: int
    """Positions before this one must not be written."""
    emits: bool = True
    """Whether it yields tokens. A chunk of a prompt does only if it is the last."""
    scores: bool = False
    lender: Request | None = None
    """Who has the scores of the cached tokens before `start`."""
    rules_state: Any = None
    """To be put at the request's seat."""
    error: str | None = None
    """Why its guide or its rules gave nothing."""
    isolated: bool = False
    """Whether its request was, when the span was planned."""

    @contextlib.contextmanager
    def keeping_errors(self) -> Iterator[None]:
        """A client's code may raise anything, and the other requests must go on."""
        try:
            yield
        except Exception as error:
            self.error = describe(error)

    @property
    def void(self) -> bool:
        """Whether its request has been isolated since, so that the span's results do not count."""
        return self.request.isolated and not self.isolated

    @property
    def guided(self) -> bool:
        return self.emits and self.request.guide is not None

    @property
    def forced(self) -> bool:
        """Whether its request's tape holds choices for it to obey."""
        return self.request.tape is not None and self.start < self.request.tape.length

    @property
    def embedded(self) -> list[Embedded]:
        """Those of the request's that reach into this span."""
        parts = self.request.embedded if self.from_prompt else ()
        return [part for part in parts if part.start < self.start + self.count and self.start < part.end]


class Needs(NamedTuple):
    """What a call does for some of its requests. The device has other programs for each."""

    embeddings: bool = False
    tapes: bool = False
    recording: bool = False
    rules: bool = False
    scores: bool = False


class Plan(NamedTuple):
    bucket: Bucket
    by_rank: list[list[Span]]
    """Each `data` rank's spans, those from prompts first."""

    @property
    def spans(self) -> list[Span]:
        return [span for spans in self.by_rank for span in spans]

    @property
    def needs(self) -> Needs:
        spans = self.spans
        tapes = [span.request.tape for span in spans if span.request.tape]
        return Needs(
            embeddings=any(span.embedded for span in spans if span.from_prompt),
            tapes=bool(tapes),
            recording=any(tape.recording for tape in tapes),
            rules=any(span.request.rules for span in spans),
            scores=any(span.scores for span in spans),
        )


class Logprobs(NamedTuple):
    of_token: Any
    top_ids: Any
    """With a last axis for the likeliest tokens."""
    top: Any


class Results(NamedTuple):
    """One rank's: B requests, S steps, up to W tokens a step, and T token rows."""

    tokens: Any
    """[B, S, W]"""
    num_tokens: Any
    """[B, S]: a step's accepted drafts and the token after them, or 0 once the device has seen the request stop."""
    drafted: Any
    """[B, S]"""
    logprobs: Logprobs | None = None
    """[B, S, W], unless the bucket is greedy."""
    next_drafts: Any = None
    """[B, S, W - 1]: what the following step verifies, if there is a drafter."""
    scores: Logprobs | None = None
    """[T], for the token that follows each row, if a prompt is scored."""
    chosen: Any = None
    """[S, T, columns]: each row's blocks and experts, if a request records them."""


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, ValueError) else repr(error)
