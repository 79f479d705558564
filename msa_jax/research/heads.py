"""An attention layer's heads for chosen tokens, as its kernels compute them but with no rounding to a cache's dtype.

The helpers take the layer's normalised input `[B, N, hidden]` and the positions `[B, N]` of those tokens.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from msa_jax.config import ModelConfig
from msa_jax.model.attention import Attention, SparseAttention
from msa_jax.model.linear import bare_weight, multiply
from msa_jax.model.norm import RMSNorm
from msa_jax.model.rope import rope_table
from pallas_kernels.checks import check_array
from pallas_kernels.front.reference import rotate


class Heads(NamedTuple):
    """What `msa_jax.functional` takes. All but `v` are normalised and rotated."""

    q: jax.Array  # [B, T, H, D]
    k: jax.Array  # [B, T, G, D]
    v: jax.Array  # [B, T, G, D]
    index_q: jax.Array  # [B, T, G, Di]
    index_k: jax.Array  # [B, T, Di]


def attention_heads(attention: SparseAttention, x: jax.Array, *, backend: pk.BackendLike = "auto") -> Heads:
    """The heads that `attention` makes of `x` `[B, T, hidden]`. No gradient reaches `x` from the index heads."""
    if not isinstance(attention, SparseAttention) or attention.collectives.mesh is not None:
        raise ValueError(f"attention is a {type(attention).__name__}; it must be a SparseAttention, with no mesh")
    config = attention.config
    check_array("attention_heads", "x", x, ("B", "T", config.hidden_size))
    positions = jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2])
    qkv = attention.qkv(x, backend=backend).reshape(*positions.shape, -1, config.head_dim)
    q, k, v = jnp.split(qkv, [config.num_heads, config.num_heads + config.num_kv_heads], axis=2)
    return Heads(
        q=_prepare(q, attention.q_norm, positions, config),
        k=_prepare(k, attention.k_norm, positions, config),
        v=v,
        index_q=index_queries(attention, x, positions, backend),
        index_k=index_keys(attention, x, positions, backend),
    )


def query_heads(
    attention: Attention, x: jax.Array, positions: jax.Array, backend: pk.BackendLike = "auto"
) -> jax.Array:
    """`[B, N, H, D]`."""
    config = attention.config
    qkv = attention.qkv(x, backend=backend).reshape(*positions.shape, -1, config.head_dim)
    return _prepare(qkv[:, :, : config.num_heads], attention.q_norm, positions, config)


def index_queries(
    attention: SparseAttention, x: jax.Array, positions: jax.Array, backend: pk.BackendLike = "auto"
) -> jax.Array:
    """`[B, N, G, Di]`."""
    heads = _index_heads(attention, x, slice(None, -attention.config.index_dim), backend)
    return _prepare(heads, attention.index_q_norm, positions, attention.config)


def index_keys(
    attention: SparseAttention, x: jax.Array, positions: jax.Array, backend: pk.BackendLike = "auto"
) -> jax.Array:
    """`[B, N, Di]`."""
    key = _index_heads(attention, x, slice(-attention.config.index_dim, None), backend)
    return _prepare(key, attention.index_k_norm, positions, attention.config)[:, :, 0]


def _index_heads(attention: SparseAttention, x: jax.Array, rows: slice, backend: pk.BackendLike) -> jax.Array:
    """What these rows of the index projection give."""
    x = jax.lax.stop_gradient(x)  # This keeps the indexer's loss out of the backbone.
    weight = bare_weight(attention.index_qk)
    if isinstance(weight, jax.Array):  # Every token needs a key and few need queries, so the other rows are spared.
        heads = multiply(x, weight[rows], None)
    else:
        heads = attention.index_qk(x, backend=backend)[..., rows]
    return heads.reshape(*x.shape[:2], -1, attention.config.index_dim)


def _prepare(heads: jax.Array, norm: RMSNorm | None, positions: jax.Array, config: ModelConfig) -> jax.Array:
    x = heads.astype(jnp.float32)
    x = x if norm is None else norm(x)
    rope = rope_table(positions.ravel(), config)
    return rotate(x, rope.reshape(*positions.shape, 1, -1)).astype(heads.dtype)
