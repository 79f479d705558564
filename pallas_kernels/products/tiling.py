"""How a product is cut into CUDA blocks.

With few tokens a product is bound by reading the weights, so what counts is that all multiprocessors have copies in
flight from the first microsecond to the last. With many it is bound by the tensor cores and by L2.

A CUDA block multiplies one tile of tokens by one N tile, a run of the weight's rows. An N tile is made of slices, each
the 64 rows of one WGMMA. The limits here were measured on an H100.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.products.packed import PATCH
from pallas_kernels.products.tasks import Matrix, operand_bytes

LARGE_TILE = 128
LARGEST_TILE = 160
"""Two slices' sums for more tokens would leave no registers for widening."""
_FITTED_SIZES = range(64, LARGEST_TILE + 1, 8)
_NARROW_FOR_TWO = {LARGE_TILE: (64, 80, 96, 112), LARGEST_TILE: (64, 96, 112, 128)}
"""Each lengthens the compiling. Below 64 tokens widening sets the pace, so a smaller one would gain little."""
_TILE_OVERHEAD = 32
"""What a tile costs beyond its tokens, counted in tokens."""
_SHARED_MEMORY = 227 * 1024
_MOST_STAGES = 6
_MOST_GATED = 4
"""Splits of a gated product, and stages of each. That leaves shared memory for the next product to start early in."""
_FEW_OPERANDS = 16
"""A CUDA block with fewer in a row is over before its copies are up to speed, so it takes more rows."""
_SHORTEST_SPLIT = 12
"""In patches. Adding up the splits costs as much as this many do, and more with more tokens."""


@dataclasses.dataclass(frozen=True)
class Tiling:
    size: int
    """Tokens in a tile."""
    slices: int = 1
    """Of 64 weight rows, which share the tokens."""
    consumers: int = 1
    """Warpgroups with that many slices each: one, or two beside a third that brings the copies."""
    repeats: int = 1
    """How many such sets of rows a CUDA block takes in turn."""
    splits: int = 1
    """How many CUDA blocks share the columns."""
    depth: int = 1
    """WGMMAs that a slice has in a step."""
    stages: int = 2
    """Steps in flight."""
    staged: int = 1
    """Slices whose results leave together. With large tiles they take turns, which leaves room for another stage."""
    narrow: tuple[int, ...] = ()
    """Smaller sizes, rising, for an expert's tile that is not full."""

    def __post_init__(self) -> None:
        if self.splits > 1 and (self.repeats > 1 or self.consumers > 1 or self.narrow):
            raise ValueError(f"{self} is split, so it must have one repeat, one consumer and one size")
        if self.consumers > 1 and (self.consumers, self.slices) != (2, 2):
            raise ValueError(f"{self} has several consumers, so it must have two, with two slices each")

    @property
    def rows(self) -> int:
        """Of the weight, in an N tile."""
        return PATCH * self.slices * self.consumers * self.repeats

    @property
    def reads_once(self) -> bool:
        """Whether L2 need not keep the weights. Larger tiles come several to a weight."""
        return self.size < LARGE_TILE


class _Limits(NamedTuple):
    """What suits one size of tile."""

    pair_from: int
    """Two slices share a copy of the tokens but halve the grid, so they need this many slices a multiprocessor."""
    split_room: float
    """The CUDA blocks a multiprocessor that splitting may lead to."""
    repeats: int
    depth: int
    """Each step ends in a wait, so it holds several WGMMAs, unless the tokens leave no room. This is for one slice."""
    paired_depth: int
    gated_depth: int
    resident: int
    """CUDA blocks on a multiprocessor, which hide each other's waits. The largest tiles have registers for only two."""
    short_resident: int
    """The same for CUDA blocks that are soon over."""
    narrow: tuple[int, ...]


