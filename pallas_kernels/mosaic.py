"""What the Mosaic GPU kernels share: the launch, register layouts and shared-memory tiles.

A Pallas thread is a warpgroup: four warps of 32 lanes. A layout says which lane holds which element of an array.
The kernels name their layouts instead of leaving them to inference, because the layout decides the width of each
load and whether a reduction needs a barrier. What needs inline MLIR or PTX is in `intrinsics`.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import intrinsics
from pallas_kernels.cache import FP8_MAX
from pallas_kernels.intrinsics import Layout, Ref, tiled_layout

PAGE = 128
DIM = 128
LANES = 128
WGMMA_ROWS = 64
WGMMA = plgpu.Layout.WGMMA
LOG2_E = math.log2(math.e)
LONGEST_OUTER_AXIS = 65_535
"""CUDA refuses to launch a grid with a longer axis, unless that is the one that varies fastest."""
LANE_SUMS = plgpu.SMEM((int(math.log2(LANES)), LANES), jnp.int32)


def launch(
    body: Callable[..., None],
    *,
    name: str,
    grid: dict[str, int],
    out_type: Any,
    interpret: bool,
    scratch: dict[str, Any] | None = None,
    cluster: dict[str, int] | None = None,
    warpgroups: int = 1,
    reduces_across_warps: bool = False,
    starts_early: bool = True,
    waits_itself: bool = False,
) -> Callable[..., Any]:
    """A kernel whose `body` takes the inputs' refs, the outputs' refs, and `scratch` by name.

    The grid's last axis varies fastest, unless another is too long for its place. With a `cluster`, each point of the
    grid is that many CUDA blocks, which run at the same time and can read each other's shared memory.

    A kernel `starts_early`: while the one before it runs, its CUDA blocks take their places and wait for its end.
    That hides most of a launch, and CUDA calls it programmatic dependent launch. A body that `waits_itself` can first
    read what is known to be finished, and must call `wait_for_inputs` before it reads anything else or writes.

    Pallas would put a barrier round every store and copy. That is switched off, so the body must itself keep one warp
    from overwriting shared memory that another still reads.
    """

    def overlapped(*refs: Ref, **scratch: Ref) -> None:
        if not starts_early:
            intrinsics.let_the_next_kernel_start()
        elif not waits_itself:
            wait_for_inputs(interpret=False)
        body(*refs, **scratch)
        if waits_itself:  # Even with no work it must not end first, since the next kernel waits only for this one.
            wait_for_inputs(interpret=False)

    too_long = [axis for axis, length in grid.items() if length > LONGEST_OUTER_AXIS]
    grid = {axis: grid[axis] for axis in sorted(grid, key=lambda axis: axis in too_long)}
    return plgpu.kernel(
        body if interpret else overlapped,
        kernel_name=name,
        out_type=out_type,
        scratch_types=scratch or {},
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        cluster=tuple((cluster or {}).values()),
        cluster_names=tuple(cluster or {}),
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            reduction_scratch_bytes=2048 if reduces_across_warps else 0,
            unsafe_no_auto_barriers=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True, inline_mgpu="ignore") if interpret else None,
        num_threads=warpgroups if warpgroups > 1 else None,
        thread_name="warpgroup" if warpgroups > 1 else None,
    )


def wait_for_inputs(*, interpret: bool) -> None:
    """Until the kernel before has ended. Only then may the next start, so at most two kernels ever overlap."""
    if not interpret:
        plgpu.griddepcontrol_wait()
        intrinsics.let_the_next_kernel_start()


def fetch(source: Ref, target: Ref, barrier: Ref, *, once: bool, **options: Any) -> None:
    """`plgpu.copy_gmem_to_smem`. What is read only `once` leaves L2 first, so it drives out no code or activations."""
    plgpu.copy_gmem_to_smem(source, target, barrier, **options)
    if once:
        intrinsics.evict_the_last_copy_first()


def in_place[T](kernel: Callable[..., Any], *inputs: Any, written: T) -> tuple[Any, T]:
    """The outputs of a `launch` that also writes to arrays, and those arrays. It gets their refs after its inputs'.

    Making the refs, the launch and reading them back must be one primitive, which `sequential_vmap` makes of them.
    Otherwise `jax.checkpoint` repeats all but the launch, and the backward pass reads the arrays unwritten.
    """

    @jax.custom_batching.sequential_vmap
    def run(inputs: tuple, written: T) -> tuple[Any, T]:
        refs = jax.tree.map(jax.new_ref, written)
        return kernel(*inputs, refs), jax.tree.map(jax.freeze, refs)

    return run(inputs, written)


def operand(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory in the swizzled tiles that WGMMA reads: 8 rows of 128 bytes."""
    tiling = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(128)))  # type: ignore[abstract]


def in_whole_tiles(x: jax.Array) -> jax.Array:
    """`x` padded so that it can be copied to an `operand`, which takes fewer than 8 rows or a multiple of 8."""
    return x if len(x) < 8 else jnp.pad(x, ((0, -len(x) % 8), (0, 0)))


