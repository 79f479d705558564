"""The order of blocks, which every back end keeps to."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

UNRANKED = -(2**31)
"""A key below that of any score."""
NO_BLOCK = 2**31 - 1


class Quota(NamedTuple):
    """How many blocks a row gets, and how many of them it gets regardless of score."""

    top_k: int
    local_blocks: int
    init_blocks: int

    @property
    def ranked(self) -> int:
        return self.top_k - self.local_blocks - self.init_blocks


def ordered(scores: jax.Array) -> jax.Array:
    """Int32 keys that rank as the scores do, with NaN as -inf and -0 as +0."""
    bits = lax.bitcast_convert_type(jnp.where(scores == scores, scores, -jnp.inf), jnp.int32)
    return jnp.where(bits < 0, UNRANKED - bits, bits)
