"""An index branch for each layer of a dense model, and the weights that it starts from."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_kernels as pk
from msa_jax.config import ModelConfig
from msa_jax.model import Transformer
from msa_jax.model.attention import Attention, SparseAttention
from msa_jax.model.rope import slowdown
from msa_jax.weights.parameters import abstract_model, fill, parameters

type Indexer = dict[str, Any]
"""The float32 weights of `index_qk`, `index_q_norm` and `index_k_norm`, by those names."""


def sparse_config(config: ModelConfig, **selection: Any) -> ModelConfig:
    return dataclasses.replace(config, sparse_layers=(True,) * config.num_layers, **selection)


def with_indexer(dense: Attention, config: ModelConfig, indexer: Indexer) -> SparseAttention:
    """Sparse attention that shares the arrays of `dense`."""
    attention = nnx.eval_shape(lambda: SparseAttention(config, dtype=dense.dtype, rngs=nnx.Rngs(0)))
    _fill(attention, dense, {f"{part}.weight": weight for part, weight in indexer.items()})
    return attention


def with_indexers(dense: Transformer, config: ModelConfig, indexers: Sequence[Indexer]) -> Transformer:
    """A sparse model that shares the arrays of `dense`."""
    model = abstract_model(config, dense.dtype)
    added = {f"layers.{n}.attention.{part}.weight": x for n, parts in enumerate(indexers) for part, x in parts.items()}
    _fill(model, dense, added)
    return model


def _fill(sparse: nnx.Module, dense: nnx.Module, added: dict[str, Any]) -> None:
    likes = parameters(sparse)
    fill(sparse, parameters(dense) | {name: jnp.asarray(x, likes[name].dtype) for name, x in added.items()})


def initial_indexer(attention: Attention, config: ModelConfig, length: int, seed: int) -> Indexer:
    """An indexer that imitates the layer's own heads, so that it matches content from the start.

    A group's index query is the mean of its query heads. There is only one index key, so its rotary channels hold the
    mean of all groups' keys. Long-range matches rest on the channels that RoPE hardly turns within `length` tokens.
    Those need no rotation, so each group gets its own copy of them among the index key's other channels.
    """
    qkv = attention.qkv.weight.get_value()
    qkv = np.asarray(qkv.dequantize() if isinstance(qkv, pk.Quantized) else qkv, np.float32)
    groups, rotary, hidden = config.num_kv_heads, config.rotary_dim, config.hidden_size
    heads = qkv.reshape(-1, config.head_dim, hidden)
    q = heads[: config.num_heads].reshape(groups, -1, config.head_dim, hidden).mean(axis=1)
    k = heads[config.num_heads : config.num_heads + groups]
    if attention.q_norm is not None and attention.k_norm is not None:
        q = q * np.asarray(attention.q_norm.gain)[:, None]
        k = k * np.asarray(attention.k_norm.gain)[:, None]

    half = rotary // 2
    angles = length * config.rope_theta ** (-np.arange(half) / half) / slowdown(config)
    pairs = [i for i in reversed(range(half)) if angles[i] < np.pi / 2]
    still = [*range(rotary, config.head_dim), *(channel for i in pairs for channel in (i, i + half))]
    still = still[: (config.index_dim - rotary) // groups]

    index_q = np.zeros((groups, config.index_dim, hidden), np.float32)
    # A channel that is zero in both the query and the key would never get a gradient.
    index_k = np.random.default_rng(seed).standard_normal((config.index_dim, hidden), np.float32) * k.std() / 4
    index_q[:, :rotary], index_k[:rotary] = q[:, :rotary], k[:, :rotary].mean(axis=0)
    index_q[:, [channel for channel in still if channel < rotary]] = 0
    for group in range(groups):
        own = slice(rotary + group * len(still), rotary + (group + 1) * len(still))
        index_q[group, own], index_k[own] = q[group, still], k[group, still]
    unit = np.full(config.index_dim, 1 - config.norm_offset, np.float32)
    return {"index_qk": np.concatenate([*index_q, index_k]), "index_q_norm": unit, "index_k_norm": unit}
