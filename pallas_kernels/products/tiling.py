"""How a product is cut into CUDA blocks.

With few tokens a product is bound by reading the weights, so what counts is that all multiprocessors have copies in
flight from the first microsecond to the last. With many it is bound by the tensor cores and by L2.
"""

import dataclasses
import math
from collections.abc import Sequence

from jax.experimental import pallas as pl

from pallas_kernels.products.packed import PATCH

LARGE_TILE = 128
LARGEST_TILE = 160
"""Two slices' sums for more tokens would leave no registers for widening."""
_SHARED_MEMORY = 227 * 1024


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
    """Patches of 64 columns in a step."""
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
        """Of the weight, in one CUDA block's stretch."""
        return PATCH * self.slices * self.consumers * self.repeats


def tile_size(tokens: int) -> int:
    return min(max(pl.next_power_of_2(tokens), 8), LARGE_TILE)


def expert_tile_size(tokens: int, mean_load: float) -> int:
    """Room for three standard deviations above an even load, so that most experts' weights are read only once."""
    room = min(math.ceil(mean_load + 3 * math.sqrt(mean_load)), tokens)
    return LARGEST_TILE if room > LARGE_TILE else tile_size(room)


def choose(
    *,
    size: int,
    tiles: int,
    rows: Sequence[int],
    columns: int,
    patch_bytes: int,
    gated: bool = False,
    ragged: bool = False,
    multiprocessors: int,
) -> Tiling:
    """For about `tiles` tiles of tokens, which are `ragged` if many are not full, and weights of those `rows`."""
    row_patches, patches = math.gcd(*rows) // PATCH, columns // PATCH
    units = tiles * sum(rows) // PATCH  # A unit is one tile times one slice.

    smaller = range(32, size, 32) if size >= LARGE_TILE else (size // 4, size // 2)
    narrow = tuple(n for n in smaller if n >= 8) if ragged else ()
    if size >= LARGE_TILE and row_patches % 4 == 0 and units >= 8 * multiprocessors:
        return _two_consumers(size, narrow, units // 4 // multiprocessors, row_patches // 4, patches, patch_bytes)

    # Two slices share a copy of the tokens, but halve the number of CUDA blocks.
    plenty = units >= (2 if size >= LARGE_TILE else 16) * multiprocessors
    slices = 2 if gated or (plenty and row_patches % 2 == 0) else 1
    blocks = units // slices

    # Adding up the splits costs as much as a dozen patches do, and more with more tokens.
    room = 2.2 * multiprocessors if size <= 16 else multiprocessors if size <= LARGE_TILE else 0
    splits = max(n for n in (1, 2, 4, 8) if n == 1 or (patches % n == 0 and patches >= 12 * n and blocks * n <= room))
    if size == 8 and patches >= 48 and patches % 2 == 0 and 3 < blocks / multiprocessors < 8:
        splits = 2  # These CUDA blocks are long and make only a few waves, so halving them shortens the last.
    patches, blocks = patches // splits, blocks * splits

    # A CUDA block with few columns would be over before its copies were up to speed.
    repeats = 1
    if patches < 16 and size > 16 and splits == 1:
        repeats = _largest_divisor(row_patches // slices, min(size // 16, blocks // (8 * multiprocessors)))

    # Each step ends in a wait, so it holds several patches, unless the tokens leave no room.
    if slices == 1:
        depth = _largest_divisor(patches, 4 if size <= 64 else 2)
    else:
        depth = _largest_divisor(patches, 3 if gated and size <= 16 else 2 if size <= 32 else 1)

    # Three CUDA blocks on a multiprocessor hide each other's waits, or five if they are soon over. The largest tiles
    # have registers for only two.
    most_resident = 2 if size >= LARGE_TILE else 5 if size <= 16 and patches < 12 else 3
    resident = min(pl.cdiv(blocks // repeats, multiprocessors), most_resident)
    stage_bytes = depth * (slices * patch_bytes + size * PATCH * 2)
    staged = 1 if gated or size >= LARGE_TILE else slices
    staging_bytes = staged * size * PATCH * 2
    inbox_bytes = 0 if splits == 1 else max(size, 8 * splits) * slices * PATCH * 4
    free_bytes = _SHARED_MEMORY // resident - staging_bytes - inbox_bytes - 3 * 1024  # for barriers and alignment
    stages = min(max(free_bytes // stage_bytes, 2), patches // depth * repeats, 6)

    narrow = narrow if splits == 1 else ()
    return Tiling(
        size, slices=slices, repeats=repeats, splits=splits, depth=depth, stages=stages, staged=staged, narrow=narrow
    )


def _two_consumers(
    size: int, narrow: tuple[int, ...], waves: int, stretches: int, patches: int, patch_bytes: int
) -> Tiling:
    """For `waves` of work, if each of a tile's `stretches` had a CUDA block. One has a multiprocessor to itself."""
    # With few columns, much of the time goes to the start and to the results, and no other CUDA block hides that.
    repeats = _largest_divisor(stretches, min(8, waves // 4)) if patches < 16 else 1
    tokens_bytes = size * PATCH * 2
    stages = min((_SHARED_MEMORY - 1024 - 2 * tokens_bytes) // (4 * patch_bytes + tokens_bytes), 6)
    return Tiling(size, slices=2, consumers=2, repeats=repeats, stages=stages, narrow=narrow)


def _largest_divisor(n: int, most: int) -> int:
    return max(d for d in range(1, max(most, 1) + 1) if n % d == 0)
