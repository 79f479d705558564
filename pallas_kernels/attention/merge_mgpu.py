"""Combine attention outputs that were each normalised over a part of the keys."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.attention.steps_mgpu import LOWEST, Softmax, normalise
from pallas_kernels.cluster_mgpu import Cluster
from pallas_kernels.mosaic import DIM, Layout, Ref

BATCH = 16
"""The parts that a CUDA block asks for before it uses any, to keep memory busy."""
LONGEST_RUN = 4


class Sum(NamedTuple):
    """Parts so far, each weighed by its softmax sum. For every head, the weights are in units of `2 ** top`."""

    top: jax.Array
    total: jax.Array
    out: jax.Array

    @classmethod
    def empty(cls, shape: tuple[int, int], layout: Layout) -> "Sum":
        return cls(
            top=mosaic.full(shape[:1], LOWEST, jnp.float32, layout.reduce(1)),
            total=mosaic.full(shape[:1], 0, jnp.float32, layout.reduce(1)),
            out=mosaic.full(shape, 0, jnp.float32, layout),
        )

    def add(self, log_sums: list[jax.Array], values: list[jax.Array], layout: Layout) -> "Sum":
        top = functools.reduce(jnp.maximum, log_sums, self.top)
        decay = jnp.exp2(self.top - top)
        total = self.total * decay
        out = self.out * mosaic.broadcast(decay, self.out.shape, 0, layout)
        for log_sum, value in zip(log_sums, values, strict=True):
            weight = jnp.exp2(log_sum - top)
            total += weight
            out += value.astype(jnp.float32) * mosaic.broadcast(weight, out.shape, 0, layout)
        return Sum(top, total, out)

    def result(self, layout: Layout) -> Softmax:
        return Softmax(normalise(self.out, self.total, 0, layout=layout), self.top + jnp.log2(self.total))


def merge(
    partials: Softmax,
    counts: jax.Array,
    places: jax.Array | None = None,
    into: Softmax | None = None,
    *,
    multiprocessors: int,
    interpret: bool,
) -> Softmax:
    """Merge the first `counts` parts of each pair. No part gives zeros, and a count of -1 leaves the pair unwritten.

    Part `j` of pair `p` has slot `p * parts + j`, and lies at that index or, given `places`, at `places[slot]`.
    Given `into`, the result is written over that.

    Grid: runs of pairs, and heads. A few pairs are cut by heads, to fill the GPU. Very many go in runs, since starting
    a CUDA block costs more than passing over an unwritten pair.
    """
    pairs, all_heads = len(counts), partials.out.shape[1]
    parts = len(partials.out if places is None else places) // pairs
    batch = min(parts, BATCH)
    heads = all_heads if pairs > 2 * multiprocessors else 4
    run = min(pl.cdiv(pairs, 32 * multiprocessors), LONGEST_RUN)
    layout = mosaic.row_layout(heads, vector=min(heads, 8))

    def merge_pair(
        partials: Softmax, places_ref: Ref | None, result: Softmax, pair: jax.Array, count: jax.Array
    ) -> None:
        own = pl.ds(lax.axis_index("heads") * heads, heads)

        def locate(i: jax.Array | int) -> list[jax.Array]:
            slots = [pair * parts + jnp.minimum(i * batch + j, parts - 1) for j in range(batch)]
            return slots if places_ref is None else [places_ref[slot] for slot in slots]

        def add_batch(i: jax.Array, state: tuple[Sum, list[jax.Array]]) -> tuple[Sum, list[jax.Array]]:
            before, places = state
            # A part past the count is stale: read a live one again, with no weight.
            live = [i * batch + j < count for j in range(batch)]
            slots = [jnp.where(is_live, place, places[0]) for is_live, place in zip(live, places, strict=True)]
            logs = [mosaic.load(partials.log_sums.at[slot, own], layout.reduce(1)) for slot in slots]
            values = [mosaic.load(partials.out.at[slot, own], layout) for slot in slots]
            logs = [jnp.where(is_live, log, -jnp.inf) for is_live, log in zip(live, logs, strict=True)]
            return before.add(logs, values, layout), locate(i + 1) if parts > batch else places

        state = Sum.empty((heads, DIM), layout), locate(0)
        total, _ = lax.fori_loop(0, mosaic.div(count + batch - 1, batch), add_batch, state)
        merged = total.result(layout)
        mosaic.store(result.out.at[pair, own], merged.out)
        mosaic.store(result.log_sums.at[pair, own], merged.log_sums)

    def kernel(partials: Softmax, counts_ref: Ref, places_ref: Ref | None, result: Softmax) -> None:
        first = lax.axis_index("run") * run

        @pl.loop(first, jnp.minimum(first + run, pairs))
        def _(pair: jax.Array) -> None:
            count = counts_ref[pair]
            pl.when(count >= 0)(lambda: merge_pair(partials, places_ref, result, pair, count))

    launch = mosaic.launch(
        kernel,
        name="msa_merge",
        grid={"run": pl.cdiv(pairs, run), "heads": all_heads // heads},
        out_type=[Softmax.shapes(pairs, all_heads)] if into is None else [],
        interpret=interpret,
    )
    if into is None:
        return launch(partials, counts, places)[0]
    return mosaic.in_place(launch, partials, counts, places, written=into)[1]


def merge_in_cluster(cluster: Cluster[Softmax], result: Softmax) -> None:
    """Inside a kernel: merge this CUDA block's share of the heads. A partial result is `[heads, channels]`."""
    heads, channels = cluster.own.out.shape
    share = max(pl.next_power_of_2(pl.cdiv(heads, cluster.splits)), 2)
    layout = mosaic.row_layout(share, vector=2 if share < 8 else 4)
    first = lax.axis_index("split") * share
    with cluster.partials() as partials:

        @pl.when(first < heads)
        def _() -> None:
            own_heads = pl.ds(pl.multiple_of(first, share), share)
            logs = [mosaic.load(part.log_sums.at[own_heads], layout.reduce(1)) for part in partials]
            values = [_split_pairs(mosaic.load(part.out.at[own_heads], layout)) for part in partials]
            empty = Sum.empty((share, channels), layout)
            merged = [empty.add(logs, list(alike), layout).result(layout) for alike in zip(*values, strict=True)]
            mosaic.store(result.out.at[own_heads], _join_pairs([each.out for each in merged]))
            mosaic.store(result.log_sums.at[own_heads], merged[0].log_sums)


def _split_pairs(x: jax.Array) -> list[jax.Array]:
    """From an E4M3 cache, the channels come in pairs: two bfloat16 in a uint32."""
    if x.dtype != jnp.uint32:
        return [x]
    return [lax.bitcast_convert_type(bits, jnp.float32) for bits in (x << 16, x >> 16 << 16)]


def _join_pairs(channels: list[jax.Array]) -> jax.Array:
    if len(channels) == 1:
        return channels[0]
    low, high = (lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32) for x in channels)
    return low | high << 16
