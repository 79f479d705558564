"""What all requests share, places in the queue and memory, and how much of them a request needs."""

import math

from msa_jax.serving.openai.bodies import Body
from msa_jax.serving.server.errors import ApiError

MIB = 2**20
BYTES_PER_BODY_BYTE = 8
"""For the body itself, its Python objects, and the copies that a chat template makes."""
BYTES_PER_UNSENT_PIECE = 1024
TOKENS_CLAIMED_AHEAD = 1024
"""`max_tokens` is often far more than an answer takes, so a choice's tokens past these are counted as they come."""


class Limit:
    """Small claims have a reserve of their own beyond `size`, so large ones can never shut them out."""

    def __init__(self, size: int, largest_claim: int, unit: str, option: str, scale: int = 1) -> None:
        """Errors give amounts in multiples of `scale`, called `unit`, and name the `option` that sets `size`."""
        self.used = 0
        self._size = size
        self._largest = largest_claim
        self._small = max(size // 128, 1)
        self._reserve = size // 4
        self._used_by_small = 0
        self._unit, self._option, self._scale = unit, option, scale

    def change(self, old: int, new: int) -> None:
        """Grow or shrink one request's claim, or refuse the request."""
        used = self.used - old + new
        used_by_small = self._used_by_small - old * (old <= self._small) + new * (new <= self._small)
        if new > self._largest:
            asked, limit = math.ceil(new / self._scale), self._largest // self._scale
            raise ApiError(
                400, f"it needs {asked} {self._unit} or more; the limit is {limit}, which {self._option} sets"
            )
        if new > old and used > self._size and not (new <= self._small and used_by_small <= self._reserve):
            raise ApiError(429, f"the server is full, at {self._option} {self._size // self._scale}; try again")
        self.used, self._used_by_small = used, used_by_small


class Claim:
    """One request's share of a `Limit`: the sum of a few named amounts."""

    def __init__(self, limit: Limit) -> None:
        self._limit = limit
        self._amounts: dict[str, int] = {}

    def set(self, **amounts: int) -> None:
        changed = self._amounts | amounts
        self._limit.change(sum(self._amounts.values()), sum(changed.values()))
        self._amounts = changed

    def release(self) -> None:
        self.set(**dict.fromkeys(self._amounts, 0))


def bytes_for_choices(body: Body, prompt_tokens: int, new_tokens: int) -> int:
    """An estimate of what the choices hold, with their part of the response. The tokens are summed over all of them."""
    params = body.params
    each = 4096 + 128 * len(params.stop_token_ids)
    scores = 0 if params.logprobs is None else 512 + 320 * params.logprobs
    return body.num_choices * each + prompt_tokens * (4 + scores * body.echo) + new_tokens * (128 + scores)


def bytes_for_grammar(body: Body) -> int:
    """For one choice's copy of the matcher."""
    return 16 * grammar_size(body)


def grammar_size(body: Body) -> int:
    """In characters, and at least 1,024 where there is a grammar at all."""
    structure, tool_choice = body.params.structured_outputs, getattr(body.prompts[0], "tool_choice", "auto")
    return 0 if structure is None and tool_choice in ("auto", "none") else max(len(repr(structure)), 1024)
