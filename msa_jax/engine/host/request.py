"""The engine's record of one sequence, and the optional parts that a client can attach to it."""

import hashlib
import math
from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from msa_jax.engine.host.params import SamplingParams
from msa_jax.engine.host.tape import Tape


class Text(Protocol):
    """Follows a completion's text, for a request that streams or has stop strings."""

    def push(self, token: int) -> bool:
        """Take a token, and say whether it completes a stop string."""


class Guide(Protocol):
    """Decides on the host which tokens may come next. It is asked from any thread, while the device runs the layers."""

    def masks(self, drafts: Sequence[int]) -> Sequence[np.ndarray | None]:
        """The mask for the next token, and one for the token after each draft, up to the first that it forbids.

        Each is uint32 `[ceil(vocab / 32)]` with the bits of the allowed tokens set, or None to allow all.
        """

    def push(self, token: int) -> None: ...


class Rules(Protocol):
    """Changes a request's logits on the device, from state that stays at its seat.

    The static methods are pure JAX functions for one request. All requests of an engine share them.
    """

    def state(self, tokens: array, prompt_len: int) -> Any:
        """The state after `tokens`, packed into a NumPy array. It is asked for each time the request takes a seat.

        Each shape compiles a small program. `warmup` knows two: after one token, and after the whole vocabulary.
        """

    @staticmethod
    def unpack(packed: Any, vocab_size: int) -> Any:
        """The state as the other two take it: a pytree whose shapes are the same for all requests."""

    @staticmethod
    def apply(state: Any, logits: Any, drafts: Any, position: Any) -> Any:
        """New `logits` `[W, vocab]`. The first yields the token at `position`, and the rest follow `drafts`."""

    @staticmethod
    def count(state: Any, tokens: Any, num_tokens: Any) -> Any:
        """The state after the first `num_tokens` of `tokens` `[W]`."""


class Embedded(NamedTuple):
    """Vectors that take the place of the embeddings of a run of the prompt's tokens."""

    start: int
    vectors: Any
    """`[tokens, hidden]`: a NumPy array, or something with a length whose slices are."""
    key: bytes
    """Tells them from all other vectors, for the prefix cache: a digest of an image, say."""

    @property
    def end(self) -> int:
        return self.start + len(self.vectors)


class Request:
    """One sequence, from its prompt to its last token. Once it is submitted, only the scheduler writes to it."""

    def __init__(
        self,
        prompt: Iterable[int],
        params: SamplingParams,
        *,
        max_len: float = math.inf,
        sample: int = 0,
        eos_token_ids: Iterable[int] = (),
        text: Text | None = None,
        namespace: bytes = b"",
        max_tokens: int | None = None,
        prompt_logprobs: int | None = None,
        rules: Rules | None = None,
        guide: Guide | None = None,
        embedded: Sequence[Embedded] = (),
    ) -> None:
        """Only requests of one `namespace` share pages.

        `prompt_logprobs` asks for the prompt's log-probabilities, each with that many of the likeliest tokens.
        `max_tokens` overrides that of `params`, and is 0 for a request that only scores its prompt.
        """
        self.tokens = array("i", prompt)
        self.params = params
        self.prompt_len = len(self.tokens)
        new_tokens = (params.max_tokens or math.inf) if max_tokens is None else max_tokens
        self.final_len = int(min(self.prompt_len + new_tokens, max_len))
        self.stop_ids = frozenset((*params.stop_token_ids, *(() if params.ignore_eos else eos_token_ids)))
        self.sample = sample
        self.text = text
        self.namespace = namespace
        self.num_prompt_logprobs = prompt_logprobs
        self.rules = rules
        self.guide = guide
        self.embedded = embedded
        self.tape: Tape | None = None
        """With one, it shares no pages: a cached page does not tell its choices, and a forced one would mislead."""
        self.client: Hashable = None
        """Seats are shared evenly among clients. The requests of one client run in the order of their arrival."""
        self.rush_len = 0
        """Until it has this many tokens it is `rushed`."""
        # With the prompt in the key, requests that share a seed do not share their random numbers.
        source = f"{params.seed} {sample} ".encode() + self.tokens.tobytes() if params.temperature else b""
        source += b"".join(part.key for part in embedded)
        self.key = array("i", hashlib.sha256(source).digest()[:8])

        self.finish_reason: Literal["stop", "length", "abort", "error"] | None = None
        self.error: str | None = None
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.prompt_logprobs: list[float] = []
        """Of each of the prompt's tokens after the first."""
        self.prompt_top_logprobs: list[dict[int, float]] = []
        self.drafted = 0
        self.accepted = 0
        self.cached = 0
        """Prompt tokens whose pages were found in the pool."""

        self.rank = 0
        """The rank of the mesh's `data` axis that holds its seat and pages."""
        self.seat: int | None = None
        """The index of its decoding state on the device, while it runs."""
        self.pages = array("i")
        self.page_keys: list[bytes] = []
        self.sealed = 0
        """Its first `sealed` pages are complete, may be shared, and are never written again."""
        self.isolated = False
        """Whether it has met a NaN, and has started over on pages of its own to see if another request caused that."""
        self.prefilled = 0
        self.prefill_len = 0
        self.drafts: list[int] = []
        """Those that its next step verifies. The host keeps them only for a guide."""
        self.in_flight = 0
        """Steps launched and not yet collected that each give it at least one token, unless it has stopped."""

    @property
    def greedy(self) -> bool:
        """Whether all that it needs of the logits is which one is the largest."""
        return not self.params.temperature and self.params.logprobs is None and not (self.rules or self.guide)

    @property
    def rushed(self) -> bool:
        """Whether it may take another request's seat, and has the steps kept short."""
        return len(self.tokens) < self.rush_len

    @property
    def unread(self) -> int:
        """The tokens to prefill before it can decode. For one that waits, they include those that may be cached."""
        return len(self.tokens) if self.seat is None else self.prefill_len - self.prefilled

    @property
    def shares_pages(self) -> bool:
        return not (self.tape or self.isolated)

    @property
    def scoring(self) -> bool:
        """Whether log-probabilities of its prompt are still to come."""
        return self.num_prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_len - 1

    @property
    def decoding(self) -> bool:
        """Whether its seat holds its next input, and the steps in flight may leave it unfinished."""
        return self.prefilled == self.prefill_len and len(self.tokens) + self.in_flight < self.final_len
