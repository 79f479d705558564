"""A choice is one row and group's wish to read one block. Sorted by page, those of a page can share a load."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.cache import in_pool
from pallas_kernels.mosaic import PAGE

MOST_CHOICES = 2**19
"""At a time. Each yields a partial result of 4 KiB."""
UNUSED = 2**31 - 1
"""The key of a choice that reads nothing. It sorts last."""


def in_passes(by_row: Any, choices_per_row: int) -> Any:
    """Cut each `[T, ...]` into `[passes, rows, ...]`. The last pass is filled with -1, the position of padding."""
    rows = len(jax.tree.leaves(by_row)[0])
    passes = pl.cdiv(rows * choices_per_row, MOST_CHOICES)
    size = pl.cdiv(rows, passes)

    def cut(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, passes * size - rows)] + [(0, 0)] * (x.ndim - 1), constant_values=-1)
        return padded.reshape(passes, size, *x.shape[1:])

    return jax.tree.map(cut, by_row)


def locate(
    blocks: jax.Array, page_table: jax.Array, request: jax.Array, position: jax.Array, num_pages: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each of `blocks` `[T, G, k]`: whether it is read, its key `group * num_pages + page`, and its limit.

    The limit is the last of the page's tokens that the row sees.
    """
    group, position = jnp.arange(blocks.shape[1])[:, None], position[:, None, None]
    pages = page_table[request[:, None, None], jnp.clip(blocks, 0, page_table.shape[1] - 1)]
    used = (blocks >= 0) & (blocks <= position // PAGE) & in_pool(pages, num_pages)
    return used, group * num_pages + pages, jnp.clip(position - blocks * PAGE, 0, PAGE - 1)


def sort(used: jax.Array, keys: jax.Array, slots: jax.Array, limits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The keys, rising, and with each its `slot * PAGE + limit`. Among equals, later rows go first."""
    keys, entries = jnp.where(used, keys, UNUSED)[::-1].ravel(), (slots * PAGE + limits)[::-1].ravel()
    keys, entries = lax.sort((keys.astype(jnp.uint32), entries), num_keys=1)  # XLA has a radix sort for unsigned keys
    return lax.bitcast_convert_type(keys, jnp.int32), entries
