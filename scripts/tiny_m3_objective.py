"""What `tiny-m3` is trained on: batches of recall documents, and the loss of the model and its MTP module."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pallas_kernels as pk
from msa_jax.functional import agreement
from msa_jax.model import SparseAttention, Transformer
from msa_jax.model.context import LayerContext
from msa_jax.model.packing import Rows, pack, unpack, whole_sequences
from msa_jax.research import heads, losses
from msa_jax.research.prompts import CODE_DIGITS, recall_document

DRAFT_DEPTH = 3
DRAFT_WEIGHT = 0.5
TEXT_WEIGHT = 0.3
"""Of the mean over all tokens, beside the mean over the answers' digits."""
DIGIT_WEIGHTS = np.array([CODE_DIGITS - 1] + [1] * (CODE_DIGITS - 1)) / (2 * (CODE_DIGITS - 1))
"""The first digit counts as much as the rest: it needs the name, while they mostly follow from the digits before."""
QUERIES = 192
"""At how many tokens of a document the indexers' divergence is taken. Two in three predict a digit of an answer."""


class Batch(NamedTuple):
    tokens: np.ndarray  # int32 [B, T]
    lengths: np.ndarray  # int32 [B]
    answers: np.ndarray  # int32 [B, A]: the offset of each answer, then -1
    queries: np.ndarray  # int32 [B, QUERIES]


class Measures(NamedTuple):
    """Of one head's predictions, given the true text so far."""

    text_loss: jax.Array
    answer_loss: jax.Array
    digits_right: jax.Array
    answers_right: jax.Array
    divergence: jax.Array

    def total(self) -> jax.Array:
        return self.answer_loss + TEXT_WEIGHT * self.text_loss + self.divergence


def make_batch(rng: np.random.Generator, width: int, length: int, densities: Sequence[float]) -> Batch:
    """A document of `length` bytes for each density, padded to `width`."""
    size = len(densities)
    tokens, queries = np.zeros((size, width), np.int32), rng.integers(length, size=(size, QUERIES), dtype=np.int32)
    answers = np.full((size, width // 64), -1, np.int32)  # A fact and its question take more than 64 bytes.
    aimed = 2 * QUERIES // 3
    for row, density in enumerate(densities):
        text, offsets = recall_document(length, int(rng.integers(2**62)), density)
        tokens[row, :length] = np.frombuffer(text.encode(), np.uint8)
        answers[row, : len(offsets)] = offsets
        queries[row, :aimed] = rng.choice(offsets, aimed) + rng.choice(CODE_DIGITS, aimed, p=DIGIT_WEIGHTS) - 1
    return Batch(tokens, np.full(size, length, np.int32), answers, queries)


def objective(model: Transformer, batch: Batch) -> tuple[jax.Array, tuple[Measures, Measures]]:
    """The loss, with the model's measures and those of each depth of draft."""
    result = losses(model, batch.tokens, batch.lengths, queries=batch.queries)
    main = _measure(result.logits, batch, 1, result.indexer.sum())
    drafts = _unroll(model, result.hidden, batch)
    return main.total() + DRAFT_WEIGHT * drafts.total().mean(), (main, drafts)


def _unroll(model: Transformer, hidden: jax.Array, batch: Batch) -> Measures:
    """Runs the one module on its own output, with a fresh cache at each depth, as `MTPDrafter` does."""
    (module,), (size, width) = model.mtp, batch.tokens.shape
    spans = whole_sequences(batch.lengths, size, width, model.config.block_size)
    rows, (_, position) = Rows.of(spans, size * width, model.config), spans.rows(size * width)
    layer = module.layer
    attention = layer.attention
    assert isinstance(attention, SparseAttention)

    hidden, depths = pack(hidden, spans), []
    for shift in range(1, DRAFT_DEPTH + 1):
        embedding = model.embed(pack(jnp.roll(batch.tokens, -shift, axis=1), spans))
        embedding = jnp.where(position[:, None] > 0, embedding, 0)
        # The module's own call keeps back the layer's input and its blocks, which the divergence needs.
        x = module.merge(jnp.concatenate([module.embed_norm(embedding), module.hidden_norm(hidden)], axis=-1))
        context = LayerContext(rows, attention.init_cache(spans.page_table.size))
        hidden = layer(x, context)
        assert context.blocks is not None
        normed, blocks = unpack(layer.attention_norm(x), spans), unpack(context.blocks, spans)
        k = pk.read_pages(context.cache, spans.page_table)[0]
        k = k.reshape(size, width, *k.shape[-2:])
        divergence = _divergence(attention, normed, k, blocks, jnp.maximum(batch.queries - shift, -1))
        depths.append(_measure(model.logits(unpack(module.norm(hidden), spans)), batch, shift + 1, divergence))
    return jax.tree.map(lambda *values: jnp.stack(values), *depths)


def _divergence(attention: SparseAttention, x: jax.Array, k: jax.Array, blocks: jax.Array, at: jax.Array) -> jax.Array:
    size, width, _ = x.shape
    rows = jnp.arange(size)[:, None], at
    q, index_q = heads.query_heads(attention, x[rows], at), heads.index_queries(attention, x[rows], at)
    keys = agreement.Keys(k, heads.index_keys(attention, x, jnp.broadcast_to(jnp.arange(width), (size, width))))
    return agreement.divergence(agreement.Queries(at, q, index_q, blocks[rows]), keys, attention.config.block_size)


def _measure(logits: jax.Array, batch: Batch, ahead: int, divergence: jax.Array) -> Measures:
    """`logits` at position t predict the token at t + `ahead`."""
    size, width = batch.tokens.shape
    targets = jnp.roll(batch.tokens, -ahead, axis=1)
    surprise = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    digits = jnp.arange(size)[:, None, None], batch.answers[..., None] + jnp.arange(CODE_DIGITS) - ahead
    right, asked = (logits.argmax(axis=-1) == targets)[digits], batch.answers >= 0
    return Measures(
        surprise.mean(where=jnp.arange(width) + ahead < batch.lengths[:, None]),
        (surprise[digits] * DIGIT_WEIGHTS).sum(axis=-1).mean(where=asked),
        right.mean(axis=-1).mean(where=asked),
        right.all(axis=-1).mean(where=asked),
        divergence,
    )
