"""Block scores in Triton."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.indexer.ranking import Quota
from pallas_kernels.spans import Spans
from pallas_kernels.triton_device import load_spans, pick, ranked_end, widen


class Schedule(NamedTuple):
    queries: int
    """In a tile: its rows times the groups, padded to a power of two."""
    programs: int
    """For each multiprocessor."""
    warps: int
    stages: int


def schedule(queries: int, page_bytes: int) -> Schedule:
    """For requests of up to `queries` rows times groups. Every choice fits the 99 KiB of shared memory of an L4."""
    if queries <= 64:
        return Schedule(max(triton.next_power_of_2(queries), 16), 4, 4, 3)
    # Looking up a page takes stages of its own: with three, one page is in flight, and with five, two.
    return Schedule(128, 16, 4, 5 if page_bytes <= 2**14 else 3)


def block_scores(
    index_q: jax.Array, pool: jax.Array, spans: Spans, quota: Quota, multiprocessors: int, has_e4m3: bool
) -> jax.Array:
    """`[T, G, Di]` in the pool's dtype -> float32 `[T, G, blocks]`, written only where `quota` leaves a choice.

    A tile is a run of one request's rows, with all their groups, so a page is read once for all of them. A program
    takes one tile past a range of its pages. The grid is flat, and the programs are dealt to the tiles in proportion
    to their live lengths: neither a ragged batch nor a wide table leaves the GPU idle. Neighbouring programs take the
    same range for neighbouring tiles, and so find its pages in L2.
    """
    (rows, groups, dim), (num_pages, page_size, _) = index_q.shape, pool.shape
    requests, width = spans.page_table.shape
    config = schedule(spans.max_q_len * groups, page_size * dim * pool.dtype.itemsize)
    tile_rows = min(config.queries // groups, spans.max_q_len)
    tiles = min(rows, (rows + requests * (tile_rows - 1)) // tile_rows)
    programs = min(config.programs * multiprocessors, tiles * width)
    return triton_launch.launch(
        msa_block_scores,
        *(triton_launch.operand(x, has_e4m3) for x in (index_q, pool)),
        *(spans.page_table, spans.q_lens, spans.kv_lens),
        *(requests, rows, spans.max_q_len, width, num_pages, programs),
        grid=(programs + tiles,),  # a tile whose share rounds to nothing still gets one
        out=jax.ShapeDtypeStruct((rows, groups, width), jnp.float32),
        REQUESTS=max(triton.next_power_of_2(requests), 32),
        GROUPS=groups,
        DIM=dim,
        PAGE=page_size,
        TILE_ROWS=tile_rows,
        QUERIES=config.queries,
        TOP_K=quota.top_k,
        LOCAL=quota.local_blocks,
        INIT=quota.init_blocks,
        num_warps=config.warps,
        num_stages=config.stages,
    )


@triton.jit
def msa_block_scores(
    q_ptr: tl.tensor, pool_ptr: tl.tensor, table_ptr: tl.tensor, q_lens_ptr: tl.tensor, kv_lens_ptr: tl.tensor,
    requests: int, rows: int, max_q_len: int, width: int, num_pages: int, programs: int, scores_ptr: tl.tensor,
    REQUESTS: tl.constexpr, GROUPS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, TILE_ROWS: tl.constexpr,
    QUERIES: tl.constexpr, TOP_K: tl.constexpr, LOCAL: tl.constexpr, INIT: tl.constexpr,
) -> None:  # fmt: skip
    starts, q_lens, kv_lens = load_spans(q_lens_ptr, kv_lens_ptr, requests, rows, max_q_len, width * PAGE, REQUESTS)
    owns, tile, split, splits = _deal(tl.cdiv(q_lens, TILE_ROWS), tl.cdiv(kv_lens, PAGE), programs, TOP_K)
    if splits == 0:
        return
    count = tl.minimum(pick(owns, q_lens) - tile * TILE_ROWS, TILE_ROWS)
    position = pick(owns, kv_lens - q_lens) + tile * TILE_ROWS
    visible = tl.cdiv(position + count, PAGE)
    end = ranked_end(visible, TOP_K, LOCAL, INIT)
    share = tl.cdiv(end - INIT, splits)
    first = INIT + split * share

    query, key, channel = tl.arange(0, QUERIES), tl.arange(0, PAGE), tl.arange(0, DIM)
    live = query < count * GROUPS
    pair = (pick(owns, starts) + tile * TILE_ROWS).to(tl.int64) * GROUPS + query
    q = _for_product(tl.load(q_ptr + pair[:, None] * DIM + channel, live[:, None]))
    table_ptr += pick(owns, tl.arange(0, REQUESTS)).to(tl.int64) * width
    scores_ptr += pair * width

    for block in range(first, tl.minimum(first + share, end)):
        page = tl.load(table_ptr + block)
        stored = (page >= 0) & (page < num_pages)
        k = _for_product(tl.load(pool_ptr + page.to(tl.int64) * (PAGE * DIM) + (key[:, None] * DIM + channel), stored))
        # Tensor cores share the left operand's rows among the warps, so the longer side goes there.
        products = tl.dot(q, k.T) if QUERIES >= 64 else tl.dot(k, q.T).T
        if LOCAL == 0:  # otherwise a row ranks only whole blocks of its past
            products = tl.where(block * PAGE + key <= position + query[:, None] // GROUPS, products, -float("inf"))
        tl.store(scores_ptr + block, tl.where(stored, tl.reduce(products, 1, _max_or_nan), -float("inf")), live)


@triton.jit
def _deal(tiles: tl.tensor, blocks: tl.tensor, programs: int, TOP_K: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's request (as a mask), tile and split, and the splits of that tile: 0 if it has nothing to do."""
    blocks = tl.where((tiles > 0) & (blocks > TOP_K), blocks, 0)
    work = tl.maximum(tl.sum(tiles.to(tl.int64) * blocks, 0), 1)
    splits = tl.minimum(tl.maximum((blocks.to(tl.int64) * programs // work).to(tl.int32), 1), blocks)
    counts = tiles * splits
    nth = tl.program_id(0) - (tl.cumsum(counts, 0) - counts)
    owns = (nth >= 0) & (nth < counts)
    nth, tiles = pick(owns, nth), tl.maximum(pick(owns, tiles), 1)
    return owns, nth % tiles, nth // tiles, pick(owns, splits)


@triton.jit
def _for_product(x: tl.tensor) -> tl.tensor:
    """A GPU that has E4M3 also multiplies it."""
    return widen(x) if x.dtype == tl.uint8 else x


@triton.jit
def _max_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`tl.max` would skip a NaN."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