# fmt: off
_LIMITS = {
    #           pair_from  split_room  repeats  depth  paired  gated  resident  short  narrow
    8:   _Limits(16,       2.2,        1,       4,     2,      3,     3,        5,     ()),
    16:  _Limits(16,       2.2,        1,       4,     2,      3,     3,        5,     (8,)),
    32:  _Limits(16,       1,          2,       4,     2,      2,     3,        3,     (8, 16)),
    64:  _Limits(16,       1,          4,       4,     1,      1,     3,        3,     (16, 32)),
    128: _Limits(2,        1,          8,       2,     1,      1,     2,        2,     (32, 64, 96)),
    160: _Limits(2,        0,          10,      2,     1,      1,     2,        2,     (32, 64, 96, 128)),
}
# fmt: on


class Shape(NamedTuple):
    """What a tiling must know of the weights. An operand is what one WGMMA takes of a slice: a patch, or two in FP8."""

    rows: tuple[int, ...]
    operands: int
    """In a row."""
    operand_bytes: int
    patches: int = 1
    """In an operand."""

    @staticmethod
    def of(weights: Sequence[Matrix], columns: int) -> "Shape":
        rows, each = tuple(weight.rows for weight in weights), weights[0].operand_columns
        return Shape(rows, columns // each, operand_bytes(weights), each // PATCH)


def tile_size(tokens: int) -> int:
    return min(max(pl.next_power_of_2(tokens), 8), LARGE_TILE)


def expert_tile_size(tokens: int, mean_load: float) -> int:
    """Room for three standard deviations above an even load, so that most experts' weights are read only once."""
    room = min(math.ceil(mean_load + 3 * math.sqrt(mean_load)), tokens)
    return LARGEST_TILE if room > LARGE_TILE else tile_size(room)


def invariant_splits(shape: Shape, multiprocessors: int) -> int:
    """Of a tiling, only its splits change a row's order of summation. These serve any number of tokens.

    They slow a large product down, so there are no more than give one tile of tokens a wave of CUDA blocks.
    """
    return _most_splits(shape, sum(shape.rows) // PATCH, room=multiprocessors)


def for_linear(tokens: int, shape: Shape, multiprocessors: int, splits: int | None = None) -> Tiling:
    """With many tokens, the tile's size is the one that best fills the last wave of CUDA blocks."""
    n_tiles = sum(pl.cdiv(rows, 4 * PATCH) for rows in shape.rows)

    def blocks(size: int) -> int:
        return pl.cdiv(tokens, size) * n_tiles

    size = min(_FITTED_SIZES, key=lambda size: pl.cdiv(blocks(size), multiprocessors) * (size + _TILE_OVERHEAD))
    if tokens > LARGE_TILE and blocks(size) > 0.6 * multiprocessors and splits in (None, 1):
        return _two_consumers(size, (), shape, repeats=1)
    # A tile that overhangs the tokens is slower than a full one, since TMA is slow to fill in zeros.
    tiles = pl.cdiv(tokens, LARGE_TILE)
    size = min(tile_size(tokens), pl.align_to(pl.cdiv(tokens, tiles), 16))
    return choose(shape, size=size, tiles=pl.cdiv(tokens, size), multiprocessors=multiprocessors, splits=splits)


def choose(
    shape: Shape,
    *,
    size: int,
    tiles: int,
    gated: bool = False,
    ragged: bool = False,
    multiprocessors: int,
    splits: int | None = None,
) -> Tiling:
    """For about `tiles` tiles of `size` tokens, which are `ragged` if many are not full.

    A `gated` product needs two slices, one from each half of its weight. `splits` are chosen unless given.
    """
    limits = _limits(size)
    row_patches, operands = math.gcd(*shape.rows) // PATCH, shape.operands
    all_slices = tiles * sum(shape.rows) // PATCH
    if size >= LARGE_TILE and row_patches % 4 == 0 and all_slices >= 8 * multiprocessors and splits in (None, 1):
        waves = all_slices // 4 // multiprocessors
        # With few columns, much of the time goes to the start and to the results, and no other CUDA block hides that.
        repeats = _largest_divisor(row_patches // 4, min(8, waves // 4)) if operands < _FEW_OPERANDS else 1
        return _two_consumers(size, _NARROW_FOR_TWO[size] if ragged else (), shape, repeats)

    if gated:
        slices, most_depth = 2, limits.gated_depth
    elif row_patches % 2 == 0 and all_slices >= limits.pair_from * multiprocessors:
        slices, most_depth = 2, limits.paired_depth
    else:
        slices, most_depth = 1, limits.depth

    splits = splits or min(_splits(size, shape, all_slices // slices, multiprocessors), _MOST_GATED if gated else 8)
    operands, blocks = operands // splits, all_slices // slices * splits
    repeats = 1
    if operands < _FEW_OPERANDS and splits == 1:
        repeats = _largest_divisor(row_patches // slices, min(limits.repeats, blocks // (8 * multiprocessors)))

    tiling = Tiling(
        size,
        slices=slices,
        repeats=repeats,
        splits=splits,
        depth=_largest_divisor(operands, pl.cdiv(most_depth, shape.patches)),
        staged=1 if gated or size >= LARGE_TILE else slices,
        narrow=limits.narrow if ragged and splits == 1 else (),
    )
    most_resident = limits.short_resident if operands * shape.patches < _SHORTEST_SPLIT else limits.resident
    resident = min(pl.cdiv(blocks // repeats, multiprocessors), most_resident)
    steps = operands // tiling.depth * repeats
    most_stages = min(steps, _MOST_GATED if gated and splits > 1 else _MOST_STAGES)
    return dataclasses.replace(tiling, stages=min(_stages_that_fit(tiling, resident, shape.operand_bytes), most_stages))


def _limits(size: int) -> _Limits:
    return next(limits for largest, limits in _LIMITS.items() if size <= largest)


def _splits(size: int, shape: Shape, blocks: int, multiprocessors: int) -> int:
    """For a grid that has `blocks` CUDA blocks without splits."""
    is_long = shape.operands * shape.patches >= 4 * _SHORTEST_SPLIT and shape.operands % 2 == 0
    if size == 8 and is_long and 3 < blocks / multiprocessors < 8:
        return 2  # These CUDA blocks are long and make only a few waves, so halving them shortens the last.
    return _most_splits(shape, blocks, room=_limits(size).split_room * multiprocessors)


def _most_splits(shape: Shape, blocks: int, room: float) -> int:
    for splits in (8, 4, 2):
        each, rest = divmod(shape.operands, splits)
        if not rest and each * shape.patches >= _SHORTEST_SPLIT and blocks * splits <= room:
            return splits
    return 1


def _stages_that_fit(tiling: Tiling, resident: int, operand_bytes: int) -> int:
    """In the shared memory of one of `resident` CUDA blocks, but at least two."""
    tokens_bytes = tiling.size * PATCH * 2
    stage_bytes = tiling.depth * (tiling.slices * operand_bytes + tokens_bytes)
    results_bytes = (tiling.staged if tiling.splits == 1 else 2 * tiling.slices) * tokens_bytes  # Splits' are float32.
    free_bytes = _SHARED_MEMORY // resident - results_bytes - 3 * 1024  # for barriers and alignment
    return max(free_bytes // stage_bytes, 2)


def _two_consumers(size: int, narrow: tuple[int, ...], shape: Shape, repeats: int) -> Tiling:
    """Each CUDA block has a multiprocessor to itself. An expert's steps are twice as long, if three still fit."""
    tokens_bytes = size * PATCH * 2
    room = min((_SHARED_MEMORY - 1024 - 2 * tokens_bytes) // (4 * shape.operand_bytes + tokens_bytes), _MOST_STAGES)
    depth = 2 if narrow and room == _MOST_STAGES and shape.operands % 2 == 0 else 1
    return Tiling(size, slices=2, consumers=2, repeats=repeats, depth=depth, stages=room // depth, narrow=narrow)


def _largest_divisor(n: int, most: int) -> int:
    return max(d for d in range(1, max(most, 1) + 1) if n % d == 0)
