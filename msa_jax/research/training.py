"""The paper's two losses and its two diagnostics, each from one forward pass of a model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

import pallas_kernels as pk
from msa_jax.checks import checked_bool
from msa_jax.functional import agreement
from msa_jax.model import SparseAttention, Transformer
from msa_jax.model.packing import checked_batch, pack, unpack
from msa_jax.model.transformer import Trace
from msa_jax.research import heads


class Losses(NamedTuple):
    """The paper trains on `language + λ * indexer.sum()`."""

    language: jax.Array
    """The mean cross-entropy of each live token after the first, within the mask. It never reaches the index branch."""
    indexer: jax.Array
    """float32 `[sparse layers]`: the mean KL divergence. It reaches the index branch alone."""
    logits: jax.Array
    """float32 `[B, T, vocab]`."""
    hidden: jax.Array
    """`[B, T, hidden]`, after the final norm."""


class Recall(NamedTuple):
    """Means over queries and groups, float32 `[sparse layers]`. The best blocks are those with most attention."""

    block: jax.Array
    """The share of the best `top_k` blocks that the indexer selects."""
    score: jax.Array
    """The same, with each block weighted by its attention."""


def losses(
    model: Transformer,
    tokens: ArrayLike,
    lengths: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    warmup: bool = False,
    queries: ArrayLike | None = None,
    backend: pk.BackendLike = "auto",
) -> Losses:
    """The language loss, and each sparse layer's KL divergence from its attention to its indexer.

    It works under `jax.jit` and `jax.grad`, in memory linear in T.

    Args:
        model: From `load_model`, with no mesh.
        tokens: Right-padded ids `[B, T]`.
        lengths: `[B]`.
        mask: `[B, T]`, true for the tokens whose prediction counts in the language loss, such as a chat's answers.
            The model still reads the others. None stands for all.
        warmup: Attend densely, and take the divergence over all earlier tokens, not only the selected blocks'.
        queries: Positions `[B, N]`. The divergence is taken at these tokens alone, and its time is proportional to N.
            A position that is negative or not below its sequence's length is ignored. None stands for all.
        backend: Which kernels run.
    """
    ids, spans, positions = _checked(model, tokens, lengths, queries)
    counts = jnp.ones(ids.shape, bool) if mask is None else _checked_mask(mask, ids.shape)
    trace = _trace(model.reconfigured(dense=True) if checked_bool("warmup", warmup) else model, ids, spans, backend)
    indexer = [
        agreement.divergence(
            *_layer(model, trace, layer, spans, positions, backend), model.config.block_size, backend=backend
        )
        for layer in np.flatnonzero(model.config.sparse_layers).tolist()
    ]
    hidden = unpack(trace.hidden, spans)
    logits = model.logits(hidden)
    predicts = (jnp.arange(1, ids.shape[1] + 1) < spans.q_lens[:, None]) & jnp.roll(counts, -1, axis=1)
    targets = jnp.where(predicts, jnp.roll(ids, -1, axis=1), 0)
    surprise = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    language = jnp.where(predicts, surprise, 0).sum() / jnp.maximum(predicts.sum(), 1)
    return Losses(language, jnp.array(indexer, jnp.float32), logits, hidden)


def recall(
    model: Transformer,
    tokens: ArrayLike,
    lengths: ArrayLike,
    *,
    queries: ArrayLike | None = None,
    backend: pk.BackendLike = "auto",
) -> Recall:
    """How well each sparse layer's selection covers what it would attend to densely. Arguments are as in `losses`.

    A query that sees no more than `top_k` blocks scores 1, so give `queries` to leave the early ones out.
    """
    ids, spans, positions = _checked(model, tokens, lengths, queries)
    trace = _trace(model.reconfigured(dense=False), ids, spans, backend)
    pairs = [
        agreement.recalls(
            *_layer(model, trace, layer, spans, positions, backend), model.config.block_size, backend=backend
        )
        for layer in np.flatnonzero(model.config.sparse_layers).tolist()
    ]
    return Recall(*jnp.array(pairs, jnp.float32).reshape(-1, 2).T)


def _checked(
    model: Transformer, tokens: ArrayLike, lengths: ArrayLike, queries: ArrayLike | None
) -> tuple[jax.Array, pk.Spans, jax.Array]:
    """The ids, their spans, and the queries' positions with -1 for those to ignore."""
    if not isinstance(model, Transformer):
        raise ValueError(f"model is a {type(model).__name__}; it must be a Transformer, as load_model returns")
    if model.mesh is not None:
        raise ValueError(f"model is spread over {model.mesh}; load it with no mesh")
    ids, spans = checked_batch(tokens, lengths, model.config)
    return ids, spans, agreement.query_positions(queries, spans)


def _checked_mask(mask: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    given = jnp.asarray(mask)
    if given.shape != shape or jnp.issubdtype(given.dtype, jnp.inexact):
        raise ValueError(
            f"mask is {given.dtype}{list(given.shape)}; it must be booleans or integers of shape {list(shape)}"
        )
    return given.astype(bool)


def _trace(model: Transformer, ids: jax.Array, spans: pk.Spans, backend: pk.BackendLike) -> Trace:
    return model.trace(pack(ids, spans), model.init_cache(spans.page_table.size), spans, backend=backend)


def _layer(
    model: Transformer, trace: Trace, layer: int, spans: pk.Spans, positions: jax.Array, backend: pk.BackendLike
) -> tuple[agreement.Queries, agreement.Keys]:
    attention, blocks = model.layers[layer].attention, trace.choices[layer].blocks
    assert isinstance(attention, SparseAttention)
    x = unpack(model.layers[layer].attention_norm(trace.residuals[layer]), spans)
    batch, width, _ = x.shape
    rows = jnp.arange(batch)[:, None], positions
    queries = agreement.Queries(
        positions,
        heads.query_heads(attention, jax.lax.stop_gradient(x[rows]), positions, backend),
        heads.index_queries(attention, x[rows], positions, backend),
        None if blocks is None else unpack(blocks, spans)[rows],
    )
    pages, _, _ = pk.read_pages(trace.caches[layer], spans.page_table)
    k = pages.reshape(batch, -1, *pages.shape[-2:])[:, :width]
    index_k = heads.index_keys(attention, x, jnp.broadcast_to(jnp.arange(width), (batch, width)), backend)
    return queries, agreement.Keys(k, index_k)
