"""The experts' backward pass on Hopper, for frozen weights: the forward pass again, with each weight transposed.

The forward pass keeps each row's gate and value, so no product is repeated. A choice's weight is left out until the
rows are combined. Its own gradient is then the product of two short rows, not of two that are as wide as the model.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.experts import grouped_mgpu
from pallas_kernels.experts.routes_mgpu import Routes
from pallas_kernels.gradients import Frozen
from pallas_kernels.mosaic import Ref
from pallas_kernels.products.quantized import Weight
from pallas_kernels.products.transposed_mgpu import matrix_of


def frozen(*, at_rest: bool, **settings: Any) -> Frozen:
    """For `grouped_mgpu.expert_mlp` with these settings. Gradients are multiplied in bfloat16 in any case."""
    forward = functools.partial(grouped_mgpu.expert_mlp, halves=True, at_rest=at_rest, **settings)
    return Frozen((3, 4, 6), forward, functools.partial(_backward, **settings))


@functools.partial(jax.jit, static_argnames=grouped_mgpu.SETTINGS)
def _backward(
    halves: jax.Array,
    d_out: jax.Array,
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
    **settings: Any,
) -> tuple:
    groups = grouped_mgpu.Groups.of(expert_ids, live, down.shape[0], shared=shared is not None, **settings)
    gate_ups, downs = ([*map(matrix_of, same)] for same in zip((gate_up, down), *filter(None, [shared]), strict=True))
    (d_inner,) = groups.project(d_out, downs, gather=True)
    d_halves, d_row_weights = _through_activation(halves, d_inner, groups, alpha, limit)
    d_x = groups.combine(groups.project(d_halves, gate_ups)[0], weights, live)

    tokens, k = expert_ids.shape
    rows = jnp.stack([groups.routes.row(jnp.arange(tokens), j, groups.tiles) for j in range(k)], axis=-1)
    d_weights = d_row_weights.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return d_x, None, d_weights.reshape(tokens, k).astype(weights.dtype), None, None, None, None


def _swiglu_and_slopes(gate: jax.Array, up: jax.Array, alpha: float, limit: float) -> tuple[jax.Array, ...]:
    """`swiglu`, and its derivatives by `gate` and by `up`. Mosaic cannot lower what `jax.vjp` would make of it."""
    clamped, value = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit) + 1
    sigmoid = jax.nn.sigmoid(alpha * clamped)
    swish = clamped * sigmoid
    by_gate = value * (sigmoid + alpha * swish * (1 - sigmoid))
    return value * swish, jnp.where(gate > limit, 0.0, by_gate), jnp.where(jnp.abs(up) > limit, 0.0, swish)


def _through_activation(
    halves: jax.Array, d_inner: jax.Array, groups: grouped_mgpu.Groups, alpha: float, limit: float
) -> tuple[jax.Array, jax.Array]:
    """The gradient of `halves`, and that of each row's weight.

    It is a kernel because most tiles are unused where a device has only some of the experts, and XLA would not skip
    them. Grid: tiles, runs of their rows, then runs of columns.
    """
    tiles, inner = groups.tiles, d_inner.shape[1]
    height, width = math.gcd(tiles.size, 16), math.gcd(inner, 384)
    layout = mosaic.row_layout(height, height // 2)

    def kernel(halves_ref: Ref, d_inner_ref: Ref, routes: Routes, d_halves_ref: Ref, sums_ref: Ref) -> None:
        tile, first, part = lax.axis_index("tile"), lax.axis_index("run") * height, lax.axis_index("part")
        count = routes.tile(jnp.maximum(tile - tiles.shared, 0), tiles)[1]

        @pl.when((tile < tiles.shared) | (first < count))
        def _() -> None:
            rows = pl.ds(tile * tiles.size + first, height)
            columns = pl.ds(part * width, width), pl.ds(inner + part * width, width)
            refs = *(halves_ref.at[rows, own] for own in columns), d_inner_ref.at[rows, columns[0]]
            gate, up, d_inner = (mosaic.load(ref, layout).astype(jnp.float32) for ref in refs)
            activated, *slopes = _swiglu_and_slopes(gate, up, alpha, limit)
            for own, slope in zip(columns, slopes, strict=True):
                mosaic.store(d_halves_ref.at[rows, own], (slope * d_inner).astype(halves.dtype))
            mosaic.store(sums_ref.at[part, rows], (activated * d_inner).sum(axis=1))

    parts = inner // width
    d_halves, sums = mosaic.launch(
        kernel,
        name="msa_activation_backward",
        grid={"tile": tiles.total, "run": tiles.size // height, "part": parts},
        out_type=[jax.ShapeDtypeStruct(halves.shape, halves.dtype), jax.ShapeDtypeStruct((parts, len(halves)), "f4")],
        interpret=groups.interpret,
    )(halves, d_inner, groups.routes)
    return d_halves, sums.sum(axis=0)
