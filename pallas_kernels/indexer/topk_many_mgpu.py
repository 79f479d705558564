"""Exact top-k for many rows. Mosaic has no sort, so it takes the maximum again and again, the lowest id first."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.indexer.ranking import NO_BLOCK, UNRANKED, Quota
from pallas_kernels.mosaic import LANES, PAGE, Ref
from pallas_kernels.spans import Tiles, places_in_tiles

CHUNK = 64
"""The scores of a row that are searched at a time."""


class _Best(NamedTuple):
    """Each lane's best blocks so far, a register each, by falling key."""

    keys: list[jax.Array]
    ids: list[jax.Array]


class _Search(NamedTuple):
    left: jax.Array
    """`[CHUNK, LANES]`: a chunk's keys, less those that have been taken."""
    top: jax.Array
    """Each lane's largest of those."""
    best: _Best


def top_k(
    scores: jax.Array, tiles: Tiles, shape: tuple[int, int], size: int, quota: Quota, *, interpret: bool
) -> jax.Array:
    """`[tiles, width, tile_rows]` -> `[T, G, top_k]`, where `shape` is `(T, G)` and tiles have `size` tokens.

    Grid: one CUDA block for 128 rows, a row to a lane. Scores stream by in chunks. A lane keeps its best so far in a
    sorted list of registers, and a chunk is searched only while it holds something better for some lane. Most late
    chunks hold little, so the cost approaches that of reading the scores.
    """
    rows, groups = shape
    num_tiles, width, tile_rows = scores.shape
    layout = mosaic.column_layout()
    lane_layout, chunk_shape = layout.reduce(0), (CHUNK, LANES)

    def kernel(scores_ref: Ref, position_ref: Ref, count_ref: Ref, out_ref: Ref, smem: Ref, ready: Ref) -> None:
        tile, first_row = lax.axis_index("tile"), lax.axis_index("part") * LANES
        position, count = position_ref[tile], count_ref[tile]
        token = mosaic.div(first_row + mosaic.iota((LANES,), 0, lane_layout), groups)
        visible = mosaic.select(token < count, mosaic.div(position + token, PAGE) + 1, 0)
        most = mosaic.div(position + count - 1, PAGE) + 1
        ranks = (first_row < count * groups) & quota.must_choose(most)
        chunks = mosaic.select(ranks, mosaic.div(quota.first_local(most) + CHUNK - 1, CHUNK), 0)

        def fetch(i: jax.Array | int, slot: jax.Array | int) -> None:
            @pl.when(i < chunks)
            def _() -> None:
                source = scores_ref.at[tile, pl.ds(i * CHUNK, CHUNK), pl.ds(first_row, LANES)]
                plgpu.copy_gmem_to_smem(source, smem.at[slot], ready.at[slot])

        def search(i: jax.Array, best: _Best) -> _Best:
            slot, offsets = mosaic.rem(i, 2), mosaic.iota(chunk_shape, 0, layout)
            plgpu.barrier_wait(ready.at[slot])
            keys = mosaic.load(smem.at[slot], layout)
            plgpu.commit_smem()
            fetch(i + 2, slot)
            ranked = offsets < mosaic.broadcast(quota.first_local(visible) - i * CHUNK, chunk_shape, 1, layout)
            if quota.init_blocks:
                ranked &= offsets >= quota.init_blocks - i * CHUNK
            keys = mosaic.select(ranked, keys, UNRANKED)
            return _take_better(best, keys, offsets, i, layout)

        for i in range(min(width // CHUNK, 2)):
            fetch(i, i)
        empty = [mosaic.full((LANES,), UNRANKED, jnp.int32, lane_layout)] * quota.ranked
        best = lax.fori_loop(0, chunks, search, _Best(empty, empty))
        chosen: list[jax.Array] = []
        for block in best.ids:
            chosen = _insert_rising([*chosen, jnp.full_like(block, NO_BLOCK)], block)
        local = [quota.first_local(visible) + i for i in range(quota.local_blocks)]
        for place, block in enumerate([*range(quota.init_blocks), *chosen, *local]):
            every_block = mosaic.select(place < visible, place, -1)
            mosaic.store(
                out_ref.at[tile, place, pl.ds(first_row, LANES)],
                mosaic.select(quota.must_choose(visible), block, every_block),
            )

    tiled = mosaic.launch(
        kernel,
        name="msa_top_k_many",
        grid={"tile": num_tiles, "part": tile_rows // LANES},
        out_type=jax.ShapeDtypeStruct((num_tiles, quota.top_k, tile_rows), jnp.int32),
        scratch={"smem": plgpu.SMEM((2, *chunk_shape), jnp.int32), "ready": plgpu.Barrier(num_barriers=2)},
        reduces_across_warps=True,
        interpret=interpret,
    )(scores, tiles.position, tiles.live)
    tile, token = (x[:, None, None] for x in places_in_tiles(tiles, rows))
    at = (tile * quota.top_k + jnp.arange(quota.top_k)) * tile_rows + token * groups + jnp.arange(groups)[:, None]
    return jnp.where(tile >= 0, tiled.ravel().take(at, mode="clip"), -1)


def _take_better(best: _Best, keys: jax.Array, offsets: jax.Array, chunk: jax.Array, layout: mosaic.Layout) -> _Best:
    """Move each lane's largest key of a chunk into its list, for as long as that improves the list of some lane."""

    def improves(search: _Search) -> jax.Array:
        return (search.top > search.best.keys[-1]).astype(jnp.int32).max() > 0

    def take(search: _Search) -> _Search:
        is_top = search.left == mosaic.broadcast(search.top, keys.shape, 1, layout)
        offset = mosaic.select(is_top, offsets, CHUNK).min(axis=0)
        left = mosaic.select(offsets == mosaic.broadcast(offset, keys.shape, 1, layout), UNRANKED, search.left)
        return _Search(left, left.max(axis=0), _insert_falling(search.best, search.top, offset + chunk * CHUNK))

    return lax.while_loop(improves, take, _Search(keys, keys.max(axis=0), best)).best


def _insert_falling(best: _Best, key: jax.Array, block: jax.Array) -> _Best:
    """Insert into a list of falling keys, behind any equal key: ids arrive rising, so the lower id stays ahead."""
    beats = [key > other for other in best.keys]

    def shifted(values: list[jax.Array], new: jax.Array) -> list[jax.Array]:
        incoming = [new, *(mosaic.select(moves, value, new) for moves, value in zip(beats[:-1], values, strict=False))]
        return [mosaic.select(moves, a, b) for moves, a, b in zip(beats, incoming, values, strict=True)]

    return _Best(shifted(best.keys, key), shifted(best.ids, block))


def _insert_rising(ids: list[jax.Array], new: jax.Array) -> list[jax.Array]:
    """Insert into a rising list, whose last entry falls off."""
    inserted = [jnp.minimum(ids[0], new)]
    return inserted + [jnp.maximum(before, jnp.minimum(own, new)) for before, own in itertools.pairwise(ids)]
