"""A packed patch of quantized weights, from memory to the registers of a WGMMA."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import intrinsics, mosaic
from pallas_kernels.cache import BF16
from pallas_kernels.intrinsics import Fragment, Register
from pallas_kernels.mosaic import LANES, WGMMA, Layout, Ref
from pallas_kernels.products.packed import E4M3, UINT4, Format, Packed
from pallas_kernels.products.quantized import INT4_ZERO


class Words(NamedTuple):
    codes: jax.Array
    scales: jax.Array
    zeros: jax.Array | None = None


def scale_boosts(format: Format) -> tuple[int, ...]:
    """Powers of two that the scales are multiplied by.

    They undo as much of the encodings' shortfalls as bfloat16's range allows, since a patch has far fewer scales than
    codes. Where a scale can be any power of two, 2^60 keeps those from 2^-53 to 2^67 exact.
    """
    return (120, 118) if format.scales == E4M3 else (60,)


def unit(format: Format) -> float:
    """What `values` must still be multiplied by. A product does that once, to its sums."""
    return 2.0 ** (format.codes.shortfall + format.scales.shortfall - sum(scale_boosts(format)))


def load(words_ref: Ref, start: jax.Array | int, format: Format, layouts: Sequence[Layout] = ()) -> Words:
    """The patch that begins at word `start`. By default each lane gets its own codes, and its two rows' scales."""
    sizes = format.code_words, format.scale_words, format.zero_words
    parts = [words_ref.at[pl.ds(start + sum(sizes[:i]), size)] for i, size in enumerate(sizes) if size]
    return Words(*map(mosaic.load, parts, layouts or _layouts(format)))


def values(words: Words, format: Format, layout: Layout = WGMMA, *, interpret: bool) -> jax.Array:
    """The `[64, 64]` weights, in `unit`s. A code times its scale is exact in bfloat16, but in INT4, where it rounds."""
    if interpret:  # which runs no PTX
        patch = Packed(format, jnp.concatenate(jax.tree.leaves(words))[None, None])
        return (patch.dequantize() / unit(format)).astype(BF16)

    def registers(codes: list[Fragment], *by_group: list[Fragment]) -> Iterator[Register]:
        scales, *zeros = map(intrinsics.interleaved_registers, by_group)
        return scaled(intrinsics.interleaved_registers(codes), boosted(scales, format), *zeros, format=format)

    return intrinsics.operand_from_registers(registers, spread(words, format), _layouts(format), BF16, layout)


def spread(words: Words, format: Format) -> list[list[jax.Array]]:
    """The bfloat16 bit patterns in the codes, the scales and any zero points."""
    encodings = format.codes, format.scales, format.zeros
    pairs = zip(encodings, words, strict=True)
    return [encoding.spread(part) for encoding, part in pairs if encoding and part is not None]


def boosted(scales: Sequence[Register], format: Format) -> list[Register]:
    return [functools.reduce(times, map(_power_of_two, scale_boosts(format)), register) for register in scales]


def scaled(
    codes: Sequence[Register], scales: Sequence[Register], zeros: Sequence[Register] = (), *, format: Format
) -> Iterator[Register]:
    """Each of `scales` is for an equal run of `codes`. Its half `h` is for row `h`, as is code `2 c + h`."""
    for i, pair in enumerate(codes):
        group, row = i * len(scales) // len(codes), i % 2
        if format.codes == UINT4:  # Code and zero point are both subnormals, whose difference is exact.
            pair = _with_half("sub", pair, zeros[group] if zeros else _twice(INT4_ZERO), half=row)
        yield _with_half("mul", pair, scales[group], half=row)


def _layouts(format: Format) -> list[Layout]:
    """Of the codes, the scales and, if there are any, the zero points."""
    by_row = [mosaic.quad_layout(vector=size // 32) for size in (format.scale_words, format.zero_words) if size]
    return [mosaic.vector_layout(LANES, vector=4), *by_row]


def _twice(bits: int) -> Register:
    """A register with these 16 bits in both halves."""
    return intrinsics.constant(bits * 0x10001)


def _power_of_two(exponent: int) -> Register:
    return _twice((127 + exponent) << 7)


def times(a: Register, b: Register) -> Register:
    return intrinsics.compute("mul.rn.bf16x2 $0, $1, $2;", a, b)


def _with_half(operation: str, pair: Register, operands: Register, half: int) -> Register:
    """Both bfloat16 of `pair` with one of `operands`. It is one instruction, which picks the half as it reads."""
    ptx = f"""{{
        .reg .b16 half<2>; .reg .b32 twice;
        mov.b32 {{half0, half1}}, $2;
        mov.b32 twice, {{half{half}, half{half}}};
        {operation}.rn.bf16x2 $0, $1, twice;
    }}"""
    return intrinsics.compute(ptx, pair, operands)
