"""Exact top-k for few rows, where latency counts: a descent through a tree of maxima.

A node of the tree holds the maximum of four below it, and the leaves are the scores. The best k leaves lie under the
best k nodes of every level, so each level has only 4k candidates. Those are ranked all at once, by counting how many
others beat each. Among equals the lower node wins, and with it the lower block.
"""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import intrinsics, mosaic
from pallas_kernels.indexer.ranking import NO_BLOCK, UNRANKED, Quota
from pallas_kernels.mosaic import LANES, PAGE, Ref
from pallas_kernels.spans import Tiles

FAN = 4
CHUNK = FAN * LANES
"""The nodes that yield one parent for each lane. Every level is given a whole number of chunks."""
ROW_SIZES = (512, 1024, 2048, 4096, 8192)
"""A row reads the smallest number of scores that covers its live length."""
READ_AT_ONCE = 1024
"""This many are read without waiting to learn that length."""
RUNS = mosaic.vector_layout(LANES, FAN)
MATCHES = mosaic.row_layout(32, vector=1)
"""The layout of `[candidates, rivals]`: four lanes share the rivals of each candidate."""
CANDIDATES, RIVALS = MATCHES.reduce(1), MATCHES.reduce(0)


def top_k(
    scores: jax.Array, tiles: Tiles, shape: tuple[int, int], size: int, quota: Quota, *, interpret: bool
) -> jax.Array:
    """`[tiles, tile_rows, width]` -> `[T, G, top_k]`, where `shape` is `(T, G)` and tiles have `size` tokens.

    Grid: one CUDA block for each row and group.
    """
    rows, groups = shape
    offset = jnp.arange(rows)[:, None] - tiles.row
    owns = (offset >= 0) & (offset < tiles.live)
    by_tile = (tiles.position + offset) // PAGE + 1, jnp.arange(len(tiles.row)), offset * groups
    fields = jnp.stack([jnp.where(owns, field, 0).sum(axis=1) for field in by_tile], axis=1)
    kept = pl.align_to(quota.ranked, 8)
    starts = _level_starts(scores.shape[2], kept)

    def kernel(scores_ref: Ref, fields_ref: Ref, out_ref: Ref, *, nodes: Ref, order: Ref) -> None:
        row, group = lax.axis_index("row"), lax.axis_index("group")
        visible = fields_ref[row, 0]
        # With one token a tile, the scores need not wait for the fields.
        tile, first = (row, 0) if size == 1 else (fields_ref[row, 1], fields_ref[row, 2])
        tree = _Tree(nodes, order, starts, end=quota.first_local(visible), interpret=interpret)
        tree.read_leaves(scores_ref.at[tile, first + group], quota.init_blocks)
        top = lax.while_loop(lambda level: tree.count(level) > FAN * kept, tree.build_next, jnp.int32(0))
        order[(top + 1) & 1] = mosaic.iota(order.shape[1:], 0, CANDIDATES)
        intrinsics.sync_warps()
        pl.loop(0, top + 1)(lambda i: tree.rank_level(top - i))
        ranked = tree.best_in_rising_order(quota)

        place = mosaic.iota(ranked.shape, 0, mosaic.short_layout(quota.top_k))
        blocks = mosaic.select(place < quota.init_blocks, place, ranked)
        blocks = mosaic.select(place < quota.init_blocks + quota.ranked, blocks, visible - quota.top_k + place)
        all_visible = mosaic.select(place < visible, place, -1)
        mosaic.store(out_ref.at[row, group], mosaic.select(quota.must_choose(visible), blocks, all_visible))

    return mosaic.launch(
        kernel,
        name="msa_top_k_few",
        grid={"row": rows, "group": groups},
        out_type=jax.ShapeDtypeStruct((rows, groups, quota.top_k), jnp.int32),
        scratch={"nodes": plgpu.SMEM((starts[-1],), jnp.int32), "order": plgpu.SMEM((2, FAN * kept), jnp.int32)},
        interpret=interpret,
    )(scores, fields)


