"""Joins the splits of a small step inside their cluster, which spares a launch and a trip through global memory.

Each CUDA block leaves its partial result in its own shared memory. Each then takes a share of the result, and reads
that from all of them.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import intrinsics, mosaic
from pallas_kernels.mosaic import Ref


@dataclasses.dataclass(frozen=True)
class Cluster[Partial]:
    """What one CUDA block sees of its cluster."""

    own: Partial
    _all: list[Partial]
    _meet: Callable[[], None]
    """Waits for the whole cluster, and for what it has written to its partial results."""

    @property
    def splits(self) -> int:
        return len(self._all)

    @contextlib.contextmanager
    def partials(self) -> Iterator[list[Partial]]:
        """Once `own` is written: every split's, in order. All CUDA blocks must come here, if only to read nothing."""
        self._meet()
        yield self._all
        self._meet()  # shared memory must outlive its readers


def launch(
    kernel: Callable[..., None],
    *,
    splits: int,
    partial: Any,
    scratch: dict,
    out_type: Sequence[Any],
    interpret: bool,
    **settings: Any,
) -> Callable[..., Sequence[jax.Array]]:
    """As `mosaic.launch`, with a cluster of `splits` at each point of the grid. The kernel also gets a `cluster`.

    `partial` is a pytree with the shapes of one split's result.
    """
    settings |= {"cluster": {"split": splits}, "interpret": interpret}

    def with_cluster(*refs: Ref, partial: Any, **scratch: Ref) -> None:
        def of(split: int) -> Any:
            return jax.tree.map(lambda ref: plgpu.cluster_ref(ref, {"split": jnp.int32(split)}), partial)

        kernel(*refs, cluster=Cluster(partial, [*map(of, range(splits))], intrinsics.sync_cluster), **scratch)

    # The interpreter cannot reach a neighbour's shared memory, so there one more output holds the partial results.
    def with_stand_in(*refs: Ref, met: Ref, **scratch: Ref) -> None:
        def of(split: jax.Array | int) -> Any:
            return jax.tree.map(lambda ref: ref.at[*map(lax.axis_index, settings["grid"]), split], refs[-1])

        def meet() -> None:
            plgpu.barrier_arrive(met)
            plgpu.barrier_wait(met)

        kernel(*refs[:-1], cluster=Cluster(of(lax.axis_index("split")), [*map(of, range(splits))], meet), **scratch)

    if not interpret:
        scratch = scratch | {"partial": jax.tree.map(lambda x: plgpu.SMEM(x.shape, x.dtype), partial)}
        return mosaic.launch(with_cluster, scratch=scratch, out_type=out_type, **settings)
    blocks = *settings["grid"].values(), splits
    partials = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*blocks, *x.shape), x.dtype), partial)
    scratch = scratch | {"met": plgpu.ClusterBarrier(collective_axes=("split",))}
    run = mosaic.launch(with_stand_in, scratch=scratch, out_type=[*out_type, partials], **settings)
    return lambda *arrays: run(*arrays)[:-1]
