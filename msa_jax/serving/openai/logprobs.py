"""Log-probabilities in OpenAI's two shapes, which name tokens by their text."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from msa_jax.frontend.detokenize import TextStream

type TokenBytes = Callable[[int], bytes]

_LEAST = -9999.0
"""What OpenAI writes for minus infinity, which JSON lacks."""


class Scored(NamedTuple):
    token: int
    logprob: float | None
    """None for a prompt's first token."""
    top: dict[int, float]


def scored(tokens: Sequence[int], logprobs: Any, tops: Any) -> list[Scored]:
    return [Scored(*entry) for entry in zip(tokens, logprobs, tops, strict=True)]


def chat_logprobs(entries: Iterable[Scored], token_bytes: TokenBytes) -> dict[str, Any]:
    @functools.cache
    def spellings(token: int) -> tuple[str, list[int]]:
        data = token_bytes(token)
        return _spelling(data), list(data)

    def described(token: int, logprob: Any) -> dict[str, Any]:
        text, data = spellings(token)
        return {"token": text, "logprob": max(logprob, _LEAST), "bytes": data}

    content = [
        described(token, logprob) | {"top_logprobs": [described(*pair) for pair in top.items()]}
        for token, logprob, top in entries
    ]
    return {"content": content, "refusal": None}


class TextLogprobs:
    """Those of one choice of a plain completion. Its offsets run on from one piece to the next."""

    def __init__(self, text: TextStream, token_bytes: TokenBytes, starts: Sequence[int] = (), offset: int = 0) -> None:
        """The first tokens begin at `starts`. The rest go through `text`, which begins at `offset`."""
        self._text = text
        self._token_bytes = token_bytes
        self._starts = deque(starts)
        self._offset = offset

    def describe(self, entries: Iterable[Scored]) -> dict[str, Any]:
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in entries:
            columns["tokens"].append(_spelling(self._token_bytes(token)))
            columns["token_logprobs"].append(None if logprob is None else max(logprob, _LEAST))
            # Harnesses call a token greedy if its value equals the largest here, so the two must be the same number.
            columns["top_logprobs"].append(None if logprob is None else self._by_text(top | {token: logprob}))
            columns["text_offset"].append(self._starts.popleft() if self._starts else self._place(token))
        return columns

    def _place(self, token: int) -> int:
        start = self._offset
        self._text.push(token)
        self._offset += len(self._text.take())
        return start

    def _by_text(self, top: dict[int, float]) -> dict[str, float]:
        """Of tokens with the same text, the likeliest stands."""
        named: dict[str, float] = {}
        for token, logprob in sorted(top.items(), key=lambda pair: -pair[1]):
            named.setdefault(_spelling(self._token_bytes(token)), max(logprob, _LEAST))
        return named


def _spelling(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
