"""Attention for a few query tokens a request, where reading the pages is the whole cost.

Both kernels deal out pages to CUDA blocks, each of which runs `stream_mgpu`'s loop. The rows that verify a draft each
read their own pages. They run side by side, so a page that they share comes from memory once, and then from L2.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import cluster_mgpu, mosaic
from pallas_kernels.attention import stream_mgpu
from pallas_kernels.attention.merge_mgpu import merge, merge_in_cluster
from pallas_kernels.attention.steps_mgpu import Softmax
from pallas_kernels.attention.stream_mgpu import Buffers, PageLoop, Pools, Window
from pallas_kernels.cache import Cache
from pallas_kernels.cluster_mgpu import Cluster
from pallas_kernels.mosaic import PAGE, Ref
from pallas_kernels.spans import Spans, Tiles, live_rows, live_tiles, rows_from_tiles


def _reads_once(spans: Spans) -> bool:
    """A draft's rows read a page at the same moment. A prompt's come back to it, so for them L2 must keep it."""
    return spans.max_q_len <= 8


class _Selection(NamedTuple):
    """As arrays, or inside the kernel as refs."""

    blocks: Any
    request: Any
    position: Any
    skip: Any


def sparse(
    q: jax.Array,
    cache: Cache,
    blocks: jax.Array,
    spans: Spans,
    *,
    skip: jax.Array | None = None,
    splits: int,
    scale: float,
    multiprocessors: int,
    interpret: bool,
    invariant: bool = False,
) -> Softmax:
    """For `q` `[T * G, heads, DIM]` and `blocks` `[T, G, top_k]`. Where `skip` is set, nothing is written.

    Grid: rows and groups. Each is a cluster of `splits` CUDA blocks, which deal out its `blocks` in turn and then
    merge their results. If `invariant`, there must be a split for each block.
    """
    rows, groups, top_k = blocks.shape

    def kernel(pools: Pools, selection: _Selection, *outputs: Ref, **scratch: Ref) -> None:
        wanted = skip is None or selection.skip[lax.axis_index("row"), lax.axis_index("group")] == 0
        pl.when(wanted)(lambda: attend(pools, selection, *outputs, **scratch))

    def attend(
        pools: Pools, selection: _Selection, *outputs: Ref, smem: Buffers, cluster: Cluster | None = None
    ) -> None:
        row, group = lax.axis_index("row"), lax.axis_index("group")
        split = lax.axis_index("split") if cluster else 0
        tile = Tiles(selection.request[row], row, live=jnp.int32(1), position=selection.position[row])
        # A padding row reads no page, which gives it its zeros.
        count = jnp.where(tile.position >= 0, mosaic.div(jnp.int32(top_k + splits - 1) - split, splits), 0)

        def block_at(i: jax.Array) -> jax.Array:
            return selection.blocks[row, group, jnp.minimum(split + i * splits, top_k - 1)]

        loop = PageLoop(pools, smem, tile, group, interpret, invariant=invariant, read_once=_reads_once(spans))
        [partial] = loop.attend(count, block_at, scale, cache)
        result = Softmax(*(ref.at[row * groups + group] for ref in outputs))
        stream_mgpu.store(cluster.own if cluster else result, partial)
        if cluster:
            merge_in_cluster(cluster, result)

    selection = _Selection(blocks, *live_rows(spans, rows, PAGE), None if skip is None else skip.astype(jnp.int32))
    results = stream_mgpu.results(len(q), q.shape[1], cache)
    partial = jax.tree.map(lambda x: x.update(shape=x.shape[1:]), results)
    launch = mosaic.launch if splits == 1 else functools.partial(cluster_mgpu.launch, splits=splits, partial=partial)
    out, log_sums = launch(
        kernel,
        name="msa_decode",
        grid={"row": rows, "group": groups},
        out_type=results,
        scratch={"smem": stream_mgpu.buffers(cache, q.shape[1], rows * groups * splits, multiprocessors, invariant)},
        reduces_across_warps=True,
        interpret=interpret,
    )(stream_mgpu.pools(q, cache, spans), selection)
    return Softmax(out.view(jnp.bfloat16), log_sums)


def dense(
    q: jax.Array,
    cache: Cache,
    spans: Spans,
    *,
    window: int | None = None,
    scale: float,
    multiprocessors: int,
    interpret: bool,
) -> Softmax:
    """For `q` `[T * G, heads, DIM]`. Up to two tokens of a request read its pages together.

    It is causal, unless given a `window`. Then it is `window_attention`, and reads no page before the window.

    Grid: splits, tiles and groups. A long request is split further than a cluster could be, so `merge` follows.
    """
    groups, heads = cache.num_kv_heads, q.shape[1]
    rows = len(q) // groups
    size = min(spans.max_q_len, 2)
    tiles = live_tiles(spans, rows, PAGE, size)
    pairs = len(tiles.row) * groups
    wave = 2 * multiprocessors
    most_pages = spans.page_table.shape[1]
    first_key, end, bounds = jnp.zeros_like(tiles.position), tiles.position + tiles.live, []
    if window is not None:
        end = spans.kv_lens[tiles.request]
        start = end - spans.q_lens[tiles.request]
        first_key, bounds = jnp.clip(tiles.position - (window - 1), 0, start), [start, end]
        most_pages = min(most_pages, pl.cdiv(window + spans.max_q_len, PAGE) + 1)
    # Several waves, so that one long request among short ones still fills the GPU.
    most_splits = min(8 * wave // pairs, wave // groups, most_pages)
    splits = max(most_splits, 2)
    first_blocks = first_key // PAGE
    lengths = jnp.where(tiles.live > 0, pl.cdiv(end, PAGE) - first_blocks, 0)
    shortest_share = min(pl.cdiv(pairs, 16), 8)
    shares = jnp.maximum(pl.cdiv(lengths, splits), shortest_share)  # in pages, as the lengths are

    def kernel(pools: Pools, fields_ref: Ref, *outputs: Ref, smem: Buffers) -> None:
        split, index, group = (lax.axis_index(axis) for axis in ("split", "tile", "group"))
        length, share, first_block, *fields = (fields_ref[index, field] for field in range(fields_ref.shape[1]))
        tile = Tiles(*fields[:4])
        first = split * share

        @pl.when(first < length)
        def _() -> None:
            own_window = None if window is None else Window(window, *fields[4:])
            loop = PageLoop(pools, smem, tile, group, interpret, own_window, read_once=_reads_once(spans))
            partials = loop.attend(jnp.minimum(length - first, share), lambda i: first_block + first + i, scale, cache)
            for token, partial in enumerate(partials):
                slot = ((tile.row + token) * groups + group) * splits + split
                target = Softmax(*(ref.at[slot] for ref in outputs))
                pl.when(token < tile.live)(functools.partial(stream_mgpu.store, target, partial))

    out, log_sums = mosaic.launch(
        kernel,
        name="msa_dense_decode",
        grid={"split": splits, "tile": len(tiles.row), "group": groups},
        out_type=stream_mgpu.results(len(q) * splits, heads, cache),
        scratch={"smem": stream_mgpu.buffers(cache, size * heads, splits * pairs, multiprocessors)},
        reduces_across_warps=True,
        interpret=interpret,
    )(stream_mgpu.pools(q, cache, spans), jnp.stack([lengths, shares, first_blocks, *tiles, *bounds], axis=1))
    counts = rows_from_tiles(jnp.repeat(pl.cdiv(lengths, shares)[:, None], size, axis=1), tiles, rows, 0)
    partials = Softmax(out.view(jnp.bfloat16), log_sums)
    return merge(partials, jnp.repeat(counts, groups), multiprocessors=multiprocessors, interpret=interpret)
