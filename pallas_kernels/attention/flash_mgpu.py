"""Causal flash attention over pages: over all of them, or over those that a tile of neighbouring tokens chose."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.attention import ring_mgpu
from pallas_kernels.attention import steps_mgpu as steps
from pallas_kernels.attention.merge_mgpu import merge
from pallas_kernels.attention.ring_mgpu import STAGES, PageRefs, Ring
from pallas_kernels.attention.steps_mgpu import LOWEST, ROWS, Softmax
from pallas_kernels.attention.unions_mgpu import Unions
from pallas_kernels.cache import Cache, in_pool
from pallas_kernels.mosaic import DIM, PAGE, WGMMA, WGMMA_ROWS, Ref
from pallas_kernels.spans import Spans, Tiles, live_rows, live_tiles, places_in_tiles, rows_from_tiles

CONSUMERS = 3
CONSUMER_REGISTERS = 160
PRODUCER_REGISTERS = 32
MOST_SPLITS = 8
# Times, in that of one step of a tile's walk, which is about 2 µs.
_USUAL_UNION = 36
_START = 3
_MERGE_START, _MERGE_EACH = 1, 0.012


def cut(q: jax.Array, cache: Cache, spans: Spans) -> tuple[Tiles, int]:
    """The kernel's tiles, and how many tokens each has room for."""
    size = CONSUMERS * WGMMA_ROWS // q.shape[1]
    return live_tiles(spans, len(q) // cache.num_kv_heads, PAGE, size), size


def splits_for_unions(lists: int, multiprocessors: int) -> tuple[int, float]:
    """The quickest number for about so many lists. And how much longer they then take than in a GPU that is full."""

    def time(splits: int) -> float:
        merging = _MERGE_START + _MERGE_EACH * lists * splits if splits > 1 else 0
        return pl.cdiv(lists * splits, multiprocessors) * (_START + _USUAL_UNION / splits) + merging

    best = min(range(1, MOST_SPLITS + 1), key=time)
    return best, time(best) * multiprocessors / (lists * _USUAL_UNION)


def dense_splits(q: jax.Array, spans: Spans, multiprocessors: int) -> int:
    """Enough for a few waves, so that the longest request's walk does not outlast all the others."""
    full_tiles = pl.cdiv(len(q) * q.shape[1], CONSUMERS * WGMMA_ROWS)
    return max(min(4 * multiprocessors // full_tiles, spans.page_table.shape[1] // 16, MOST_SPLITS), 1)


class Others(NamedTuple):
    """What another kernel has done."""

    result: Softmax
    done: jax.Array
    """`[T, G]`: the padding rows, and those whose union has a length of -1."""


class _Refs(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    table: Ref
    tiles: Ref
    positions: Ref
    unions: Unions | None
    out: Ref
    log_sums: Ref
    """`[tiles, groups, tokens * heads]`: a warpgroup cannot store one token's rows alone."""
    q_smem: Ref
    q_ready: Ref
    k_ring: Ring
    v_ring: Ring


def attend(
    q: jax.Array,
    cache: Cache,
    spans: Spans,
    unions: Unions | None = None,
    others: Others | None = None,
    *,
    splits: int = 1,
    scale: float,
    multiprocessors: int,
    interpret: bool,
) -> Softmax:
    """For `q` `[T * G, heads, DIM]`, over each tile's union, or with no `unions` over all blocks.

    The result is written over that of the `others`, where they have left it to this kernel.

    Grid: groups, one at a time, so that the CUDA blocks which run together share pages in L2; and tiles of tokens,
    the latest and so the longest first. One warpgroup brings the pages into shared memory. Each of the others takes 64
    rows of heads through an online softmax, and one's softmax overlaps another's products.

    With unions, a CUDA block takes several tiles: all may be left to `others`, and starting a CUDA block costs more
    than looking at one.

    Several `splits` deal out a tile's blocks in turn. They write their outputs tile by tile, and `merge` follows.
    """
    groups, heads = cache.num_kv_heads, q.shape[1]
    rows = len(q) // groups
    tiles, size = cut(q, cache, spans)
    num_tiles = stride = len(tiles.row)
    if unions is not None:
        stride = min(stride, pl.cdiv(4 * multiprocessors, groups))

    def kernel(*arguments: Ref, **scratch: Ref) -> None:
        refs = _Refs(*arguments, **scratch)
        first, group, warpgroup = (lax.axis_index(axis) for axis in ("tile", "group", "warpgroup"))
        split = lax.axis_index("split") if splits > 1 else 0

        def for_own_tiles(work: Callable[[_Walk], None]) -> jax.Array:
            """Returns how many turns of the rings they took."""

            def one(nth: jax.Array, turns: jax.Array) -> jax.Array:
                walk = _Walk.of(refs, num_tiles - 1 - first - nth * stride, group, turns, split, splits)
                pl.when((walk.tile.live > 0) & (walk.length >= 0))(lambda: work(walk))
                return turns + jnp.maximum(walk.length, 0)

            return lax.fori_loop(0, mosaic.div(num_tiles - first + stride - 1, stride), one, jnp.int32(0))

        @pl.when(warpgroup == CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
            turns = for_own_tiles(_produce)
            # Padding rows belong to no tile, but there are enough for each to clear `size` rows.
            if others is None and splits == 1:
                pl.loop(first, num_tiles, step=stride)(
                    lambda index: steps.clear_padding(refs.out, refs.positions, index * size, size, group)
                )
            ring_mgpu.drain(refs.k_ring, refs.v_ring, turns)

        @pl.when(warpgroup < CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
            for_own_tiles(lambda walk: _consume(walk, scale * cache.k_scale, cache.v_scale))

    # Queries are multiplied in the pages' type. They pass through their buffer, as the output does, as mere bits.
    dtype = steps.value_dtype(cache.kv_dtype)
    tiled = jax.ShapeDtypeStruct((num_tiles, groups * splits, size * heads), jnp.float32)
    out_shape = len(q) if splits == 1 else num_tiles * groups * splits * size, heads, DIM
    in_place = others is not None and splits == 1
    run = mosaic.launch(
        kernel,
        name="msa_flash",
        grid={"group": groups, "split": splits, "tile": stride},
        warpgroups=CONSUMERS + 1,
        out_type=tiled if in_place else [jax.ShapeDtypeStruct(out_shape, dtype), tiled],
        scratch={
            "q_smem": mosaic.operand((CONSUMERS, WGMMA_ROWS, DIM), dtype),
            "q_ready": plgpu.Barrier(num_arrivals=size // CONSUMERS, num_barriers=CONSUMERS),
            "k_ring": ring_mgpu.scratch(cache.kv_dtype, CONSUMERS),
            "v_ring": ring_mgpu.scratch(cache.kv_dtype, CONSUMERS),
        },
        interpret=interpret,
    )

    def by_row(tiled: jax.Array) -> jax.Array:
        by_token = tiled.reshape(num_tiles, groups, size, heads).swapaxes(1, 2)
        return rows_from_tiles(by_token, tiles, rows, 0).reshape(-1, heads)

    positions = live_rows(spans, rows, PAGE)[1]
    inputs = q.view(dtype), cache._k, cache._v, spans.page_table, jnp.stack(tiles, axis=1), positions, unions
    if others is not None and in_place:
        log_sums, out = mosaic.in_place(run, *inputs, written=others.result.out.view(dtype))
        log_sums = jnp.where(others.done.reshape(-1, 1), others.result.log_sums, by_row(log_sums))
        return Softmax(out.view(q.dtype), log_sums)
    out, log_sums = run(*inputs)
    if splits == 1:
        return Softmax(out.view(q.dtype), by_row(log_sums))

    tile, token = (x[:, None] for x in places_in_tiles(tiles, rows))
    places = (jnp.maximum(tile, 0) * groups * splits + jnp.arange(groups * splits)) * size + token
    counts = jnp.where(tile < 0, 0, jnp.full(groups, splits)) if others is None else jnp.where(others.done, -1, splits)
    partials, into = Softmax(out.view(q.dtype), log_sums.reshape(-1, heads)), others.result if others else None
    return merge(partials, counts.ravel(), places.ravel(), into, multiprocessors=multiprocessors, interpret=interpret)


@dataclasses.dataclass(frozen=True)
class _Walk:
    """The blocks that one tile and group visits, in turn."""

    refs: _Refs
    index: jax.Array
    tile: Tiles
    group: jax.Array
    length: jax.Array
    turn: jax.Array
    """Of the rings, at its first block."""
    split: jax.Array | int
    splits: int

    @classmethod
    def of(
        cls, refs: _Refs, index: jax.Array, group: jax.Array, turn: jax.Array, split: jax.Array | int, splits: int
    ) -> "_Walk":
        tile = Tiles(*(refs.tiles[index, field] for field in range(4)))
        if refs.unions is None:
            blocks = jnp.where(tile.live > 0, mosaic.div(tile.position + tile.live + PAGE - 1, PAGE), 0)
        else:
            blocks = refs.unions.lengths[index * refs.k.shape[1] + group]
        length = jnp.where(blocks < 0, -1, mosaic.div(blocks + (splits - 1 - split), splits))
        return cls(refs, index, tile, group, length, turn, split, splits)

    @property
    def union(self) -> jax.Array:
        return self.index * self.refs.k.shape[1] + self.group

    def block(self, i: jax.Array) -> jax.Array:
        if self.refs.unions is not None:
            return self.refs.unions.blocks[self.union, self.split + i * self.splits]
        return jnp.minimum(self.split + i * self.splits, self.refs.table.shape[1] - 1)

    def mask(self, i: jax.Array) -> jax.Array:
        """Bit `t` says that the tile's token `t` attends to the block of step `i`."""
        if self.refs.unions is not None:
            return self.refs.unions.masks[self.union, self.split + i * self.splits]
        exists = in_pool(self.refs.table[self.tile.request, self.block(i)], self.refs.k.shape[0])
        return mosaic.select(exists, (1 << self.tile.live) - 1, 0)


def _produce(walk: _Walk) -> None:
    refs, tile = walk.refs, walk.tile

    def page_at(i: jax.Array) -> PageRefs:
        block = walk.block(jnp.minimum(i, walk.length - 1))
        page = jnp.clip(refs.table[tile.request, block], 0, refs.k.shape[0] - 1)
        stored = tile.position + tile.live - block * PAGE
        return PageRefs(refs.k.at[page, walk.group], refs.v.at[page, walk.group], stored)

    pl.when(walk.length > 0)(lambda: ring_mgpu.fill(refs.k_ring, refs.v_ring, page_at, walk.turn, walk.length))


def _consume(walk: _Walk, scale: float, v_scale: float) -> None:
    """Attend for this warpgroup's part of the tile. Tokens past the tile's count repeat its last, unstored."""
    refs, tile = walk.refs, walk.tile
    warpgroup = lax.axis_index("warpgroup")
    shape = WGMMA_ROWS, PAGE
    heads = refs.q.shape[1]
    count = WGMMA_ROWS // heads
    first = warpgroup * count
    q_smem = refs.q_smem.at[warpgroup]
    k_ring, v_ring = refs.k_ring, refs.v_ring

    def pair(t: jax.Array) -> jax.Array:
        return (tile.row + jnp.minimum(first + t, tile.live - 1)) * refs.k.shape[1] + walk.group

    def rows_of(t: jax.Array) -> Ref:
        return q_smem.at[pl.ds(pl.multiple_of(t * heads, heads), heads)]

    def attend(slot: jax.Array, block: jax.Array, mask: jax.Array, state: tuple) -> tuple:
        top, total, out = state
        logits = steps.product(q_smem, k_ring.pages.at[slot].transpose((1, 0)))
        plgpu.barrier_arrive(k_ring.free.at[slot])
        token = mosaic.div(mosaic.iota(shape[:1], 0, ROWS), heads)
        limit = tile.position + first - block * PAGE
        logits = steps.causal(logits, lambda: limit + token, lowest=limit)
        new_top = shift = jnp.maximum(top, logits.max(axis=1) * factor)
        if refs.unions is not None:  # an infinite shift zeroes a row's weights at no cost for each key
            chosen = (mask & (1 << token)) != 0
            new_top = jnp.where(chosen, new_top, top)
            shift = jnp.where(chosen, new_top, jnp.inf)
        weights = jnp.exp2(logits * mosaic.broadcast(factor, shape, 0) - mosaic.broadcast(shift, shape, 0))
        decay = jnp.exp2(top - new_top)
        total = total * decay + weights.sum(axis=1)
        out *= mosaic.broadcast(decay, shape, 0)
        weights = weights.astype(v_ring.pages.dtype)
        plgpu.barrier_wait(v_ring.ready.at[slot])
        return new_top, total, steps.accumulate(out, weights, v_ring.pages.at[slot])

    def skip(slot: jax.Array, state: tuple) -> tuple:
        plgpu.barrier_arrive(k_ring.free.at[slot])
        plgpu.barrier_wait(v_ring.ready.at[slot])
        return state

    def step(i: jax.Array, carry: tuple) -> tuple:
        state, mask = carry
        slot = mosaic.rem(walk.turn + i, STAGES)
        block = walk.block(i)
        mask = (mask >> first) & (2**count - 1)
        following = walk.mask(jnp.minimum(i + 1, walk.length - 1))
        plgpu.barrier_wait(k_ring.ready.at[slot])
        state = lax.cond(mask != 0, functools.partial(attend, slot, block, mask), functools.partial(skip, slot), state)
        plgpu.barrier_arrive(v_ring.free.at[slot])
        return state, following

    @pl.loop(0, count)
    def _(t: jax.Array) -> None:
        plgpu.copy_gmem_to_smem(refs.q.at[pair(t)], rows_of(t), refs.q_ready.at[warpgroup])

    first_mask = walk.mask(jnp.int32(0))
    plgpu.barrier_wait(refs.q_ready.at[warpgroup])
    factor = mosaic.full(shape[:1], scale * mosaic.LOG2_E, jnp.float32, ROWS)
    if q_smem.dtype == jnp.float16:
        queries = lax.bitcast_convert_type(plgpu.load(q_smem, layout=WGMMA), jnp.bfloat16)
        q_smem[...], units = steps.in_float16(queries)
        plgpu.commit_smem()
        factor *= units

    top, total = (mosaic.full(shape[:1], value, jnp.float32, ROWS) for value in (LOWEST, 0))
    state = top, total, mosaic.full(shape, 0, jnp.float32, WGMMA)
    (top, total, out), _ = lax.fori_loop(0, walk.length, step, (state, first_mask))
    q_smem[...] = lax.bitcast_convert_type(steps.normalise(out, total, 0, v_scale), q_smem.dtype)
    plgpu.commit_smem()

    @pl.loop(0, jnp.minimum(count, tile.live - first))
    def _(t: jax.Array) -> None:
        among_splits = (walk.union * walk.splits + walk.split) * CONSUMERS * count + first + t
        plgpu.copy_smem_to_gmem(rows_of(t), refs.out.at[pair(t) if walk.splits == 1 else among_splits])

    own_rows = pl.ds(warpgroup * WGMMA_ROWS, WGMMA_ROWS)
    mosaic.store(refs.log_sums.at[walk.index, walk.group * walk.splits + walk.split, own_rows], top + jnp.log2(total))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
