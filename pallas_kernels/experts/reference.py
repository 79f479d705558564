"""The definition of the routed experts, in plain JAX."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.experts.routes import combine, route
from pallas_kernels.products.quantized import Weight
from pallas_kernels.products.reference import sums


def swiglu(gate: jax.Array, up: jax.Array, alpha: float = 1.702, limit: float = 7.0) -> jax.Array:
    """M3's clamped activation."""
    gate = jnp.minimum(gate, limit)
    return (jnp.clip(up, -limit, limit) + 1) * gate * jax.nn.sigmoid(alpha * gate)


@functools.partial(jax.jit, static_argnames=("alpha", "limit", "platform"))
def expert_mlp(
    x: jax.Array,
    expert_ids: jax.Array,
    weights: jax.Array,
    gate_up: Weight,
    down: Weight,
    live: jax.Array,
    shared: tuple[Weight, Weight] | None,
    *,
    alpha: float,
    limit: float,
    platform: str,
) -> jax.Array:
    """In tiles of one expert's tokens; `lax.ragged_dot` would pass every token through every expert."""
    share, batch = expert_ids.size // down.shape[0], None
    size = min(max(share, 8), 256)
    if platform != "cpu":
        # A GPU waits for the host at each turn of the loop, so it takes larger tiles, and small experts together.
        size, batch = max(size, share // 2), 2**24 // math.prod(down.shape[1:]) or None
    routes = route(expert_ids, live, down.shape[0], size)

    def mlp(tokens: jax.Array, gate_up: Weight, down: Weight) -> jax.Array:
        gate, up = jnp.split(sums(tokens, gate_up, platform), 2, axis=-1)
        inner = swiglu(gate, up, alpha, limit).astype(x.dtype)
        return sums(inner, down, platform).astype(x.dtype)

    @jax.checkpoint
    def mlp_if_used(tile: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        tokens, expert, count = tile
        return lax.cond(count > 0, lambda: mlp(tokens, gate_up[expert], down[expert]), lambda: jnp.zeros_like(tokens))

    tiles = x.at[routes.token].get(mode="fill", fill_value=0), routes.expert, routes.live
    rows = lax.map(mlp_if_used, tiles, batch_size=batch)
    out = combine(rows.reshape(-1, x.shape[1]), routes, weights)
    return out if shared is None else out + mlp(jnp.where(live[:, None], x, 0), *shared)
