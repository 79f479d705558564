"""One rank's rows, packed into one int32 array so that they reach the device in one transfer."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from msa_jax.engine.host.buckets import Bucket, Sizes
from msa_jax.engine.host.plan import Row

DEVICE_STOPS = 8
"""The device knows this many of a request's stop tokens. The host finds the others, as it finds stop strings."""


class Batch(NamedTuple):
    """Views of the packed array: NumPy's on the host, JAX's on the device. B counts requests and T token rows."""

    page_table: Any
    """[B, P]"""
    seat: Any
    """[B], as are the next eight."""
    start: Any
    count: Any
    """0 in padding."""
    from_prompt: Any
    sealed: Any
    final_len: Any
    has_rules: Any
    top_k: Any
    wants_logprobs: Any
    floats: Any
    """[B, 3]: the bits of temperature, top-p and min-p."""
    key: Any
    """[B, 2]"""
    stop_ids: Any
    """[B, DEVICE_STOPS], filled up with -1."""
    ahead: Any
    """[B, L]: the tokens that follow a prompt's chunk, and -1 past its end."""
    tokens: Any
    """[T]: the prompts' chunks, end to end."""
    forbidden: Any
    """[B, ceil(vocab / 32)]: a bit for each token. It has no columns in a bucket that no guide can be in."""


def _shapes(bucket: Bucket, sizes: Sizes) -> Batch:
    b = bucket.num_requests
    words = sizes.mask_words if bucket.steps == 1 and not bucket.greedy else 0
    return Batch(*[(b,)] * len(Batch._fields))._replace(
        page_table=(b, sizes.table_width),
        floats=(b, 3),
        key=(b, 2),
        stop_ids=(b, DEVICE_STOPS),
        ahead=(b, sizes.lookahead or 1),
        tokens=(bucket.num_rows,),
        forbidden=(b, words),
    )


def unpack(packed: Any, bucket: Bucket, sizes: Sizes) -> Batch:
    views, start = [], 0
    for shape in _shapes(bucket, sizes):
        views.append(packed[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return Batch(*views)


def pack(rows: Sequence[Row], bucket: Bucket, sizes: Sizes, num_pages: int) -> np.ndarray:
    packed = np.zeros(sum(map(math.prod, _shapes(bucket, sizes))), np.int32)
    batch = unpack(packed, bucket, sizes)
    batch.stop_ids[:] = batch.ahead[:] = -1
    if not rows:
        return packed
    requests, live = [row.request for row in rows], slice(len(rows))
    batch.seat[live] = [request.seat for request in requests]
    batch.start[live] = [row.start for row in rows]
    batch.count[live] = [row.count for row in rows]
    batch.from_prompt[live] = [row.from_prompt for row in rows]
    batch.sealed[live] = [row.sealed for row in rows]
    batch.final_len[live] = [request.final_len for request in requests]
    if not bucket.greedy:
        _pack_settings(batch, rows)
    first_row = 0
    for b, (row, request) in enumerate(zip(rows, requests, strict=True)):
        batch.page_table[b, : len(request.pages)] = request.pages
        for column, token in enumerate(itertools.islice(request.stop_ids, DEVICE_STOPS)):
            batch.stop_ids[b, column] = token
        if row.from_prompt:
            end = row.start + row.count
            ahead = request.tokens[end : end + batch.ahead.shape[1]]
            batch.ahead[b, : len(ahead)] = ahead
            batch.tokens[first_row : first_row + row.count] = request.tokens[row.start : end]
            first_row += row.count
    table = batch.page_table[live, : max(len(request.pages) for request in requests)]
    if (outside := table[(table < 0) | (table >= num_pages)]).size:
        raise ValueError(f"page_table holds page {outside[0]}; the pool's pages are 0 to {num_pages - 1}")
    return packed


def _pack_settings(batch: Batch, rows: Sequence[Row]) -> None:
    floats = batch.floats.view(np.float32)
    floats[:] = 0, 1, 0
    for b, row in enumerate(rows):
        request, params = row.request, row.request.params
        batch.has_rules[b] = row.emits and request.rules is not None
        batch.wants_logprobs[b] = params.logprobs is not None
        if params.temperature:
            floats[b] = params.temperature, params.top_p, params.min_p
            batch.top_k[b] = params.top_k
            batch.key[b] = request.key
        if row.mask is not None:
            batch.forbidden[b] = ~row.mask.view(np.int32)


class Replay(NamedTuple):
    """What a step needs of its requests' tapes. Request b's position p is in row `origin[b] + p`."""

    origin: Any
    """[B]"""
    rows: Any


def pack_tapes(rows: Sequence[Row], bucket: Bucket, sizes: Sizes, columns: int) -> Replay:
    # The step in flight may accept any number of its drafts, so a seat gets every position that it might run.
    window = sizes.width + sizes.draft_len
    table = np.full((bucket.chunk + bucket.num_requests * window, columns), -1, np.int32)
    origin, next_row = np.zeros(bucket.num_requests, np.int32), 0
    for b, row in enumerate(rows):
        count = row.count if row.from_prompt else window
        if row.request.tape is None:
            origin[b] = len(table)  # Whatever its position, it reads past the table, where there are no choices.
        else:
            origin[b] = next_row - row.start
            table[next_row : next_row + count] = row.request.tape.read(row.start, row.start + count)
            next_row += count
    return Replay(origin, table)


class Embeddings(NamedTuple):
    given: Any
    """bool [T]"""
    vectors: Any
    """[T, hidden]"""


def pack_embeddings(rows: Sequence[Row], bucket: Bucket, hidden_size: int, dtype: Any) -> Embeddings:
    packed = Embeddings(np.zeros(bucket.num_rows, bool), np.zeros((bucket.num_rows, hidden_size), dtype))
    first_row = 0
    for row in (row for row in rows if row.from_prompt):
        for part in row.embedded:
            start, end = max(part.start, row.start), min(part.end, row.start + row.count)
            where = slice(first_row + start - row.start, first_row + end - row.start)
            packed.given[where] = True
            packed.vectors[where] = part.vectors[start - part.start : end - part.start]
        first_row += row.count
    return packed
