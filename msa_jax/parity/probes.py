"""Runs single parts of the model on given inputs. Each is jitted once for all layers of one kind."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from msa_jax.model.attention import SparseAttention
from msa_jax.model.choices import Choices, filled
from msa_jax.model.context import LayerContext
from msa_jax.model.fusion import can_fuse
from msa_jax.model.layer import DecoderLayer
from msa_jax.model.mlp import MoE
from msa_jax.model.packing import Rows
from msa_jax.model.transformer import Transformer
from msa_jax.weights.layers import NormAndHead
from pallas_kernels.products.quantized import widened

_jit = functools.partial(jax.jit, static_argnames="backend")


@_jit
def selection(
    layer: DecoderLayer, x: jax.Array, rows: Rows, backend: pk.Backend
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The blocks chosen, every block's score, and the blocks that the FP8 indexer chooses.

    Scores are in units of a typical dot product, which rounding errors are proportional to. A forced block's is +inf.
    """
    attention, x = layer.attention, layer.attention_norm(x)
    assert isinstance(attention, SparseAttention)
    config, pages = attention.config, rows.spans.page_table[0]

    def choose(index_dtype: jax.typing.DTypeLike) -> tuple[jax.Array, jax.Array, pk.Cache]:
        cache = attention.init_cache(len(pages), index_dtype=index_dtype)
        _, index_q, cache = attention.append(x, cache, rows, backend=backend)
        assert index_q is not None
        return attention.select(index_q, cache, rows, backend=backend), index_q, cache

    blocks, index_q, cache = choose(attention.index_dtype)
    keys = jnp.asarray(pk.read_pages(cache, pages)[2], jnp.float32).reshape(-1, config.index_dim)[: len(x)]
    typical = _rms(index_q.astype(jnp.float32), axis=-1) * config.index_dim**0.5 * _rms(keys)
    scores = pk.block_scores(index_q, cache, rows.spans) / typical

    block, own = jnp.arange(len(pages)), jnp.arange(len(x))[:, None, None] // config.block_size
    forced = (block <= own) & ((block < config.init_blocks) | (block > own - config.local_blocks))
    return blocks, jnp.where(forced, jnp.inf, scores), choose(jnp.float8_e4m3fn)[0]


@_jit
def attention(
    layer: DecoderLayer, x: jax.Array, rows: Rows, blocks: jax.Array | None, backend: pk.Backend
) -> jax.Array:
    return layer.attention(layer.attention_norm(x), _context(layer, rows, Choices(blocks)), backend=backend)


def has_standard_steps(layer: DecoderLayer) -> bool:
    """Whether `attention_steps` is what the layer computes. It is not if an override comes between the steps."""
    attention = layer.attention
    return all(module is None or can_fuse(module) for module in (attention, attention.q_norm, attention.k_norm))


@_jit
def attention_steps(
    layer: DecoderLayer, x: jax.Array, recorded: Mapping[str, Any], rows: Rows, backend: pk.Backend
) -> dict[str, jax.Array]:
    """The values inside attention, by the names of a dump. Each step takes the `recorded` inputs, or else our own."""
    attention, spans = layer.attention, rows.spans
    config, pages = attention.config, spans.page_table[0]
    heads, groups = config.num_heads, config.num_kv_heads
    empty = pk.init_cache(len(pages), groups, config.head_dim, 0, config.block_size, attention.dtype)
    ours: dict[str, jax.Array] = {}

    def given(name: str) -> jax.Array:
        return jnp.asarray(recorded.get(name, ours[name]), attention.dtype)

    qkv = attention.qkv(layer.attention_norm(x), backend=backend).reshape(len(x), -1, config.head_dim)
    ours["q_proj"], ours["k_proj"], ours["v_proj"] = jnp.split(qkv, [heads, heads + groups], axis=1)

    qkv = jnp.concatenate([given("q_proj"), given("k_proj"), given("v_proj")], axis=1)
    gains = pk.Gains(*(None if norm is None else norm.gain for norm in (attention.q_norm, attention.k_norm)))
    ours["q"], _, cache = pk.rotate_and_append(
        empty, qkv, None, spans, rope=rows.rope, gains=gains, eps=config.norm_eps, backend=backend
    )
    ours["k"] = pk.read_pages(cache, pages)[0].reshape(-1, groups, config.head_dim)[: len(x)]

    cache = pk.append(empty, given("k"), given("v_proj"), None, spans, backend=backend)
    if isinstance(attention, SparseAttention):
        blocks = recorded["blocks"] if "blocks" in recorded else selection(layer, x, rows, backend)[0]
        ours["heads"] = pk.sparse_attention(given("q"), cache, filled(blocks, config.top_k, -1), spans, backend=backend)
    else:
        ours["heads"] = pk.dense_attention(given("q"), cache, spans, backend=backend)

    ours["attention"] = attention.out(given("heads").reshape(len(x), -1), backend=backend)
    return ours


