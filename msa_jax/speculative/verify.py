"""Which drafted tokens are accepted."""

import jax
import jax.numpy as jnp


def count_accepted(drafts: jax.Array, chosen: jax.Array) -> jax.Array:
    """How many of `drafts[B, K]`, from the left, equal the target's own choices `chosen[B, K + 1]`.

    Drafters propose one token d, not a distribution. For them the usual rule keeps d with probability p(d), and else
    draws from p without d. Drawing from p and keeping d if that is what came up is the same rule, and it gives the
    very tokens that the same seed gives without a draft.
    """
    return jnp.cumprod((drafts >= 0) & (drafts == chosen[:, :-1]), axis=1, dtype=jnp.int32).sum(axis=1)
