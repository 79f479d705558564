"""Both sides of a product in FP8, on Hopper: a folded weight's operands, and the tokens in E4M3.

Of 64 columns, a WGMMA takes four runs of four from each lane, where a folded weight gives it one run of 16. A sum does
not mind the order of its terms, so the tokens' columns are put in the weights' order.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import intrinsics, mosaic
from pallas_kernels.cache import FP8
from pallas_kernels.intrinsics import Fragment, Register, compute
from pallas_kernels.mosaic import LANES, Layout, Ref
from pallas_kernels.products import fp8
from pallas_kernels.products.folded import GROUP, FoldedFormat, in_e4m3
from pallas_kernels.products.tasks import Tokens

_LAYOUTS = mosaic.vector_layout(LANES, vector=4), mosaic.vector_layout(LANES)
"""Of an operand's codes, and of its scales."""


def load(words_ref: Ref, start: int, format: FoldedFormat) -> list[jax.Array]:
    """The codes and any scales of the operand that begins at word `start`."""
    bounds = itertools.pairwise(sorted({0, format.code_words, format.words}))
    parts = [words_ref.at[pl.ds(start + first, end - first)] for first, end in bounds]
    return [*map(mosaic.load, parts, _LAYOUTS)]


def values(words: list[jax.Array], format: FoldedFormat, *, interpret: bool) -> jax.Array:
    """The `[64, 128]` weights. The interpreter, which runs no PTX, has both sides' columns in their plain order."""
    if interpret:
        return in_e4m3(jnp.concatenate(words)[None, None], format)
    make: Any = intrinsics.interleaved_registers if format.bits == 8 else _looked_up
    return intrinsics.operand_from_registers(make, [[part] for part in words], _LAYOUTS[: len(words)], FP8)


def _looked_up(codes: list[Fragment], scales: list[Fragment]) -> Iterator[Register]:
    """`prmt` picks four of eight bytes by four nibbles, so a group's eight magnitudes make a table of two registers."""
    tables = _tables(*intrinsics.interleaved_registers(scales))
    groups = [
        [register for word in words for register in _look_up(word, *table)]
        for words, table in zip(itertools.batched(intrinsics.interleaved_registers(codes), 2), tables, strict=True)
    ]
    for upper, lower in itertools.batched(groups, 2):
        yield from itertools.chain(*zip(upper, lower, strict=True))


def _tables(scales: Register) -> Iterator[tuple[Register, Register]]:
    """For each of four scales in E4M3, its products with 0, 0.5, 1 and 1.5, and with 2, 3, 4 and 6.

    Doubling one adds 8 to its bits. Half as much again adds 4, and 1 more if its mantissa is from 1 to 5.
    """
    ptx = """{
        .reg .b32 more;
        add.u32 more, $1, 0x02020202;
        and.b32 more, more, 0x07070707;
        add.u32 more, more, 0x05050505;
        shr.u32 more, more, 3;
        and.b32 more, more, 0x01010101;
        add.u32 $0, $1, more;
    }"""
    nudged = compute(ptx, scales)

    def entries(picks: int, steps: tuple[int, ...]) -> Register:
        added = sum(step << 8 * byte for byte, step in enumerate(steps))
        return compute(f"{{ .reg .b32 x; prmt.b32 x, $1, $2, {picks}; add.u32 $0, x, {added}; }}", scales, nudged)

    for scale in range(4):  # Picking a byte plus 4 gives it nudged, and plus 8 its sign, which is 0.
        yield entries(0x4008 + scale * 0x1111, (0, -8, 0, 4)), entries(0x4040 + scale * 0x1111, (8, 12, 16, 20))


def _look_up(word: Register, low: Register, high: Register) -> Iterator[Register]:
    """Eight codes, as two registers of E4M3."""
    magnitudes = compute("and.b32 $0, $1, 0x77777777;", word)
    later = compute("shr.u32 $0, $1, 16;", magnitudes), compute("shl.b32 $0, $1, 4;", word)
    for picks, signs in (magnitudes, word), later:
        ptx = "{ .reg .b32 x; prmt.b32 x, $1, $2, $3; lop3.b32 $0, $4, 0x80808080, x, 0xEA; }"
        yield compute(ptx, low, high, picks, signs)


def tokens_in_fp8(
    x: jax.Array, needed: Callable[..., jax.Array] | None = None, *arguments: Any, room: int = 0, interpret: bool
) -> Tokens:
    """`[T, in]` in E4M3, with `[T]` scales, or `[room]` if more.

    Grid: runs of up to 8 rows. One is left undefined unless `needed(its first row, *refs of the arguments)`.
    """
    rows = math.gcd(len(x), 8, LANES * GROUP // _tile_width(x.shape[1]))

    def kernel(x_ref: Ref, refs: tuple, out: Tokens) -> None:
        first = lax.axis_index("rows") * rows

        @pl.when(needed is None or needed(first, *refs))
        def _() -> None:
            store(out, first, rounded(x_ref.at[pl.ds(first, rows)], interpret=interpret))

    return mosaic.launch(
        kernel,
        name="msa_tokens_in_fp8",
        grid={"rows": len(x) // rows},
        out_type=[shapes(x.shape, room)],
        reduces_across_warps=True,
        interpret=interpret,
    )(x, arguments)[0]


def shapes(shape: tuple[int, ...], room: int = 0) -> Tokens:
    return Tokens(jax.ShapeDtypeStruct(shape, FP8), jax.ShapeDtypeStruct((max(shape[0], room),), jnp.float32))


def rounded(x_ref: Ref, *, interpret: bool) -> Tokens:
    """A few tokens, in registers. Each lane reads four runs of four columns, which it will write as one."""
    read, written = (_layout(x_ref.shape, runs) for runs in (4, 1))
    x = mosaic.load(x_ref, read).astype(jnp.float32)
    scales = fp8.token_scales(jnp.abs(x).max(axis=1))
    codes = (x * mosaic.broadcast(1 / scales, x.shape, 0, read)).astype(FP8)
    return Tokens(codes if interpret else intrinsics.join_runs(codes, read, written), scales)


def store(out: Tokens, first: jax.Array, tokens: Tokens) -> None:
    rows = pl.ds(first, len(tokens.data))
    mosaic.store(out.data.at[rows], tokens.data)
    if rows.size > 1:
        mosaic.store(out.scales.at[rows], tokens.scales)
    else:  # Mosaic stores a single value only as a scalar.
        out.scales[first] = tokens.scales.max()


def _tile_width(columns: int) -> int:
    return math.gcd(columns, LANES * GROUP)


def _layout(shape: tuple[int, ...], runs: int) -> Layout:
    """Four lanes share 64 columns of a row, of which each has 16, in so many `runs`. Spare lanes hold copies."""
    rows, width = shape[0], _tile_width(shape[1])
    warp_width = min(width, 32 * GROUP)
    warp_rows = min(rows, 32 * GROUP // warp_width)
    lanes, warps = warp_rows * warp_width // GROUP, rows * width // (warp_rows * warp_width)
    tiles = (rows, width), (warp_rows, warp_width), (64,), (64 // runs,), (GROUP // runs,)
    return intrinsics.tiled_layout(
        tiles, (-7, -6, plgpu.Replicated(4 // warps)), (plgpu.Replicated(32 // lanes), -5, -4, -2)
    )
