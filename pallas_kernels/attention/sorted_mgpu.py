"""Sparse attention for many query tokens whose selections are scattered, with the pages in the outer loop.

A loop over such queries would load a page for every 16 rows of arithmetic. Sorting the choices by page instead lets all
the tokens that chose one share a single load. Each choice yields a partial output, and a second kernel merges those of
a token.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import intrinsics, mosaic
from pallas_kernels.attention import steps_mgpu as steps
from pallas_kernels.attention.choices import MOST_CHOICES, UNUSED, in_passes, locate, sort
from pallas_kernels.attention.merge_mgpu import merge
from pallas_kernels.attention.steps_mgpu import Softmax
from pallas_kernels.cache import FP8, Cache
from pallas_kernels.mosaic import DIM, PAGE, WGMMA_ROWS, Ref
from pallas_kernels.spans import Spans, live_rows

SEGMENT = 128
"""The choices of one CUDA block."""


def attend(
    q: jax.Array,
    cache: Cache,
    blocks: jax.Array,
    spans: Spans,
    *,
    skip: jax.Array,
    scale: float,
    multiprocessors: int,
    interpret: bool,
    invariant: bool = False,
    may_branch: bool = False,
) -> Softmax:
    """For `q` `[T * G, heads, DIM]`. Where `skip`, `[T, G]`, is set, the result is left unwritten.

    If `invariant`, each partial output has the bits that the decode kernel gives for that page.
    """
    (rows, groups, top_k), heads = blocks.shape, q.shape[1]
    request, position = live_rows(spans, rows, PAGE)
    run = _rows_in_a_run(position)

    def plan(blocks: jax.Array, request: jax.Array, position: jax.Array) -> tuple[jax.Array, ...]:
        """The sorted keys and choices, and how many each row and group has."""
        used, keys, limits = locate(blocks, spans.page_table, request, position, cache.num_pages)
        row, group = jnp.arange(len(blocks))[:, None, None], jnp.arange(groups)[:, None]
        rank = (used[..., None, :] & jnp.tri(top_k, k=-1, dtype=bool)).sum(axis=-1)
        keys += row // run * groups * cache.num_pages
        return *sort(used, keys, (row * groups + group) * top_k + rank, limits), used.sum(axis=-1, dtype=jnp.int32)

    def no_plan(blocks: jax.Array, *_: jax.Array) -> tuple[jax.Array, ...]:
        zeros = functools.partial(jnp.zeros, dtype=jnp.int32)
        return zeros(blocks.size) + UNUSED, zeros(blocks.size), zeros(blocks.shape[:2])

    def one_pass(args: tuple[jax.Array, ...]) -> Softmax:
        q, blocks, request, position, least_count = args
        if may_branch:  # In real text the flash kernel often takes every tile, and sorting would take half as long.
            has_work = ((least_count == 0) & (position >= 0)[:, None]).any()
            keys, choices, counts = lax.cond(has_work, plan, no_plan, blocks, request, position)
        else:
            keys, choices, counts = plan(blocks, request, position)
        out, log_sums, places = _attend(
            q.reshape(-1, heads, DIM), cache, keys, choices, top_k, scale, interpret, invariant
        )
        partials = Softmax(out.reshape(-1, heads, DIM), log_sums.reshape(-1, heads))
        counts += least_count
        return merge(partials, counts.ravel(), places, multiprocessors=multiprocessors, interpret=interpret)

    blocks = jnp.where(skip[..., None], -1, blocks)
    inputs = q.reshape(rows, groups, heads, DIM), blocks, request, position, jnp.where(skip, -1, 0)
    if blocks.size <= MOST_CHOICES:
        return one_pass(inputs)
    by_pass = lax.map(one_pass, in_passes(inputs, groups * top_k))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[: len(q)], by_pass)


def _rows_in_a_run(position: jax.Array) -> jax.Array:
    """Rows are sorted in runs whose queries stay in L2. Each run reads the pages anew, so long contexts get longer."""
    is_short, is_medium = position.max() < 64 * 1024, position.max() < 256 * 1024
    return jnp.where(is_short, 2048, jnp.where(is_medium, 4096, MOST_CHOICES))


def _attend(
    q: jax.Array,
    cache: Cache,
    keys: jax.Array,
    choices: jax.Array,
    top_k: int,
    scale: float,
    interpret: bool,
    invariant: bool,
) -> list[jax.Array]:
    """Returns the partial outputs and their log-sum-exps, both in sorted order, and each slot's place in that order.

    Grid: one CUDA block for each segment of the sorted choices, so a page that every token chose is no bottleneck. It
    walks its segment in tiles of 4 or 8 tokens. It gathers their queries by TMA, two tiles ahead, and changes the page
    in shared memory when the key changes. Copies are issued while the tensor cores work. Shared memory is spent to
    the last kilobyte that lets two CUDA blocks share a multiprocessor and fill each other's waits.
    """
    heads = q.shape[1]
    tile_size = WGMMA_ROWS // heads

    def kernel(*arguments: Ref, **scratch: Ref) -> None:
        begin = lax.axis_index("segment") * SEGMENT
        end = jnp.minimum(begin + SEGMENT, len(keys))
        log2_scale = scale * cache.k_scale * mosaic.LOG2_E
        refs = _Refs(*arguments, **scratch)
        _Segment(refs, begin, end, top_k, log2_scale, cache.v_scale, interpret, invariant).attend()

    segments = pl.cdiv(len(keys), SEGMENT)
    out_rows = segments * (SEGMENT + tile_size) * heads
    return mosaic.launch(
        kernel,
        name="msa_sorted",
        grid={"segment": segments},
        out_type=[
            jax.ShapeDtypeStruct((out_rows, DIM), q.dtype),
            jax.ShapeDtypeStruct((out_rows,), jnp.float32),
            jax.ShapeDtypeStruct(keys.shape, jnp.int32),
        ],
        scratch={
            "q_smem": mosaic.operand((2, WGMMA_ROWS, DIM), jnp.bfloat16),
            "k_smem": mosaic.operand((PAGE, DIM), jnp.bfloat16),
            "v_smem": mosaic.operand((PAGE, DIM), steps.value_dtype(cache.kv_dtype)),
            "out_smem": mosaic.operand((WGMMA_ROWS, DIM), jnp.bfloat16),
            "q_ready": plgpu.Barrier(num_arrivals=tile_size, num_barriers=2),
            "page_ready": plgpu.Barrier(num_arrivals=2),
        },
        interpret=interpret,
    )(q, cache._k, cache._v, keys, choices)


class _Refs(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    keys: Ref
    choices: Ref
    out: Ref
    log_sums: Ref
    places: Ref
    q_smem: Ref
    k_smem: Ref
    v_smem: Ref
    out_smem: Ref
    q_ready: Ref
    page_ready: Ref


class _Tile(NamedTuple):
    """Choices of one page, whose heads fill a WGMMA's rows. Entries past the `live` ones repeat the first."""

    start: jax.Array
    live: jax.Array
    key: jax.Array
    slots: list[jax.Array]
    """`(row * G + group) * top_k` plus the choice's rank."""
    limits: list[jax.Array]
    """The last key of the page that each token sees."""


