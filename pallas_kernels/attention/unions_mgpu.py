"""The blocks that a tile of neighbouring tokens chose between them, and for each block, which tokens chose it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.cache import in_pool
from pallas_kernels.mosaic import PAGE, Ref
from pallas_kernels.spans import Tiles

WARPS = 4
MOST_TOKENS = 32
"""In a tile: one for each lane of a warp, and for each bit of a mask."""
NO_BLOCK = 2**30
PAGE_COST = 2
"""Of bringing a page to a tile. The unit is a visit: the work of one part of a tile on one page."""
ROUND = 8
"""The entries that are found before the warps ask each other whether any has more."""


class Unions(NamedTuple):
    """One list for each tile and group, at `tile * G + group`: as arrays, or inside a kernel as refs."""

    blocks: Any
    """`[lists, longest]`, rising. Entries past a list's length are undefined."""
    masks: Any
    """`[lists, longest]`. Bit `t` says that the tile's token `t` chose the block."""
    lengths: Any
    """`[lists]`."""
    costs: Any
    """`[lists]`: of walking each, in visits."""


def tile_choices(blocks: jax.Array, tiles: Tiles, page_table: jax.Array, num_pages: int) -> jax.Array:
    """`[T, G, top_k]` -> `[lists, MOST_TOKENS, top_k]`, with `NO_BLOCK` for each choice that reads nothing."""
    groups = blocks.shape[1]
    token = jnp.arange(MOST_TOKENS)[:, None]
    request, row, live, position = (jnp.repeat(field, groups)[:, None, None] for field in tiles)
    pairs = (row + token) * groups + (jnp.arange(len(row)) % groups)[:, None, None]
    ids = lax.collapse(blocks, 0, 2).take(pairs[..., 0], axis=0, mode="clip")
    pages = page_table[request, jnp.clip(ids, 0, page_table.shape[1] - 1)]
    used = (token < live) & (ids >= 0) & (ids <= (position + token) // PAGE) & in_pool(pages, num_pages)
    return jnp.where(used, ids, NO_BLOCK)


class _Search(NamedTuple):
    candidates: jax.Array
    """`[WARPS, MOST_TOKENS]`: each token's least choice that is not yet in its list."""
    length: jax.Array
    cost: jax.Array
    """Of walking the list so far."""


def unite(choices: jax.Array, *, size: int, part: int, width: int, limit: int, interpret: bool) -> Unions:
    """For `tile_choices` of tiles of `size` tokens, in parts of `part` tokens, among `width` blocks.

    A list that costs more than `limit` may be left unfinished. Empty lists are added to make a multiple of four.

    Grid: four lists at a time, one to a warp. A lane holds one token's choices in registers. The next block of the
    union is the least that any lane has left, and the hardware finds a warp's least integer in one instruction.
    """
    lists, _, top_k = choices.shape
    choices = jnp.pad(choices, ((0, -lists % WARPS), (0, 0), (0, 0)), constant_values=NO_BLOCK)
    shape = WARPS, MOST_TOKENS
    layout = mosaic.row_layout(WARPS, vector=1)

    def kernel(choices_ref: Ref, *out_refs: Ref) -> None:
        out = Unions(*out_refs)
        own = pl.ds(lax.axis_index("lists") * WARPS, WARPS)
        ids = [mosaic.load(choices_ref.at[own, :, k], layout) for k in range(top_k)]
        bits = 1 << mosaic.iota(shape, 1, layout)

        def least_from(first: jax.Array) -> jax.Array:
            """Each token's least choice from block `first` on. As unsigned numbers, smaller ones lie farthest ahead."""
            first = mosaic.broadcast(first, shape, 0, layout)
            ahead = [NO_BLOCK - first, *(block - first for block in ids)]
            distances = [distance.astype(jnp.uint32) for distance in ahead]
            return first + functools.reduce(jnp.minimum, distances).astype(jnp.int32)

        def add_entry(i: jax.Array, search: _Search) -> _Search:
            block = search.candidates.min(axis=1)
            chose = (search.candidates == mosaic.broadcast(block, shape, 0, layout)) & (search.candidates != NO_BLOCK)
            mask = mosaic.select(chose, bits, 0).sum(axis=1)
            mosaic.store(out.blocks.at[own, i], block)
            mosaic.store(out.masks.at[own, i], mask)
            found = (mask != 0).astype(jnp.int32)
            cost = search.cost + PAGE_COST * found
            for first in range(0, size, part):
                cost += ((mask & ((2**part - 1) << first)) != 0).astype(jnp.int32)
            return _Search(least_from(jnp.minimum(block + 1, NO_BLOCK)), search.length + found, cost)

        def any_left(carry: tuple[jax.Array, _Search]) -> jax.Array:
            _, search = carry
            return mosaic.select(search.cost <= limit, search.candidates.min(axis=1), NO_BLOCK).min() < NO_BLOCK

        def add_round(carry: tuple[jax.Array, _Search]) -> tuple[jax.Array, _Search]:
            start, search = carry
            return start + ROUND, lax.fori_loop(start, start + ROUND, add_entry, search)

        zeros = mosaic.full((WARPS,), 0, jnp.int32, layout.reduce(1))
        search = _Search(least_from(zeros), length=zeros, cost=zeros)
        _, search = lax.while_loop(any_left, add_round, (jnp.int32(0), search))
        mosaic.store(out.lengths.at[own], search.length)
        mosaic.store(out.costs.at[own], search.cost)

    entries = jax.ShapeDtypeStruct((len(choices), pl.align_to(min(size * top_k, width), ROUND)), jnp.int32)
    totals = jax.ShapeDtypeStruct((len(choices),), jnp.int32)
    return mosaic.launch(
        kernel,
        name="msa_unions",
        grid={"lists": len(choices) // WARPS},
        out_type=Unions(entries, entries, totals, totals),
        reduces_across_warps=True,
        interpret=interpret,
    )(choices)
