"""Sparse attention for many query tokens: each tile of neighbours takes the kernel that suits its selections.

In real text, neighbours choose nearly the same blocks, and the flash kernel walks their union with little waste. Where
they do not, it is cheaper to take each choice by itself: sorted by page in a large step, and row by row in a smaller
one. Which of the two holds is known only on the device, so both kernels are launched and each passes over the other's
tiles. Outside a CUDA graph, a `lax.cond` would make the host wait for its condition.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.attention import decode_mgpu, flash_mgpu, sorted_mgpu, unions_mgpu
from pallas_kernels.attention.steps_mgpu import Softmax
from pallas_kernels.cache import Cache
from pallas_kernels.mosaic import WGMMA_ROWS
from pallas_kernels.spans import Spans, places_in_tiles

# A union's cost, over that of taking a full tile's choices one by one.
NEVER_UNITED = 1.3
"""Above 1, since a few tiles on their own keep the other kernel for as long as some hundred do."""
SORTED_WITH_OTHERS = 0.75
"""Scaled by how full the tile is. Otherwise a request's short last tile would keep the flash kernel on its own."""
MOSTLY_SCATTERED = 0.92
"""From this mean on, the other kernel has work anyway. A near tie then goes to it, as one kernel beats two halves."""


def sparse(
    q: jax.Array,
    cache: Cache,
    blocks: jax.Array,
    spans: Spans,
    *,
    choice_cost: float | None,
    decode_splits: int,
    may_branch: bool,
    scale: float,
    multiprocessors: int,
    interpret: bool,
) -> Softmax:
    """For `q` `[T * G, heads, DIM]`. With no `choice_cost`, every tile walks its union.

    Otherwise that is the other kernel's, in visits: the decode kernel's if it has `decode_splits`, or the sorted one's.
    """
    settings: dict[str, Any] = {"scale": scale, "multiprocessors": multiprocessors, "interpret": interpret}
    rows, groups, top_k = blocks.shape
    tiles, size = flash_mgpu.cut(q, cache, spans)
    part = WGMMA_ROWS // q.shape[1]
    unions = unions_mgpu.unite(
        blocks, tiles, spans.page_table, cache.num_pages, size=size, part=part, interpret=interpret
    )
    splits, waste = flash_mgpu.splits_for_unions(pl.cdiv(rows, size) * groups, multiprocessors)
    if choice_cost is None:
        return flash_mgpu.attend(q, cache, spans, unions, splits=splits, **settings)

    costs, fill = unions.costs / (choice_cost * size * top_k), jnp.repeat(tiles.live, groups) / size
    left_out = left_to_decode(costs * waste, fill) if decode_splits else left_to_sorting(costs, fill)
    tile_of_row, _ = places_in_tiles(tiles, rows)
    united = ~left_out.reshape(-1, groups)[tile_of_row] & (tile_of_row >= 0)[:, None]
    if decode_splits:
        others = decode_mgpu.sparse(q, cache, blocks, spans, skip=united, splits=decode_splits, **settings)
    else:
        others = sorted_mgpu.attend(q, cache, blocks, spans, skip=united, may_branch=may_branch, **settings)
    unions = unions._replace(lengths=jnp.where(left_out, -1, unions.lengths))
    return flash_mgpu.attend(q, cache, spans, unions, flash_mgpu.Others(others, ~united), splits=splits, **settings)


def left_to_sorting(costs: jax.Array, fill: jax.Array) -> jax.Array:
    """Which unions the flash kernel leaves out, given their relative costs and how full their tiles are."""
    return costs > jnp.where(_mostly_scattered(costs, fill), SORTED_WITH_OTHERS * fill, NEVER_UNITED)


def left_to_decode(costs: jax.Array, fill: jax.Array) -> jax.Array:
    """The same beside the decode kernel. That is quick with few rows, so short tiles are judged each by itself."""
    return costs >= jnp.where(_mostly_scattered(costs, fill == 1), 0, NEVER_UNITED * fill)


def _mostly_scattered(costs: jax.Array, votes: jax.Array) -> jax.Array:
    return ((jnp.minimum(costs, NEVER_UNITED) - MOSTLY_SCATTERED) * votes).sum() > 0
