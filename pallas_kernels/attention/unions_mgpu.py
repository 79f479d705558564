"""The blocks that a tile of neighbouring tokens chose between them, and for each block, which tokens chose it."""

import functools
import itertools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import intrinsics, mosaic
from pallas_kernels.cache import in_pool
from pallas_kernels.mosaic import LANES, PAGE, Ref
from pallas_kernels.spans import Tiles

MOST_TOKENS = 32
"""In a tile: one for each bit of a mask."""
PAGE_COST = 2
"""Of bringing a page to a tile. The unit is a visit: the work of one part of a tile on one page."""
WINDOW = 8 * LANES
"""The blocks that are looked through at a time."""
_BY_CHOICE, _BY_BLOCK = mosaic.row_layout(MOST_TOKENS, vector=1), mosaic.vector_layout(LANES)


class Unions(NamedTuple):
    """One list for each tile and group, at `tile * G + group`: as arrays, or inside a kernel as refs."""

    blocks: Any
    """`[lists, longest]`. Entries past a list's length are undefined."""
    masks: Any
    """`[lists, longest]`. Bit `t` says that the tile's token `t` chose the block."""
    lengths: Any
    """`[lists]`."""
    costs: Any
    """`[lists]`: of walking each, in visits."""


class _Scratch(NamedTuple):
    """The first three end in a spare place, for the lanes that have nothing to write."""

    window: Ref
    """A mask for each block of the window."""
    blocks: Ref
    masks: Ref
    sums: Ref


def unite(
    blocks: jax.Array, tiles: Tiles, page_table: jax.Array, num_pages: int, *, size: int, part: int, interpret: bool
) -> Unions:
    """For `blocks` `[T, G, top_k]` in tiles of `size` tokens, which the flash kernel cuts into parts of `part`.

    Grid: tiles and groups. Each choice sets its token's bit in its block's mask. Then each lane counts the masks that
    are not empty among its own, learns how many the lanes before it have, and lists its own after those.
    """
    blocks = jnp.pad(
        blocks, ((0, max(MOST_TOKENS - len(blocks), 0)), (0, 0), (0, -blocks.shape[2] % 4)), constant_values=-1
    )
    (rows, groups, top_k), width = blocks.shape, page_table.shape[1]
    window, longest = (pl.align_to(min(most, width), LANES) for most in (WINDOW, size * top_k))
    runs = [pl.ds(first, LANES) for first in range(0, window, LANES)]

    def choices_of(tile: Tiles, blocks_ref: Ref, table_ref: Ref) -> tuple[jax.Array, jax.Array]:
        """`[MOST_TOKENS, top_k]`: the ids, with -1 for one that reads nothing, and their tokens' bits."""
        first = jnp.minimum(tile.row, rows - MOST_TOKENS)
        ids = mosaic.load(blocks_ref.at[pl.ds(first, MOST_TOKENS), lax.axis_index("group")], _BY_CHOICE)
        token = mosaic.iota(ids.shape, 0, _BY_CHOICE) + (first - tile.row)
        used = (token >= 0) & (token < tile.live) & (ids >= 0) & (ids <= mosaic.div(tile.position + token, PAGE))
        pages = intrinsics.gather(
            table_ref.at[tile.request], mosaic.select(used, ids, 0), _BY_CHOICE, interpret=interpret
        )
        return mosaic.select(used & in_pool(pages, num_pages), ids, -1), 1 << (token & (MOST_TOKENS - 1))

    def cost_of(masks: jax.Array) -> jax.Array:
        visits = [((masks >> first) & (2**part - 1) != 0).astype(jnp.int32) for first in range(0, size, part)]
        return functools.reduce(operator.add, visits, PAGE_COST * (masks != 0).astype(jnp.int32))

    def kernel(blocks_ref: Ref, tiles_ref: Ref, table_ref: Ref, out: Unions, *, smem: _Scratch) -> None:
        index = lax.axis_index("tile")
        tile = Tiles(*(tiles_ref[index, field] for field in range(4)))
        ids, bits = choices_of(tile, blocks_ref, table_ref)
        lane, zeros = mosaic.iota((LANES,), 0, _BY_BLOCK), mosaic.full((LANES,), 0, jnp.int32, _BY_BLOCK)

        def list_window(i: jax.Array, so_far: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            (length, costs), first = so_far, i * window
            for run in runs:
                smem.window[run] = zeros
            intrinsics.sync_warps()
            inside = mosaic.select((ids >= first) & (ids < first + window), ids - first, window)
            intrinsics.scatter_into(smem.window, inside, bits, _BY_CHOICE, "or", interpret=interpret)
            intrinsics.sync_warps()

            masks = [mosaic.load(smem.window.at[run], _BY_BLOCK) for run in runs]
            *before, count = itertools.accumulate(((mask != 0).astype(jnp.int32) for mask in masks), initial=zeros)
            earlier, total = mosaic.sum_of_lanes_before(count, smem.sums, interpret=interpret)
            for run, mask, nth in zip(runs, masks, before, strict=True):
                place = mosaic.select(mask != 0, length + earlier + nth, longest)
                intrinsics.scatter(smem.blocks, place, first + run.start + lane, _BY_BLOCK, interpret=interpret)
                intrinsics.scatter(smem.masks, place, mask, _BY_BLOCK, interpret=interpret)
            return length + total, functools.reduce(operator.add, map(cost_of, masks), costs)

        windows = jnp.where(tile.live > 0, mosaic.div(tile.position + tile.live - 1, PAGE * window) + 1, 0)
        length, costs = lax.fori_loop(0, windows, list_window, (jnp.int32(0), zeros))
        intrinsics.sync_warps()
        own = index * groups + lax.axis_index("group")
        mosaic.store(out.blocks.at[own], mosaic.load(smem.blocks.at[:longest], _BY_BLOCK))
        mosaic.store(out.masks.at[own], mosaic.load(smem.masks.at[:longest], _BY_BLOCK))
        out.lengths[own], out.costs[own] = length, costs.sum()

    lists = len(tiles.row) * groups
    entries, totals = jax.ShapeDtypeStruct((lists, longest), jnp.int32), jax.ShapeDtypeStruct((lists,), jnp.int32)
    with_spares = (plgpu.SMEM((length + 4,), jnp.int32) for length in (window, longest, longest))
    return mosaic.launch(
        kernel,
        name="msa_unions",
        grid={"tile": len(tiles.row), "group": groups},
        out_type=[Unions(entries, entries, totals, totals)],
        scratch={"smem": _Scratch._make([*with_spares, mosaic.LANE_SUMS])},
        reduces_across_warps=True,
        interpret=interpret,
    )(blocks, jnp.stack(tiles, axis=1), page_table)[0]
