"""Quantized weights, from shared memory to bfloat16 registers."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import mosaic
from pallas_kernels.mosaic import WGMMA, Ref
from pallas_kernels.quantized import MXFP8_GROUP, NVFP4_GROUP

SLAB = 64
"""The columns of one product."""


def mxfp8(codes_smem: Ref, scales_smem: Ref, first_scale: jax.Array) -> list[jax.Array]:
    """`[64, columns]` as slabs."""

    def group(i: int) -> jax.Array:
        exponent = mosaic.load(scales_smem.at[:, first_scale + i], WGMMA.reduce(1)).astype(jnp.int32)
        codes = mosaic.load(codes_smem, WGMMA)[:, i * MXFP8_GROUP : (i + 1) * MXFP8_GROUP]
        return _scaled(codes.astype(jnp.float32), lax.bitcast_convert_type(exponent << 23, jnp.float32))

    groups = [group(i) for i in range(codes_smem.shape[1] // MXFP8_GROUP)]
    return [jnp.concatenate(groups[i : i + 2], axis=1) for i in range(0, len(groups), 2)]


def nvfp4(codes_smem: Ref, scales_smem: Ref, first_scale: jax.Array) -> list[jax.Array]:
    """`[64, columns]` as slabs, in the order of `nibble_order`: a lane widens both halves of the bytes it loads."""
    codes, width = mosaic.load(codes_smem, WGMMA).astype(jnp.int32), NVFP4_GROUP // 2
    halves: tuple[list[jax.Array], list[jax.Array]] = [], []
    for i in range(codes.shape[1] // width):
        scale = mosaic.load(scales_smem.at[:, first_scale + i], WGMMA.reduce(1)).astype(jnp.float32)
        for half, shift in zip(halves, (28, 24), strict=True):
            # In a float16, the sign goes to the top, and the rest to the exponent's last two bits and the fraction's
            # first. That is the code's value times 2^-14, subnormals included.
            bits = ((codes[:, i * width : (i + 1) * width] << shift) >> 19).astype(jnp.int16) & -0x7200
            half.append(_scaled(lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32), scale * 2.0**14))
    per_slab = SLAB // width
    return [
        jnp.concatenate(half[i : i + per_slab], axis=1) for i in range(0, len(halves[0]), per_slab) for half in halves
    ]


def nibble_order(x: jax.Array) -> jax.Array:
    """Reorder each 128 columns: the even ones, then the odd ones."""
    return x.reshape(len(x), -1, SLAB, 2).swapaxes(2, 3).reshape(x.shape)


def _scaled(values: jax.Array, scale: jax.Array) -> jax.Array:
    """A code times its scale has few enough bits to be exact in bfloat16."""
    return values.astype(jnp.bfloat16) * mosaic.spread(scale.astype(jnp.bfloat16), values.shape, 0)