@jax.jit
def attention_rounded_once(
    layer: DecoderLayer, x: jax.Array, rows: Rows, blocks: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The reference attention in float32: with its input, Q, K and V each rounded to bfloat16, and without."""
    attention = jax.tree.map(
        lambda weight: widened(weight, jnp.float32).astype(jnp.float32),
        layer.attention,
        is_leaf=lambda node: isinstance(node, pk.Quantized),
    )
    x = layer.attention_norm(x.astype(jnp.float32))

    def run(dtype: jax.typing.DTypeLike) -> jax.Array:
        # Unlike a cast there and back, this survives XLA's simplifier.
        rounded = functools.partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=jnp.finfo(dtype).nmant)
        cache = attention.init_cache(rows.spans.page_table.size, dtype, "float32")
        q, _, cache = attention.append(rounded(x), cache, rows, backend="reference")
        if blocks is None:
            heads = pk.dense_attention(rounded(q), cache, rows.spans, backend="reference")
        else:
            heads = pk.sparse_attention(rounded(q), cache, blocks, rows.spans, backend="reference")
        return attention.out(heads.reshape(len(x), -1))

    return run(jnp.bfloat16), run(jnp.float32)


@_jit
def routing(layer: DecoderLayer, x: jax.Array, backend: pk.Backend) -> tuple[jax.Array, jax.Array]:
    """The experts chosen, and every expert's score in units of a typical logit's effect on it."""
    moe, x = layer.mlp, layer.mlp_norm(x)
    assert isinstance(moe, MoE)
    logits = moe.router(x)
    scores = jax.nn.sigmoid(logits)
    steepest_slope = 0.25
    experts, _ = moe.route(x, jnp.ones(len(x), bool), backend=backend)
    return experts, (scores + moe.router_bias[...]) / (steepest_slope * _rms(logits, axis=-1))


@_jit
def mlp(layer: DecoderLayer, x: jax.Array, rows: Rows, experts: jax.Array | None, backend: pk.Backend) -> jax.Array:
    return layer.mlp(layer.mlp_norm(x), _context(layer, rows, Choices(experts=experts)), backend=backend)


@_jit
def whole_layer(layer: DecoderLayer, x: jax.Array, rows: Rows, forced: Choices, backend: pk.Backend) -> jax.Array:
    return layer(x, _context(layer, rows, forced), backend=backend)


@jax.jit
def head(head: NormAndHead, x: jax.Array) -> jax.Array:
    return head(x)


@_jit
def whole_model(
    model: Transformer, tokens: jax.Array, spans: pk.Spans, forced: list[Choices], backend: pk.Backend
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """The residual streams and the logits."""
    trace = model.trace(tokens, model.init_cache(spans.page_table.size), spans, forced=forced, backend=backend)
    return trace.residuals, model.logits(trace.hidden)


def _context(layer: DecoderLayer, rows: Rows, forced: Choices) -> LayerContext:
    return LayerContext(rows, layer.attention.init_cache(rows.spans.page_table.size), forced)


def _rms(x: jax.Array, axis: int | None = None) -> jax.Array:
    """Never zero, so that scores which are all zero stay a tie when divided by it."""
    return jnp.sqrt(jnp.mean(x * x, axis=axis, keepdims=True) + 1e-30)
