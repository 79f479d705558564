"""The engine's static sizes, and the few step shapes that are compiled for them."""

import dataclasses
from typing import NamedTuple

from msa_jax.config import ModelConfig
from msa_jax.engine.request import checked_int

_PREFILL_REQUESTS = 16
"""The prefill kernels' workspace grows with the request rows of a bucket, whether they are live or not."""


class Bucket(NamedTuple):
    decode: bool
    num_requests: int
    num_rows: int
    """Token rows, over all requests."""

    @property
    def max_q_len(self) -> int:
        return self.num_rows // self.num_requests if self.decode else self.num_rows


@dataclasses.dataclass(frozen=True)
class Sizes:
    page_size: int
    max_len: int
    max_batch: int
    chunk_size: int
    draft_len: int = 0
    lookahead: int = 0
    """How many tokens past a position the draft's cache entry for it depends on."""

    @property
    def reserve(self) -> int:
        """Slots held past a request's known tokens: for drafts in flight, drafts to verify, and drafting the next."""
        return 3 * self.draft_len

    @property
    def table_width(self) -> int:
        """One width serves every bucket, since the kernels' time follows the live lengths."""
        return self.pages_for(self.max_len)

    @property
    def prefill_requests(self) -> int:
        return min(_PREFILL_REQUESTS, self.max_batch)

    def pages_for(self, num_tokens: int) -> int:
        return -(-(num_tokens + self.reserve) // self.page_size)

    def buckets(self) -> list[Bucket]:
        """The ladder, smallest first. Its rungs are a factor of 4 apart, because each costs a compilation."""
        batches = [4**i for i in range(self.max_batch.bit_length()) if 4**i < self.max_batch] + [self.max_batch]
        chunks = [self.chunk_size // n for n in (16, 4) if self.chunk_size // n >= 64] + [self.chunk_size]
        decode = [Bucket(True, batch, batch * (self.draft_len + 1)) for batch in batches]
        return decode + [Bucket(False, self.prefill_requests, chunk) for chunk in chunks]


def checked_sizes(
    config: ModelConfig, max_len: int | None, max_batch: int | None, chunk_size: int | None, *, cpu: bool
) -> Sizes:
    default_len = min(32768, config.max_positions)
    max_len = checked_int("max_len", default_len if max_len is None else max_len, 2, config.max_positions)
    max_batch = checked_int("max_batch", (16 if cpu else 128) if max_batch is None else max_batch, 1, 4096)
    chunk_size = checked_int("chunk_size", (1024 if cpu else 8192) if chunk_size is None else chunk_size, 1, 2**17)
    return Sizes(config.block_size, max_len, max_batch, chunk_size)
