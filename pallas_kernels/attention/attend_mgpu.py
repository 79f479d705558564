"""Attention on Hopper: the entry to its kernels."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention import backward_mgpu, decode_mgpu, flash_mgpu, prefill_mgpu, sorted_mgpu
from pallas_kernels.attention.steps_mgpu import FEW_HEADS, HEADS, Softmax
from pallas_kernels.cache import BF16, FP8, Cache
from pallas_kernels.dispatch import at_most, needs
from pallas_kernels.mosaic import DIM, PAGE
from pallas_kernels.spans import Spans

INVARIANT_DENSE_SPLITS = 8
"""Decode needs splits to fill the GPU, and prefill must then have the same. Each writes a partial output."""


def unsupported(q: jax.Array, cache: Cache) -> str | None:
    return at_most(heads_per_group=(q.shape[1] // cache.num_kv_heads, HEADS)) or needs(
        page_size=(cache.page_size, (PAGE,)),
        head_dim=(cache.head_dim, (DIM,)),
        kv_dtype=(cache.kv_dtype, (BF16, FP8)),
        q_dtype=(q.dtype, (BF16,)),
    )


@functools.partial(
    jax.jit,
    static_argnames=("scale", "splits", "choice_cost", "multiprocessors", "interpret", "invariant", "may_branch"),
)
def attention(
    q: jax.Array,
    cache: Cache,
    blocks: jax.Array | None,
    spans: Spans,
    *,
    scale: float,
    splits: int,
    choice_cost: float | None = None,
    multiprocessors: int,
    interpret: bool,
    invariant: bool = False,
    may_branch: bool = False,
) -> jax.Array:
    """`splits` and `choice_cost` are as `policy` gives them. A group is padded to 8 or 16 heads."""
    settings: dict[str, Any] = {"scale": scale, "multiprocessors": multiprocessors, "interpret": interpret}
    groups = cache.num_kv_heads

    def softmax(q: jax.Array, cache: Cache, blocks: jax.Array | None, spans: Spans) -> Softmax:
        if blocks is None and splits:
            return decode_mgpu.dense(q, cache, spans, **settings)
        if blocks is None:
            flash_splits = INVARIANT_DENSE_SPLITS if invariant else flash_mgpu.dense_splits(q, spans, multiprocessors)
            return flash_mgpu.attend(q, cache, spans, splits=flash_splits, **settings)
        if splits and choice_cost is None:
            return decode_mgpu.sparse(q, cache, blocks, spans, splits=splits, invariant=invariant, **settings)
        if invariant:  # The flash kernel rounds in its own way, and a row's neighbours decide whether it goes there.
            none = jnp.zeros(blocks.shape[:2], bool)
            return sorted_mgpu.attend(q, cache, blocks, spans, skip=none, invariant=True, **settings)
        return prefill_mgpu.sparse(
            q, cache, blocks, spans, choice_cost=choice_cost, decode_splits=splits, may_branch=may_branch, **settings
        )

    @jax.custom_vjp
    def attend(q: jax.Array, cache: Cache, blocks: jax.Array | None, spans: Spans) -> jax.Array:
        return _unpadded(softmax(_padded(q, groups), cache, blocks, spans).out, q.shape)

    def forward(q: jax.Array, cache: Cache, blocks: jax.Array | None, spans: Spans) -> tuple[jax.Array, tuple]:
        pairs = _padded(q, groups)
        result = softmax(pairs, cache, blocks, spans)
        return _unpadded(result.out, q.shape), (pairs, cache, blocks, spans, result)

    def backward(saved: tuple, d_out: jax.Array) -> tuple:
        pairs, cache, blocks, spans, result = saved
        d_q, d_k, d_v = backward_mgpu.gradients(
            pairs, cache, blocks, spans, result, _padded(d_out, groups), scale=scale, interpret=interpret
        )
        d_cache = dataclasses.replace(cache, _k=d_k.astype(cache.kv_dtype), _v=d_v.astype(cache.kv_dtype))
        return _unpadded(d_q, d_out.shape), d_cache, None, None

    attend.defvjp(forward, backward)
    return attend(q, dataclasses.replace(cache, _index=None), blocks, spans)


@functools.partial(jax.jit, static_argnames=("window", "scale", "multiprocessors", "interpret"))
def window_attention(
    q: jax.Array, cache: Cache, spans: Spans, *, window: int, scale: float, multiprocessors: int, interpret: bool
) -> jax.Array:
    settings: dict[str, Any] = {"scale": scale, "multiprocessors": multiprocessors, "interpret": interpret}
    result = decode_mgpu.dense(_padded(q, cache.num_kv_heads), cache, spans, window=window, **settings)
    return _unpadded(result.out, q.shape)


def _padded(x: jax.Array, groups: int) -> jax.Array:
    """`[T, H, DIM]` -> `[T * G, 8 or 16, DIM]`."""
    heads = x.shape[1] // groups
    size = FEW_HEADS if heads <= FEW_HEADS else HEADS
    return jnp.pad(x.reshape(-1, heads, DIM), ((0, 0), (0, size - heads), (0, 0)))


def _unpadded(pairs: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return pairs[:, : shape[0] * shape[1] // len(pairs)].reshape(shape)
