"""What one CUDA block of a product does: a tile of tokens times an N tile, which is a run of a weight's rows.

The product is transposed, with the weights on the left. A tile can then be as narrow as 8 tokens, and quantized
weights are widened in registers. Weights and tokens stream through `ring_mgpu`.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import cluster_mgpu, mosaic
from pallas_kernels.cache import BF16, FP8
from pallas_kernels.dispatch import needs
from pallas_kernels.mosaic import WGMMA, Layout, Ref
from pallas_kernels.products import splits_mgpu
from pallas_kernels.products import widen_mgpu as widen
from pallas_kernels.products.packed import PATCH, can_pack
from pallas_kernels.products.quantized import Quantized, Weight
from pallas_kernels.products.ring_mgpu import Index, OwnRing, SharedRing
from pallas_kernels.products.tasks import Matrix, Scratch, Task, operand_bytes
from pallas_kernels.products.tiling import Tiling

type Activation = Callable[[jax.Array, jax.Array], jax.Array]

PRODUCER_REGISTERS = 40
CONSUMER_REGISTERS = 232


def unsupported(x: jax.Array, weights: Sequence[Weight]) -> str | None:
    for weight in weights:
        if not isinstance(weight, Quantized) and weight.dtype != BF16:
            return f"a weight is {weight.dtype}, and the kernel needs bfloat16 or a quantized one"
        if not can_pack(weight.shape):
            return f"a weight is {list(weight.shape[-2:])}, and the kernel needs multiples of {PATCH}"
    return needs(dtype=(x.dtype, (BF16,)))


def launch(
    kernel: Callable[..., None],
    weights: Sequence[Matrix],
    tiling: Tiling,
    *,
    name: str,
    grid: dict[str, int],
    out_type: list,
    interpret: bool,
    waits_itself: bool,
) -> Callable[..., Any]:
    """A kernel that takes its refs and `scratch`, and calls `multiply`: once, or with two consumers for any tasks."""
    ring, shared = (tiling.stages, tiling.consumers * tiling.slices), tiling.consumers > 1
    if weights[0].format:
        weights_smem = plgpu.SMEM((*ring, tiling.depth * operand_bytes(weights) // 4), jnp.uint32)
    else:
        weights_smem = mosaic.operand((*ring, PATCH, tiling.depth * PATCH), BF16)
    columns, dtype = weights[0].operand_columns, FP8 if weights[0].in_fp8 else BF16
    copies = 1 + tiling.consumers * tiling.slices + bool(weights[0].transposed and weights[0].format)
    scratch = Scratch(
        x=mosaic.operand((tiling.stages, tiling.size, tiling.depth * columns), dtype),
        weights=weights_smem,
        out=mosaic.operand((tiling.consumers, tiling.staged, tiling.size, PATCH), BF16) if tiling.splits == 1 else None,
        ready=plgpu.Barrier(num_arrivals=copies, num_barriers=tiling.stages),
        free=plgpu.Barrier(num_arrivals=tiling.consumers, num_barriers=tiling.stages) if shared else None,
    )
    settings: dict[str, Any] = {"name": name, "grid": grid, "out_type": out_type, "interpret": interpret}
    settings["waits_itself"] = waits_itself
    if tiling.splits > 1:

        def in_cluster(*refs: Ref, scratch: Scratch, cluster: Any) -> None:
            kernel(*refs, scratch=scratch._replace(cluster=cluster))

        settings |= {"splits": tiling.splits, "partial": splits_mgpu.partial(tiling)}
        return cluster_mgpu.launch(in_cluster, scratch={"scratch": scratch}, **settings)
    if not shared:
        return mosaic.launch(kernel, scratch={"scratch": scratch}, **settings)

    def in_roles(*refs: Ref, scratch: Scratch) -> None:
        @pl.when(lax.axis_index("warpgroup") == tiling.consumers)
        def _() -> None:
            plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
            kernel(*refs, scratch=scratch._replace(is_producer=True))

        @pl.when(lax.axis_index("warpgroup") < tiling.consumers)
        def _() -> None:
            plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
            kernel(*refs, scratch=scratch)

    return mosaic.launch(in_roles, scratch={"scratch": scratch}, warpgroups=tiling.consumers + 1, **settings)


def multiply(
    task: Task, scratch: Scratch, tiling: Tiling, *, size: int, activation: Activation | None = None, interpret: bool
) -> None:
    """Do `task` for its first `size` tokens. With an `activation`, the weight's two halves give its two arguments."""
    weight = task.weight
    row_scales = None if weight.transposed else weight.row_scales
    frame = _Frame(splits_mgpu.layout(tiling, len(task.out)), tokens=0) if scratch.cluster else _Frame(WGMMA, tokens=1)

    def patch_rows(repeat: jax.Array, consumer: Index) -> list[jax.Array]:
        own = (task.n_tile * tiling.repeats + repeat) * tiling.consumers + consumer
        if activation:
            return [own, own + weight.rows // PATCH // 2]
        return [own * tiling.slices + s for s in range(tiling.slices)]

    def rows_to_read(repeat: jax.Array, consumer: Index) -> list[jax.Array]:
        """A last N tile that overhangs the weight reads its end again, and those results are dropped."""
        rows = patch_rows(repeat, consumer)
        return [jnp.minimum(row, weight.rows // PATCH - 1) for row in rows] if weight.rows % tiling.rows else rows

    def scales_of(patch_row: jax.Array) -> jax.Array | None:
        layout = frame.layout.reduce(frame.tokens)
        return None if row_scales is None else mosaic.load(row_scales.at[task.expert, _patch(patch_row)], layout)

    def consume(ring: OwnRing | SharedRing, consumer: Index) -> None:
        store: Any = _store_directly if scratch.cluster else functools.partial(_store, smem=scratch.out.at[consumer])

        @pl.loop(0, tiling.repeats)
        def _(repeat: jax.Array) -> None:
            # The scales are asked for now, and waited for after the products.
            scales = [*map(scales_of, rows_to_read(repeat, consumer))]

            def finish(sums: list[jax.Array], row: Index) -> None:
                outs = [_scaled(task, row, frame, *of_slice) for of_slice in zip(sums, scales, strict=True)]
                if task.halves is not None:
                    store(outs, patch_rows(repeat, consumer), task.halves, row)
                store([activation(*outs)] if activation else outs, patch_rows(repeat, consumer), task.out, row)

            sums = ring.sums(repeat, consumer)
            if scratch.cluster:
                splits_mgpu.add_up(sums, scratch.cluster, tiling, task.out_row, len(task.out), finish)
            else:
                finish(sums, task.out_row)

        if not scratch.cluster:
            plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)

    if tiling.consumers == 1:
        own = OwnRing(task, scratch, tiling, size, rows_to_read, interpret)
        own.fill()
        consume(own, 0)
    elif scratch.is_producer:
        SharedRing(task, scratch, tiling, size, rows_to_read, interpret).produce()
    else:
        consume(SharedRing(task, scratch, tiling, size, rows_to_read, interpret), lax.axis_index("warpgroup"))


class _Frame(NamedTuple):
    """How a slice's sums lie in registers. They are `[64, tokens]`, unless splits have been added up."""

    layout: Layout
    tokens: int
    """Which axis they are."""


def _patch(row: jax.Array) -> pl.Slice:
    return pl.ds(row * PATCH, PATCH)


def _scaled(task: Task, row: Index, frame: _Frame, sums: jax.Array, row_scales: jax.Array | None) -> jax.Array:
    """A slice's results, for the tokens from the result's `row` on."""
    weight, (layout, tokens) = task.weight, frame
    unit: Any = widen.unit(weight.format) if weight.format and not weight.in_fp8 else 1.0
    if weight.in_fp8:
        token_scales = mosaic.load(task.x.scales.at[pl.ds(row, sums.shape[tokens])], layout.reduce(1 - tokens))
        sums *= mosaic.broadcast(token_scales, sums.shape, tokens, layout)
    factor = unit if row_scales is None else row_scales * unit
    return sums * (mosaic.broadcast(factor, sums.shape, 1 - tokens, layout) if jnp.ndim(factor) else factor)


def _store_directly(outs: list[jax.Array], patch_rows: list[jax.Array], out_ref: Ref, row: Index) -> None:
    """`[tokens, 64]` results, from registers."""
    for out, patch_row in zip(outs, patch_rows, strict=False):
        mosaic.store(out_ref.at[pl.ds(row, len(out)), _patch(patch_row)], out.astype(out_ref.dtype))


def _store(outs: list[jax.Array], patch_rows: list[jax.Array], out_ref: Ref, row: Index, smem: Ref) -> None:
    """Turn `[64, tokens]` results round in shared memory, and copy them out. Rows past the end are dropped."""
    tokens = outs[0].shape[1]
    for batch in itertools.batched(zip(outs, patch_rows, strict=False), smem.shape[0]):
        staged = [smem.at[i, pl.ds(0, tokens)] for i in range(len(batch))]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for (out, _), ref in zip(batch, staged, strict=True):
            ref.transpose((1, 0))[...] = out.astype(out_ref.dtype)
        plgpu.commit_smem()
        for (_, patch_row), ref in zip(batch, staged, strict=True):
            plgpu.copy_smem_to_gmem(ref, out_ref.at[pl.ds(row, tokens), _patch(patch_row)])
