"""Which blocks are forced and how the others rank, which every back end keeps to."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

UNRANKED = -(2**31)
"""A key below that of any score."""
NO_BLOCK = 2**31 - 1


class Quota(NamedTuple):
    """How many blocks a row gets, and which of them are forced, whatever they score.

    Of a row's `visible` blocks, the first `init_blocks` and the last `local_blocks` are forced. Those between are
    ranked. The methods hold inside a Mosaic kernel too. Triton cannot call them, and has `triton_device.ranked_end`.
    """

    top_k: int
    local_blocks: int
    init_blocks: int

    @property
    def ranked(self) -> int:
        """The places that go by score."""
        return self.top_k - self.local_blocks - self.init_blocks

    def must_choose(self, visible: jax.Array) -> jax.Array:
        """Otherwise the row gets all its blocks, and needs no scores."""
        return visible > self.top_k

    def first_local(self, visible: jax.Array) -> jax.Array:
        """Where the ranked blocks end."""
        return visible - self.local_blocks

    def is_forced(self, block: jax.Array, visible: jax.Array) -> jax.Array:
        return (block < visible) & ((block < self.init_blocks) | (block >= self.first_local(visible)))


def ordered(scores: jax.Array) -> jax.Array:
    """Int32 keys that rank as the scores do, with NaN as -inf and -0 as +0."""
    bits = lax.bitcast_convert_type(jnp.where(scores == scores, scores, -jnp.inf), jnp.int32)
    return jnp.where(bits < 0, UNRANKED - bits, bits)
