"""Weights of every format, with their values worked out apart from the kernels."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np

import pallas_kernels as pk
from tests.helpers.paged import BF16, FP8, rounded

FORMATS = ["bf16", "mxfp8", "nvfp4", "mxfp4", "int4", "int4-asymmetric"]


def random_weight(rng, shape, kind):
    """The weight as the kernels take it, and its values."""
    *rows, columns = shape
    if kind == "bf16":
        values = rounded(rng.normal(size=shape) * 3 / np.sqrt(columns), BF16)
        return jnp.asarray(values, BF16), values
    if kind == "mxfp8":
        codes, exponents = rounded(rng.normal(size=shape) * 64, FP8), rng.integers(-12, -7, (*rows, columns // 32))
        weight = pk.Quantized(jnp.asarray(codes, FP8), jnp.asarray(exponents + 127, jnp.uint8))
        return weight, codes * 2.0 ** exponents.repeat(32, axis=-1)
    nibbles = rng.integers(0, 16, shape, np.uint8)
    codes, groups = jnp.asarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4), (*rows, columns // 32)
    if kind == "mxfp4":
        exponents = rng.integers(-8, -3, groups)
        values = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * 2.0 ** exponents.repeat(32, axis=-1)
        return pk.Quantized(codes, jnp.asarray(exponents + 127, jnp.uint8)), values
    if kind != "nvfp4":
        scales = rounded(rng.uniform(-0.015, 0.015, groups), BF16)
        zeros = np.full(groups, 8) if kind == "int4" else rng.integers(0, 16, groups)
        weight = pk.Quantized(codes, jnp.asarray(scales, BF16), zeros=None if kind == "int4" else jnp.uint8(zeros))
        return weight, rounded((nibbles - zeros.repeat(32, axis=-1)) * scales.repeat(32, axis=-1), BF16)
    scales = rounded(rng.uniform(0, 448, (*rows, columns // 16)), FP8)
    row_scales = rng.uniform(1e-4, 3e-4, rows).astype(np.float32)
    values = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * scales.repeat(16, axis=-1)
    return pk.Quantized(codes, jnp.asarray(scales, FP8), jnp.asarray(row_scales)), values * row_scales[..., None]
