"""The indexer: score every block for each query and group, and keep the best."""

import functools

import jax
from jax import lax

from pallas_kernels import dispatch, triton_launch
from pallas_kernels.cache import Cache, index_pool, typed
from pallas_kernels.checks import check_array, check_at_least
from pallas_kernels.indexer import reference, select_mgpu
from pallas_kernels.indexer.ranking import Quota
from pallas_kernels.options import BackendLike, Options
from pallas_kernels.spans import Spans, checked_spans


def select_blocks(
    index_q: jax.Array,
    cache: Cache,
    spans: Spans,
    top_k: int = 16,
    *,
    local_blocks: int = 1,
    init_blocks: int = 0,
    backend: BackendLike = "auto",
) -> jax.Array:
    """The blocks that each row and group attends to: `[T, G, Di]` -> int32 `[T, G, top_k]`, rising, then -1.

    The first `init_blocks` blocks and the last `local_blocks` visible ones are always chosen, and count within
    `top_k`. The other places go to the highest `block_scores`. The lower id wins a tie, and NaN ranks as -inf.
    All groups share the index keys, so on a mesh, `index_q` may hold other devices' groups too.
    """
    op = "select_blocks"
    check_at_least(op, 1, top_k=top_k)
    check_at_least(op, 0, local_blocks=local_blocks, init_blocks=init_blocks)
    if local_blocks + init_blocks > top_k:
        raise ValueError(f"{op}: local_blocks + init_blocks is {local_blocks + init_blocks}, above top_k, {top_k}")
    quota = Quota(int(top_k), int(local_blocks), int(init_blocks))
    index_q, pool, spans = _checked(op, index_q, cache, spans)
    groups = index_q.shape[1]
    options, triton = Options.of(backend), triton_launch.select_unsupported(cache, groups, top_k)
    chosen = dispatch.choose(op, options, select_mgpu.unsupported(cache, groups, quota), triton=triton)
    if chosen == "reference":
        return reference.select_blocks(index_q, pool, spans, quota=quota, platform=options.platform)
    if chosen == "triton":
        from pallas_kernels.indexer import select_triton

        kernel = functools.partial(select_triton.select_blocks, has_e4m3=options.device.has_e4m3)
    else:
        kernel = functools.partial(select_mgpu.select_blocks, interpret=options.interpret)
    return kernel(index_q, typed(pool), spans, quota=quota, multiprocessors=options.multiprocessors)


def block_scores(index_q: jax.Array, cache: Cache, spans: Spans, *, backend: BackendLike = "auto") -> jax.Array:
    """The largest product of each index query with a block's visible keys: `[T, G, Di]` -> float32 `[T, G, blocks]`.

    `index_q` is first rounded to the cache's index dtype. Future blocks, blocks whose page is outside the pool and
    padding rows get -inf. It is for inspection: `select_blocks` does not need it, and every back end runs the
    reference.
    """
    return reference.block_scores(
        *_checked("block_scores", index_q, cache, spans), platform=Options.of(backend).platform
    )


def _checked(op: str, index_q: jax.Array, cache: Cache, spans: Spans) -> tuple[jax.Array, jax.Array, Spans]:
    pool = index_pool(op, cache)
    check_array(op, "index_q", index_q, ("T", "G", cache.index_dim))
    if not index_q.shape[1] or index_q.shape[1] % cache.num_kv_heads:
        raise ValueError(
            f"{op}: index_q has {index_q.shape[1]} groups; it needs a multiple of the cache's {cache.num_kv_heads}"
        )
    if isinstance(index_q, jax.core.Tracer) or isinstance(pool, jax.core.Tracer):
        index_q, pool = lax.stop_gradient((index_q, pool))  # a choice has no derivative
    return index_q, pool, checked_spans(op, spans, len(index_q), cache.page_size)
