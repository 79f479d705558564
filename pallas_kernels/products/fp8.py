"""The definition of a product in FP8. Each token is rounded to E4M3 under one scale, which multiplies its sums."""

import jax
import jax.numpy as jnp

from pallas_kernels import precision
from pallas_kernels.cache import FP8, FP8_MAX, round_to
from pallas_kernels.products.folded import SMALLEST_SCALE, Folded, in_e4m3


def product(x: jax.Array, weight: Folded, platform: str) -> jax.Array:
    """`x @ weight.T`, in float32."""
    x = x.astype(jnp.float32)
    scales = token_scales(jnp.abs(x).max(axis=-1))[:, None]
    codes = round_to(x * (1 / scales), FP8), in_e4m3(weight.words, weight.format)
    return precision.product("td,fd->tf", *codes, platform) * scales * weight.row_scales


def token_scales(largest: jax.Array) -> jax.Array:
    """From each token's largest magnitude, which becomes E4M3's largest."""
    return jnp.maximum(largest * (1 / FP8_MAX), SMALLEST_SCALE)
