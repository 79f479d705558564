"""One rank's spans, packed into one int32 array so that they reach the device in one transfer."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from msa_jax.engine.host.buckets import Bucket, Sizes
from msa_jax.engine.host.plan import Span

DEVICE_STOPS = 8
"""The device knows this many of a request's stop tokens. The host finds the others, as it finds stop strings."""


class Batch(NamedTuple):
    """Views of the packed array: NumPy's on the host, JAX's on the device. B counts requests and T token rows."""

    page_table: Any
    """[B, P]"""
    seat: Any
    """[B], as are the next ten."""
    start: Any
    """0 where the seat knows it and no tape needs it, so that one step of decoding is packed as the last was."""
    count: Any
    """0 in padding."""
    from_prompt: Any
    sealed: Any
    final_len: Any
    forced: Any
    """Whether its tape holds choices for its rows."""
    guided: Any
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


def _shapes(bucket: Bucket, sizes: Sizes) -> Batch:
    b = bucket.num_requests
    return Batch(*[(b,)] * len(Batch._fields))._replace(
        page_table=(b, sizes.table_width),
        floats=(b, 3),
        key=(b, 2),
        stop_ids=(b, DEVICE_STOPS),
        ahead=(b, sizes.lookahead or 1),
        tokens=(bucket.num_rows,),
    )


def unpack(packed: Any, bucket: Bucket, sizes: Sizes) -> Batch:
    views, start = [], 0
    for shape in _shapes(bucket, sizes):
        views.append(packed[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return Batch(*views)


def pack(spans: Sequence[Span], bucket: Bucket, sizes: Sizes, num_pages: int) -> np.ndarray:
    packed = np.zeros(sum(map(math.prod, _shapes(bucket, sizes))), np.int32)
    batch = unpack(packed, bucket, sizes)
    batch.stop_ids[:] = batch.ahead[:] = -1
    if not spans:
        return packed
    requests, live = [span.request for span in spans], slice(len(spans))
    batch.seat[live] = [request.seat for request in requests]
    batch.start[live] = [span.start if span.from_prompt or span.forced else 0 for span in spans]
    batch.count[live] = [span.count for span in spans]
    batch.from_prompt[live] = [span.from_prompt for span in spans]
    batch.sealed[live] = [span.sealed for span in spans]
    batch.final_len[live] = [request.final_len for request in requests]
    batch.forced[live] = [span.forced for span in spans]
    if not bucket.greedy:
        _pack_settings(batch, spans)
    first_row = 0
    for b, (span, request) in enumerate(zip(spans, requests, strict=True)):
        batch.page_table[b, : len(request.pages)] = request.pages
        for column, token in enumerate(itertools.islice(request.stop_ids, DEVICE_STOPS)):
            batch.stop_ids[b, column] = token
        if span.from_prompt:
            end = span.start + span.count
            ahead = request.tokens[end : end + batch.ahead.shape[1]]
            batch.ahead[b, : len(ahead)] = ahead
            batch.tokens[first_row : first_row + span.count] = request.tokens[span.start : end]
            first_row += span.count
    table = batch.page_table[live, : max(len(request.pages) for request in requests)]
    if (outside := table[(table < 0) | (table >= num_pages)]).size:
        raise ValueError(f"page_table holds page {outside[0]}; the pool's pages are 0 to {num_pages - 1}")
    return packed


def _pack_settings(batch: Batch, spans: Sequence[Span]) -> None:
    floats = batch.floats.view(np.float32)
    floats[:] = 0, 1, 0
    for b, span in enumerate(spans):
        request, params = span.request, span.request.params
        batch.guided[b] = span.guided
        batch.has_rules[b] = span.emits and request.rules is not None
        batch.wants_logprobs[b] = params.logprobs is not None
        if params.temperature:
            floats[b] = params.temperature, params.top_p, params.min_p
            batch.top_k[b] = params.top_k
            batch.key[b] = request.key


def pack_tapes(spans: Sequence[Span], bucket: Bucket, sizes: Sizes, columns: int) -> np.ndarray:
    """The forced choices: a row for each that the prompts may take, and then a window of rows for each request."""
    table, first_row = np.zeros((window_start(bucket.num_requests, bucket, sizes), columns), np.int32), 0
    for b, span in enumerate(spans):
        if span.from_prompt:
            rows = table[first_row : (first_row := first_row + span.count)]
        else:
            rows = table[window_start(b, bucket, sizes) : window_start(b + 1, bucket, sizes)]
        if span.forced:
            assert span.request.tape is not None
            rows[:] = span.request.tape.read(span.start, span.start + len(rows))
    return table


def window_start(request: Any, bucket: Bucket, sizes: Sizes) -> Any:
    """The step in flight may accept any number of its drafts, so a window has every position that a seat might run."""
    return bool(bucket.chunk) * bucket.num_rows + request * (sizes.width + sizes.draft_len)


class Embeddings(NamedTuple):
    given: Any
    """bool [T]"""
    vectors: Any
    """[T, hidden]"""


def pack_embeddings(spans: Sequence[Span], bucket: Bucket, hidden_size: int, dtype: Any) -> Embeddings:
    packed = Embeddings(np.zeros(bucket.num_rows, bool), np.zeros((bucket.num_rows, hidden_size), dtype))
    first_row = 0
    for span in (span for span in spans if span.from_prompt):
        for part in span.embedded:
            start, end = max(part.start, span.start), min(part.end, span.start + span.count)
            where = slice(first_row + start - span.start, first_row + end - span.start)
            packed.given[where] = True
            packed.vectors[where] = part.vectors[start - part.start : end - part.start]
        first_row += span.count
    return packed
