"""Adds up a product whose depth is split over a cluster, through the CUDA blocks' shared memory.

A weight of few rows would keep only a few multiprocessors busy. So several CUDA blocks each take a part of its
columns. Each then sends its sums to the one that owns those tokens, which adds them in a fixed order.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.mosaic import WGMMA, Ref
from pallas_kernels.products.packed import PATCH
from pallas_kernels.products.tiling import Tiling


class Inbox(NamedTuple):
    sums: Ref
    full: Ref


def launch(
    kernel: Callable[..., None], tiling: Tiling, *, scratch: Any, out_type: list, interpret: bool, **settings: Any
) -> Callable[..., Sequence[jax.Array]]:
    """As `mosaic.launch`, with a cluster at each point of the grid, and an `inbox` added to `scratch`."""
    shape = tiling.splits, tiling.slices, PATCH, tiling.share
    settings.update(cluster={"split": tiling.splits}, interpret=interpret)
    if not interpret:
        full = plgpu.Barrier(num_arrivals=tiling.splits * tiling.slices)
        inbox = Inbox(mosaic.operand(shape, jnp.float32, swizzle=32), full)
        return mosaic.launch(kernel, scratch={"scratch": scratch._replace(inbox=inbox)}, out_type=out_type, **settings)

    # The interpreter cannot reach a neighbour's shared memory, so one more output holds every inbox.
    def with_inboxes(*refs: Ref, scratch: Any, full: Ref) -> None:
        of_cluster = refs[-1].at[tuple(lax.axis_index(axis) for axis in settings["grid"])]
        kernel(*refs[:-1], scratch=scratch._replace(inbox=Inbox(of_cluster, full)))

    inboxes = jax.ShapeDtypeStruct((*settings["grid"].values(), tiling.splits, *shape), jnp.float32)
    scratches = {"scratch": scratch, "full": plgpu.ClusterBarrier(collective_axes=("split",))}
    run = mosaic.launch(with_inboxes, scratch=scratches, out_type=[*out_type, inboxes], **settings)
    return lambda *arrays: run(*arrays)[:-1]


def add_up(
    sums: list[jax.Array],
    inbox: Inbox,
    tiling: Tiling,
    finish: Callable[[list[jax.Array], jax.Array], None],
    *,
    interpret: bool,
) -> None:
    """Each owner calls `finish` with its tokens' totals, one `[64, share]` a slice, and the first of those tokens."""
    split, tokens = lax.axis_index("split"), tiling.share
    owners = tiling.size // tokens
    for owner in range(owners):
        for s, whole in enumerate(sums):
            part = whole[:, owner * tokens : (owner + 1) * tokens]
            if interpret:
                inbox.sums[owner, split, s] = part
            else:
                target = inbox.sums.at[split, s]
                plgpu.async_store_smem(
                    part, target, inbox.full, cluster_idx=jnp.int32(owner), cluster_dim="split", optimized=False
                )
    if interpret:
        plgpu.barrier_arrive(inbox.full)
        plgpu.barrier_wait(inbox.full)

    @pl.when(split < owners)
    def _() -> None:
        if not interpret:
            plgpu.barrier_wait(inbox.full)
        own = inbox.sums.at[split] if interpret else inbox.sums

        def total(s: int) -> jax.Array:
            return functools.reduce(operator.add, (mosaic.load(own.at[i, s], WGMMA) for i in range(tiling.splits)))

        finish([total(s) for s in range(tiling.slices)], split * tokens)
