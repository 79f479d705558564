"""Paged batches with known contents, and the kernels' operations as plain float64 loops."""

import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

import pallas_kernels as pk
from pallas_kernels.cache import element_dtype

FP8, BF16 = jnp.float8_e4m3fn, jnp.bfloat16


def rounded(x, dtype):
    """What `dtype` keeps of `x`, as float64."""
    limit = float(ml_dtypes.finfo(dtype).max)
    return np.clip(np.asarray(x, np.float32), -limit, limit).astype(dtype).astype(np.float64)


def relative_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def filled(cache, value):
    """`value` is a number, or a function that gives a pool's numbers from its shape."""

    def fill(pool):
        numbers = value(pool.shape) if callable(value) else np.full(pool.shape, value, np.float32)
        return jnp.asarray(numbers.astype(element_dtype(pool)).view(pool.dtype))

    return jax.tree.map(fill, cache)


@dataclasses.dataclass
class Batch:
    """Requests on shuffled pages. `k`, `v` and `index_k` hold each request's values as the cache keeps them."""

    cache: pk.Cache
    spans: pk.Spans
    q: jax.Array
    index_q: jax.Array
    k: list
    v: list
    index_k: list

    def live(self):
        """(row, request, position) of each live row."""
        lens = zip(np.asarray(self.spans.q_lens), np.asarray(self.spans.kv_lens), strict=True)
        tokens = [(b, t) for b, (q_len, kv_len) in enumerate(lens) for t in range(kv_len - q_len, kv_len)]
        return [(row, b, t) for row, (b, t) in enumerate(tokens)]

    def attention(self, blocks=None):
        q, size = np.asarray(self.q, np.float64), self.cache.page_size
        out, heads = np.zeros(q.shape), q.shape[1] // self.cache.num_kv_heads
        for row, b, t in self.live():
            for g in range(self.cache.num_kv_heads):
                keys = np.arange(t + 1)
                if blocks is not None:
                    keys = keys[np.isin(keys // size, np.asarray(blocks)[row, g])]
                if len(keys):
                    logits = q[row, g * heads : (g + 1) * heads] @ self.k[b][keys, g].T / np.sqrt(q.shape[2])
                    weights = np.exp(logits - logits.max(1, keepdims=True))
                    out[row, g * heads : (g + 1) * heads] = weights @ self.v[b][keys, g] / weights.sum(1, keepdims=True)
        return out

    def scores(self):
        """For each live row, [groups, visible blocks]."""
        q, size = rounded(self.index_q, self.cache.index_dtype), self.cache.page_size
        return [
            np.maximum.reduceat(q[row] @ self.index_k[b][: t + 1].T, np.arange(0, t + 1, size), axis=1)
            for row, b, t in self.live()
        ]

    def selection(self, top_k=16, local_blocks=1, init_blocks=0):
        out = np.full((*self.index_q.shape[:2], top_k), -1, np.int32)
        for row, scores in enumerate(self.scores()):
            for g, s in enumerate(scores):
                free = [init_blocks <= j < len(s) - local_blocks for j in range(len(s))]
                ids = sorted(sorted(range(len(s)), key=lambda j: (free[j], -s[j], j))[:top_k])
                out[row, g, : len(ids)] = ids
        return out


def make_batch(
    q_lens, kv_lens, *, rows=None, max_q_len=None, width=None, groups=1, heads=16, dim=128, page_size=128,
    kv_dtype=BF16, index_dtype=FP8, dtype=BF16, stale=np.nan, seed=0, index_k=None, **scales,
):  # fmt: skip
    """Unowned pages, slots past a request's end and padding rows hold `stale`; unused table entries are -1.

    Index queries and keys are small integers, so that every back end computes the same scores exactly.
    """
    rng = np.random.default_rng(seed)
    pages = [-(-n // page_size) for n in kv_lens]
    table = np.full((len(pages), width or max(*pages, 1)), -1, np.int32)
    free = iter(1 + rng.permutation(sum(pages) + 1))
    for b, n in enumerate(pages):
        table[b, :n] = [next(free) for _ in range(n)]
    k_scale, v_scale = scales.get("k_scale", 1.0), scales.get("v_scale", 1.0)
    k = [rounded(rng.normal(size=(n, groups, dim)), kv_dtype) * k_scale for n in kv_lens]
    v = [rounded(rng.normal(size=(n, groups, dim)), kv_dtype) * v_scale for n in kv_lens]
    index_k = index_k or [rng.integers(-4, 5, (n, dim)).astype(np.float64) for n in kv_lens]
    cache = filled(pk.init_cache(sum(pages) + 3, groups, dim, dim, page_size, kv_dtype, index_dtype, **scales), stale)
    if sum(kv_lens):
        written = (np.concatenate(x).astype(np.float32) for x in (k, v, index_k))
        cache = pk.append(cache, *written, pk.Spans(table, kv_lens, kv_lens, max(kv_lens)), backend="reference")
    rows = rows or sum(q_lens)
    q, index_q = 2 * rng.normal(size=(rows, groups * heads, dim)), rng.integers(-4, 5, (rows, groups, dim)) * 1.0
    q[sum(q_lens) :] = index_q[sum(q_lens) :] = stale
    spans = pk.Spans(jnp.asarray(table), jnp.asarray(q_lens), jnp.asarray(kv_lens), max_q_len or max(*q_lens, 1))
    return Batch(cache, spans, jnp.asarray(q, dtype), jnp.asarray(index_q, dtype), k, v, index_k)
