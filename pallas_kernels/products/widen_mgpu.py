"""A packed patch of quantized weights, from memory to the bfloat16 registers of a WGMMA."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_kernels import mosaic
from pallas_kernels.mosaic import LANES, WGMMA, Layout, Ref
from pallas_kernels.products.packed import E4M3, PATCH, UINT4, Format, Packed
from pallas_kernels.products.quantized import INT4_ZERO


class Words(NamedTuple):
    codes: jax.Array
    scales: jax.Array
    zeros: jax.Array | None = None


def _scale_boosts(format: Format) -> tuple[int, ...]:
    """Powers of two that the scales are multiplied by.

    They undo as much of the encodings' shortfalls as bfloat16's range allows, since a patch has far fewer scales than
    codes. Where a scale can be any power of two, 2^60 keeps those from 2^-53 to 2^67 exact.
    """
    return (120, 118) if format.scales == E4M3 else (60,)


def unit(format: Format) -> float:
    """What `values` must still be multiplied by. A product does that once, to its sums."""
    return 2.0 ** (format.codes.shortfall + format.scales.shortfall - sum(_scale_boosts(format)))


def load(words_ref: Ref, start: jax.Array | int, format: Format) -> Words:
    """The patch that begins at word `start`. Each lane gets its own codes, and the scales of its two rows."""
    sizes = format.code_words, format.scale_words, format.zero_words
    parts = [words_ref.at[pl.ds(start + sum(sizes[:i]), size)] for i, size in enumerate(sizes) if size]
    return Words(*map(mosaic.load, parts, _layouts(format)))


def values(words: Words, format: Format, *, interpret: bool) -> jax.Array:
    """The `[64, 64]` weights, in `unit`s. A code times its scale is exact in bfloat16, but in INT4, where it rounds."""
    parts = [part for part in words if part is not None]
    if interpret:  # which runs no PTX
        patch = Packed(format, jnp.concatenate(parts)[None, None])
        return (patch.dequantize() / unit(format)).astype(jnp.bfloat16)
    encodings = filter(None, (format.codes, format.scales, format.zeros))
    spread = [encoding.spread(part) for encoding, part in zip(encodings, parts, strict=True)]

    @plgpu.inline_mgpu(
        arg_types=tuple([layout] * len(floats) for layout, floats in zip(_layouts(format), spread, strict=True)),
        return_type=plgpu.ShapeDtypeStruct((PATCH, PATCH), jnp.dtype(jnp.bfloat16), layout=WGMMA),
    )
    def scaled(_: mgpu.LaunchContext, codes: list, scales: list, zeros: list | None = None) -> mgpu.FragmentedArray:
        # Scale register i holds group i's scale for the lane's two rows, and code register 2 c + h is in row h.
        factors = [_boosted(register, _scale_boosts(format)) for register in _in_order(scales)]
        offsets = _in_order(zeros) if zeros else None
        registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape((PATCH, PATCH)), object)
        for i, pair in enumerate(_in_order(codes)):
            group, row = i // 2 * 8 // format.group, i % 2
            if format.codes == UINT4:  # Code and zero point are both subnormals, whose difference is exact.
                offset = offsets[group] if offsets else mgpu.c(INT4_ZERO * 0x10001, pair.type)
                pair = _with_half("sub", pair, offset, half=row)
            product = _with_half("mul", pair, factors[group], half=row)
            registers.flat[i] = mgpu.utils.bitcast(product, ir.VectorType.get((2,), ir.BF16Type.get()))
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

    return scaled(*spread)


def _layouts(format: Format) -> list[Layout]:
    """Of the codes, the scales and, if there are any, the zero points."""
    by_row = [mosaic.quad_layout(vector=size // 32) for size in (format.scale_words, format.zero_words) if size]
    return [mosaic.vector_layout(LANES, vector=4), *by_row]


def _in_order(spread: list[mgpu.FragmentedArray]) -> list[ir.Value]:
    """A lane's 32-bit registers: all that come from its first word, then from its second, and so on."""
    return [
        vector.extract(words, dynamic_position=[], static_position=[i])
        for loaded in zip(*(array.registers.flat for array in spread), strict=True)
        for i in range(ir.VectorType(loaded[0].type).shape[0])
        for words in loaded
    ]


def _boosted(pair: ir.Value, powers: tuple[int, ...]) -> ir.Value:
    for power in powers:
        factor = mgpu.c(((127 + power) << 7) * 0x10001, pair.type)
        pair = mgpu.utils.inline_ptx("mul.rn.bf16x2 $0, $1, $2;", pair, factor, result_types=pair.type)
    return pair


def _with_half(operation: str, pair: ir.Value, operands: ir.Value, half: int) -> ir.Value:
    """Both bfloat16 of `pair` with one of `operands`. It is one instruction, which picks the half as it reads."""
    ptx = f"""{{
        .reg .b16 half<2>; .reg .b32 twice;
        mov.b32 {{half0, half1}}, $2;
        mov.b32 twice, {{half{half}, half{half}}};
        {operation}.rn.bf16x2 $0, $1, twice;
    }}"""
    return mgpu.utils.inline_ptx(ptx, pair, operands, result_types=pair.type)
