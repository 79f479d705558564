"""Attention over a paged cache: causal, over chosen blocks or over all, and not causal, within a window."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import dispatch, triton_launch
from pallas_kernels.attention import attend_mgpu, policy, reference
from pallas_kernels.cache import FP8, Cache, typed
from pallas_kernels.checks import check_array, check_at_least, check_type, checked_positive
from pallas_kernels.gradients import differentiable
from pallas_kernels.options import BackendLike, Options
from pallas_kernels.spans import Spans, checked_spans


def sparse_attention(
    q: jax.Array,
    cache: Cache,
    blocks: jax.Array,
    spans: Spans,
    *,
    scale: float | None = None,
    backend: BackendLike = "auto",
) -> jax.Array:
    """Attend to the tokens of `blocks` `[T, G, k]` that are not in the row's future: `[T, H, D]` -> `[T, H, D]`.

    Head `h` belongs to group `h // (H // G)`. A row's ids must not repeat. Negative ids, future blocks and pages
    outside the pool are skipped, and a row with nothing to attend to gives zeros. `scale` defaults to `D ** -0.5`.
    """
    return _attention("sparse_attention", q, cache, blocks, spans, scale, backend)


def dense_attention(
    q: jax.Array, cache: Cache, spans: Spans, *, scale: float | None = None, backend: BackendLike = "auto"
) -> jax.Array:
    """`sparse_attention` with every block chosen."""
    return _attention("dense_attention", q, cache, None, spans, scale, backend)


def window_attention(
    q: jax.Array,
    cache: Cache,
    spans: Spans,
    *,
    window: int | None = None,
    scale: float | None = None,
    backend: BackendLike = "auto",
) -> jax.Array:
    """Attention that is not causal, for a few rows a request: `[T, H, D]` -> `[T, H, D]`.

    A row at position p sees all the rows of its request, and of the tokens before them those above `p - window`.
    With no `window` it sees them all. No page before the window is read.
    """
    op = "window_attention"
    spans, scale = _checked(op, q, cache, spans, scale)
    if window is not None:
        check_at_least(op, 1, window=window)
    capacity, options = spans.page_table.shape[1] * cache.page_size, Options.of(backend)
    settings: dict[str, Any] = {"window": min(int(window or capacity), capacity), "scale": scale}
    definition = functools.partial(reference.window_attention, platform=options.platform)
    triton = triton_launch.attention_unsupported(q, cache, None)
    chosen = dispatch.choose(op, options, attend_mgpu.unsupported(q, cache), triton=triton)
    if chosen == "reference":
        return definition(q, cache, spans, **settings)
    if chosen == "triton":
        from pallas_kernels.attention import rows_triton

        kernel = functools.partial(rows_triton.window_attention, device=options.device)
    else:
        kernel = functools.partial(
            attend_mgpu.window_attention, multiprocessors=options.multiprocessors, interpret=options.interpret
        )
    return differentiable(kernel, definition, **settings)(q, jax.tree.map(typed, cache), spans)


def _checked(op: str, q: jax.Array, cache: Cache, spans: Spans, scale: float | None) -> tuple[Spans, float]:
    check_type(op, "cache", cache, Cache)
    check_array(op, "q", q, ("T", "H", cache.head_dim))
    if q.shape[1] % cache.num_kv_heads:
        raise ValueError(f"{op}: q has {q.shape[1]} heads; it needs a multiple of the cache's {cache.num_kv_heads}")
    if q.dtype.itemsize < 2:
        raise ValueError(f"{op}: q has dtype {q.dtype}; it must have 16 bits or more")
    spans = checked_spans(op, spans, len(q), cache.page_size)
    return spans, cache.head_dim**-0.5 if scale is None else checked_positive(op, "scale", scale)


def _attention(
    op: str,
    q: jax.Array,
    cache: Cache,
    blocks: jax.Array | None,
    spans: Spans,
    scale: float | None,
    backend: BackendLike,
) -> jax.Array:
    spans, scale = _checked(op, q, cache, spans, scale)
    if op == "sparse_attention":
        check_array(op, "blocks", blocks, (len(q), cache.num_kv_heads, "top_k"), jnp.integer)
    options = Options.of(backend)
    triton = triton_launch.attention_unsupported(q, cache, blocks)
    chosen = dispatch.choose(op, options, attend_mgpu.unsupported(q, cache), triton=triton)
    definition = functools.partial(reference.attention, platform=options.platform)
    if chosen == "reference":
        return definition(q, cache, blocks, spans, scale=scale)
    blocks, cache = None if blocks is None else blocks.astype(jnp.int32), jax.tree.map(typed, cache)
    if chosen == "triton":
        from pallas_kernels.attention import rows_triton

        kernel = functools.partial(rows_triton.attention, device=options.device)
        return differentiable(kernel, definition, scale=scale)(q, cache, blocks, spans)
    top_k = None if blocks is None else blocks.shape[2]
    fp8 = cache.kv_dtype == FP8
    splits = policy.splits(q.shape, cache.num_kv_heads, spans.max_q_len, top_k, options, fp8=fp8)
    if splits.number:
        choice_cost = policy.decoding_cost(q.shape, cache.num_kv_heads, spans.max_q_len, options, fp8=fp8)
    else:
        choice_cost = policy.sorting_cost(q.shape, cache.num_kv_heads, spans.page_table.shape)
    dispatch.add_reason(splits.reason + "; flash for tokens that choose alike" * bool(splits.number and choice_cost))
    return attend_mgpu.attention(
        q,
        cache,
        blocks,
        spans,
        scale=scale,
        splits=splits.number,
        choice_cost=choice_cost,
        multiprocessors=options.multiprocessors,
        interpret=options.interpret,
        invariant=options.invariant,
        may_branch=options.branches_on_device,
    )
