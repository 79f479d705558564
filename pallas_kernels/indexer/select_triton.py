"""Selection in Triton: block scores, then an exact top-k."""

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.cache import round_to
from pallas_kernels.indexer import ranking
from pallas_kernels.indexer.ranking import Quota
from pallas_kernels.indexer.scores_triton import block_scores
from pallas_kernels.spans import Spans
from pallas_kernels.triton_device import load_spans, locate, ranked_end

UNRANKED = tl.constexpr(ranking.UNRANKED)
FORCED = tl.constexpr(2**31 - 1)
"""A key above that of any score."""
NO_BLOCK = tl.constexpr(ranking.NO_BLOCK)
CHUNK = 256


@functools.partial(jax.jit, static_argnames=("quota", "multiprocessors", "has_e4m3"))
def select_blocks(
    index_q: jax.Array, pool: jax.Array, spans: Spans, *, quota: Quota, multiprocessors: int, has_e4m3: bool
) -> jax.Array:
    """`[T, G, Di]` -> int32 `[T, G, top_k]`, in two launches. `triton_launch.select_unsupported` has the limits.

    The top-k's grid is `(T * G,)`. A program keeps the best blocks so far in registers, and reads its row's live scores
    a chunk at a time. While the chunk's best beats the worst that is kept, it takes that one's place. Few do after the
    first chunk, so this is less work than sorting, and never more than `top_k` rounds a chunk.
    """
    (rows, groups, _), (requests, width) = index_q.shape, spans.page_table.shape
    scores = block_scores(round_to(index_q, pool.dtype), pool, spans, quota, multiprocessors, has_e4m3)
    return triton_launch.launch(
        msa_top_k,
        *(scores, spans.q_lens, spans.kv_lens),
        *(requests, rows, spans.max_q_len, width),
        grid=(rows * groups,),
        out=jax.ShapeDtypeStruct((rows, groups, quota.top_k), jnp.int32),
        REQUESTS=max(triton.next_power_of_2(requests), 32),
        GROUPS=groups,
        PAGE=pool.shape[1],
        CHUNK=min(max(triton.next_power_of_2(width), 32), CHUNK),
        SLOTS=max(triton.next_power_of_2(quota.top_k), 32),
        TOP_K=quota.top_k,
        LOCAL=quota.local_blocks,
        INIT=quota.init_blocks,
        num_warps=1,  # which reduces without a barrier
        num_stages=1,
    )


@triton.jit
def msa_top_k(
    scores_ptr: tl.tensor, q_lens_ptr: tl.tensor, kv_lens_ptr: tl.tensor,
    requests: int, rows: int, max_q_len: int, width: int, out_ptr: tl.tensor,
    REQUESTS: tl.constexpr, GROUPS: tl.constexpr, PAGE: tl.constexpr, CHUNK: tl.constexpr, SLOTS: tl.constexpr,
    TOP_K: tl.constexpr, LOCAL: tl.constexpr, INIT: tl.constexpr,
) -> None:  # fmt: skip
    pair = tl.program_id(0)
    starts, q_lens, kv_lens = load_spans(q_lens_ptr, kv_lens_ptr, requests, rows, max_q_len, width * PAGE, REQUESTS)
    _, seen = locate(pair // GROUPS, starts, q_lens, kv_lens)
    visible = tl.cdiv(seen, PAGE)
    scores_ptr += pair.to(tl.int64) * width

    # The slots start with the first and the last blocks, which is the answer if no more than TOP_K are visible.
    slot = tl.arange(0, SLOTS)
    kept = slot + tl.where(slot < TOP_K - LOCAL, 0, tl.maximum(visible - TOP_K, 0))
    kept_keys = tl.where((slot >= INIT) & (slot < TOP_K - LOCAL), UNRANKED, FORCED)
    end = ranked_end(visible, TOP_K, LOCAL, INIT)
    offset = tl.arange(0, CHUNK)
    scores = tl.load(scores_ptr + INIT + offset, INIT + offset < end, 0.0)
    for first in range(INIT, end, CHUNK):
        block = first + offset
        keys = tl.where(block < end, _ordered(scores), UNRANKED)
        scores = tl.load(scores_ptr + block + CHUNK, block + CHUNK < end, 0.0)  # arrives during the rounds
        best, worst = tl.max(keys, 0), tl.min(kept_keys, 0)
        while best > worst:
            # Among equals the lowest id enters first, and the highest leaves first.
            enters = tl.min(tl.where(keys == best, block, NO_BLOCK), 0)
            candidates = tl.where(kept_keys == worst, kept, -1)
            leaves = candidates == tl.max(candidates, 0)
            kept, kept_keys = tl.where(leaves, enters, kept), tl.where(leaves, best, kept_keys)
            keys = tl.where(block == enters, UNRANKED, keys)
            best, worst = tl.max(keys, 0), tl.min(kept_keys, 0)

    place = tl.sum((kept[None, :] < kept[:, None]).to(tl.int32), 1)
    tl.store(out_ptr + pair.to(tl.int64) * TOP_K + place, tl.where(kept < visible, kept, -1), place < TOP_K)


@triton.jit
def _ordered(scores: tl.tensor) -> tl.tensor:
    """`ranking.ordered`."""
    bits = tl.where(scores == scores, scores, -float("inf")).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
