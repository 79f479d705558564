"""The definition of the routed experts, in plain JAX."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.experts.routes import combine, route
from pallas_kernels.precision import product


def swiglu(gate: jax.Array, up: jax.Array, alpha: float = 1.702, limit: float = 7.0) -> jax.Array:
    """M3's clamped activation."""
    gate = jnp.minimum(gate, limit)
    return (jnp.clip(up, -limit, limit) + 1) * gate * jax.nn.sigmoid(alpha * gate)


@functools.partial(jax.jit, static_argnames=("alpha", "limit"))
def expert_mlp(
    x: jax.Array,
    expert_ids: jax.Array,
    weights: jax.Array,
    gate_up: jax.Array,
    down: jax.Array,
    live: jax.Array,
    *,
    alpha: float,
    limit: float,
) -> jax.Array:
    """One tile of one expert's tokens at a time; `lax.ragged_dot` would pass every token through every expert."""
    size = min(max(expert_ids.size // len(down), 8), 256)
    routes = route(expert_ids, live, len(down), size)

    def mlp(tokens: jax.Array, expert: jax.Array) -> jax.Array:
        gate, up = jnp.split(product("td,fd->tf", tokens, gate_up[expert]), 2, axis=-1)
        return product("tf,df->td", swiglu(gate, up, alpha, limit).astype(x.dtype), down[expert]).astype(x.dtype)

    @jax.checkpoint
    def mlp_if_used(tile: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        tokens, expert, count = tile
        return lax.cond(count > 0, mlp, lambda tokens, _: jnp.zeros_like(tokens), tokens, expert)

    rows = lax.map(mlp_if_used, (x.at[routes.token].get(mode="fill", fill_value=0), routes.expert, routes.count))
    return combine(rows.reshape(-1, x.shape[1]), routes, weights)
