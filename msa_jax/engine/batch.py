"""A step's inputs, packed into one int32 array so that they reach the device in one transfer."""

import math
from typing import Any, NamedTuple

import numpy as np

from msa_jax.engine.buckets import Bucket, Sizes
from msa_jax.engine.scheduler import Plan


class Batch(NamedTuple):
    """Views of the packed array: NumPy's on the host, JAX's on the device. B counts requests and T token rows."""

    page_table: Any
    """[B, P]"""
    seat: Any
    """[B]. Padding has `max_batch`, which is no seat."""
    sealed: Any
    """[B]"""
    top_k: Any
    """[B]"""
    float_bits: Any
    """[B, 2]: temperature and top-p."""
    key: Any
    """[B, 2]"""
    q_lens: Any
    """[B]. This and the rest are for prefill: a decode step reads its inputs from the seats."""
    kv_lens: Any
    """[B]"""
    ahead: Any
    """[B, L]: the tokens that follow the chunk, and -1 past the prompt's end."""
    tokens: Any
    """[T]"""


def _shapes(bucket: Bucket, sizes: Sizes) -> Batch:
    b, t = bucket.num_requests, bucket.num_rows
    return Batch((b, sizes.table_width), (b,), (b,), (b,), (b, 2), (b, 2), (b,), (b,), (b, sizes.lookahead or 1), (t,))


def unpack(packed: Any, bucket: Bucket, sizes: Sizes) -> Batch:
    views, start = [], 0
    for shape in _shapes(bucket, sizes):
        views.append(packed[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return Batch(*views)


def pack(plan: Plan, sizes: Sizes, num_pages: int) -> np.ndarray:
    packed = np.zeros(sum(map(math.prod, _shapes(plan.bucket, sizes))), np.int32)
    batch = unpack(packed, plan.bucket, sizes)
    batch.seat[:], batch.ahead[:] = sizes.max_batch, -1
    floats, row_start = batch.float_bits.view(np.float32), 0
    for b, (request, sealed, _, start, end) in enumerate(plan.rows):
        batch.page_table[b, : len(request.pages)] = request.pages
        batch.seat[b], batch.sealed[b] = request.seat, sealed
        if (params := request.params).temperature:
            batch.top_k[b], floats[b], batch.key[b] = params.top_k, (params.temperature, params.top_p), request.key
        if not plan.bucket.decode:
            batch.q_lens[b], batch.kv_lens[b] = end - start, end
            ahead = request.tokens[end : end + batch.ahead.shape[1]]
            batch.ahead[b, : len(ahead)] = ahead
            batch.tokens[row_start : row_start + end - start] = request.tokens[start:end]
            row_start += end - start
    # Read as unsigned, a negative id is above the pool too.
    if batch.page_table.view(np.uint32).max() >= num_pages:
        page = batch.page_table[(batch.page_table < 0) | (batch.page_table >= num_pages)][0]
        raise ValueError(f"page_table holds page {page}; the pool's pages are 0 to {num_pages - 1}")
    return packed
