import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import pallas_kernels as pk
from msa_jax.config import ModelConfig
from msa_jax.model import SparseAttention
from msa_jax.model.packing import Rows

SIZES = {"hidden_size": 24, "num_heads": 6, "num_kv_heads": 2, "head_dim": 16, "index_dim": 12, "rotary_dim": 8}


def rotated_heads(projected, width, config, positions):
    """Float64 heads after a norm of gain 1 and RoPE. The angles are float32, as in every implementation."""
    heads = projected.reshape(len(projected), -1, width).astype(np.float64)
    heads /= np.sqrt((heads**2).mean(-1, keepdims=True) + config.norm_eps)
    half = config.rotary_dim // 2
    frequencies = 1 / np.float32(config.rope_theta ** (np.arange(half) / half))
    angles = np.float64(np.float32(positions)[:, None, None] * frequencies)
    turned = (heads[..., :half] + 1j * heads[..., half : 2 * half]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag, heads[..., 2 * half :]], axis=-1)


def plain_msa(module, x):
    config, size, positions = module.config, module.config.block_size, np.arange(len(x))
    qkv, index = (x @ np.float64(linear.weight[...]).T for linear in (module.qkv, module.index_qk))
    q, k, _ = np.split(rotated_heads(qkv, 16, config, positions), [6, 8], axis=1)
    v, index = qkv.reshape(len(x), -1, 16)[:, 8:], rotated_heads(index, 12, config, positions)
    out = np.zeros_like(q)
    for t, h in np.ndindex(len(x), 6):
        g, own = h // 3, t // size
        scores = index[: t + 1, -1] @ index[t, g]
        forced = [b < config.init_blocks or b > own - config.local_blocks for b in range(own + 1)]
        ranked = sorted(range(own + 1), key=lambda b: (not forced[b], -scores[b * size : (b + 1) * size].max()))
        keys = [j for j in range(t + 1) if j // size in ranked[: config.top_k]]
        weights = np.exp(k[keys, g] @ q[t, h] / 4)
        out[t, h] = weights @ v[keys, g] / weights.sum()
    return out.reshape(len(x), -1) @ np.float64(module.out.weight[...]).T


def test_the_module_alone_follows_the_definition_and_ignores_padding():
    config = ModelConfig(**SIZES, block_size=4, top_k=5, local_blocks=2, init_blocks=1)
    module = SparseAttention(config, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(2, 45, 24)).astype(np.float32)
    x[0, 30:] = np.nan
    out = jax.jit(lambda module, x: module(x, jnp.array([30, 45])))(module, x)
    np.testing.assert_allclose(out[0, :30], plain_msa(module, x[0, :30]), atol=1e-5)
    np.testing.assert_allclose(out[1], plain_msa(module, x[1]), atol=1e-5)
    assert not out[0, 30:].any()


def test_rope_in_bfloat16_keeps_its_precision_at_a_million_tokens():
    config = ModelConfig(**SIZES | {"head_dim": 128, "index_dim": 128, "rotary_dim": 64})
    module = SparseAttention(config, dtype="bfloat16", rngs=nnx.Rngs(0))
    positions = np.array([4095, 131071, 1048575])
    x = jnp.asarray(np.random.default_rng(0).normal(size=(3, 24)), jnp.bfloat16)
    spans = pk.Spans(np.tile(np.arange(3)[:, None], 8192), np.ones(3, int), positions + 1, max_q_len=1)
    q, index_q, _ = module.append(x, module.init_cache(3), Rows.of(spans, 3, config), backend="reference")
    for ours, linear in [(q, module.qkv), (index_q, module.index_qk)]:
        expected = rotated_heads(np.float64(linear(x)), 128, config, positions)[:, : ours.shape[1]]
        np.testing.assert_allclose(np.float64(ours), expected, rtol=2**-8, atol=1e-5)


def test_a_wrong_shape_or_dtype_is_named():
    config = ModelConfig(**SIZES)
    with pytest.raises(ValueError, match=r"x has shape \(1, 5, 7\); it must be \[batch, tokens, 24\]"):
        SparseAttention(config, rngs=nnx.Rngs(0))(jnp.ones((1, 5, 7)), [5])
    with pytest.raises(ValueError, match="index_dtype='int8' must be one of"):
        SparseAttention(config, index_dtype="int8", rngs=nnx.Rngs(0))
