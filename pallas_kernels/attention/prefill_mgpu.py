"""Sparse attention for many query tokens: each tile of neighbours takes the kernel that suits its selections.

In real text, neighbours choose nearly the same blocks, and the flash kernel walks their union with little waste. Where
they do not, it is cheaper to sort the choices by page. Which of the two holds is known only on the device, so both
kernels are launched and each passes over the other's tiles. A `lax.cond` would make the host wait for its condition.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention import flash_mgpu, sorted_mgpu, unions_mgpu
from pallas_kernels.attention.steps_mgpu import Softmax
from pallas_kernels.cache import Cache
from pallas_kernels.mosaic import WGMMA_ROWS
from pallas_kernels.spans import Spans, places_in_tiles

# A union's cost, over that of sorting a full tile's choices.
ALWAYS_SORTED = 1.3
"""Above 1, since a few tiles on their own keep the sorted kernel for as long as some hundred do."""
SORTED_WITH_OTHERS = 0.75
"""Scaled by how full the tile is. Otherwise a request's short last tile would keep the flash kernel on its own."""
MOSTLY_SCATTERED = 0.92
"""From this mean on, the sorted kernel has work anyway. A near tie then goes to it, as one kernel beats two halves."""


def sparse(
    q: jax.Array,
    cache: Cache,
    blocks: jax.Array,
    spans: Spans,
    *,
    sorting: float | None,
    scale: float,
    multiprocessors: int,
    interpret: bool,
) -> Softmax:
    """For `q` `[T * G, heads, DIM]`. `sorting` is `policy.sorting_cost`: with None, every tile walks its union."""
    settings: dict[str, Any] = {"scale": scale, "multiprocessors": multiprocessors, "interpret": interpret}
    rows, groups, top_k = blocks.shape
    tiles, size = flash_mgpu.cut(q, cache, spans)
    tile_cost = math.inf if sorting is None else sorting * size * top_k
    unions = unions_mgpu.unite(
        unions_mgpu.tile_choices(blocks, tiles, spans.page_table, cache.num_pages),
        size=size,
        part=WGMMA_ROWS // q.shape[1],
        width=spans.page_table.shape[1],
        limit=math.ceil(min(ALWAYS_SORTED * tile_cost, 2**30)),
        interpret=interpret,
    )
    if sorting is None:
        return flash_mgpu.attend(q, cache, spans, unions, **settings)

    lists = len(tiles.row) * groups
    by_page = scattered(unions.costs[:lists] / tile_cost, fill=jnp.repeat(tiles.live, groups) / size)
    tile_of_row, _ = places_in_tiles(tiles, rows)
    united = ~by_page.reshape(-1, groups)[tile_of_row] & (tile_of_row >= 0)[:, None]
    others = sorted_mgpu.attend(q, cache, blocks, spans, skip=united, **settings)
    unions = unions._replace(lengths=jnp.where(by_page, -1, unions.lengths[:lists]))
    return flash_mgpu.attend(q, cache, spans, unions, others, **settings)


def scattered(costs: jax.Array, fill: jax.Array) -> jax.Array:
    """Which unions to leave to the sorted kernel, given their relative costs and how full their tiles are."""
    mostly = ((jnp.minimum(costs, ALWAYS_SORTED) - MOSTLY_SCATTERED) * fill).sum() > 0
    return costs > jnp.where(mostly, SORTED_WITH_OTHERS * fill, ALWAYS_SORTED)
