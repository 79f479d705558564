"""Sparse attention for many query tokens whose selections are scattered, with the pages in the outer loop.

A loop over such queries would load a page for every 16 rows of arithmetic. Sorting the choices by page instead lets all
the tokens that chose one share a single load. Each choice yields a partial output, and a second kernel merges those of
a token.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.attention import tiles_mgpu as steps
from pallas_kernels.attention.choices import MOST_CHOICES, UNUSED, in_passes, locate, sort
from pallas_kernels.attention.merge_mgpu import merge
from pallas_kernels.attention.tiles_mgpu import Softmax
from pallas_kernels.cache import FP8, Cache
from pallas_kernels.mosaic import DIM, PAGE, WGMMA_ROWS, Ref
from pallas_kernels.spans import Spans, live_rows

STRETCH = 128
"""The choices of one CUDA block."""


class Tile(NamedTuple):
    """Choices of one page, whose heads fill a WGMMA's rows. Entries past the `live` ones repeat the first."""

    start: jax.Array
    live: jax.Array
    key: jax.Array
    slots: list[jax.Array]
    """`(row * G + group) * top_k` plus the choice's rank."""
    limits: list[jax.Array]
    """The last key of the page that each token sees."""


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
) -> Softmax:
    """For `q` `[T * G, heads, DIM]`. Where `skip`, `[T, G]`, is set, the result is left unwritten."""
    (rows, groups, top_k), heads = blocks.shape, q.shape[1]
    request, position = live_rows(spans, rows, PAGE)
    # Rows are sorted in runs whose queries stay in L2. Each run reads the pages anew, so long contexts get longer runs.
    run = jnp.where(position.max() < 64 * 1024, 2048, jnp.where(position.max() < 256 * 1024, 4096, MOST_CHOICES))

    def one_pass(args: tuple[jax.Array, ...]) -> Softmax:
        q, blocks, request, position, least_count = args
        used, keys, limits = locate(blocks, spans.page_table, request, position, cache.num_pages)
        row, group = jnp.arange(len(q))[:, None, None], jnp.arange(groups)[:, None]
        rank = (used[..., None, :] & jnp.tri(top_k, k=-1, dtype=bool)).sum(axis=-1)
        keys += row // run * groups * cache.num_pages
        keys, choices = sort(used, keys, (row * groups + group) * top_k + rank, limits)
        out, log_sums, places = _attend(q.reshape(-1, heads, DIM), cache, keys, choices, top_k, scale, interpret)
        partials = Softmax(out.reshape(-1, heads, DIM), log_sums.reshape(-1, heads))
        counts = least_count + used.sum(axis=-1, dtype=jnp.int32)
        return merge(partials, counts.ravel(), places, multiprocessors=multiprocessors, interpret=interpret)

    blocks = jnp.where(skip[..., None], -1, blocks)
    inputs = q.reshape(rows, groups, heads, DIM), blocks, request, position, jnp.where(skip, -1, 0)
    if blocks.size <= MOST_CHOICES:
        return one_pass(inputs)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[: len(q)], lax.map(one_pass, in_passes(inputs, groups * top_k)))


