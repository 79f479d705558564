"""Sparse attention in Triton, for decode and prefill alike."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.cache import FP8, Cache
from pallas_kernels.mosaic import LOG2_E
from pallas_kernels.spans import Spans
from pallas_kernels.triton_device import load_spans, locate, pick, widen

LOWEST = tl.constexpr(-1e30)
"""The largest logit of an empty softmax. Being finite, it keeps differences free of NaN."""


class Schedule(NamedTuple):
    splits: int
    parts: int
    """The most splits of a row, which it gets when most rows are padding."""
    keys: int
    """In one step of a program."""
    warps: int
    stages: int


def schedule(pairs: int, top_k: int, fp8: bool, multiprocessors: int) -> Schedule:
    """For `pairs` rows times groups. Every choice fits the 99 KiB of shared memory of an L4."""
    splits = 1
    while splits < top_k and splits * pairs <= multiprocessors:
        splits *= 2
    # A live row may take its share of a bucket that is a quarter full. A grid of several waves has enough work even
    # then, and its rows stay whole, which spares it the merge.
    parts = 1 if pairs > 2 * multiprocessors else triton.next_power_of_2(min(4 * splits, top_k))
    return Schedule(splits, parts, 128 if fp8 else 64, 4, 3)


@functools.partial(jax.jit, static_argnames=("scale", "multiprocessors", "has_e4m3"))
def attention(
    q: jax.Array, cache: Cache, blocks: jax.Array, spans: Spans, *, scale: float, multiprocessors: int, has_e4m3: bool
) -> jax.Array:
    """`[T, H, D]` over int32 `blocks` `[T, G, k]` -> `[T, H, D]`. `triton_launch.attention_unsupported` has the limits.

    The grid is `(T, G, splits)`. A program takes one row's heads of one group past its share of the chosen pages, with
    an online softmax. Rows vary fastest, so the programs that run together read one group's pages, and in prefill
    often find them in L2. Rows are split only when too few to fill the GPU, and a second launch then merges the parts.
    The programs of padding rows then help with the live ones.
    """
    (rows, groups, top_k), (requests, width) = blocks.shape, spans.page_table.shape
    heads, dim = q.shape[1] // groups, q.shape[2]
    config = schedule(rows * groups, top_k, cache.kv_dtype == FP8, multiprocessors)
    parts = (rows * groups * heads, config.parts)
    out, log_totals = triton_launch.launch(
        msa_sparse_attention,
        *(q, triton_launch.operand(cache._k, has_e4m3), triton_launch.operand(cache._v, has_e4m3), blocks),
        *(spans.page_table, spans.q_lens, spans.kv_lens),
        *(requests, rows, spans.max_q_len, width, cache.num_pages),
        grid=(rows, groups, config.splits),
        out=(
            jax.ShapeDtypeStruct((*parts, dim), q.dtype if config.parts == 1 else jnp.float32),
            jax.ShapeDtypeStruct(parts, jnp.float32),
        ),
        REQUESTS=max(triton.next_power_of_2(requests), 32),
        GROUPS=groups,
        HEADS=heads,
        PADDED_HEADS=max(triton.next_power_of_2(heads), 16),
        DIM=dim,
        PAGE=cache.page_size,
        TOP_K=top_k,
        SLOTS=max(triton.next_power_of_2(top_k), 32),
        SPLITS=config.splits,
        PARTS=config.parts,
        KEYS=min(config.keys, cache.page_size),
        LOGIT_SCALE=scale * cache.k_scale * LOG2_E,
        V_SCALE=cache.v_scale,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    if config.parts > 1:
        merged = jax.ShapeDtypeStruct(q.shape, q.dtype)
        sizes = {"PARTS": config.parts, "DIM": dim, "num_warps": 1, "num_stages": 1}
        out = triton_launch.launch(msa_merge, out, log_totals, grid=parts[:1], out=merged, **sizes)
    return out.reshape(q.shape)


@triton.jit
def msa_sparse_attention(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, blocks_ptr: tl.tensor,
    table_ptr: tl.tensor, q_lens_ptr: tl.tensor, kv_lens_ptr: tl.tensor,
    requests: int, rows: int, max_q_len: int, width: int, num_pages: int, out_ptr: tl.tensor, log_totals_ptr: tl.tensor,
    REQUESTS: tl.constexpr, GROUPS: tl.constexpr, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, DIM: tl.constexpr,
    PAGE: tl.constexpr, TOP_K: tl.constexpr, SLOTS: tl.constexpr, SPLITS: tl.constexpr, PARTS: tl.constexpr,
    KEYS: tl.constexpr, LOGIT_SCALE: tl.constexpr, V_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    row, group, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    slot, head, key, channel = tl.arange(0, SLOTS), tl.arange(0, PADDED_HEADS), tl.arange(0, KEYS), tl.arange(0, DIM)
    starts, q_lens, kv_lens = load_spans(q_lens_ptr, kv_lens_ptr, requests, rows, max_q_len, width * PAGE, REQUESTS)
    splits = SPLITS
    if PARTS > SPLITS:
        live = tl.max(tl.where(q_lens > 0, starts + q_lens, 1), 0)
        splits, parts = tl.minimum(rows * SPLITS // live, PARTS), tl.arange(0, PARTS)
        unused = (split == 0) & (head[:, None] < HEADS) & (parts >= tl.where(row < live, splits, 0))
        tl.store(log_totals_ptr + ((row * GROUPS + group) * HEADS + head[:, None]) * PARTS + parts, LOWEST, unused)
        task = split * rows + row
        row, split = task % live, task // live
        if split >= splits:
            return
    pair = row.to(tl.int64) * GROUPS + group
    blocks = tl.load(blocks_ptr + pair * TOP_K + slot, slot < TOP_K, -1)
    q = _load_rows(q_ptr + pair * HEADS * DIM, head < HEADS, DIM)
    request, seen = locate(row, starts, q_lens, kv_lens)

    # All pages are looked up at once, so that no load in the loop waits for another. `turn` numbers the usable ones.
    causal = (blocks >= 0) & (blocks < tl.cdiv(seen, PAGE))
    pages = tl.load(table_ptr + request.to(tl.int64) * width + blocks, causal, -1)
    usable = ((pages >= 0) & (pages < num_pages)).to(tl.int32)
    turn, count = tl.cumsum(usable, 0) * usable - 1, tl.sum(usable, 0)
    share = tl.cdiv(count, splits)

    STEPS: tl.constexpr = PAGE // KEYS
    E4M3: tl.constexpr = k_ptr.dtype.element_ty != tl.bfloat16
    scale = tl.full((PADDED_HEADS,), LOGIT_SCALE, tl.float32)
    top = tl.full((PADDED_HEADS,), LOWEST, tl.float32)
    totals = tl.zeros((PADDED_HEADS, KEYS), tl.float32)  # summed once at the end, because that takes a barrier
    if E4M3:
        q, scale = _to_float16(q, scale)
        even, odd = tl.zeros((PADDED_HEADS, DIM // 2), tl.float32), tl.zeros((PADDED_HEADS, DIM // 2), tl.float32)
    else:
        values = tl.zeros((PADDED_HEADS, DIM), tl.float32)

    for step in range(split * share * STEPS, tl.minimum((split + 1) * share, count) * STEPS):
        now, first = turn == step // STEPS, step % STEPS * KEYS
        # Stale slots are never loaded: a weight of 0 would not cancel a NaN.
        visible = key < seen - pick(now, blocks) * PAGE - first
        start = ((pick(now, pages).to(tl.int64) * GROUPS + group) * PAGE + first) * DIM
        k = widen(_load_rows(k_ptr + start, visible, DIM))
        logits = tl.where(visible, tl.dot(q, k.T) * scale[:, None], -float("inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - new_top[:, None]), tl.exp2(top - new_top)[:, None]
        top, totals, weights = new_top, totals * decay + weights, weights.to(q.dtype)
        if E4M3:
            v_even, v_odd = _load_channel_pairs(v_ptr + start, visible, DIM)
            even, odd = tl.dot(weights, v_even, even * decay), tl.dot(weights, v_odd, odd * decay)
        else:
            values = tl.dot(weights, _load_rows(v_ptr + start, visible, DIM), values * decay)

    if E4M3:
        values = tl.interleave(even, odd)
    total = tl.sum(totals, 1)
    total = tl.where(total == 0, 1.0, total)
    part = (pair * HEADS + head) * PARTS + split
    tl.store(out_ptr + part[:, None] * DIM + channel, values * (V_SCALE / total)[:, None], head[:, None] < HEADS)
    if PARTS > 1:
        tl.store(log_totals_ptr + part, top + tl.log2(total), head < HEADS)


@triton.jit
def _load_rows(ptr: tl.tensor, wanted: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """`[len(wanted), COLUMNS]`, with zeros in the rows that are not wanted."""
    offsets = tl.arange(0, wanted.shape[0])[:, None] * COLUMNS + tl.arange(0, COLUMNS)
    return tl.load(ptr + offsets, wanted[:, None], 0.0)


@triton.jit
def _load_channel_pairs(ptr: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd channels of E4M3 values, in float16.

    Tensor cores need V transposed. Shared memory transposes 16-bit elements as it is read, but bytes go one by one.
    """
    pairs = _load_rows(ptr.to(tl.pointer_type(tl.uint16)), wanted, DIM // 2)
    even = pairs.to(tl.uint8).to(ptr.dtype.element_ty, bitcast=True)
    odd = (pairs >> 8).to(tl.uint8).to(ptr.dtype.element_ty, bitcast=True)
    return widen(even), widen(odd)


@triton.jit
def _to_float16(q: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """E4M3 widens cheaply only to float16. A power of two fits each head into that range, and `scale` undoes it."""
    q = q.to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(q), 1), 2.0**-64)
    unit = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-14
    return (q * (1 / unit)[:, None]).to(tl.float16), scale * unit


@triton.jit
def msa_merge(
    parts_ptr: tl.tensor, log_totals_ptr: tl.tensor, out_ptr: tl.tensor, PARTS: tl.constexpr, DIM: tl.constexpr
) -> None:
    """A program averages one head's parts, each weighted by its softmax's total. An empty part is not read."""
    head, channel = tl.program_id(0), tl.arange(0, DIM)
    part = head * PARTS + tl.arange(0, PARTS)
    log_totals = tl.load(log_totals_ptr + part)
    parts = tl.load(parts_ptr + part[:, None] * DIM + channel, log_totals[:, None] != LOWEST, 0.0)
    weights = tl.exp2(log_totals - tl.max(log_totals, 0))
    tl.store(out_ptr + head * DIM + channel, tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0))
