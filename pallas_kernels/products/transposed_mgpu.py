"""A packed weight as the left operand of `Wᵀ g`, which is the gradient of a product's input. No copy of it is made.

A patch is 4 × 4 blocks of 16 × 16. In the forward product a warp widens a row of those blocks. Here it loads a column
of them, widens them in the same way, and turns each round with `movmatrix`.

Row scales now run along the sum, so they cannot wait for its end. They are copied with each patch, and join its scales.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import intrinsics, mosaic
from pallas_kernels.intrinsics import Fragment, Register
from pallas_kernels.mosaic import Layout, Ref
from pallas_kernels.products import widen_mgpu as widen
from pallas_kernels.products.packed import PATCH, Format, pack
from pallas_kernels.products.quantized import Quantized, Weight
from pallas_kernels.products.tasks import ROW_SCALE_WORDS, Matrix


class Words(NamedTuple):
    patch: widen.Words
    row_scales: jax.Array


def matrix_of(weight: Weight) -> Matrix:
    """The transpose of `weight`. If that is quantized, its row scales are words, ordered as a patch's scales are."""
    weight = pack(weight) if isinstance(weight, Quantized) else weight  # Gradients are never multiplied in FP8.
    matrix = dataclasses.replace(Matrix.of(weight), rows=weight.shape[-1], transposed=True)
    if matrix.format is None:
        return matrix
    experts, patches, _ = matrix.data.shape
    scales = jnp.ones((experts, patches * PATCH)) if matrix.row_scales is None else matrix.row_scales
    pairs = scales.astype(jnp.bfloat16).reshape(experts, patches * 4, 2, 8).swapaxes(2, 3)
    return dataclasses.replace(matrix, row_scales=lax.bitcast_convert_type(pairs, jnp.uint32).reshape(experts, -1))


def fetch(
    weight: Matrix, expert: jax.Array | int, columns: Sequence[jax.Array], row: jax.Array, slot: Ref, copy: Callable
) -> None:
    """Start copying the stored patches at `row` and `columns`, one to each buffer of `slot`."""
    if weight.format is None:
        for s, column in enumerate(columns):
            copy(weight.data.at[expert, pl.ds(row * PATCH, PATCH), pl.ds(column * PATCH, PATCH)], slot.at[s])
        return
    words, in_bounds = weight.format.words, plgpu.OOBFillMode.PROMISE_IN_BOUNDS
    for s, column in enumerate(columns):
        copy(weight.data.at[expert, row, pl.ds(column * words, words)], slot.at[s, pl.ds(0, words)], oob_mode=in_bounds)
    row_scales = weight.row_scales.at[expert, pl.ds(row * ROW_SCALE_WORDS, ROW_SCALE_WORDS)]
    copy(row_scales, slot.at[0, pl.ds(words, ROW_SCALE_WORDS)], oob_mode=in_bounds)


def load(buffer: Ref, first_buffer: Ref, format: Format) -> Words:
    """What `fetch` brought to `buffer`. Each warp gets its own 16 columns, of all 64 rows."""
    *layouts, by_row = _layouts(format)
    row_scales = mosaic.load(first_buffer.at[pl.ds(format.words, ROW_SCALE_WORDS)], by_row)
    return Words(widen.load(buffer, 0, format, layouts), row_scales)


def values(words: Words, format: Format, *, interpret: bool) -> jax.Array:
    """The transposed patch times its row scales, in `widen.unit`s."""
    if interpret:  # which runs no PTX
        row_scales = lax.bitcast_convert_type(words.row_scales, jnp.bfloat16).reshape(4, 8, 2).swapaxes(1, 2)
        return (widen.values(words.patch, format, interpret=True) * row_scales.reshape(PATCH, 1)).T

    def registers(codes: list[Fragment], *others: list[Fragment]) -> Iterator[Register]:
        scales, *zeros, row_scales = (_own_group(floats, format) for floats in others)
        scales = list(map(widen.times, widen.boosted(scales, format), row_scales))
        scaled = list(widen.scaled(intrinsics.interleaved_registers(codes), scales, *zeros, format=format))
        for block in range(4):
            for quarter in (0, 2, 1, 3):  # Those off the block's diagonal change places.
                yield intrinsics.compute(_TRANSPOSE_8_BY_8, scaled[4 * block + quarter])

    spread = [*widen.spread(words.patch, format), [words.row_scales]]
    return intrinsics.operand_from_registers(registers, spread, _layouts(format), jnp.bfloat16)


_TRANSPOSE_8_BY_8 = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"


def _own_group(floats: list[Fragment], format: Format) -> list[Register]:
    """For each of the four blocks, the scales of this warp's group of columns. A word may hold those of two groups."""
    registers = intrinsics.interleaved_registers(floats)
    if len(floats) == 1:
        return registers
    lanes_in_group = 32 * format.group // 16
    ptx = f"""{{
        .reg .b32 lane; .reg .pred second;
        mov.u32 lane, %tid.x;
        and.b32 lane, lane, {lanes_in_group};
        setp.ne.u32 second, lane, 0;
        selp.b32 $0, $2, $1, second;
    }}"""
    return [intrinsics.compute(ptx, *pair) for pair in zip(registers[::2], registers[1::2], strict=True)]


def _layouts(format: Format) -> list[Layout]:
    """Of the codes, the scales, any zero points, and the row scales. `packed.py` gives the order of their words."""
    if format.codes.bits == 4:
        codes = intrinsics.tiled_layout(((512,), (128,), (4,), (1,)), (-2,), (-3,))
    else:
        codes = intrinsics.tiled_layout(((1024,), (512,), (128,), (4,), (2,)), (-5, -2), (-3,))

    def by_row(words: int) -> Layout:
        each = words // 32
        warps = (-2, plgpu.Replicated(2)) if each == 2 else (plgpu.Replicated(4),)
        return intrinsics.tiled_layout(((words,), (8 * each,), (each,), (1,)), warps, (-3, plgpu.Replicated(4)))

    return [codes, *(by_row(words) for words in (format.scale_words, format.zero_words, ROW_SCALE_WORDS) if words)]
