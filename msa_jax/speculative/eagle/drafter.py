"""Drafts with an EAGLE3 model: one Llama layer that reads the target's residual stream at three depths."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import pallas_kernels as pk
from msa_jax.config import ModelConfig
from msa_jax.model import Transformer
from msa_jax.model.attention import Attention
from msa_jax.model.context import LayerContext
from msa_jax.model.linear import Linear
from msa_jax.model.mlp import MLP
from msa_jax.model.norm import RMSNorm
from msa_jax.model.packing import Rows
from msa_jax.model.vocabulary import Embedding
from msa_jax.speculative.drafter import Confirmed, Drafter


@dataclasses.dataclass(frozen=True)
class Eagle3Config:
    layer: ModelConfig
    """A one-layer Llama, with the target's vocabulary and page size."""
    taps: tuple[int, ...]
    target_hidden_size: int
    draft_vocab_size: int
    fc_norm: bool
    """Whether each tap is normalised before they are mixed."""
    norm_output: bool
    """Whether a draft step hands on its output after the final norm, or before."""
    own_embedding: bool = True


class Eagle3Drafter(Drafter):
    """Its cache entry at position t is made from token t + 1 and the target's features at t."""

    lookahead = 1

    def __init__(self, config: Eagle3Config, num_tokens: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config, self.num_tokens, self.taps = config, num_tokens, config.taps
        layer, width = config.layer, config.layer.hidden_size
        self.embed = nnx.data(
            Embedding(width, layer.vocab_size, dtype=dtype, rngs=rngs) if config.own_embedding else None
        )
        self.fc_norm = nnx.List(RMSNorm(config.target_hidden_size, layer) for _ in config.taps if config.fc_norm)
        self.fc = Linear(len(config.taps) * config.target_hidden_size, width, dtype=dtype, rngs=rngs)
        self.embed_norm, self.hidden_norm, self.mlp_norm, self.norm = (RMSNorm(width, layer) for _ in range(4))
        self.attention = Attention(layer, dtype=dtype, rngs=rngs)
        heads = layer.num_heads + 2 * layer.num_kv_heads
        self.attention.qkv = Linear(2 * width, heads * layer.head_dim, quantizable=True, dtype=dtype, rngs=rngs)
        self.mlp = MLP(layer, layer.dense_width, dtype=dtype, rngs=rngs)
        self.head = Linear(width, config.draft_vocab_size, dtype=dtype, rngs=rngs)
        self.target_ids = nnx.Variable(jnp.arange(config.draft_vocab_size, dtype=jnp.int32))

    def init_state(self, model: Transformer, num_pages: int, num_seats: int, kv_dtype: Any, index_dtype: Any) -> Any:
        return self.attention.init_cache(num_pages, kv_dtype)

    def propose(
        self, model: Transformer, state: pk.Cache, confirmed: Confirmed, backend: pk.BackendLike
    ) -> tuple[jax.Array, pk.Cache]:
        # Rejected rows run too. What they cache lies past the confirmed end, and is overwritten before it is read.
        spans, end = confirmed.spans, confirmed.end
        request, position = spans.rows(len(confirmed.tokens))
        tokens = confirmed.token_at(request, position + 1)
        out, state = self._layer(model, tokens, self._mix(confirmed.features, backend), state, spans, backend)
        out = out[confirmed.row_at(jnp.arange(len(end)), end - 1)]
        drafts = [self._pick(out, backend)]
        # A request that has stopped takes no row, so those after it move up.
        counts = jnp.minimum(spans.q_lens, 1)
        for step in range(1, self.num_tokens):
            one_each = pk.Spans(spans.page_table, counts, end + step, max_q_len=1)
            request, _ = one_each.rows(len(end))
            feature = self.norm(out) if self.config.norm_output else out
            out, state = self._layer(model, drafts[-1][request], feature[request], state, one_each, backend)
            out = out[jnp.cumsum(counts) - 1]
            drafts.append(self._pick(out, backend))
        return jnp.stack(drafts, axis=1), state

    def _mix(self, features: jax.Array, backend: pk.BackendLike) -> jax.Array:
        if self.config.fc_norm:
            taps = jnp.split(features, len(self.taps), axis=-1)
            features = jnp.concatenate([norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)], axis=-1)
        return self.fc(features, backend=backend)

    def _layer(
        self,
        model: Transformer,
        tokens: jax.Array,
        feature: jax.Array,
        cache: pk.Cache,
        spans: pk.Spans,
        backend: pk.BackendLike,
    ) -> tuple[jax.Array, pk.Cache]:
        embedding = (model.embed if self.embed is None else self.embed)(tokens)
        x = jnp.concatenate([self.embed_norm(embedding), self.hidden_norm(feature)], axis=-1)
        context = LayerContext(Rows.of(spans, len(x), self.config.layer), cache)
        x = feature + self.attention(x, context, backend=backend)
        return x + self.mlp(self.mlp_norm(x), context, backend=backend), context.cache

    def _pick(self, out: jax.Array, backend: pk.BackendLike) -> jax.Array:
        return self.target_ids[...][self.head(self.norm(out), jnp.float32, backend=backend).argmax(axis=-1)]