def _level_starts(width: int, kept: int) -> list[int]:
    """Where each level begins, and where the last one ends. The descent keeps `kept` nodes of each."""
    sizes = [width]
    while sizes[-1] > FAN * kept:
        sizes.append(sizes[-1] // FAN)
    return list(itertools.accumulate((pl.align_to(size, CHUNK) for size in sizes), initial=0))


@dataclasses.dataclass(frozen=True)
class _Tree:
    """One row's, in shared memory."""

    nodes: Ref
    """Level by level, the leaves first."""
    order: Ref
    """`[2, candidates]`: at `level & 1`, that level's candidates, the best first."""
    starts: list[int]
    end: jax.Array
    """Of the blocks that are ranked."""
    interpret: bool

    def start(self, level: jax.Array) -> jax.Array:
        return functools.reduce(jnp.maximum, (jnp.where(level >= i, first, 0) for i, first in enumerate(self.starts)))

    def count(self, level: jax.Array) -> jax.Array:
        return ((self.end - 1) >> (2 * level)) + 1

    def read_leaves(self, scores: Ref, first_ranked: int) -> None:
        def read(start: int, stop: int) -> None:
            blocks = start + mosaic.iota((stop - start,), 0, RUNS)
            keys = mosaic.load(scores.at[start:stop], RUNS)
            self.nodes[start:stop] = mosaic.select((blocks >= first_ranked) & (blocks < self.end), keys, UNRANKED)

        width = scores.shape[0]
        self.nodes[width:] = mosaic.full((self.starts[-1] - width,), UNRANKED, jnp.int32, RUNS)
        read(0, min(width, READ_AT_ONCE))
        for smaller, size in itertools.pairwise(size for size in ROW_SIZES if READ_AT_ONCE <= size <= width):
            pl.when((self.end > smaller) & (self.end <= size))(functools.partial(read, READ_AT_ONCE, size))

    def build_next(self, level: jax.Array) -> jax.Array:
        intrinsics.sync_warps()

        @pl.loop(0, mosaic.div(self.count(level) + CHUNK - 1, CHUNK))
        def _(i: jax.Array) -> None:
            chunk = self._nodes(self.start(level) + i * CHUNK, CHUNK)
            if self.interpret:  # which cannot reshape a ref, as Mosaic cannot reshape a value
                keys = chunk[...].reshape(LANES, FAN)
            else:
                keys = mosaic.load(chunk.reshape((LANES, FAN)), mosaic.lane_layout(FAN))
            self._nodes(self.start(level + 1) + i * LANES, LANES)[...] = keys.max(axis=1)

        return level + 1

    def rank_level(self, level: jax.Array) -> None:
        """Put in order the children of the best quarter of the level above."""
        count = self.order.shape[1]

        def children(layout: mosaic.Layout) -> tuple[jax.Array, jax.Array]:
            nth = mosaic.iota((count,), 0, layout)
            parents = intrinsics.gather(
                self.order.at[(level + 1) & 1], mosaic.div(nth, FAN), layout, interpret=self.interpret
            )
            nodes = parents * FAN + mosaic.rem(nth, FAN)
            keys = intrinsics.gather(self.nodes, self.start(level) + nodes, layout, interpret=self.interpret)
            return nodes, keys

        def by_match(candidates: jax.Array, rivals: jax.Array) -> tuple[jax.Array, jax.Array]:
            shape = count, count
            return mosaic.broadcast(candidates, shape, 0, MATCHES), mosaic.broadcast(rivals, shape, 1, MATCHES)

        nodes, keys = children(CANDIDATES)
        rival_nodes, rival_keys = children(RIVALS)
        node, rival_node = by_match(nodes, rival_nodes)
        key, rival_key = by_match(keys, rival_keys)
        head_start = (rival_node - node) >> 31  # -1 where the rival is the lower node, and so wins a tie
        ranks = (rival_key - head_start > key).astype(jnp.int32).sum(axis=1)
        intrinsics.scatter(self.order.at[level & 1], ranks, nodes, CANDIDATES, interpret=self.interpret)
        intrinsics.sync_warps()

    def best_in_rising_order(self, quota: Quota) -> jax.Array:
        """`[top_k]`, with the best leaves after the places of the initial blocks. The other places are undefined."""
        shape = 32, pl.align_to(quota.ranked, 8)

        def best(count: int, layout: mosaic.Layout) -> jax.Array:
            blocks = mosaic.load(self.order.at[0, :count], layout)
            return mosaic.select(mosaic.iota((count,), 0, layout) < quota.ranked, blocks, NO_BLOCK)

        blocks, others = best(shape[0], CANDIDATES), best(shape[1], RIVALS)
        lower = mosaic.broadcast(others, shape, 1, MATCHES) < mosaic.broadcast(blocks, shape, 0, MATCHES)
        places = quota.init_blocks + lower.astype(jnp.int32).sum(axis=1)
        intrinsics.scatter(self.nodes, places, blocks, CANDIDATES, interpret=self.interpret)  # the leaves are done with
        intrinsics.sync_warps()
        return mosaic.load(self.nodes.at[: quota.top_k], mosaic.short_layout(quota.top_k))

    def _nodes(self, start: jax.Array, size: int) -> Ref:
        return self.nodes.at[pl.ds(pl.multiple_of(start, size), size)]
