"""Merges the splits of a decode step inside their cluster, which spares a launch and a trip through global memory.

Each CUDA block leaves its partial result in its own shared memory. Each then takes some of the heads, and reads those
from its neighbours.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import intrinsics, mosaic
from pallas_kernels.attention.merge_mgpu import Sum
from pallas_kernels.attention.steps_mgpu import Softmax
from pallas_kernels.mosaic import Ref


@dataclasses.dataclass(frozen=True)
class Cluster:
    """What one CUDA block sees of its cluster. A partial result is `[heads, channels]`, with its log-sums."""

    own: Softmax
    partials: list[Softmax]
    """By split, its own among them."""
    meet: Callable[[], None]
    """Waits for the whole cluster, and for what it has written to its partial results."""

    def merge(self, result: Softmax) -> None:
        """Once `own` is written: merge this CUDA block's share of the heads into `result`."""
        heads, channels = self.own.out.shape
        share = max(pl.next_power_of_2(pl.cdiv(heads, len(self.partials))), 2)
        layout = mosaic.row_layout(share, vector=2 if share < 8 else 4)
        first = lax.axis_index("split") * share
        self.meet()

        @pl.when(first < heads)
        def _() -> None:
            own_heads = pl.ds(pl.multiple_of(first, share), share)
            logs = [mosaic.load(part.log_sums.at[own_heads], layout.reduce(1)) for part in self.partials]
            values = [_split_pairs(mosaic.load(part.out.at[own_heads], layout)) for part in self.partials]
            empty = Sum.empty((share, channels), layout)
            merged = [empty.add(logs, list(alike), layout).result(layout) for alike in zip(*values, strict=True)]
            mosaic.store(result.out.at[own_heads], _join_pairs([each.out for each in merged]))
            mosaic.store(result.log_sums.at[own_heads], merged[0].log_sums)

        self.meet()  # shared memory must outlive its readers


def launch(
    kernel: Callable[..., None], *, splits: int, scratch: dict, out_type: Softmax, interpret: bool, **settings: Any
) -> Callable[..., Sequence[jax.Array]]:
    """As `mosaic.launch`, with a cluster of `splits` at each point of the grid. The kernel also gets a `cluster`."""
    settings |= {"cluster": {"split": splits}, "interpret": interpret}

    def with_cluster(*refs: Ref, partial: Softmax, **scratch: Ref) -> None:
        def of(split: int) -> Softmax:
            return Softmax(*(plgpu.cluster_ref(ref, {"split": jnp.int32(split)}) for ref in partial))

        kernel(*refs, cluster=Cluster(partial, [*map(of, range(splits))], intrinsics.sync_cluster), **scratch)

    # The interpreter cannot reach a neighbour's shared memory, so there two more outputs hold the partial results.
    def with_stand_in(*refs: Ref, met: Ref, **scratch: Ref) -> None:
        def of(split: jax.Array | int) -> Softmax:
            return Softmax(*(ref.at[*map(lax.axis_index, settings["grid"]), split] for ref in refs[-2:]))

        def meet() -> None:
            plgpu.barrier_arrive(met)
            plgpu.barrier_wait(met)

        kernel(*refs[:-2], cluster=Cluster(of(lax.axis_index("split")), [*map(of, range(splits))], meet), **scratch)

    if not interpret:
        partial = Softmax(*(plgpu.SMEM(x.shape[1:], x.dtype) for x in out_type))
        return mosaic.launch(with_cluster, scratch=scratch | {"partial": partial}, out_type=out_type, **settings)
    partials = [jax.ShapeDtypeStruct((*settings["grid"].values(), splits, *x.shape[1:]), x.dtype) for x in out_type]
    scratch = scratch | {"met": plgpu.ClusterBarrier(collective_axes=("split",))}
    run = mosaic.launch(with_stand_in, scratch=scratch, out_type=[*out_type, *partials], **settings)
    return lambda *arrays: run(*arrays)[:2]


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
