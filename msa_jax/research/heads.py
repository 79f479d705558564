"""An attention layer's heads for chosen tokens, as its kernels compute them but with no rounding to a cache's dtype.

Each function takes the layer's normalised input `[B, N, hidden]` and the positions `[B, N]` of those tokens.
"""

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from msa_jax.config import ModelConfig
from msa_jax.model.attention import Attention, SparseAttention
from msa_jax.model.norm import RMSNorm
from pallas_kernels.front.reference import rotate


def query_heads(attention: Attention, x: jax.Array, positions: jax.Array, backend: pk.Backend = "auto") -> jax.Array:
    """`[B, N, H, D]`."""
    config = attention.config
    qkv = attention.qkv(x, backend=backend).reshape(*positions.shape, -1, config.head_dim)
    return _prepare(qkv[:, :, : config.num_heads], attention.q_norm, positions, config)


def index_queries(
    attention: SparseAttention, x: jax.Array, positions: jax.Array, backend: pk.Backend = "auto"
) -> jax.Array:
    """`[B, N, G, Di]`."""
    heads = _index_heads(attention, x, slice(None, -attention.config.index_dim), backend)
    return _prepare(heads, attention.index_q_norm, positions, attention.config)


def index_keys(
    attention: SparseAttention, x: jax.Array, positions: jax.Array, backend: pk.Backend = "auto"
) -> jax.Array:
    """`[B, N, Di]`."""
    key = _index_heads(attention, x, slice(-attention.config.index_dim, None), backend)
    return _prepare(key, attention.index_k_norm, positions, attention.config)[:, :, 0]


def _index_heads(attention: SparseAttention, x: jax.Array, rows: slice, backend: pk.Backend) -> jax.Array:
    """Every token needs a key and few need queries, so each takes only its own rows of the projection."""
    projection = jax.tree.map(lambda weight: weight[rows], attention.index_qk)
    # The stop-gradient keeps the indexer's loss out of the backbone.
    heads = projection(jax.lax.stop_gradient(x), backend=backend)
    return heads.reshape(*x.shape[:2], -1, attention.config.index_dim)


def _prepare(heads: jax.Array, norm: RMSNorm | None, positions: jax.Array, config: ModelConfig) -> jax.Array:
    x = heads.astype(jnp.float32)
    x = x if norm is None else norm(x)
    rope = pk.rope_table(positions.ravel(), config.rotary_dim, config.rope_theta)
    return rotate(x, rope.reshape(*positions.shape, 1, -1)).astype(heads.dtype)
