"""The definition of block scoring and selection, in plain JAX.

A tile of queries meets a few pages at a time, so token scores never exist for a whole context.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.cache import element_dtype, in_pool, round_to, take_pages
from pallas_kernels.indexer.ranking import UNRANKED, Quota, ordered
from pallas_kernels.precision import product
from pallas_kernels.spans import Spans, Tiles, live_tiles, rows_from_tiles, tiles_from_rows

_TILE = 256
_SCORES_PER_STEP = 2**20


@functools.partial(jax.jit, static_argnames="platform")
def block_scores(index_q: jax.Array, pool: jax.Array, spans: Spans, *, platform: str) -> jax.Array:
    tiles, q = _tiled(index_q, pool, spans)
    scores = lax.map(lambda args: _score_tile(args[0], args[1], pool, spans, platform), (q, tiles))
    return rows_from_tiles(scores, tiles, len(index_q), -jnp.inf)


@functools.partial(jax.jit, static_argnames=("quota", "platform"))
def select_blocks(index_q: jax.Array, pool: jax.Array, spans: Spans, *, quota: Quota, platform: str) -> jax.Array:
    top_k = quota.top_k
    tiles, q = _tiled(index_q, pool, spans)
    width = spans.page_table.shape[1]

    def select(q: jax.Array, tile: Tiles) -> jax.Array:
        visible = (tile.position + jnp.arange(len(q)))[:, None, None] // pool.shape[1] + 1
        block = jnp.arange(width)
        forced = quota.is_forced(block, visible)
        # Forced blocks must beat a score of +inf, so they are set aside and their places are kept from the ranking.
        places = top_k - forced.sum(axis=-1, keepdims=True)
        keys = jnp.where(forced | (block >= visible), UNRANKED, ordered(_score_tile(q, tile, pool, spans, platform)))
        best = lax.top_k(keys, min(top_k, width))[1]  # among equals, the lower id comes first
        best = jnp.where(jnp.arange(best.shape[-1]) < places, best, width)
        chosen = jnp.put_along_axis(jnp.broadcast_to(forced, keys.shape), best, True, -1, inplace=False, mode="drop")
        chosen &= block < visible
        ids = (jnp.cumsum(chosen, axis=-1)[..., None, :] <= jnp.arange(top_k)[:, None]).sum(axis=-1, dtype=jnp.int32)
        return jnp.where(ids < width, ids, -1)

    def select_if_live(args: tuple[jax.Array, Tiles]) -> jax.Array:
        return lax.cond(args[1].live > 0, select, lambda q, _: jnp.full((*q.shape[:2], top_k), -1, jnp.int32), *args)

    return rows_from_tiles(lax.map(select_if_live, (q, tiles)), tiles, len(index_q), -1)


def _tiled(index_q: jax.Array, pool: jax.Array, spans: Spans) -> tuple[Tiles, jax.Array]:
    size = min(_TILE, spans.max_q_len)
    tiles = live_tiles(spans, len(index_q), pool.shape[1], size)
    return tiles, tiles_from_rows(round_to(index_q, element_dtype(pool)), tiles, size)


def _score_tile(q: jax.Array, tile: Tiles, pool: jax.Array, spans: Spans, platform: str) -> jax.Array:
    """`[size, G, Di]` -> `[size, G, blocks]`."""
    (size, groups, _), page_size, width = q.shape, pool.shape[1], spans.page_table.shape[1]
    step = min(width, max(_SCORES_PER_STEP // (max(size * groups, 64) * page_size), 1))
    position = (tile.position + jnp.arange(size))[:, None, None, None]

    def score_step(i: jax.Array, scores: jax.Array) -> jax.Array:
        first = jnp.minimum(i * step, width - step)
        pages = lax.dynamic_slice(spans.page_table, (tile.request, first), (1, step))[0]
        key_position = (first + jnp.arange(step))[:, None] * page_size + jnp.arange(page_size)
        visible = (key_position <= position) & in_pool(pages, len(pool))[:, None]
        products = jnp.where(visible, product("tgd,bkd->tgbk", q, take_pages(pool, pages), platform), -jnp.inf)
        return lax.dynamic_update_slice_in_dim(scores, products.max(axis=-1), first, axis=2)

    steps = jnp.where(tile.live > 0, (tile.position + tile.live - 1) // (page_size * step) + 1, 0)
    return lax.fori_loop(0, steps, score_step, jnp.full((size, groups, width), -jnp.inf, jnp.float32))
