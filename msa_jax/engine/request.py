"""What a user asks for, and the engine's record of one sequence."""

import dataclasses
import hashlib
import math
import numbers
import reprlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Protocol

from msa_jax.engine.tape import Tape

MAX_LOGPROBS = 20
MAX_SAMPLES = 1024
_INT_MAX = 2**31 - 1


def checked_int(name: str, value: Any, low: int, high: int = _INT_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} is {reprlib.repr(value)}; it must be an integer from {low} to {high}")
    return int(value)


def _checked_float(name: str, value: Any, allowed: Callable[[Any], bool], rule: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not allowed(value):
        raise ValueError(f"{name} is {reprlib.repr(value)}; it must be a number {rule}")
    return float(value)


def _checked_items(name: str, value: Any, kind: str) -> tuple[Any, ...]:
    if isinstance(value, str | bytes | dict) or not isinstance(value, Iterable):
        raise ValueError(f"{name} is {reprlib.repr(value)}; it must be a list of {kind}")
    return tuple(value)


@dataclasses.dataclass(frozen=True)
class SamplingParams:
    """How to continue one prompt. Temperature applies first, then `top_k`, then `top_p`."""

    max_tokens: int = 64
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    seed: int = 0
    stop_token_ids: Sequence[int] = ()
    """These end a completion as the model's own end-of-sequence tokens do."""
    _: dataclasses.KW_ONLY
    stop: Sequence[str] = ()
    """Strings that end a completion. Its text stops just before them."""
    ignore_eos: bool = False
    n: int = 1
    """The number of samples."""
    logprobs: int | None = None
    """Report each token's log-probability, and those of this many of the likeliest tokens."""

    def __post_init__(self) -> None:
        stop = (self.stop,) if isinstance(self.stop, str) else _checked_items("stop", self.stop, "strings")
        if not all(isinstance(string, str) and string for string in stop):
            raise ValueError(f"stop is {reprlib.repr(self.stop)}; it must hold only strings that are not empty")
        if not isinstance(self.ignore_eos, bool):
            raise ValueError(f"ignore_eos is {reprlib.repr(self.ignore_eos)}; it must be true or false")
        stop_ids = _checked_items("stop_token_ids", self.stop_token_ids, "token ids")
        checked = {
            "max_tokens": checked_int("max_tokens", self.max_tokens, 1),
            "temperature": _checked_float("temperature", self.temperature, lambda t: 0 <= t <= 1e6, "from 0 to 1e6"),
            "top_k": checked_int("top_k", self.top_k, 0),
            "top_p": _checked_float("top_p", self.top_p, lambda p: 0 < p <= 1, "above 0 and at most 1"),
            "seed": checked_int("seed", self.seed, 0, 2**64 - 1),
            "stop_token_ids": tuple(checked_int("an id in stop_token_ids", token, 0) for token in stop_ids),
            "stop": stop,
            "n": checked_int("n", self.n, 1, MAX_SAMPLES),
            "logprobs": None if self.logprobs is None else checked_int("logprobs", self.logprobs, 0, MAX_LOGPROBS),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)


class Text(Protocol):
    """Follows a completion's text, for a request that streams or has stop strings."""

    def push(self, token: int) -> bool:
        """Take a token, and say whether it completes a stop string."""

    def settled(self) -> str: ...


class Request:
    """One sequence, from its prompt to its last token."""

    def __init__(
        self,
        prompt: Iterable[int],
        params: SamplingParams,
        *,
        max_len: float = math.inf,
        sample: int = 0,
        eos_token_ids: Iterable[int] = (),
        text: Text | None = None,
        scoring: bool = False,
        namespace: bytes = b"",
    ) -> None:
        """Only requests of one `namespace` share pages."""
        self.tokens = array("i", prompt)
        self.params = params
        self.prompt_len = len(self.tokens)
        self.final_len = self.prompt_len if scoring else int(min(self.prompt_len + params.max_tokens, max_len))
        self.stop_ids = frozenset((*params.stop_token_ids, *(() if params.ignore_eos else eos_token_ids)))
        self.sample = sample
        self.text = text
        self.scoring = scoring
        self.namespace = namespace
        self.tape: Tape | None = None
        """With one, it shares no pages: a cached page does not tell its choices, and a forced one would mislead."""
        # With the prompt in the key, requests that share a seed do not share their random numbers.
        source = f"{params.seed} {sample} ".encode() + self.tokens.tobytes() if params.temperature else b""
        self.key = array("i", hashlib.sha256(source).digest()[:8])

        self.finish_reason: Literal["stop", "length", "abort"] | None = None
        self.logprobs: list[float] = []
        """Of the generated tokens, or when scoring, of the prompt's."""
        self.top_logprobs: list[dict[int, float]] = []
        self.drafted = 0
        self.accepted = 0
        self.cached = 0
        """Prompt tokens whose pages were found in the pool."""

        self.rank = 0
        """The rank of the mesh's `data` axis that holds its seat and pages."""
        self.seat = -1
        """The index of its decoding state on the device, while it runs."""
        self.pages = array("i")
        self.page_keys: list[bytes] = []
        self.sealed = 0
        """Its first `sealed` pages are complete, may be shared, and are never written again."""
        self.prefilled = 0
        self.prefill_len = 0
        self.in_flight = 0
        """Steps launched and not yet collected that each give it at least one token."""

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if (self.text is not None and self.text.push(token)) or token in self.stop_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.final_len:
            self.finish_reason = "length"

    def abort(self) -> None:
        """Safe at any moment: the scheduler takes back the pages at its next turn."""
        self.finish_reason = self.finish_reason or "abort"
