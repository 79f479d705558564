"""The paper's two losses and its two diagnostics, each from one forward pass of a model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

import pallas_kernels as pk
from msa_jax.model import SparseAttention, Transformer
from msa_jax.model.packing import checked_batch, pack, unpack
from msa_jax.model.transformer import Trace
from msa_jax.research import agreement, heads


class Losses(NamedTuple):
    """The paper trains on `language + λ * indexer.sum()`."""

    language: jax.Array
    """The mean cross-entropy of each live token after the first. It never reaches the index branch."""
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
    warmup: bool = False,
    queries: ArrayLike | None = None,
    backend: pk.Backend = "auto",
) -> Losses:
    """The language loss, and each sparse layer's KL divergence from its attention to its indexer.

    It works under `jax.jit` and `jax.grad`, in memory linear in T.

    Args:
        model: From `load_model`, with no mesh.
        tokens: Right-padded ids `[B, T]`.
        lengths: `[B]`.
        warmup: Attend densely, and take the divergence over all earlier tokens, not only the selected blocks'.
        queries: Positions `[B, N]`. The divergence is taken at these tokens alone, and its time is proportional to N.
            A position that is negative or not below its sequence's length is ignored. None stands for all.
        backend: Which kernels run.
    """
    ids, spans, positions = _checked(model, tokens, lengths, queries)
    trace = _trace(model.reconfigured(dense=True) if warmup else model, ids, spans, backend)
    indexer = [
        agreement.divergence(*_layer(model, trace, layer, spans, positions, backend), model.config.block_size)
        for layer in np.flatnonzero(model.config.sparse_layers).tolist()
    ]
    hidden = unpack(trace.hidden, spans)
    logits = model.logits(hidden)
    predicts = jnp.arange(1, ids.shape[1] + 1) < spans.q_lens[:, None]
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
    backend: pk.Backend = "auto",
) -> Recall:
    """How well each sparse layer's selection covers what it would attend to densely. Arguments are as in `losses`.

    A query that sees no more than `top_k` blocks scores 1, so give `queries` to leave the early ones out.
    """
    ids, spans, positions = _checked(model, tokens, lengths, queries)
    trace = _trace(model.reconfigured(dense=False), ids, spans, backend)
    pairs = [
        agreement.recalls(*_layer(model, trace, layer, spans, positions, backend), model.config.block_size)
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
    batch, width = ids.shape
    at = jnp.broadcast_to(jnp.arange(width), ids.shape) if queries is None else jnp.asarray(queries)
    if at.ndim != 2 or len(at) != batch or at.size == 0 or not jnp.issubdtype(at.dtype, jnp.integer):
        raise ValueError(f"queries is {at.dtype}{list(at.shape)}; it must be integers of shape [{batch}, at least 1]")
    at = at.astype(jnp.int32)
    return ids, spans, jnp.where((at >= 0) & (at < spans.q_lens[:, None]), at, -1)


def _trace(model: Transformer, ids: jax.Array, spans: pk.Spans, backend: pk.Backend) -> Trace:
    return model.trace(pack(ids, spans), model.init_cache(spans.page_table.size), spans, backend=backend)


def _layer(
    model: Transformer, trace: Trace, layer: int, spans: pk.Spans, positions: jax.Array, backend: pk.Backend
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
