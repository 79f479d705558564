"""The definition of a product with a weight, in plain JAX."""

import functools
from collections.abc import Sequence

import jax

from pallas_kernels.gradients import differentiable
from pallas_kernels.precision import product
from pallas_kernels.products import fp8
from pallas_kernels.products.folded import Folded
from pallas_kernels.products.quantized import Weight, widened


def sums(x: jax.Array, weight: Weight, platform: str) -> jax.Array:
    """`x @ weight.T`, in float32. In FP8, its gradient is that of the product without the rounding."""
    if isinstance(weight, Folded):
        return differentiable(fp8.product, _exact_sums, platform=platform)(x, weight)
    return _exact_sums(x, weight, platform)


def _exact_sums(x: jax.Array, weight: Weight, platform: str) -> jax.Array:
    return product("td,fd->tf", x, widened(weight, x.dtype), platform)


@functools.partial(jax.jit, static_argnames="platform")
def linear(x: jax.Array, weight: Weight, *, platform: str) -> jax.Array:
    return sums(x, weight, platform).astype(x.dtype)


def linears(x: jax.Array, weights: Sequence[Weight], *, platform: str) -> list[jax.Array]:
    return [linear(x, weight, platform=platform) for weight in weights]
