"""What a weight says of itself, so that placing, quantizing and saving need not know it by its name."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from msa_jax.config import ModelConfig
from msa_jax.parallel.mesh import Mesh
from msa_jax.parallel.placement import Axes, placement


def random_weight(
    shape: tuple[int, ...], dtype: DTypeLike, rngs: nnx.Rngs, *, axes: Axes = (), quantizable: bool = False
) -> nnx.Param:
    """A weight `[..., out, in]` that keeps the scale of its input. If `quantizable`, a loader may make it quantized."""
    values = jax.random.normal(rngs.params(), shape, dtype) * shape[-1] ** -0.5
    return nnx.Param(values, axes=axes, quantizable=quantizable)


def axes_of(weight: nnx.Variable) -> Axes:
    return weight.get_metadata().get("axes", ())


class WeightSpec(NamedTuple):
    """One parameter, whole and unquantized, without its values."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    axes: Axes = ()
    quantizable: bool = False

    @classmethod
    def of(cls, name: str, weight: nnx.Variable) -> "WeightSpec":
        """`weight` holds a plain array, or only its shape and dtype."""
        value, quantizable = weight.get_value(), weight.get_metadata().get("quantizable", False)
        return cls(name, value.shape, value.dtype, axes_of(weight), quantizable)

    @property
    def is_experts(self) -> bool:
        return "experts" in self.axes


def with_copies_tied(weight: nnx.Variable, config: ModelConfig, mesh: Mesh) -> nnx.Variable:
    """`weight`, of which every copy of a row gets the gradient of all copies, so that training keeps them equal."""
    where, value = placement(axes_of(weight), config, mesh), weight.get_value()
    if where.order is None or where.order.max() + 1 == len(where.order) or not isinstance(value, jax.Array):
        return weight
    order = where.order

    def backward(_: None, gradient: jax.Array) -> tuple[jax.Array]:
        rows = jnp.moveaxis(gradient, where.axis, 0).astype(jnp.float32)
        summed = jax.ops.segment_sum(rows, order, int(order.max()) + 1)[order]
        summed = jnp.moveaxis(summed, 0, where.axis).astype(gradient.dtype)
        return (jax.lax.with_sharding_constraint(summed, where.sharding(mesh, summed.ndim)),)

    tied: Any = jax.custom_vjp(lambda x: x)
    tied.defvjp(lambda x: (x, None), backward)
    return jax.tree.map(tied, weight)