def _attend(
    q: jax.Array, cache: Cache, keys: jax.Array, choices: jax.Array, top_k: int, scale: float, interpret: bool
) -> list[jax.Array]:
    """Returns the partial outputs and their log-sum-exps, both in sorted order, and each slot's place in that order.

    Grid: one CUDA block for each stretch of the sorted choices, so a page that every token chose is no bottleneck. It
    walks its stretch in tiles of 4 or 8 tokens. It gathers their queries by TMA, two tiles ahead, and changes the page
    in shared memory when the key changes. Copies are issued while the tensor cores work. Shared memory is spent to
    the last kilobyte that lets two CUDA blocks share a multiprocessor and fill each other's waits.
    """
    groups, fp8 = cache.num_kv_heads, cache.kv_dtype == FP8
    shape, log2_scale = (WGMMA_ROWS, PAGE), scale * cache.k_scale * mosaic.LOG2_E
    v_dtype = steps.value_dtype(cache.kv_dtype)
    heads = q.shape[1]
    tile_size = WGMMA_ROWS // heads

    def kernel(
        q_ref: Ref, k_ref: Ref, v_ref: Ref, keys_ref: Ref, choices_ref: Ref, out_ref: Ref, log_sums_ref: Ref,
        places_ref: Ref, q_smem: Ref, k_smem: Ref, v_smem: Ref, out_smem: Ref, q_ready: Ref, page_ready: Ref,
    ) -> None:  # fmt: skip
        begin = lax.axis_index("stretch") * STRETCH
        end = jnp.minimum(begin + STRETCH, len(keys))

        def read(start: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
            at = [jnp.minimum(start + t, end - 1) for t in range(tile_size)]
            return [(keys_ref[i], choices_ref[i]) for i in at]

        def tile_of(start: jax.Array, entries: list[tuple[jax.Array, jax.Array]]) -> Tile:
            key, first = entries[0]
            joins = [(other == key) & (key != UNUSED) & (start + t < end) for t, (other, _) in enumerate(entries)]
            taken = [jnp.where(joined, choice, first) for joined, (_, choice) in zip(joins, entries, strict=True)]
            count = functools.reduce(jnp.add, [joined.astype(jnp.int32) for joined in joins])
            return Tile(start, count, key, [mosaic.div(c, PAGE) for c in taken], [c & (PAGE - 1) for c in taken])

        def page_refs(key: jax.Array) -> tuple[Ref, Ref]:
            page, group = mosaic.rem(key, cache.num_pages), mosaic.rem(mosaic.div(key, cache.num_pages), groups)
            return k_ref.at[page, group], v_ref.at[page, group]

        def fetch_queries(tile: Tile, buffer: jax.Array | int) -> None:
            @pl.when(tile.live > 0)
            def _() -> None:
                for t, slot in enumerate(tile.slots):
                    rows = pl.ds(t * heads, heads)
                    plgpu.copy_gmem_to_smem(
                        q_ref.at[mosaic.div(slot, top_k)], q_smem.at[buffer, rows], q_ready.at[buffer]
                    )

        def change_page(key: jax.Array, limit: jax.Array) -> None:
            k_page, v_page = page_refs(key)
            if fp8:
                k, v = steps.read_page(k_page), steps.read_page(v_page)
                k_smem[...], v_smem[...] = mosaic.convert(k, jnp.bfloat16), v.astype(v_dtype)
                plgpu.commit_smem()
            else:
                plgpu.copy_gmem_to_smem(k_page, k_smem, page_ready)
                plgpu.copy_gmem_to_smem(v_page, v_smem, page_ready)
                plgpu.barrier_wait(page_ready)

            @pl.when(limit < PAGE - 1)
            def _() -> None:
                steps.clear_stale_rows(v_smem, limit + 1)
                plgpu.commit_smem()

        def place_of(tile: Tile) -> jax.Array:
            """Of its first output: its place in the sorted order, plus a gap after each earlier stretch."""
            return tile.start + lax.axis_index("stretch") * tile_size

        def send(tile: Tile) -> None:
            def send_first(tokens: int) -> None:
                rows = pl.ds(pl.multiple_of(place_of(tile) * heads, heads), tokens * heads)
                plgpu.copy_smem_to_gmem(out_smem.at[: tokens * heads], out_ref.at[rows])

            lax.switch(tile.live, [lambda: None, *(functools.partial(send_first, t + 1) for t in range(tile_size))])

        def prefetch(tile: Tile, key_before: jax.Array) -> None:
            @pl.when((tile.live > 0) & (tile.key != key_before))
            def _() -> None:
                for ref in page_refs(tile.key):
                    plgpu.async_prefetch(ref)

        def step(state: tuple) -> tuple:
            (finished, tile, upcoming), buffer, held_key, held_limit = state
            entries = read(upcoming.start + upcoming.live)
            lowest, highest = (functools.reduce(op, tile.limits) for op in (jnp.minimum, jnp.maximum))
            changes = (tile.key != held_key) | (highest > held_limit)
            pl.when(changes)(lambda: change_page(tile.key, highest))

            def during_logits() -> None:
                send(finished)
                for t, slot in enumerate(tile.slots):
                    places_ref[slot] = place_of(tile) + jnp.where(t < tile.live, t, 0)

            plgpu.barrier_wait(q_ready.at[buffer])
            logits = steps.product(q_smem.at[buffer], k_smem.transpose((1, 0)), during_logits)
            logits = steps.causal(logits, lambda: steps.by_token(tile.limits), lowest)
            top = logits.max(axis=1) * log2_scale
            weights = jnp.exp2(logits * log2_scale - mosaic.spread(top, shape, 0))
            total = weights.sum(axis=1)
            following = tile_of(upcoming.start + upcoming.live, entries)

            def during_values() -> None:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                mosaic.sync_warps()  # all are done with the queries
                fetch_queries(following, buffer)
                if not interpret:
                    prefetch(following, upcoming.key)

            out = steps.product(weights.astype(v_dtype), v_smem, during_values)
            out_smem[...] = steps.normalise(out, total, 0, cache.v_scale)
            plgpu.commit_smem()
            # A short tile writes past its own places. The next tile overwrites that, and each stretch ends in a gap.
            mosaic.store(log_sums_ref.at[pl.ds(place_of(tile) * heads, WGMMA_ROWS)], top + jnp.log2(total))
            return [tile, upcoming, following], 1 - buffer, tile.key, jnp.where(changes, highest, held_limit)

        first = tile_of(begin, read(begin))
        fetch_queries(first, 0)
        second = tile_of(begin + first.live, read(begin + first.live))
        fetch_queries(second, 1)
        state = [first._replace(live=jnp.int32(0)), first, second], jnp.int32(0), jnp.int32(-1), jnp.int32(0)
        tiles, *_ = lax.while_loop(lambda state: state[0][1].live > 0, step, state)
        send(tiles[0])
        plgpu.wait_smem_to_gmem(0)

    stretches = pl.cdiv(len(keys), STRETCH)
    out_rows = stretches * (STRETCH + tile_size) * heads
    return mosaic.launch(
        kernel,
        name="msa_sorted",
        grid={"stretch": stretches},
        out_type=[
            jax.ShapeDtypeStruct((out_rows, DIM), q.dtype),
            jax.ShapeDtypeStruct((out_rows,), jnp.float32),
            jax.ShapeDtypeStruct(keys.shape, jnp.int32),
        ],
        scratch={
            "q_smem": mosaic.operand((2, WGMMA_ROWS, DIM), jnp.bfloat16),
            "k_smem": mosaic.operand((PAGE, DIM), jnp.bfloat16),
            "v_smem": mosaic.operand((PAGE, DIM), v_dtype),
            "out_smem": mosaic.operand((WGMMA_ROWS, DIM), jnp.bfloat16),
            "q_ready": plgpu.Barrier(num_arrivals=tile_size, num_barriers=2),
            "page_ready": plgpu.Barrier(num_arrivals=2),
        },
        interpret=interpret,
    )(q, cache._k, cache._v, keys, choices)
