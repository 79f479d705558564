"""The three operations on right-padded arrays, laid out as those of `jax.nn.dot_product_attention`.

B is the batch, T its padded length, H the query heads, G the KV groups, D the width of a head and Di that of an index
head. The kernels read pages, so each call writes its keys into pages of its own, and drops them afterwards.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import pallas_kernels as pk
from msa_jax.functional import agreement
from msa_jax.model.dtypes import MODEL_DTYPES, cache_dtype, parse_dtype
from msa_jax.model.packing import pack, unpack, whole_sequences
from pallas_kernels.checks import check_array, check_at_least, checked_positive


def select_blocks(
    index_q: jax.Array,
    index_k: jax.Array,
    lengths: ArrayLike,
    top_k: int = 16,
    block_size: int = 128,
    *,
    local_blocks: int = 1,
    init_blocks: int = 0,
    index_dtype: DTypeLike | None = None,
    backend: pk.BackendLike = "auto",
) -> jax.Array:
    """The blocks that each token and group reads: int32 `[B, T, G, top_k]`, rising, then -1.

    A block's score is the largest product of the query with one of its keys. The choice has no gradient.

    Args:
        index_q: `[B, T, G, Di]`, after any norm and RoPE.
        index_k: `[B, T, Di]`, which all groups share.
        lengths: `[B]`. Tokens past a length get only -1, whatever they hold.
        top_k: The blocks read, the forced ones included.
        block_size: The tokens in a block.
        local_blocks: How many of the last visible blocks are forced, the token's own included.
        init_blocks: How many of the first blocks are forced.
        index_dtype: What both are rounded to before scoring, such as "float8_e4m3fn". By default `index_k`'s dtype.
        backend: Which kernels run.
    """
    op = "select_blocks"
    _check_index_heads(op, index_q, index_k, ("B", "T", "G", "Di"))
    batch, width, groups, index_dim = index_q.shape
    index_dtype = cache_dtype("index_dtype", index_k.dtype if index_dtype is None else index_dtype, index_k.dtype)
    spans = _spans(op, lengths, index_q, block_size)
    # Selection reads no K or V, so those get a single channel.
    backend = pk.Options.of(backend)
    cache = pk.init_cache(
        spans.page_table.size, groups, 1, index_dim, block_size, index_dtype=index_dtype, backend=backend
    )
    unused = jnp.zeros((batch * width, groups, 1))
    cache = pk.append(cache, unused, unused, _rows(index_k, spans), spans, backend=backend.with_backend("reference"))
    blocks = pk.select_blocks(
        _rows(index_q, spans), cache, spans, top_k, local_blocks=local_blocks, init_blocks=init_blocks, backend=backend
    )
    return _batch(blocks, spans, fill=-1)


def sparse_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    blocks: jax.Array,
    lengths: ArrayLike,
    block_size: int = 128,
    *,
    scale: float | None = None,
    backend: pk.BackendLike = "auto",
) -> jax.Array:
    """Causal attention over the chosen blocks: `[B, T, H, D]`. It is differentiable in `q`, `k` and `v`.

    Args:
        q: `[B, T, H, D]`. Head `h` belongs to group `h // (H // G)`.
        k: `[B, T, G, D]`, in float32 or bfloat16.
        v: As `k`.
        blocks: `[B, T, G, any]`, in any order. Negative ids and future blocks are skipped, and none may repeat.
        lengths: `[B]`. Tokens past a length give zeros and get no gradient, whatever they hold.
        block_size: The tokens in a block.
        scale: Multiplies the logits. By default `D ** -0.5`.
        backend: Which kernels run.
    """
    op = "sparse_attention"
    _check_heads(op, q, k)
    check_array(op, "v", v, k.shape)
    if v.dtype != k.dtype:
        raise ValueError(f"{op}: v has dtype {v.dtype}; it must be k's, {k.dtype}")
    spans = _spans(op, lengths, q, block_size)
    _check_blocks(op, blocks, k, spans)
    kv_dtype = parse_dtype("k.dtype", k.dtype, MODEL_DTYPES)
    cache = pk.init_cache(spans.page_table.size, k.shape[2], k.shape[3], 0, block_size, kv_dtype, backend=backend)
    cache = pk.append(cache, _rows(k, spans), _rows(v, spans), None, spans, backend=backend)
    out = pk.sparse_attention(_rows(q, spans), cache, _rows(blocks, spans), spans, scale=scale, backend=backend)
    return _batch(out, spans, fill=0)


def indexer_loss(
    q: jax.Array,
    k: jax.Array,
    index_q: jax.Array,
    index_k: jax.Array,
    blocks: jax.Array | None,
    lengths: ArrayLike,
    block_size: int = 128,
    *,
    queries: ArrayLike | None = None,
    scale: float | None = None,
) -> jax.Array:
    """The KL divergence from attention to the indexer, as a float32 mean over live tokens and groups.

    Its gradient reaches only `index_q` and `index_k`. To keep it out of the rest of a model, as the paper does, project
    those two from `jax.lax.stop_gradient(x)`.

    Args:
        q: As in `sparse_attention`.
        k: As in `sparse_attention`.
        index_q: As in `select_blocks`.
        index_k: As in `select_blocks`.
        blocks: Both distributions are over the tokens of these blocks. None stands for all, as in the paper's warm-up.
        lengths: `[B]`.
        block_size: The tokens in a block.
        queries: Positions `[B, N]`. The divergence is taken at these tokens alone, in time proportional to N × T.
            A position that is negative or not below its sequence's length is ignored. None stands for all.
        scale: As in `sparse_attention`.
    """
    op = "indexer_loss"
    _check_heads(op, q, k)
    _check_index_heads(op, index_q, index_k, (*k.shape[:3], "Di"))
    spans = _spans(op, lengths, q, block_size)
    if blocks is not None:
        _check_blocks(op, blocks, k, spans)
    scale = None if scale is None else checked_positive(op, "scale", scale)
    positions = agreement.query_positions(queries, spans)
    live = jnp.arange(q.shape[1]) < spans.q_lens[:, None]

    def at_queries(x: jax.Array) -> jax.Array:
        picked = jnp.asarray(x)[jnp.arange(len(x))[:, None], positions]
        return jnp.where(positions[..., None, None] >= 0, picked, 0)

    # The padding is zeroed, because a weight of 0 does not cancel a NaN.
    chosen = agreement.Queries(positions, *jax.tree.map(at_queries, (q, index_q, blocks)))
    keys = agreement.Keys(jnp.where(live[..., None, None], k, 0), jnp.where(live[..., None], index_k, 0))
    return agreement.divergence(chosen, keys, block_size, scale)


def _spans(op: str, lengths: ArrayLike, like: jax.Array, block_size: int) -> pk.Spans:
    check_at_least(op, 1, block_size=block_size)
    if jax.typeof(like).manual_axis_type.varying:
        raise ValueError(f"{op}: the kernels do not track how values vary over a mesh; give shard_map check_vma=False")
    return whole_sequences(lengths, like.shape[0], like.shape[1], block_size)


def _rows(x: jax.Array, spans: pk.Spans) -> jax.Array:
    """`pack`, for a kernel. Those ignore what the padding holds, so a single sequence needs no copy."""
    return jnp.asarray(x)[0] if len(x) == 1 else pack(jnp.asarray(x), spans)


def _batch(rows: jax.Array, spans: pk.Spans, fill: int) -> jax.Array:
    """`unpack`, from a kernel that writes `fill` in the padding."""
    return rows[None] if len(spans.q_lens) == 1 else unpack(rows, spans, fill)


def _check_heads(op: str, q: jax.Array, k: jax.Array) -> None:
    check_array(op, "q", q, ("B", "T", "H", "D"))
    batch, width, heads, dim = q.shape
    check_array(op, "k", k, (batch, width, "G", dim))
    if heads % k.shape[2]:
        raise ValueError(f"{op}: q has {heads} heads; it needs a multiple of k's {k.shape[2]}")


def _check_index_heads(op: str, index_q: jax.Array, index_k: jax.Array, shape: tuple[Any, ...]) -> None:
    check_array(op, "index_q", index_q, shape)
    batch, width, _, index_dim = index_q.shape
    check_array(op, "index_k", index_k, (batch, width, index_dim))


def _check_blocks(op: str, blocks: jax.Array, k: jax.Array, spans: pk.Spans) -> None:
    """A kernel would count a repeated block twice. Traced ids cannot be checked."""
    check_array(op, "blocks", blocks, (*k.shape[:3], "top_k"), jnp.signedinteger)
    if isinstance(blocks, jax.core.Tracer) or isinstance(spans.q_lens, jax.core.Tracer):
        return
    rising = np.sort(blocks, axis=-1)
    repeats = ((rising[..., 1:] == rising[..., :-1]) & (rising[..., 1:] >= 0)).any(axis=-1)
    repeats &= (np.arange(blocks.shape[1]) < np.asarray(spans.q_lens)[:, None])[..., None]
    if repeats.any():
        row = np.argwhere(repeats)[0].tolist()
        raise ValueError(f"{op}: blocks{row} is {blocks[*row].tolist()}; no id may repeat")