class _Pipeline(NamedTuple):
    """Three tiles are under way at once."""

    finished: _Tile
    """Its output is in shared memory, yet to be sent."""
    current: _Tile
    upcoming: _Tile
    """Its queries are on their way."""
    buffer: jax.Array
    """Which of the two buffers has the current tile's queries."""
    held_key: jax.Array
    """Of the page in shared memory."""
    held_limit: jax.Array
    """The last of that page's values that was kept. Later ones may be stale, and were cleared."""


type _Entries = list[tuple[jax.Array, jax.Array]]
"""A tile's worth of the sorted keys, each with its `slot * PAGE + limit`."""


@dataclasses.dataclass(frozen=True)
class _Segment:
    """The sorted choices from `begin` to `end`, which one CUDA block walks."""

    refs: _Refs
    begin: jax.Array
    end: jax.Array
    top_k: int
    log2_scale: float
    v_scale: float
    interpret: bool
    invariant: bool

    @property
    def heads(self) -> int:
        return self.refs.q.shape[1]

    @property
    def tile_size(self) -> int:
        return WGMMA_ROWS // self.heads

    def attend(self) -> None:
        first = self._tile_of(self.begin, self._read(self.begin))
        self._fetch_queries(first, 0)
        second = self._tile_of(self.begin + first.live, self._read(self.begin + first.live))
        self._fetch_queries(second, 1)
        empty = first._replace(live=jnp.int32(0))
        state = _Pipeline(empty, first, second, buffer=jnp.int32(0), held_key=jnp.int32(-1), held_limit=jnp.int32(0))
        state = lax.while_loop(lambda state: state.current.live > 0, self._step, state)
        self._send(state.finished)
        plgpu.wait_smem_to_gmem(0)

    def _step(self, state: _Pipeline) -> _Pipeline:
        """Attend for the current tile. The other tiles' copies are issued while its two products run."""
        refs, tile, upcoming = self.refs, state.current, state.upcoming
        entries = self._read(upcoming.start + upcoming.live)
        lowest, highest = (functools.reduce(op, tile.limits) for op in (jnp.minimum, jnp.maximum))
        changes_page = (tile.key != state.held_key) | (highest > state.held_limit)
        pl.when(changes_page)(lambda: self._load_page(tile.key, highest))

        def during_logits() -> None:
            self._send(state.finished)
            for t, slot in enumerate(tile.slots):
                refs.places[slot] = self._place_of(tile) + jnp.where(t < tile.live, t, 0)

        plgpu.barrier_wait(refs.q_ready.at[state.buffer])
        logits = steps.product(refs.q_smem.at[state.buffer], refs.k_smem.transpose((1, 0)), during_logits)
        logits = steps.causal(logits, lambda: steps.by_token(tile.limits), lowest)
        top, weights, total = self._softmax(logits)
        following = self._tile_of(upcoming.start + upcoming.live, entries)

        def during_values() -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            intrinsics.sync_warps()  # all are done with the queries
            self._fetch_queries(following, state.buffer)
            if not self.interpret:
                self._prefetch_page(following, upcoming.key)

        out = steps.product(weights.astype(refs.v_smem.dtype), refs.v_smem, during_values)
        refs.out_smem[...] = steps.normalise(out, total, 0, self.v_scale)
        plgpu.commit_smem()
        # A short tile writes past its own places. The next tile overwrites that, and each segment ends in a gap.
        mosaic.store(refs.log_sums.at[pl.ds(self._place_of(tile) * self.heads, WGMMA_ROWS)], top + jnp.log2(total))
        return _Pipeline(
            finished=tile,
            current=upcoming,
            upcoming=following,
            buffer=1 - state.buffer,
            held_key=tile.key,
            held_limit=jnp.where(changes_page, highest, state.held_limit),
        )

    def _softmax(self, logits: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each row's largest scaled logit, its weights, and their sum."""
        if self.invariant:
            top, weights = steps.page_weights(logits, self.log2_scale, 0)
            return top, weights, steps.from_fixed_point(steps.in_fixed_point(weights).sum(axis=1))
        top = logits.max(axis=1) * self.log2_scale
        weights = jnp.exp2(logits * self.log2_scale - mosaic.broadcast(top, logits.shape, 0))
        return top, weights, weights.sum(axis=1)

    def _read(self, start: jax.Array) -> _Entries:
        at = [jnp.minimum(start + t, self.end - 1) for t in range(self.tile_size)]
        return [(self.refs.keys[i], self.refs.choices[i]) for i in at]

    def _tile_of(self, start: jax.Array, entries: _Entries) -> _Tile:
        """Those of `entries` that are for the same page as the first."""
        key, first = entries[0]
        joins = [(other == key) & (key != UNUSED) & (start + t < self.end) for t, (other, _) in enumerate(entries)]
        taken = [jnp.where(joined, choice, first) for joined, (_, choice) in zip(joins, entries, strict=True)]
        live = functools.reduce(jnp.add, [joined.astype(jnp.int32) for joined in joins])
        slots = [mosaic.div(choice, PAGE) for choice in taken]
        return _Tile(start, live, key, slots, limits=[choice & (PAGE - 1) for choice in taken])

    def _place_of(self, tile: _Tile) -> jax.Array:
        """Of its first output: its place in the sorted order, plus a gap after each earlier segment."""
        return tile.start + lax.axis_index("segment") * self.tile_size

    def _page_refs(self, key: jax.Array) -> tuple[Ref, Ref]:
        num_pages, groups = self.refs.k.shape[:2]
        page, group = mosaic.rem(key, num_pages), mosaic.rem(mosaic.div(key, num_pages), groups)
        return self.refs.k.at[page, group], self.refs.v.at[page, group]

    def _load_page(self, key: jax.Array, limit: jax.Array) -> None:
        refs, (k_page, v_page) = self.refs, self._page_refs(key)
        if refs.k.dtype == FP8:
            k, v = steps.read_page(k_page), steps.read_page(v_page)
            refs.k_smem[...], refs.v_smem[...] = mosaic.convert(k, jnp.bfloat16), v.astype(refs.v_smem.dtype)
            plgpu.commit_smem()
        else:
            plgpu.copy_gmem_to_smem(k_page, refs.k_smem, refs.page_ready)
            plgpu.copy_gmem_to_smem(v_page, refs.v_smem, refs.page_ready)
            plgpu.barrier_wait(refs.page_ready)

        @pl.when(limit < PAGE - 1)
        def _() -> None:
            steps.clear_stale_rows(refs.v_smem, limit + 1)
            plgpu.commit_smem()

    def _prefetch_page(self, tile: _Tile, key_before: jax.Array) -> None:
        @pl.when((tile.live > 0) & (tile.key != key_before))
        def _() -> None:
            for ref in self._page_refs(tile.key):
                plgpu.async_prefetch(ref)

    def _fetch_queries(self, tile: _Tile, buffer: jax.Array | int) -> None:
        refs = self.refs

        @pl.when(tile.live > 0)
        def _() -> None:
            for t, slot in enumerate(tile.slots):
                source = refs.q.at[mosaic.div(slot, self.top_k)]
                target = refs.q_smem.at[buffer, pl.ds(t * self.heads, self.heads)]
                plgpu.copy_gmem_to_smem(source, target, refs.q_ready.at[buffer])

    def _send(self, tile: _Tile) -> None:
        """Copy out the rows of its live tokens. A copy's size is static, so there is a branch for each number."""

        def send(tokens: int) -> None:
            if tokens > 0:
                rows = pl.ds(pl.multiple_of(self._place_of(tile) * self.heads, self.heads), tokens * self.heads)
                plgpu.copy_smem_to_gmem(self.refs.out_smem.at[: tokens * self.heads], self.refs.out.at[rows])

        lax.switch(tile.live, [functools.partial(send, tokens) for tokens in range(self.tile_size + 1)])
