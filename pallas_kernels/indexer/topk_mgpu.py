"""Exact top-k over block scores: one kernel for few rows, where latency counts, and one for many.

Mosaic has no sort, so both take the maximum again and again, the lowest id first among equals.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.indexer.ranking import NO_BLOCK, UNRANKED, Quota
from pallas_kernels.mosaic import PAGE, Ref
from pallas_kernels.spans import Tiles, rows_from_tiles

ROW_SIZES = (64, 256, 1024, 2048, 8192)
"""The numbers of scores that `few_rows` can hold in registers. A row takes the smallest that fits its live length."""
RUN = 32
"""Beyond 1,024 scores, `few_rows` first ranks runs of this many."""
CHUNK = 64
"""The scores of a row that `many_rows` searches at a time."""
LANES = 128


def few_rows(
    scores: jax.Array, tiles: Tiles, shape: tuple[int, int], size: int, quota: Quota, *, interpret: bool
) -> jax.Array:
    """`[tiles, tile_rows, width]` -> `[T, G, top_k]`, where `shape` is `(T, G)` and tiles have `size` tokens.

    Grid: one block for each row and group, which spreads the row's scores over its lanes.
    """
    rows, groups = shape
    offset = jnp.arange(rows)[:, None] - tiles.row
    owns = (offset >= 0) & (offset < tiles.live)
    fields = jnp.arange(len(tiles.row)), offset * groups, (tiles.position + offset) // PAGE + 1
    work = jnp.stack([jnp.where(owns, field, 0).sum(axis=1) for field in fields], axis=1)
    sizes = [n for n in ROW_SIZES if n <= scores.shape[2]]
    out_layout = mosaic.vector_layout(min(quota.top_k & -quota.top_k, 32))

    def kernel(flat_ref: Ref, scores_ref: Ref, work_ref: Ref, out_ref: Ref, runs_smem: Ref) -> None:
        row, group = lax.axis_index("row"), lax.axis_index("group")
        tile, column, visible = (work_ref[row, i] for i in range(3))
        scores_ref, place = scores_ref.at[tile, column + group], mosaic.iota((quota.top_k,), 0, out_layout)
        # A reduction inside a warp takes a third of the time of one across warps, so each holds a copy where it can.
        copied = mosaic.vector_layout(RUN)

        def eligible(keys: jax.Array, ids: jax.Array) -> jax.Array:
            return mosaic.select((ids >= quota.init_blocks) & (ids < visible - quota.local_blocks), keys, UNRANKED)

        def directly(n: int) -> list[jax.Array]:
            layout = copied if n <= 256 else mosaic.vector_layout(LANES)
            ids = mosaic.iota((n,), 0, layout)
            keys = mosaic.load(flat_ref.at[tile, column + group, :n], layout)
            return _best(eligible(keys, ids), ids, quota.ranked)

        def by_runs(n: int) -> list[jax.Array]:
            """The best k blocks lie in the k runs with the best maxima."""
            shape, layout = (n // RUN, RUN), mosaic.row_layout(32, vector=4)
            ids = mosaic.iota(shape, 0, layout) * RUN + mosaic.iota(shape, 1, layout)
            runs_smem[: shape[0]] = eligible(mosaic.load(scores_ref.at[: shape[0]], layout), ids).max(axis=1)
            mosaic.sync_warps()
            runs = _best(mosaic.load(runs_smem.at[: shape[0]], copied), mosaic.iota(shape[:1], 0, copied), quota.ranked)
            ids = jnp.concatenate([run * RUN + mosaic.iota((RUN,), 0, copied) for run in runs])
            keys = jnp.concatenate([mosaic.load(scores_ref.at[run], copied) for run in runs])
            return _best(eligible(keys, ids), ids, quota.ranked)

        def rank(n: int) -> None:
            chosen = directly(n) if n <= 1024 else by_runs(n)
            out = mosaic.select(place < quota.init_blocks, place, visible - quota.top_k + place)
            for i, block in enumerate(chosen):
                out = mosaic.select(place == quota.init_blocks + i, block, out)
            mosaic.store(out_ref.at[row, group], out)

        @pl.when(visible <= quota.top_k)
        def _() -> None:
            mosaic.store(out_ref.at[row, group], mosaic.select(place < visible, place, -1))

        for smaller, n in itertools.pairwise([0, *sizes]):
            pl.when((visible > max(smaller, quota.top_k)) & (visible <= n))(functools.partial(rank, n))

    return mosaic.launch(
        kernel,
        name="msa_top_k_few",
        grid={"row": rows, "group": groups},
        out_type=jax.ShapeDtypeStruct((rows, groups, quota.top_k), jnp.int32),
        scratch={"runs_smem": plgpu.SMEM((ROW_SIZES[-1] // RUN,), jnp.int32)},
        reduces_across_warps=True,
        interpret=interpret,
    )(scores, scores.reshape(*scores.shape[:2], -1, RUN), work)


def many_rows(
    scores: jax.Array, tiles: Tiles, shape: tuple[int, int], size: int, quota: Quota, *, interpret: bool
) -> jax.Array:
    """As `few_rows`, from `[tiles, width, tile_rows]` of any width.

    Grid: one block for 128 rows, a row to a lane. Scores stream by in chunks. A lane keeps its best so far in a sorted
    list of registers, and a chunk is searched only while it holds something better for some lane. Most late chunks
    hold little, so the cost approaches that of reading the scores.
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
        ranks = (first_row < count * groups) & (most > quota.top_k)
        chunks = mosaic.select(ranks, mosaic.div(most - quota.local_blocks + CHUNK - 1, CHUNK), 0)

        def fetch(i: jax.Array | int, slot: jax.Array | int) -> None:
            @pl.when(i < chunks)
            def _() -> None:
                source = scores_ref.at[tile, pl.ds(i * CHUNK, CHUNK), pl.ds(first_row, LANES)]
                plgpu.copy_gmem_to_smem(source, smem.at[slot], ready.at[slot])

        def search(i: jax.Array, best: tuple) -> tuple:
            slot, offsets = mosaic.rem(i, 2), mosaic.iota(chunk_shape, 0, layout)
            plgpu.barrier_wait(ready.at[slot])
            keys = mosaic.load(smem.at[slot], layout)
            plgpu.commit_smem()
            fetch(i + 2, slot)
            ranked = offsets < mosaic.spread(visible - quota.local_blocks - i * CHUNK, chunk_shape, 1, layout)
            if quota.init_blocks:
                ranked &= offsets >= quota.init_blocks - i * CHUNK
            keys = mosaic.select(ranked, keys, UNRANKED)

            def improves(state: tuple) -> jax.Array:
                _, top, (best_keys, _) = state
                return (top > best_keys[-1]).astype(jnp.int32).max() > 0

            def take(state: tuple) -> tuple:
                keys, top, (best_keys, best_ids) = state
                offset = mosaic.select(keys == mosaic.spread(top, chunk_shape, 1, layout), offsets, CHUNK).min(axis=0)
                keys = mosaic.select(offsets == mosaic.spread(offset, chunk_shape, 1, layout), UNRANKED, keys)
                return keys, keys.max(axis=0), _insert_falling(best_keys, best_ids, top, offset + i * CHUNK)

            return lax.while_loop(improves, take, (keys, keys.max(axis=0), best))[2]

        for i in range(min(width // CHUNK, 2)):
            fetch(i, i)
        empty = [mosaic.full((LANES,), UNRANKED, jnp.int32, lane_layout)] * quota.ranked
        chosen: list[jax.Array] = []
        for block in lax.fori_loop(0, chunks, search, (empty, empty))[1]:
            chosen = _insert_rising([*chosen, jnp.full_like(block, NO_BLOCK)], block)
        local = [visible - quota.local_blocks + i for i in range(quota.local_blocks)]
        for place, block in enumerate([*range(quota.init_blocks), *chosen, *local]):
            every_block = mosaic.select(place < visible, place, -1)
            mosaic.store(
                out_ref.at[tile, place, pl.ds(first_row, LANES)],
                mosaic.select(visible > quota.top_k, block, every_block),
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
    tiled = tiled[:, :, : size * groups].swapaxes(1, 2).reshape(num_tiles, size, groups, quota.top_k)
    return rows_from_tiles(tiled, tiles, rows, -1)


def _best(keys: jax.Array, ids: jax.Array, count: int) -> list[jax.Array]:
    """The ids of the `count` largest keys, rising."""

    def take(_: jax.Array, state: tuple[jax.Array, list[jax.Array]]) -> tuple[jax.Array, list[jax.Array]]:
        keys, chosen = state
        # The hardware reduces a warp's integers in one instruction, which Mosaic uses for maxima only.
        best = mosaic.select(keys == keys.max(), -ids, UNRANKED).max()
        return mosaic.select(-ids == best, UNRANKED, keys), _insert_rising(chosen, -best)

    return lax.fori_loop(0, count, take, (keys, [jnp.int32(NO_BLOCK)] * count))[1]


def _insert_rising(ids: list[jax.Array], new: jax.Array) -> list[jax.Array]:
    """Insert into a rising list, whose last entry falls off."""
    inserted = [jnp.minimum(ids[0], new)]
    return inserted + [jnp.maximum(before, jnp.minimum(own, new)) for before, own in itertools.pairwise(ids)]


def _insert_falling(keys: list[jax.Array], ids: list[jax.Array], key: jax.Array, block: jax.Array) -> tuple:
    """Insert into a list of falling keys, behind any equal key: ids arrive rising, so the lower id stays ahead."""
    beats = [key > other for other in keys]

    def shifted(values: list[jax.Array], new: jax.Array) -> list[jax.Array]:
        incoming = [new, *(mosaic.select(moves, value, new) for moves, value in zip(beats[:-1], values, strict=False))]
        return [mosaic.select(moves, a, b) for moves, a, b in zip(beats, incoming, values, strict=True)]

    return shifted(keys, key), shifted(ids, block)
