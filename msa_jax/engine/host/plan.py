"""What the scheduler asks of the device, and what it gets back."""

import dataclasses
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
    mask: Any = None
    """From the request's guide."""
    rules_state: Any = None
    """To be put at the request's seat."""
    error: str | None = None
    """Why its guide or its rules gave nothing."""
    isolated: bool = False
    """Whether its request was, when the span was planned."""

    @property
    def void(self) -> bool:
        """Whether its request has been isolated since, so that the span's results do not count."""
        return self.request.isolated and not self.isolated

    @property
    def embedded(self) -> list[Embedded]:
        """Those of the request's that reach into this span."""
        parts = self.request.embedded if self.from_prompt else ()
        return [part for part in parts if part.start < self.start + self.count and self.start < part.end]


class Plan(NamedTuple):
    bucket: Bucket
    by_rank: list[list[Span]]
    """Each `data` rank's spans, those from prompts first."""

    @property
    def spans(self) -> list[Span]:
        return [span for spans in self.by_rank for span in spans]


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
    scores: Logprobs | None = None
    """[T], for the token that follows each row, if a prompt is scored."""
    chosen: Any = None
    """[T, columns]: each row's blocks and experts, if a request has a tape."""
