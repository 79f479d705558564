"""Exact top-k for few rows, where latency counts: a descent through a tree of maxima.

A node of the tree holds the maximum of four below it, and the leaves are the scores. The best k leaves lie under the
best k nodes of every level, so each level has only 4k candidates. Those are ranked all at once, by counting how many
others beat each. Among equals the lower node wins, and with it the lower block.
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
from pallas_kernels.mosaic import LANES, PAGE, Ref
from pallas_kernels.spans import Tiles

FAN = 4
CHUNK = FAN * LANES
"""The nodes that yield one parent for each lane. Every level is given a whole number of chunks."""
ROW_SIZES = (512, 1024, 2048, 4096, 8192)
"""A row reads the smallest number of scores that covers its live length."""


def top_k(
    scores: jax.Array, tiles: Tiles, shape: tuple[int, int], size: int, quota: Quota, *, interpret: bool
) -> jax.Array:
    """`[tiles, tile_rows, width]` -> `[T, G, top_k]`, where `shape` is `(T, G)` and tiles have `size` tokens.

    Grid: one block for each row and group. The tree lies in shared memory, the leaves first.
    """
    (rows, groups), width = shape, scores.shape[2]
    offset = jnp.arange(rows)[:, None] - tiles.row
    owns = (offset >= 0) & (offset < tiles.live)
    fields = jnp.arange(len(tiles.row)), offset * groups, (tiles.position + offset) // PAGE + 1
    work = jnp.stack([jnp.where(owns, field, 0).sum(axis=1) for field in fields], axis=1)
    kept, starts = pl.align_to(quota.ranked, 8), [0]
    for level in itertools.count():
        starts.append(starts[-1] + pl.align_to(width // FAN**level, CHUNK))
        if width <= FAN ** (level + 1) * kept:
            break

    def kernel(scores_ref: Ref, work_ref: Ref, out_ref: Ref, tree: Ref, keys_smem: Ref, ranks_smem: Ref) -> None:
        row, group = lax.axis_index("row"), lax.axis_index("group")
        tile, column, visible = (work_ref[row, i] for i in range(3))
        end, runs = visible - quota.local_blocks, mosaic.vector_layout(LANES, FAN)
        place = mosaic.iota((quota.top_k,), 0, mosaic.vector_layout(min(quota.top_k & -quota.top_k, 32)))

        def start(level: jax.Array) -> jax.Array:
            return functools.reduce(jnp.maximum, (jnp.where(level >= i, first, 0) for i, first in enumerate(starts)))

        def count(level: jax.Array) -> jax.Array:
            return ((end - 1) >> (2 * level)) + 1

        def read_leaves(n: int) -> None:
            blocks, keys = mosaic.iota((n,), 0, runs), mosaic.load(scores_ref.at[tile, column + group, :n], runs)
            tree[:n] = mosaic.select((blocks >= quota.init_blocks) & (blocks < end), keys, UNRANKED)

        def build(level: jax.Array) -> jax.Array:
            @pl.loop(0, mosaic.div(count(level) + CHUNK - 1, CHUNK))
            def _(i: jax.Array) -> None:
                chunk, shape = _part(tree, start(level) + i * CHUNK, CHUNK), (LANES, FAN)
                if interpret:  # which cannot reshape a ref, as Mosaic cannot reshape a value
                    keys = chunk[...].reshape(shape)
                else:
                    keys = mosaic.load(chunk.reshape(shape), mosaic.lane_layout(FAN))
                _part(tree, start(level + 1) + i * LANES, LANES)[...] = keys.max(axis=1)

            mosaic.sync_warps()
            return level + 1

        def descend(level: jax.Array, parents: list[jax.Array]) -> list[jax.Array]:
            layout, first = mosaic.row_layout(32, vector=1).reduce(0), start(level)
            nodes = jnp.concatenate([parent * FAN + mosaic.iota((FAN,), 0, layout) for parent in parents])
            keys = jnp.concatenate([mosaic.load(_part(tree, first + parent * FAN, FAN), layout) for parent in parents])
            return _best(keys, nodes, keys_smem, ranks_smem)

        tree[width:] = mosaic.full((starts[-1] - width,), UNRANKED, jnp.int32, runs)

        @pl.when(visible <= quota.top_k)
        def _() -> None:
            mosaic.store(out_ref.at[row, group], mosaic.select(place < visible, place, -1))

        @pl.when(visible > quota.top_k)
        def _() -> None:
            for smaller, n in itertools.pairwise([0, *(n for n in ROW_SIZES if n <= width)]):
                pl.when((end > smaller) & (end <= n))(functools.partial(read_leaves, n))
            mosaic.sync_warps()
            top = lax.while_loop(lambda level: count(level) > FAN * kept, build, jnp.int32(0))
            best = lax.fori_loop(0, top + 1, lambda i, best: descend(top - i, best), list(map(jnp.int32, range(kept))))
            out = mosaic.select(place < quota.init_blocks, place, visible - quota.top_k + place)
            for block, rank in zip(best, _ranks(best[: quota.ranked]), strict=False):
                out = mosaic.select(place == quota.init_blocks + rank, block, out)
            mosaic.store(out_ref.at[row, group], out)

    return mosaic.launch(
        kernel,
        name="msa_top_k_few",
        grid={"row": rows, "group": groups},
        out_type=jax.ShapeDtypeStruct((rows, groups, quota.top_k), jnp.int32),
        scratch={
            "tree": plgpu.SMEM((starts[-1],), jnp.int32),
            "keys_smem": plgpu.SMEM((2, FAN * kept), jnp.int32),
            "ranks_smem": plgpu.SMEM((2, FAN * kept), jnp.int32),
        },
        interpret=interpret,
    )(scores, work)


def _part(ref: Ref, start: jax.Array, size: int) -> Ref:
    return ref.at[pl.ds(pl.multiple_of(start, size), size)]


def _best(keys: jax.Array, nodes: jax.Array, keys_smem: Ref, ranks_smem: Ref) -> list[jax.Array]:
    """The best quarter of `nodes`, the very best first. Every warp holds all candidates, and ranks a fourth of them."""
    shape, layout, copied = (len(keys), len(keys)), mosaic.row_layout(32, vector=1), mosaic.vector_layout(32)
    keys_smem[0], keys_smem[1] = keys, nodes
    mosaic.sync_warps()
    own_keys, own_nodes = (mosaic.load(keys_smem.at[i], layout.reduce(1)) for i in range(2))
    earlier = (mosaic.spread(nodes, shape, 1, layout) - mosaic.spread(own_nodes, shape, 0, layout)) >> 31  # -1 or 0
    beaten = mosaic.spread(keys, shape, 1, layout) - earlier > mosaic.spread(own_keys, shape, 0, layout)
    ranks_smem[0], ranks_smem[1] = beaten.astype(jnp.int32).sum(axis=1), own_nodes
    mosaic.sync_warps()
    ranks, nodes = (mosaic.load(ranks_smem.at[i], copied) for i in range(2))
    # The hardware finds a warp's largest integer in one instruction.
    return [mosaic.select(ranks == rank, nodes, 0).max() for rank in range(len(keys) // FAN)]


def _ranks(ids: list[jax.Array]) -> list[jax.Array]:
    """How many of up to 32 `ids` lie below each: a lane compares one, and the hardware sums over the warp."""
    layout = mosaic.vector_layout(32)
    by_lane = mosaic.full((32,), NO_BLOCK, jnp.int32, layout)
    for lane, block in enumerate(ids):
        by_lane = mosaic.select(mosaic.iota((32,), 0, layout) == lane, block, by_lane)
    return [(by_lane < block).astype(jnp.int32).sum() for block in ids]
