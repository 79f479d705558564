"""The linear map that every projection goes through."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike


def random_weight(shape: tuple[int, ...], dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Param:
    """A weight `[..., out, in]` that keeps the scale of its input."""
    return nnx.Param(jax.random.normal(rngs.params(), shape, dtype) * shape[-1] ** -0.5)


class Linear(nnx.Module):
    """`y = x Wᵀ`, with `W` kept `[out, in]` as checkpoints store it."""

    def __init__(self, in_features: int, out_features: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.weight = random_weight((out_features, in_features), dtype, rngs)

    def __call__(self, x: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
        weight = self.weight[...]
        # A GPU multiplies float32 as TF32 unless asked, which keeps only ten bits.
        precision = jax.lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
        return jnp.einsum(
            "...i,oi->...o", x.astype(weight.dtype), weight, precision=precision, preferred_element_type=out_dtype
        )
