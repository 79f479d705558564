"""Causal flash attention over pages: for the dense layers, and for the start of a sparse layer's context."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.attention import tiles_mgpu as steps
from pallas_kernels.attention.tiles_mgpu import HEADS, LOWEST
from pallas_kernels.cache import FP8, Cache, in_pool
from pallas_kernels.mosaic import DIM, PAGE, TUNE, WGMMA, WGMMA_ROWS, Ref
from pallas_kernels.spans import Spans, live_rows, live_tiles

TOKENS = WGMMA_ROWS // HEADS
STAGES = 2
EARLY_BLOCKS = 32


def dense(q: jax.Array, cache: Cache, spans: Spans, *, scale: float, interpret: bool) -> jax.Array:
    """`[T * G, HEADS, DIM]` -> the same."""
    return _attend(q, cache, None, spans, None, scale, interpret)


def early_rows(
    q: jax.Array, cache: Cache, blocks: jax.Array, spans: Spans, out: jax.Array | None, *, scale: float, interpret: bool
) -> jax.Array:
    """Sparse attention for the rows in the first `EARLY_BLOCKS` blocks. The others keep their values in `out`.

    So early, a row chooses half the blocks or more. Passing over all of them under a mask is then faster than sorting.
    """
    bits = jnp.where((blocks >= 0) & (blocks < EARLY_BLOCKS), 1 << blocks, 0)
    return _attend(q, cache, jnp.bitwise_or.reduce(bits, axis=-1).ravel(), spans, out, scale, interpret)


def _attend(
    q: jax.Array, cache: Cache, masks: jax.Array | None, spans: Spans, out: jax.Array | None, scale: float, interpret: bool
) -> jax.Array:
    """Bit `j` of a row and group's mask admits block `j`.

    Grid: groups, then tiles of tokens, the latest and so the longest first. One warpgroup brings the pages into a
    ring in shared memory, widening E4M3. Each of the others takes four tokens' heads through an online softmax, and
    one's softmax overlaps another's products.
    """
    groups, fp8 = cache.num_kv_heads, cache.kv_dtype == FP8
    consumers = TUNE.get("consumers", 2 if fp8 else 3)
    registers = {2: (200, 104), 3: (160, 32)}[consumers]
    rows, size = len(q) // groups, consumers * TOKENS
    tiles = live_tiles(spans, rows, PAGE, size)
    if masks is not None:
        tiles = tiles._replace(count=jnp.clip(EARLY_BLOCKS * PAGE - tiles.position, 0, tiles.count))
    shape, log2_scale = (WGMMA_ROWS, PAGE), scale * cache.k_scale * mosaic.LOG2_E
    v_dtype = steps.value_dtype(cache.kv_dtype)

    def kernel(
        q_ref: Ref, k_ref: Ref, v_ref: Ref, table_ref: Ref, tiles_ref: Ref, positions_ref: Ref,
        masks_ref: Ref | None, out_ref: Ref, q_smem: Ref, k_smem: Ref, v_smem: Ref, q_ready: Ref, k_ready: Ref, v_ready: Ref, k_free: Ref, v_free: Ref,
    ) -> None:  # fmt: skip
        group, warpgroup = lax.axis_index("group"), lax.axis_index("warpgroup")
        tile = len(tiles.row) - 1 - lax.axis_index("tile")
        request, row, count, position = (tiles_ref[tile, i] for i in range(4))
        end = jnp.where(count > 0, position + count, 0)
        blocks = mosaic.div(end + PAGE - 1, PAGE)

        def page_at(block: jax.Array) -> jax.Array:
            return table_ref[request, jnp.clip(block, 0, spans.page_table.shape[1] - 1)]

        def source(pool_ref: Ref, page: jax.Array) -> Ref:
            return pool_ref.at[jnp.clip(page, 0, cache.num_pages - 1), group]

        def wait_until_free(free: Ref, block: jax.Array) -> None:
            pl.when(block >= STAGES)(lambda: plgpu.barrier_wait(free.at[mosaic.rem(block, STAGES)]))

        def publish(ready: Ref) -> None:
            plgpu.commit_smem()
            plgpu.barrier_arrive(ready)

        def stored_rows(block: jax.Array, page: jax.Array) -> jax.Array:
            return jnp.where(in_pool(page, cache.num_pages), jnp.minimum(end - block * PAGE, PAGE), 0)

        def copy_page(block: jax.Array, page: jax.Array) -> jax.Array:
            slot, upcoming, stored = mosaic.rem(block, STAGES), page_at(block + 1), stored_rows(block, page)
            wait_until_free(k_free, block)
            plgpu.copy_gmem_to_smem(source(k_ref, page), k_smem.at[slot], k_ready.at[slot])
            wait_until_free(v_free, block)

            @pl.when(stored == PAGE)
            def _() -> None:
                plgpu.copy_gmem_to_smem(source(v_ref, page), v_smem.at[slot], v_ready.at[slot])

            @pl.when(stored < PAGE)
            def _() -> None:
                steps.copy_first_rows(source(v_ref, page), v_smem.at[slot], stored)
                publish(v_ready.at[slot])

            return upcoming

        def widen_page(block: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            """Through registers. V is on its way while K is widened, and the next K while V is."""
            page, keys = state
            slot, upcoming, stored = mosaic.rem(block, STAGES), page_at(block + 1), stored_rows(block, page)
            values = steps.read_page(source(v_ref, page))
            wait_until_free(k_free, block)
            k_smem[slot] = mosaic.convert(keys, jnp.bfloat16)
            publish(k_ready.at[slot])
            keys = steps.read_page(source(k_ref, jnp.where(block + 1 < blocks, upcoming, page)))
            wait_until_free(v_free, block)
            v_smem[slot] = values.astype(v_dtype)
            steps.clear_stale_rows(v_smem.at[slot], stored)
            publish(v_ready.at[slot])
            return upcoming, keys

        def attend(admitted: jax.Array | None, block: jax.Array, state: tuple) -> tuple:
            top, total, out, page = state
            slot, upcoming = mosaic.rem(block, STAGES), page_at(block + 1)
            plgpu.barrier_wait(k_ready.at[slot])
            logits = steps.product(q_smem.at[warpgroup], k_smem.at[slot].transpose((1, 0)))
            plgpu.barrier_arrive(k_free.at[slot])
            limit = jnp.where(in_pool(page, cache.num_pages), position + warpgroup * TOKENS - block * PAGE, -PAGE)

            def masked() -> jax.Array:
                limits = limit + mosaic.div(mosaic.iota(shape[:1], 0, WGMMA.reduce(1)), HEADS)
                return jnp.where(mosaic.iota(shape, 1, WGMMA) <= mosaic.spread(limits, shape, 0), logits, -jnp.inf)

            visible = lax.cond(limit < PAGE - 1, masked, lambda: logits)
            new_top = shift = jnp.maximum(top, visible.max(axis=1) * log2_scale)
            if admitted is not None:  # an infinite shift zeroes a row's weights at no cost for each key
                chosen = (admitted & (1 << block)) != 0
                new_top, shift = jnp.where(chosen, new_top, top), jnp.where(chosen, new_top, jnp.inf)
            weights = jnp.exp2(visible * log2_scale - mosaic.spread(shift, shape, 0))
            decay = jnp.exp2(top - new_top)
            total = total * decay + weights.sum(axis=1)
            out, narrow = out * mosaic.spread(decay, shape, 0), weights.astype(v_dtype)
            plgpu.barrier_wait(v_ready.at[slot])
            out = steps.accumulate(out, narrow, v_smem.at[slot])
            plgpu.barrier_arrive(v_free.at[slot])
            return new_top, total, out, upcoming

        @pl.when(warpgroup == consumers)
        def _() -> None:
            plgpu.set_max_registers(registers[1], action="decrease")

            @pl.when(blocks > 0)
            def _() -> None:
                page = page_at(jnp.int32(0))
                if fp8:
                    lax.fori_loop(0, blocks, widen_page, (page, steps.read_page(source(k_ref, page))))
                else:
                    lax.fori_loop(0, blocks, copy_page, page)

            @pl.loop(jnp.maximum(blocks - STAGES, 0), blocks)
            def _(block: jax.Array) -> None:
                plgpu.barrier_wait(k_free.at[mosaic.rem(block, STAGES)])
                plgpu.barrier_wait(v_free.at[mosaic.rem(block, STAGES)])

            # Padding rows belong to no tile. There are always enough tiles for each to clear those of `size` rows.
            @pl.loop(tile * size, jnp.minimum((tile + 1) * size, rows if out is None else 0))
            def _(row: jax.Array) -> None:
                @pl.when(positions_ref[row] < 0)
                def _() -> None:
                    out_ref[row * groups + group] = mosaic.full((HEADS, DIM), 0, q.dtype, mosaic.row_layout(16, 8))

        @pl.when(warpgroup < consumers)
        def _() -> None:
            plgpu.set_max_registers(registers[0], action="increase")

            @pl.when(count > 0)
            def _() -> None:
                tokens = [warpgroup * TOKENS + t for t in range(TOKENS)]
                pairs = [(row + jnp.minimum(token, count - 1)) * groups + group for token in tokens]
                parts = [q_smem.at[warpgroup, pl.ds(t * HEADS, HEADS)] for t in range(TOKENS)]
                for pair, part in zip(pairs, parts, strict=True):
                    plgpu.copy_gmem_to_smem(q_ref.at[pair], part, q_ready.at[warpgroup])
                top, total = (mosaic.full(shape[:1], value, jnp.float32, WGMMA.reduce(1)) for value in (LOWEST, 0))
                state = top, total, mosaic.full(shape, 0, jnp.float32, WGMMA), page_at(jnp.int32(0))
                admitted = None if masks_ref is None else steps.by_token([masks_ref[pair] for pair in pairs])
                plgpu.barrier_wait(q_ready.at[warpgroup])
                _, total, out, _ = lax.fori_loop(0, blocks, functools.partial(attend, admitted), state)
                q_smem[warpgroup] = steps.normalise(out, total, 0, cache.v_scale)
                plgpu.commit_smem()
                for token, pair, part in zip(tokens, pairs, parts, strict=True):
                    pl.when(token < count)(functools.partial(plgpu.copy_smem_to_gmem, part, out_ref.at[pair]))
                plgpu.wait_smem_to_gmem(0)

    run = mosaic.launch(
        kernel,
        name="msa_flash",
        grid={"group": groups, "tile": len(tiles.row)},
        warpgroups=consumers + 1,
        out_type=jax.ShapeDtypeStruct(q.shape, q.dtype) if out is None else (),
        scratch={
            "q_smem": mosaic.operand((consumers, WGMMA_ROWS, DIM), jnp.bfloat16),
            "k_smem": mosaic.operand((STAGES, PAGE, DIM), jnp.bfloat16),
            "v_smem": mosaic.operand((STAGES, PAGE, DIM), v_dtype),
            "q_ready": plgpu.Barrier(num_arrivals=TOKENS, num_barriers=consumers),
            "k_ready": plgpu.Barrier(num_barriers=STAGES),
            "v_ready": plgpu.Barrier(num_barriers=STAGES),
            "k_free": plgpu.Barrier(num_arrivals=consumers, num_barriers=STAGES),
            "v_free": plgpu.Barrier(num_arrivals=consumers, num_barriers=STAGES),
        },
        interpret=interpret,
    )
    inputs = q, cache._k, cache._v, spans.page_table, jnp.stack(tiles, axis=1), live_rows(spans, rows, PAGE)[1], masks
    if out is None:
        return run(*inputs)
    out_ref = jax.new_ref(out)
    run(*inputs, out_ref)
    return jax.freeze(out_ref)
