"""Selection on Hopper: block scores, then top-k."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.cache import BF16, FP8, Cache, round_to
from pallas_kernels.dispatch import at_most, needs
from pallas_kernels.indexer import scores_mgpu, topk_few_mgpu, topk_many_mgpu
from pallas_kernels.indexer.ranking import Quota
from pallas_kernels.indexer.topk_few_mgpu import ROW_SIZES
from pallas_kernels.mosaic import DIM, LANES, PAGE, WGMMA_ROWS
from pallas_kernels.spans import Spans, live_tiles

FEW_ROWS = 8192
"""Up to this many rows and groups, `topk_many_mgpu` would leave most multiprocessors idle."""


def unsupported(cache: Cache, groups: int, quota: Quota) -> str | None:
    if not (quota.local_blocks >= 1 and quota.ranked >= 1 and quota.top_k <= 32):
        return f"the kernel needs a local block, a ranked block and a top_k of at most 32, not {quota}"
    return at_most(groups=(groups, 64)) or needs(
        page_size=(cache.page_size, (PAGE,)),
        index_dim=(cache.index_dim, (DIM,)),
        index_dtype=(cache.index_dtype, (FP8, BF16)),
    )


@functools.partial(jax.jit, static_argnames=("quota", "multiprocessors", "interpret"))
def select_blocks(
    index_q: jax.Array, pool: jax.Array, spans: Spans, *, quota: Quota, multiprocessors: int, interpret: bool
) -> jax.Array:
    rows, groups, _ = index_q.shape
    blocks = spans.page_table.shape[1]
    few = rows * groups <= FEW_ROWS and blocks <= ROW_SIZES[-1]
    # A tile's queries stay in 64 registers a lane.
    most_rows = 256 if pool.dtype == FP8 else 128
    tile_rows = min(pl.align_to(spans.max_q_len * groups, WGMMA_ROWS if few else LANES), most_rows)
    size = min(tile_rows // groups, spans.max_q_len)
    # Each top-k kernel wants its scores in a shape of its own.
    if few:
        top_k, width = topk_few_mgpu.top_k, next(n for n in ROW_SIZES if n >= blocks)
        by_row = max(pl.next_power_of_2(size * groups), 2) if size * groups <= WGMMA_ROWS else tile_rows
    else:
        top_k, width, by_row = topk_many_mgpu.top_k, pl.align_to(blocks, topk_many_mgpu.CHUNK), None

    tiles = live_tiles(spans, rows, PAGE, size)
    visible = (tiles.position + tiles.live - 1) // PAGE + 1
    lengths = jnp.where((tiles.live > 0) & quota.must_choose(visible), quota.first_local(visible), 0)
    if index_q.dtype != jnp.bfloat16:  # the kernel rounds that itself, which saves a launch
        index_q = round_to(index_q, pool.dtype)
    scores = scores_mgpu.block_scores(
        index_q,
        pool,
        spans.page_table,
        tiles,
        lengths,
        tile_rows=tile_rows,
        width=width,
        by_row=by_row,
        multiprocessors=multiprocessors,
        interpret=interpret,
    )
    return top_k(scores, tiles, (rows, groups), size, quota, interpret=interpret)
