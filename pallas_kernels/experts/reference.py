"""The definition of the routed experts, in plain JAX."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.experts.routes import combine, route
from pallas_kernels.precision import product
from pallas_kernels.quantized import Weight, widened


def swiglu(gate: jax.Array, up: jax.Array, alpha: float = 1.702, limit: float = 7.0) -> jax.Array:
    """M3's clamped activation."""
    gate = jnp.minimum(gate, limit)
    return (jnp.clip(up, -limit, limit) + 1) * gate * jax.nn.sigmoid(alpha * gate)


@jax.jit
def linear(x: jax.Array, weight: Weight) -> jax.Array:
    return product("td,fd->tf", x, widened(weight, x.dtype)).astype(x.dtype)


@functools.partial(jax.jit, static_argnames=("alpha", "limit"))
def expert_mlp(
    x: jax.Array,
    expert_ids: jax.Array,
    weights: jax.Array,
    gate_up: Weight,
    down: Weight,
    live: jax.Array,
    *,
    alpha: float,
    limit: float,
) -> jax.Array:
    """In tiles of one expert's tokens; `lax.ragged_dot` would pass every token through every expert."""
    share, batch = expert_ids.size // down.shape[0], None
    size = min(max(share, 8), 256)
    if jax.default_backend() != "cpu":
        # A GPU waits for the host at each turn of the loop, so it takes larger tiles, and small experts together.
        size, batch = max(size, share // 2), 2**24 // math.prod(down.shape[1:]) or None
    routes = route(expert_ids, live, down.shape[0], size)

    def mlp(tokens: jax.Array, expert: jax.Array) -> jax.Array:
        gate, up = jnp.split(product("td,fd->tf", tokens, widened(gate_up[expert], x.dtype)), 2, axis=-1)
        inner = swiglu(gate, up, alpha, limit).astype(x.dtype)
        return product("tf,df->td", inner, widened(down[expert], x.dtype)).astype(x.dtype)

    @jax.checkpoint
    def mlp_if_used(tile: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        tokens, expert, count = tile
        return lax.cond(count > 0, mlp, lambda tokens, _: jnp.zeros_like(tokens), tokens, expert)

    tiles = x.at[routes.token].get(mode="fill", fill_value=0), routes.expert, routes.live
    rows = lax.map(mlp_if_used, tiles, batch_size=batch)
    return combine(rows.reshape(-1, x.shape[1]), routes, weights)
