"""Attention on Hopper: the entry to its kernels."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.attention import decode_mgpu, flash_mgpu, sparse_prefill_mgpu
from pallas_kernels.attention.tiles_mgpu import HEADS
from pallas_kernels.cache import BF16, FP8, Cache
from pallas_kernels.dispatch import needs
from pallas_kernels.mosaic import DIM, PAGE
from pallas_kernels.spans import Spans


def objection(q: jax.Array, cache: Cache) -> str | None:
    if (heads := q.shape[1] // cache.num_kv_heads) > HEADS:
        return f"a group has {heads} query heads, and the kernel takes up to {HEADS}"
    return needs(
        page_size=(cache.page_size, (PAGE,)),
        head_dim=(cache.head_dim, (DIM,)),
        kv_dtype=(cache.kv_dtype, (BF16, FP8)),
        q_dtype=(q.dtype, (BF16,)),
    )


@functools.partial(jax.jit, static_argnames=("scale", "splits", "interpret"))
def attention(
    q: jax.Array, cache: Cache, blocks: jax.Array | None, spans: Spans, *, scale: float, splits: int, interpret: bool
) -> jax.Array:
    """`splits` of 0 takes the prefill kernels. Groups of fewer than 16 heads are padded."""
    pairs = q.reshape(len(q) * cache.num_kv_heads, -1, DIM)
    heads = pairs.shape[1]
    pairs = jnp.pad(pairs, ((0, 0), (0, HEADS - heads), (0, 0)))
    if blocks is None:
        dense = decode_mgpu.dense if splits else flash_mgpu.dense
        out = dense(pairs, cache, spans, scale=scale, interpret=interpret)
    elif splits:
        out = decode_mgpu.sparse(pairs, cache, blocks, spans, scale=scale, splits=splits, interpret=interpret)
    else:
        inputs, late = (pairs, cache, blocks, spans), None
        if spans.page_table.shape[1] > flash_mgpu.EARLY_BLOCKS:
            start = flash_mgpu.EARLY_BLOCKS * PAGE
            late = sparse_prefill_mgpu.late_rows(*inputs, start, scale=scale, interpret=interpret)
        out = flash_mgpu.early_rows(*inputs, late, scale=scale, interpret=interpret)
    return out[:, :heads].reshape(q.shape)
