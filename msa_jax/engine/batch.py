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


class Replay(NamedTuple):
    """What a step needs of its requests' tapes. Request b's position p is in row `origin[b] + p`."""

    origin: Any
    """[B]"""
    rows: Any


def pack_tapes(plan: Plan, sizes: Sizes, columns: int) -> Replay:
    bucket = plan.bucket
    # The step in flight may accept any number of its drafts, so a decode step gets every row that it might need.
    window = 2 * sizes.draft_len + 1
    num_rows = bucket.num_requests * window if bucket.decode else bucket.num_rows
    replay, next_row = Replay(np.zeros(bucket.num_requests, np.int32), np.full((num_rows, columns), -1, np.int32)), 0
    for b, (request, _, _, start, end) in enumerate(plan.rows):
        if bucket.decode:
            start = len(request.tokens) + request.in_flight - 2  # `in_flight` counts this step too.
            end = start + window
        replay.origin[b] = next_row - start
        if request.tape is not None:
            replay.rows[next_row : next_row + end - start] = request.tape.read(start, end)
        next_row += end - start
    return replay
