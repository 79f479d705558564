"""The definition of a product with a weight, in plain JAX."""

from collections.abc import Sequence

import jax

from pallas_kernels.precision import product
from pallas_kernels.products.quantized import Weight, widened


@jax.jit
def linear(x: jax.Array, weight: Weight) -> jax.Array:
    return product("td,fd->tf", x, widened(weight, x.dtype)).astype(x.dtype)


def linears(x: jax.Array, weights: Sequence[Weight]) -> list[jax.Array]:
    return [linear(x, weight) for weight in weights]
