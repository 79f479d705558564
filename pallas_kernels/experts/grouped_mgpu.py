"""The experts on Hopper: a route map, two grouped products, combine."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from pallas_kernels.experts.groups_mgpu import Groups
from pallas_kernels.experts.reference import swiglu
from pallas_kernels.mosaic import LANES
from pallas_kernels.products import product_mgpu as product
from pallas_kernels.products.folded import Folded
from pallas_kernels.products.quantized import Quantized, Weight
from pallas_kernels.products.tasks import Matrix, Tokens


def unsupported(x: jax.Array, gate_up: Weight, down: Weight) -> str | None:
    if x.shape[1] % LANES:
        return f"hidden is {x.shape[1]}, and the kernel needs a multiple of {LANES}"
    return product.unsupported(x, [gate_up, down])


def can_join(routed: Sequence[Weight], shared: Sequence[Weight]) -> bool:
    """Whether the shared expert can be one more group of the routed experts' products."""

    def kind(weight: Weight) -> tuple:
        stored = "quantized" if isinstance(weight, Quantized) else weight.dtype
        return weight.shape[-2:], stored, isinstance(weight, Folded)

    return [*map(kind, routed)] == [*map(kind, shared)]


SETTINGS = "total_experts", "alpha", "limit", "multiprocessors", "interpret", "invariant"


@functools.partial(jax.jit, static_argnames=(*SETTINGS, "halves", "at_rest"))
def expert_mlp(
    x: jax.Array | Tokens,
    expert_ids: jax.Array,
    weights: jax.Array,
    gate_up: Weight,
    down: Weight,
    live: jax.Array,
    shared: tuple[Weight, Weight] | None,
    *,
    alpha: float,
    limit: float,
    halves: bool = False,
    **settings: Any,
) -> Any:
    """With `halves` it gives a pair, whose second is what the backward pass needs: each row's gate and value."""
    groups = Groups.of(expert_ids, live, down.shape[0], shared=shared is not None, **settings)
    gate_ups, downs = ([*map(Matrix.of, same)] for same in zip((gate_up, down), *filter(None, [shared]), strict=True))
    activation = functools.partial(swiglu, alpha=alpha, limit=limit)
    inner, *kept = groups.project(x, gate_ups, activation, gather=True, halves=halves)
    out = groups.combine(groups.project(inner, downs)[0], weights, live)
    return (out, *kept) if halves else out
