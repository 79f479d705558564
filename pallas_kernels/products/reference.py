"""The definition of a product with a weight, in plain JAX."""

import functools
from collections.abc import Sequence

import jax

from pallas_kernels.precision import product
from pallas_kernels.products.quantized import Weight, widened


@functools.partial(jax.jit, static_argnames="platform")
def linear(x: jax.Array, weight: Weight, *, platform: str) -> jax.Array:
    return product("td,fd->tf", x, widened(weight, x.dtype), platform).astype(x.dtype)


def linears(x: jax.Array, weights: Sequence[Weight], *, platform: str) -> list[jax.Array]:
    return [linear(x, weight, platform=platform) for weight in weights]
