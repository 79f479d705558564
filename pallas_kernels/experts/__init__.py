"""The routed experts of a mixture-of-experts layer."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels import dispatch
from pallas_kernels.checks import check_array
from pallas_kernels.dispatch import Backend
from pallas_kernels.experts import grouped_mgpu, reference
from pallas_kernels.experts.reference import swiglu
from pallas_kernels.gradients import differentiable
from pallas_kernels.quantized import MXFP8_GROUP, NVFP4_GROUP, Quantized, Weight

__all__ = ["expert_mlp", "linear", "swiglu"]


def expert_mlp(
    x: jax.Array,
    expert_ids: jax.Array,
    weights: jax.Array,
    gate_up: Weight,
    down: Weight,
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
    _check_weight(op, "down", down, ("E", x.shape[1], "inner"))
    _check_weight(op, "gate_up", gate_up, (down.shape[0], 2 * down.shape[2], x.shape[1]))
    check_array(op, "live", live, x.shape[:1], jnp.bool)
    arguments = x, expert_ids, weights, gate_up, down, live
    backend = dispatch.choose(op, backend, grouped_mgpu.objection(x, gate_up, down))
    if backend == "reference":
        return reference.expert_mlp(*arguments, alpha=alpha, limit=limit)
    kernel = functools.partial(grouped_mgpu.expert_mlp, interpret=backend == "interpret")
    return differentiable(kernel, reference.expert_mlp, alpha=alpha, limit=limit)(*arguments)


def linear(x: jax.Array, weight: Weight, *, backend: Backend = "auto") -> jax.Array:
    """`x @ weight.T`: `[T, in]` and `[out, in]` -> `[T, out]`. A `Quantized` weight is widened inside the kernel."""
    op = "linear"
    check_array(op, "x", x, ("T", "in"))
    _check_weight(op, "weight", weight, ("out", x.shape[1]))
    backend = dispatch.choose(op, backend, grouped_mgpu.objection(x, weight))
    if backend == "reference":
        return reference.linear(x, weight)
    kernel = functools.partial(grouped_mgpu.linear, interpret=backend == "interpret")
    return differentiable(kernel, reference.linear)(x, weight)


def _check_weight(op: str, name: str, weight: Weight, shape: tuple[int | str, ...]) -> None:
    if not isinstance(weight, Quantized):
        return check_array(op, name, weight, shape)
    check_array(op, name, jax.ShapeDtypeStruct(weight.shape, jnp.float32), shape)
    group, kind = (NVFP4_GROUP, jnp.float8_e4m3fn) if weight.nvfp4 else (MXFP8_GROUP, jnp.uint8)
    *rows, columns = weight.shape
    check_array(op, f"{name}.codes", weight.codes, weight.codes.shape, jnp.uint8 if weight.nvfp4 else jnp.floating)
    if columns % group:
        raise ValueError(f"{op}: {name} has {columns} columns; its format needs a multiple of {group}")
    check_array(op, f"{name}.scales", weight.scales, (*rows, columns // group), kind)
    if weight.row_scales is not None:
        check_array(op, f"{name}.row_scales", weight.row_scales, tuple(rows), jnp.float32)
