"""The gradients of paged attention, with the pages in the outer loop.

As in sparse prefill, the choices are sorted by page. A block of the grid keeps one page's K and V in shared memory and
their gradients in registers, while the tokens that chose the page stream past. Each choice yields a part of a query's
gradient. Dense attention is the case where every block is chosen.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.attention import choices
from pallas_kernels.attention import tiles_mgpu as steps
from pallas_kernels.attention.tiles_mgpu import COLUMNS, HEADS, TOKENS, Softmax
from pallas_kernels.cache import BF16, Cache
from pallas_kernels.mosaic import DIM, PAGE, WGMMA, WGMMA_ROWS, Ref
from pallas_kernels.spans import Spans, live_rows

STRETCH = 512
"""The most choices of one block of the grid, so that a page which every token chose is no bottleneck."""
STAGES = 3
HALF = PAGE // 2


def gradients(
    q: jax.Array,
    cache: Cache,
    blocks: jax.Array | None,
    spans: Spans,
    result: Softmax,
    d_out: jax.Array,
    *,
    scale: float,
    interpret: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """With respect to `q` `[T * G, HEADS, DIM]`, and in float32 to the pools of K and V."""
    groups, width = cache.num_kv_heads, spans.page_table.shape[1]
    rows, top_k = len(q) // groups, width if blocks is None else blocks.shape[2]
    logit_scale = scale * cache.k_scale
    # Stale keys get a weight of 0, which does not cancel a NaN.
    k, v = jnp.nan_to_num(cache._k.astype(BF16), posinf=0, neginf=0), cache._v.astype(BF16)
    # Each head's two sums over its keys travel together: the softmax's, and that of each weight times its gradient.
    mean_d_weight = (result.out.astype(jnp.float32) * d_out).sum(axis=-1) / cache.v_scale
    sums = jnp.concatenate([result.log_sums, mean_d_weight], axis=-1)

    def one_pass(totals: list[jax.Array], inputs: tuple) -> tuple[list[jax.Array], jax.Array]:
        *tensors, blocks, request, position = inputs
        if blocks is None:
            blocks = jnp.broadcast_to(jnp.arange(width), (len(request), groups, width))
        used, keys, limits = choices.locate(blocks, spans.page_table, request, position, cache.num_pages)
        keys, ordered = choices.sort(used, keys, jnp.arange(used.size).reshape(used.shape), limits)
        work = _stretches(keys, groups, cache.num_pages, spans.page_table.size)
        q, d_out, sums = (lax.collapse(x, 0, 2) for x in tensors)
        d_q, *parts = _differentiate(q, d_out, sums, k, v, work, ordered, top_k, logit_scale, interpret)
        d_q = jnp.where(used[..., None, None], d_q.reshape(*used.shape, HEADS, DIM), 0).sum(axis=2, dtype=jnp.float32)
        at = work[:, 0], work[:, 1]
        totals = [total.at[at].add(part, mode="drop") for total, part in zip(totals, parts, strict=True)]
        return totals, (d_q * (logit_scale * cache.v_scale)).astype(q.dtype)

    by_row = [x.reshape(rows, groups, *x.shape[1:]) for x in (q, d_out, sums)]
    passes = choices.in_passes((*by_row, blocks, *live_rows(spans, rows, PAGE)), groups * top_k)
    (d_k, d_v), d_q = lax.scan(one_pass, [jnp.zeros(k.shape, jnp.float32)] * 2, passes)
    return d_q.reshape(-1, HEADS, DIM)[: len(q)], d_k * (logit_scale * cache.v_scale), d_v * cache.v_scale


def _stretches(keys: jax.Array, groups: int, num_pages: int, table_size: int) -> jax.Array:
    """Cut the sorted choices into stretches of one key: `[stretches, 4]`, the page, group, start and length of each.

    The number of stretches is a static bound. Spare ones are empty, and their group is out of range.
    """
    num_keys, most_keys = groups * num_pages, groups * min(num_pages, table_size)
    edges = jnp.searchsorted(keys, jnp.arange(num_keys + 1), method="scan_unrolled")
    cuts = pl.cdiv(jnp.diff(edges), STRETCH)
    ends, stretch = jnp.cumsum(cuts), jnp.arange(min(len(keys) // STRETCH + most_keys, len(keys)))
    key = jnp.searchsorted(ends, stretch, side="right", method="scan_unrolled")
    start = edges[key] + (stretch - (ends - cuts)[key]) * STRETCH
    length = jnp.where(key < num_keys, jnp.minimum(edges[key + 1] - start, STRETCH), 0)
    return jnp.stack([key % num_pages, key // num_pages, start, length], axis=1)


def _differentiate(
    q: jax.Array,
    d_out: jax.Array,
    sums: jax.Array,
    k: jax.Array,
    v: jax.Array,
    work: jax.Array,
    ordered: jax.Array,
    top_k: int,
    scale: float,
    interpret: bool,
) -> list[jax.Array]:
    """Returns, unscaled, each choice's part of the queries' gradient and each stretch's part of K's and of V's.

    Grid: one block a stretch, which it walks in tiles of four tokens. The gradients of K and V would fill all the
    registers of one warpgroup, so two take half the keys each. Keys are the rows of the products, which leaves the
    weights and their gradients in registers, just as the next products need them. Only the queries' gradient sums
    over all keys: for that the halves meet in shared memory, and each warpgroup takes half the channels. That meeting
    also shows that both are done with the tile before, whose buffers are then refilled.
    """
    shape = (HALF, WGMMA_ROWS)

    def kernel(
        q_ref: Ref, d_out_ref: Ref, sums_ref: Ref, k_ref: Ref, v_ref: Ref, work_ref: Ref, ordered_ref: Ref,
        d_q_ref: Ref, d_k_ref: Ref, d_v_ref: Ref,
        *, q_smem: Ref, d_out_smem: Ref, sums_smem: Ref, k_smem: Ref, v_smem: Ref, d_logits_smem: Ref, d_q_smem: Ref,
        page_ready: Ref, tile_ready: Ref, halves_ready: Ref,
    ) -> None:  # fmt: skip
        stretch, warpgroup = lax.axis_index("stretch"), lax.axis_index("warpgroup")
        page, group, start, count = (work_ref[stretch, i] for i in range(4))
        own = pl.ds(pl.multiple_of(warpgroup * HALF, HALF), HALF)

        def read(tile: jax.Array | int) -> list[jax.Array]:
            """Entries past the stretch's end repeat its last."""
            return [ordered_ref[start + jnp.minimum(tile * TOKENS + t, count - 1)] for t in range(TOKENS)]

        def fetch(tile: jax.Array | int, entries: list[jax.Array]) -> None:
            stage = mosaic.rem(jnp.int32(tile), STAGES)
            for t, entry in enumerate(entries):

                @pl.when((tile * TOKENS < count) & (warpgroup == t % 2))
                def _(t: int = t, entry: jax.Array = entry) -> None:
                    pair, rows = mosaic.div(entry, PAGE * top_k), pl.ds(t * HEADS, HEADS)
                    plgpu.copy_gmem_to_smem(q_ref.at[pair], q_smem.at[stage, rows], tile_ready.at[stage])
                    plgpu.copy_gmem_to_smem(d_out_ref.at[pair], d_out_smem.at[stage, rows], tile_ready.at[stage])
                    plgpu.copy_gmem_to_smem(sums_ref.at[pair], sums_smem.at[stage, t], tile_ready.at[stage])

        def by_column(stage: jax.Array, first: int) -> jax.Array:
            tokens = [mosaic.load(sums_smem.at[stage, t, pl.ds(first, HEADS)], COLUMNS) for t in range(TOKENS)]
            return mosaic.spread(jnp.concatenate(tokens), shape, 1)

        def step(tile: jax.Array, totals: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            stage, entries, upcoming = mosaic.rem(tile, STAGES), read(tile), read(tile + STAGES - 1)
            live = [tile * TOKENS + t < count for t in range(TOKENS)]
            limits = [jnp.where(on, e & (PAGE - 1), -1) - warpgroup * HALF for on, e in zip(live, entries, strict=True)]
            visible = mosaic.iota(shape, 0, WGMMA) <= mosaic.spread(steps.by_token(limits, COLUMNS), shape, 1)
            plgpu.barrier_wait(tile_ready.at[stage])
            logits = steps.product(k_smem.at[own], q_smem.at[stage].transpose((1, 0)))
            weights = jnp.where(visible, jnp.exp2(logits * (scale * mosaic.LOG2_E) - by_column(stage, 0)), 0.0)
            d_weights = steps.product(v_smem.at[own], d_out_smem.at[stage].transpose((1, 0)))
            d_logits = jnp.where(visible, weights * (d_weights - by_column(stage, HEADS)), 0.0).astype(BF16)
            d_logits_smem[tile & 1, own] = d_logits
            plgpu.commit_smem()
            plgpu.barrier_arrive(halves_ready.at[tile & 1])
            d_v = steps.accumulate(totals[1], weights.astype(BF16), d_out_smem.at[stage])
            d_k = steps.accumulate(totals[0], d_logits, q_smem.at[stage])

            def meanwhile() -> None:
                fetch(tile + STAGES - 1, upcoming)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                mosaic.sync_warps()

            plgpu.barrier_wait(halves_ready.at[tile & 1])
            d_q = steps.product(d_logits_smem.at[tile & 1].transpose((1, 0)), k_smem.at[:, own], meanwhile)
            d_q_smem[warpgroup] = d_q.astype(BF16)
            plgpu.commit_smem()
            for t, entry in enumerate(entries):

                @pl.when(live[t])
                def _(t: int = t, entry: jax.Array = entry) -> None:
                    source = d_q_smem.at[warpgroup, pl.ds(t * HEADS, HEADS)]
                    plgpu.copy_smem_to_gmem(source, d_q_ref.at[mosaic.div(entry, PAGE), :, own])

            return d_k, d_v

        @pl.when(count > 0)
        def _() -> None:
            for ref, smem in ((k_ref, k_smem), (v_ref, v_smem)):
                plgpu.copy_gmem_to_smem(ref.at[page, group, own], smem.at[own], page_ready)
            for tile in range(STAGES - 1):
                fetch(tile, read(tile))
            zeros = mosaic.full((HALF, DIM), 0, jnp.float32, WGMMA)
            plgpu.barrier_wait(page_ready)
            d_k, d_v = lax.fori_loop(0, mosaic.div(count + TOKENS - 1, TOKENS), step, (zeros, zeros))
            mosaic.store(d_k_ref.at[stretch, own], d_k)
            mosaic.store(d_v_ref.at[stretch, own], d_v)
            plgpu.wait_smem_to_gmem(0)

    page_parts = jax.ShapeDtypeStruct((len(work), PAGE, DIM), jnp.float32)
    return mosaic.launch(
        kernel,
        name="msa_attention_backward",
        grid={"stretch": len(work)},
        warpgroups=2,
        out_type=[jax.ShapeDtypeStruct((len(ordered), HEADS, DIM), BF16), page_parts, page_parts],
        scratch={
            "q_smem": mosaic.operand((STAGES, WGMMA_ROWS, DIM), BF16),
            "d_out_smem": mosaic.operand((STAGES, WGMMA_ROWS, DIM), BF16),
            "sums_smem": plgpu.SMEM((STAGES, TOKENS, 2 * HEADS), jnp.float32),
            "k_smem": mosaic.operand((PAGE, DIM), BF16),
            "v_smem": mosaic.operand((PAGE, DIM), BF16),
            "d_logits_smem": mosaic.operand((2, PAGE, WGMMA_ROWS), BF16),
            "d_q_smem": mosaic.operand((2, WGMMA_ROWS, DIM // 2), BF16),
            "page_ready": plgpu.Barrier(num_arrivals=4),
            "tile_ready": plgpu.Barrier(num_arrivals=3 * TOKENS, num_barriers=STAGES),
            "halves_ready": plgpu.Barrier(num_arrivals=2, num_barriers=2),
        },
        interpret=interpret,
    )(q, d_out, sums, k, v, work, ordered)