def row_layout(rows: int, vector: int) -> Layout:
    """A 2D layout that keeps each row inside one warp, so that reducing along it needs no barrier.

    `rows`, a power of two up to 32, are spread over the warpgroup, and each lane holds runs of `vector` columns.
    With fewer rows than warps, the spare warps hold copies.
    """
    warps = min(rows, 4)
    per_warp = rows // warps
    columns = 32 // per_warp * vector
    return tiled_layout(((rows, columns), (per_warp, columns), (vector,)), (-5, plgpu.Replicated(4 // warps)), (-3, -2))


def column_layout() -> Layout:
    """A 2D layout that gives each of 128 columns to one lane, so that reducing down it stays in registers."""
    return tiled_layout(((1, 128), (32,), (1,)), (-3,), (-2,))


def lane_layout(columns: int) -> Layout:
    """A 2D layout that gives each of 128 short rows to one lane."""
    return tiled_layout(((LANES, columns), (32, columns), (columns,)), (-5,), (-3,))


def vector_layout(lanes: int, vector: int = 1) -> Layout:
    """A 1D layout that deals runs of `vector` elements in turn to the first `lanes` lanes. The others hold copies."""
    warps, lanes = max(lanes // 32, 1), min(lanes, 32)
    copies = plgpu.Replicated(4 // warps), plgpu.Replicated(32 // lanes)
    return tiled_layout(((warps * lanes * vector,), (lanes * vector,), (vector,)), (-3, copies[0]), (copies[1], -2))


def short_layout(length: int) -> Layout:
    """A 1D layout in which every warp holds all of a short vector, so that reducing it needs no barrier."""
    return vector_layout(math.gcd(length, 32))


def wide_layout(length: int) -> Layout:
    """A 1D layout over all lanes, with the longest runs that divide `length`, up to the 16 bytes of 8 bfloat16."""
    return vector_layout(LANES, math.gcd(length // LANES, 8))


def quad_layout(vector: int) -> Layout:
    """A 1D layout that deals runs of `vector` elements to the 32 sets of four lanes that share a WGMMA's rows."""
    return tiled_layout(((32 * vector,), (8 * vector,), (vector,)), (-3,), (-2, plgpu.Replicated(4)))


def shared_by_lanes(lanes: int) -> Layout:
    """A 1D layout that deals single elements in turn to each run of `lanes` lanes."""
    return tiled_layout(((LANES // lanes,), (32 // lanes,), (1,)), (-3,), (-2, plgpu.Replicated(lanes)))


def load(ref: Ref, layout: Layout) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, value: jax.Array) -> None:
    """To global memory, in any layout. `ref[...] = value` insists on whole cache lines."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def full(shape: tuple[int, ...], value: Any, dtype: DTypeLike, layout: Layout) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)


def iota(shape: tuple[int, ...], axis: int, layout: Layout) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def broadcast(x: jax.Array, shape: tuple[int, ...], axis: int, layout: Layout = WGMMA) -> jax.Array:
    """Broadcast a vector that runs along `axis` of `shape`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, (axis,)), layout)


def convert(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A cast that Hopper can do: it has none between E4M3 and bfloat16. Like `round_to`, it saturates in E4M3."""
    if x.dtype == dtype:
        return x
    if dtype == jnp.float8_e4m3fn:
        return lax.clamp(-FP8_MAX, x.astype(jnp.float32), FP8_MAX).astype(dtype)
    return (x if dtype == jnp.float16 else x.astype(jnp.float32)).astype(dtype)


def select(condition: jax.Array, a: jax.Array | int, b: jax.Array | int) -> jax.Array:
    """`jnp.where` for int32. Mosaic takes its result for unsigned when `a` is a scalar, until it is cast."""
    return jnp.where(condition, a, b).astype(jnp.uint32).astype(jnp.int32)


def sum_of_lanes_before(x: jax.Array, smem: Ref, *, interpret: bool) -> tuple[jax.Array, jax.Array]:
    """For an int32 in each lane, the sum of those in the lower lanes. And that of all. `smem` is a `LANE_SUMS`.

    Each round adds the sum of as many lanes again. The caller must pass a barrier before it uses `smem` anew.
    """
    layout, sums = vector_layout(LANES), x
    for doubling in range(smem.shape[0]):
        smem[doubling] = sums
        intrinsics.sync_warps()
        # A shifted slice would not do: Mosaic reads it with `ldmatrix`, which needs whole runs of 16 bytes.
        lane = iota((LANES,), 0, layout) - 2**doubling
        lower = intrinsics.gather(smem.at[doubling], lane & (LANES - 1), layout, interpret=interpret)
        sums += select(lane >= 0, lower, 0)
    return sums - x, x.sum()


def div(x: jax.Array, y: int | jax.Array) -> jax.Array:
    """`x // y` for values that are not negative, without the correction for signs."""
    return lax.div(x, jnp.asarray(y, x.dtype))


def rem(x: jax.Array, y: int | jax.Array) -> jax.Array:
    return lax.rem(x, jnp.asarray(y, x.dtype))
