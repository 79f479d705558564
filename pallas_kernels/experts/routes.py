"""The route map: which tokens each expert takes, in tiles of one expert each."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.spans import assign, starts_of


class TiledRoutes(NamedTuple):
    expert: jax.Array
    """[tiles]: the expert of each tile."""
    live: jax.Array
    """[tiles]: how many of its rows are used, from the first. Used tiles come before unused ones."""
    token: jax.Array
    """[tiles, size]: the token in each row; `T` in an unused one."""
    slot: jax.Array
    """[T, k]: the row, counted through all tiles, of each choice; `tiles * size` for one that goes nowhere."""


def route(expert_ids: jax.Array, live: jax.Array, num_experts: int, size: int) -> TiledRoutes:
    """Group the choices of the live tokens by expert. An id outside `[0, num_experts)` goes nowhere."""
    num_tokens, k = expert_ids.shape
    pairs = num_tokens * k
    num_tiles = (pairs + min(num_experts, pairs) * (size - 1)) // size
    takes = (expert_ids.reshape(pairs, 1) == jnp.arange(num_experts)) & jnp.repeat(live, k)[:, None]
    loads = takes.sum(axis=0, dtype=jnp.int32)
    tiles = (loads + size - 1) // size
    place = starts_of(tiles) * size + jnp.cumsum(takes, axis=0, dtype=jnp.int32) - 1
    slot = jnp.where(takes, place, num_tiles * size).min(axis=1)
    token = jnp.full(num_tiles * size, num_tokens, jnp.int32).at[slot].set(jnp.arange(pairs) // k, mode="drop")
    expert, nth, used = assign(tiles, num_tiles)
    count = jnp.where(used, jnp.minimum(loads[expert] - nth * size, size), 0)
    return TiledRoutes(expert, count, token.reshape(num_tiles, size), slot.reshape(num_tokens, k))


def combine(rows: jax.Array, routes: TiledRoutes, weights: jax.Array) -> jax.Array:
    """The weighted sum of each token's rows: `[tiles * size, hidden]` -> `[T, hidden]`."""
    chosen = rows.at[routes.slot].get(mode="fill", fill_value=0).astype(jnp.float32)
    return (chosen * jnp.where(routes.slot < len(rows), weights, 0)[..., None]).sum(axis=1).astype(rows.dtype)
