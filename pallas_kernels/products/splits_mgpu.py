"""Adds up a product whose depth is split over a cluster.

A weight of few rows would keep only a few multiprocessors busy. So several CUDA blocks each take a part of its
columns. Each then adds up the sums of its own share of the tokens, in a fixed order.
"""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.cluster_mgpu import Cluster
from pallas_kernels.mosaic import Layout, Ref
from pallas_kernels.products.packed import PATCH
from pallas_kernels.products.tiling import Tiling


def partial(tiling: Tiling) -> jax.ShapeDtypeStruct:
    """One split's sums, with the tokens as rows. The padding spreads a column's stores over the banks."""
    return jax.ShapeDtypeStruct((tiling.slices, tiling.size, PATCH + 4), jnp.float32)


def layout(tiling: Tiling, rows: int) -> Layout:
    """Of a run of tokens' totals, for a result with so many `rows`."""
    run = _run(tiling, rows)
    return mosaic.row_layout(run, vector=max(run // 2, 2))


def add_up(
    sums: list[jax.Array],
    cluster: Cluster[Ref],
    tiling: Tiling,
    first_row: jax.Array | int,
    rows: int,
    finish: Callable[[list[jax.Array], jax.Array], None],
) -> None:
    """From each slice's `[64, tokens]`, which are meant for a result of `rows` from `first_row` on.

    `finish` gets a run of tokens' totals, one `[run, 64]` a slice, and their first row. Rows past the end are dropped.
    """
    for s, own in enumerate(sums):
        by_token = cluster.own.at[s, :, :PATCH].transpose((1, 0))
        mosaic.store(by_token, plgpu.layout_cast(own, plgpu.Layout.WGMMA_TRANSPOSED))
    share, run = tiling.size // tiling.splits, _run(tiling, rows)
    with cluster.partials() as partials:
        for start in range(0, share, run):
            token = pl.multiple_of(lax.axis_index("split") * share + start, run)

            @pl.when(first_row + token < rows)
            def _(token: jax.Array = token) -> None:
                def total(s: int) -> jax.Array:
                    parts = (ref.at[s, pl.ds(token, run), :PATCH] for ref in partials)
                    return functools.reduce(operator.add, (mosaic.load(part, layout(tiling, rows)) for part in parts))

                finish([total(s) for s in range(tiling.slices)], first_row + token)


def _run(tiling: Tiling, rows: int) -> int:
    """The tokens that are added up at once. No such run lies across the end of a share or of the result."""
    return math.gcd(tiling.size // tiling.splits, rows, 8)
