"""The routed experts of a mixture-of-experts layer."""

import jax
import jax.numpy as jnp

from pallas_kernels import dispatch
from pallas_kernels.checks import check_array
from pallas_kernels.dispatch import Backend
from pallas_kernels.experts import reference
from pallas_kernels.experts.reference import swiglu

__all__ = ["expert_mlp", "swiglu"]


def expert_mlp(
    x: jax.Array,
    expert_ids: jax.Array,
    weights: jax.Array,
    gate_up: jax.Array,
    down: jax.Array,
    live: jax.Array,
    *,
    alpha: float = 1.702,
    limit: float = 7.0,
    backend: Backend = "auto",
) -> jax.Array:
    """The weighted sum of each token's experts: `[T, hidden]` -> `[T, hidden]`.

    Args:
        expert_ids: `[T, k]`. An id outside `[0, E)` adds nothing.
        weights: `[T, k]`.
        gate_up: `[E, 2 * inner, hidden]`, the gate's rows first.
        down: `[E, hidden, inner]`.
        live: bool `[T]`. Other rows load no expert and give zeros.
    """
    op = "expert_mlp"
    check_array(op, "x", x, ("T", "hidden"))
    check_array(op, "expert_ids", expert_ids, (len(x), "k"), jnp.integer)
    check_array(op, "weights", weights, expert_ids.shape)
    check_array(op, "down", down, ("E", x.shape[1], "inner"))
    check_array(op, "gate_up", gate_up, (down.shape[0], 2 * down.shape[2], x.shape[1]))
    check_array(op, "live", live, x.shape[:1], jnp.bool)
    dispatch.choose(op, "reference", None)
    return reference.expert_mlp(x, expert_ids, weights, gate_up, down, live, alpha=alpha, limit=limit)
