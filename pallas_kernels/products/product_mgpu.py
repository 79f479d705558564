"""What one CUDA block of a product does: a tile of tokens times an N tile, which is a run of a weight's rows.

The product is transposed, with the weights on the left. A tile can then be as narrow as 8 tokens, and quantized
weights are widened in registers. Weights and tokens stream through `ring_mgpu`.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import intrinsics, mosaic
from pallas_kernels.cache import BF16, FP8
from pallas_kernels.dispatch import needs
from pallas_kernels.mosaic import WGMMA, Ref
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
SHORT_COLUMNS = 2048
BY_ROW = WGMMA.reduce(1)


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
    **overlap: Any,
) -> Callable[..., Any]:
    """A kernel that takes its refs and `scratch`, and calls `multiply`: once, or with two consumers for any tasks.

    `overlap` holds `starts_early` and `prefetch`, for `mosaic.launch`.
    """
    ring, shared = (tiling.stages, tiling.consumers * tiling.slices), tiling.consumers > 1
    if weights[0].format:
        weights_smem = plgpu.SMEM((*ring, tiling.depth * operand_bytes(weights) // 4), jnp.uint32)
    else:
        weights_smem = mosaic.operand((*ring, PATCH, tiling.depth * PATCH), BF16)
    columns, dtype = PATCH * weights[0].operand_patches, BF16 if weights[0].row_units is None else FP8
    copies = 1 + tiling.consumers * tiling.slices + bool(weights[0].transposed and weights[0].format)
    scratch = Scratch(
        x=mosaic.operand((tiling.stages, tiling.size, tiling.depth * columns), dtype),
        weights=weights_smem,
        out=mosaic.operand((tiling.consumers, tiling.staged, tiling.share, PATCH), BF16),
        ready=plgpu.Barrier(num_arrivals=copies, num_barriers=tiling.stages),
        free=plgpu.Barrier(num_arrivals=tiling.consumers, num_barriers=tiling.stages) if shared else None,
    )
    settings: dict[str, Any] = {"name": name, "grid": grid, "out_type": out_type, "interpret": interpret, **overlap}
    if tiling.splits > 1:
        return splits_mgpu.launch(kernel, tiling, scratch=scratch, **settings)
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

    def patch_rows(repeat: jax.Array, consumer: Index) -> list[jax.Array]:
        own = (task.n_tile * tiling.repeats + repeat) * tiling.consumers + consumer
        if activation:
            return [own, own + weight.rows // PATCH // 2]
        return [own * tiling.slices + s for s in range(tiling.slices)]

    def rows_to_read(repeat: jax.Array, consumer: Index) -> list[jax.Array]:
        """A last N tile that overhangs the weight reads its end again, and those results are dropped."""
        rows = patch_rows(repeat, consumer)
        return [jnp.minimum(row, weight.rows // PATCH - 1) for row in rows] if weight.rows % tiling.rows else rows

    def of_rows(ref: Ref, patch_row: jax.Array) -> jax.Array | None:
        return None if ref is None else mosaic.load(ref.at[task.expert, pl.ds(patch_row * PATCH, PATCH)], BY_ROW)

    def consume(ring: OwnRing | SharedRing, consumer: Index) -> None:
        @pl.loop(0, tiling.repeats)
        def _(repeat: jax.Array) -> None:
            # The scales are asked for now, and waited for after the products.
            units = [of_rows(weight.row_units, row) for row in rows_to_read(repeat, consumer)]
            scales = [of_rows(row_scales, row) for row in rows_to_read(repeat, consumer)]

            def finish(sums: list[jax.Array], first_token: Index) -> None:
                out_row = task.out_row + first_token
                outs = [_scaled(task, out_row, *of_slice) for of_slice in zip(sums, units, scales, strict=True)]
                if task.halves is not None:
                    _store(outs, patch_rows(repeat, consumer), task.halves, out_row, scratch.out.at[consumer])
                outs = [activation(*outs)] if activation else outs
                _store(outs, patch_rows(repeat, consumer), task.out, out_row, scratch.out.at[consumer])

            sums = ring.sums(repeat, units, consumer)
            if tiling.splits == 1:
                finish(sums, 0)
            else:
                splits_mgpu.add_up(sums, scratch.inbox, tiling, finish, interpret=interpret)

        plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)

    if tiling.consumers == 1:
        own = OwnRing(task, scratch, tiling, size, rows_to_read, interpret)
        own.fill()
        consume(own, 0)
    elif scratch.is_producer:
        SharedRing(task, scratch, tiling, size, rows_to_read, interpret).produce()
    else:
        consume(SharedRing(task, scratch, tiling, size, rows_to_read, interpret), lax.axis_index("warpgroup"))


def prefetch(weight: Matrix, expert: Index, n_tile: jax.Array, tiling: Tiling) -> None:
    """Ask L2 for the whole of an N tile of a quantized weight."""
    rows = tiling.rows // PATCH
    intrinsics.prefetch(weight.data.at[expert, pl.ds(n_tile * rows, rows)])


def is_short(weights: Sequence[Matrix], columns: int, tiling: Tiling) -> bool:
    """Whether the CUDA blocks are over before their copies are up to speed, so that `prefetch` pays."""
    plain = all(weight.format and not weight.transposed for weight in weights)
    return plain and tiling.size <= 16 and tiling.splits == 1 and columns * tiling.repeats <= SHORT_COLUMNS


def _scaled(
    task: Task, out_row: Index, sums: jax.Array, row_units: jax.Array | None, row_scales: jax.Array | None
) -> jax.Array:
    """A slice's results, from its sums `[64, tokens]`."""
    unit: Any = widen.unit(task.weight.format) if task.weight.format else 1.0
    if row_units is not None:
        token_scales = mosaic.load(task.x.scales.at[pl.ds(out_row, sums.shape[1])], WGMMA.reduce(0))
        sums, unit = sums * mosaic.broadcast(token_scales, sums.shape, 1), row_units
    factor = unit if row_scales is None else row_scales * unit
    return sums * (mosaic.broadcast(factor, sums.shape, 0) if jnp.ndim(factor) else factor)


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
            plgpu.copy_smem_to_gmem(ref, out_ref.at[pl.ds(row, tokens), pl.ds(patch_row * PATCH, PATCH)])
