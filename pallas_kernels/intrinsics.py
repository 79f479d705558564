"""What Pallas offers no public way to do: single registers, inline PTX and a few loads, stores and barriers.

This is the only file that builds MLIR or uses Mosaic's private names, so it is the one to mend when JAX changes them.
The interpreter skips inline code. Where that would change a result, there is a plain version for `interpret`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm

type Ref = Any
type Layout = Any
type Register = ir.Value
"""32 bits in every lane. Registers exist only inside the function that `operand_from_registers` calls."""
type Fragment = mgpu.FragmentedArray
"""An array as that function gets it: as the registers in which each lane holds its elements."""

ROWS_PER_COPY = 16
"""In `copy_rows`, 128 lanes move 16 bytes each, which is 16 rows of 128 bytes."""
_READ_ONLY = plgpu.RefType(write=False)
"""JAX takes inline code to write every ref unless told otherwise."""


def tiled_layout(tiles: tuple[tuple[int, ...], ...], warp_dims: tuple[Any, ...], lane_dims: tuple[Any, ...]) -> Layout:
    """`plgpu.Layout.TILED` with its runs along the last axis, in the canonical form that Mosaic insists on."""
    # Mosaic takes a single copy for a real replication, and then reduces over only two of the warps.
    warp_dims, lane_dims = (tuple(d for d in dims if d != plgpu.Replicated(1)) for dims in (warp_dims, lane_dims))
    layout = mgpu.TiledLayout(plgpu.Tiling(tiles), warp_dims, lane_dims, -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


@plgpu.inline_mgpu()
def sync_warps(_: Any) -> None:
    """Wait until all four warps are here. Unlike `commit_smem`, it does not wait for their stores."""
    mgpu.warpgroup_barrier()


@plgpu.inline_mgpu()
def sync_cluster(_: Any) -> None:
    """The cluster's hardware barrier. Its fences order shared memory alone, so they do not wait for global stores."""
    mgpu.utils.inline_ptx(
        """fence.release.sync_restrict::shared::cta.cluster;
        barrier.cluster.arrive.relaxed.aligned;
        barrier.cluster.wait.aligned;
        fence.acquire.sync_restrict::shared::cluster.cluster;""",
        has_side_effects=True,
        convergent=True,
    )


def instruction(ptx: str) -> None:
    """Every lane runs `ptx`, which has no operands."""

    @plgpu.inline_mgpu()
    def run(_: Any) -> None:
        llvm.inline_asm(ir.Type.parse("!llvm.void"), [], ptx, "~{memory}", has_side_effects=True)

    run()


def let_the_next_kernel_start() -> None:
    """Unlike `plgpu.griddepcontrol_launch_dependents`, it does not make this kernel start early too."""
    instruction("griddepcontrol.launch_dependents;")


def gather(ref: Ref, indices: jax.Array, layout: Layout, *, interpret: bool) -> jax.Array:
    """`ref[indices]`, from a vector of int32. `layout` has runs of one."""
    if interpret:
        return ref[...][indices]
    result = plgpu.ShapeDtypeStruct(indices.shape, ref.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(_READ_ONLY, layout), return_type=result)
    def load_each(_: mgpu.LaunchContext, ref: ir.Value, indices: Fragment) -> Fragment:
        def load_one(index: ir.Value) -> ir.Value:
            return vector.load(index.type, ref, [_as_index(index)])

        registers = np.vectorize(load_one, [object])(indices.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=indices.layout, _is_signed=True)

    return load_each(ref, indices)


def scatter(ref: Ref, indices: jax.Array, values: jax.Array, layout: Layout, *, interpret: bool) -> None:
    """`ref[indices] = values` in shared memory, on the terms of `gather`."""
    if interpret:
        ref[...] = ref[...].at[indices].set(values)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
    def store_each(_: mgpu.LaunchContext, ref: ir.Value, *arrays: Fragment) -> None:
        for index, value in zip(*(array.registers.flat for array in arrays), strict=True):
            vector.store(value, ref, [_as_index(index)])

    store_each(ref, indices, values)


def scatter_to_global(ref: Ref, indices: jax.Array, values: jax.Array, layout: Layout, *, interpret: bool) -> None:
    """The same in global memory, where a negative index writes nothing."""
    if interpret:  # One at a time, since other CUDA blocks write the rest of `ref`.
        order = jnp.argsort(indices < 0)

        @pl.loop(0, (indices >= 0).sum())
        def _(nth: jax.Array) -> None:
            ref[indices[order[nth]]] = values[order[nth]]

        return
    ptx = """{
        .reg .pred wanted; .reg .b64 at;
        setp.ge.s32 wanted, $1, 0;
        mad.wide.s32 at, $1, 4, $0;
        @wanted st.global.b32 [at], $2;
    }"""
    _for_each(ptx, ref, indices, values, layout)


def scatter_into(
    ref: Ref, indices: jax.Array, values: jax.Array, layout: Layout, how: Literal["or", "add"], *, interpret: bool
) -> None:
    """`ref[indices] |= values` or `+=`, in shared memory. An index may repeat, and any order gives the same bits."""
    if interpret:
        by_place = jnp.where(indices.reshape(-1, 1) == jnp.arange(ref.shape[0]), values.reshape(-1, 1), 0)
        ref[...] = (lax.reduce_or if how == "or" else lax.reduce_sum)(jnp.vstack([ref[...], by_place]), (0,))
        return
    operation = {"or": "or.b32", "add": "add.s32"}[how]
    ptx = f"{{ .reg .b32 at; mad.lo.u32 at, $1, 4, $0; red.shared.{operation} [at], $2; }}"
    _for_each(ptx, ref, indices, values, layout)


def _for_each(ptx: str, ref: Ref, indices: jax.Array, values: jax.Array, layout: Layout) -> None:
    """Run `ptx` with the address of `ref` as `$0`, each index as `$1` and its value as `$2`."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
    def run(_: mgpu.LaunchContext, ref: ir.Value, *arrays: Fragment) -> None:
        constraints = ("r" if mgpu.utils.is_smem_ref(ref) else "l") + ",r,r,~{memory}"
        for index, value in zip(*(array.registers.flat for array in arrays), strict=True):
            operands = _address(ref), vector.extract(index, [], [0]), vector.extract(value, [], [0])
            llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, ptx, constraints, has_side_effects=True)

    run(ref, indices, values)


def copy_rows(source: Ref, rows: jax.Array, layout: Layout, target: Ref, transforms: Any, *, row_bytes: int) -> None:
    """Start `target[i] = source[rows[i]]` with `cp.async`, 128 bytes of a row at a time. A negative row is passed over.

    `source` is in global memory, with its rows `row_bytes` apart. `target` is in shared memory, with the `transforms`
    of a 128-byte swizzle. Eight lanes share a row, and so `layout` must give them the same entry of `rows`.
    """
    tiles_across = target.shape[1] * target.dtype.itemsize // 128

    @plgpu.inline_mgpu(arg_types=(_READ_ONLY, layout, plgpu.RefType(transforms)))
    def start(_: mgpu.LaunchContext, source: ir.Value, rows: Fragment, target: ir.Value) -> None:
        lane = arith.remui(mgpu.thread_idx(), constant(128))
        piece, row_in_tile = arith.remui(lane, constant(8)), arith.remui(arith.divui(lane, constant(8)), constant(8))
        tile = arith.muli(arith.divui(lane, constant(64)), constant(tiles_across))
        # A tile is eight rows of eight pieces. The swizzle moves a row's pieces about by the row's place in it.
        row_start = arith.muli(arith.addi(arith.muli(tile, constant(8)), row_in_tile), constant(8))
        first_target = arith.addi(row_start, arith.xori(piece, row_in_tile))
        for i, row in enumerate(rows.registers.flat):
            places = [f"[to + {(2 * i * tiles_across + j) * 1024}], [from + {j * 128}]" for j in range(tiles_across)]
            copies = " ".join(f"@live cp.async.cg.shared.global.L2::256B {place}, 16;" for place in places)
            ptx = f"""{{
                .reg .pred live; .reg .b64 from; .reg .b32 to;
                setp.ge.s32 live, $0, 0;
                mad.wide.u32 from, $1, 16, $2;
                mad.wide.u32 from, $0, {row_bytes}, from;
                mad.lo.u32 to, $3, 16, $4;
                {copies}
            }}"""
            mgpu.utils.inline_ptx(
                ptx, vector.extract(row, [], [0]), piece, _address(source), first_target, _address(target)
            )

    start(source, rows, target)


@plgpu.inline_mgpu()
def evict_the_last_copy_first(_: Any) -> None:
    """Pallas has no argument for L2's policy, so this adds one to the PTX of the TMA copy that it has just lowered."""
    operations = ir.InsertionPoint.current.block.operations
    copy = operations[len(operations) - 1]
    ptx = ir.StringAttr(copy.attributes["asm_string"]).value
    hinted = ptx.replace("complete_tx::bytes", "complete_tx::bytes.L2::cache_hint").replace(";", ", policy;")
    policy = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
    copy.attributes["asm_string"] = ir.StringAttr.get(f"{{ {policy} {hinted} }}")


def map_to_float16(ptx: str, x: jax.Array) -> jax.Array:
    """Run `ptx` on each register of `x`, a 16-bit array in WGMMA's layout. From `$1` it makes two float16 in `$0`."""
    result = plgpu.ShapeDtypeStruct(x.shape, jnp.dtype(jnp.float16), layout=plgpu.Layout.WGMMA)

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=result)
    def run(_: mgpu.LaunchContext, x: Fragment) -> Fragment:
        word, two_halves = ir.IntegerType.get_signless(32), ir.VectorType.get((2,), ir.F16Type.get())

        def convert(register: ir.Value) -> ir.Value:
            return mgpu.utils.bitcast(compute(ptx, mgpu.utils.bitcast(register, word)), two_halves)

        registers = np.vectorize(convert, [object])(x.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=x.layout, _is_signed=None)

    return run(x)


def operand_from_registers(
    make: Callable[..., Iterable[Register]],
    arguments: Sequence[list[jax.Array]],
    layouts: Sequence[Layout],
    dtype: DTypeLike,
    layout: Layout = None,
) -> jax.Array:
    """A WGMMA's left operand of 64 rows by 128 bytes, from the registers that `make` yields in turn.

    Each of `arguments` is a list of 32-bit arrays in one of `layouts`. `make` gets them as lists of `Fragment`s.
    """
    itemsize = jnp.dtype(dtype).itemsize
    shape, layout = (64, 128 // itemsize), layout or (plgpu.Layout.WGMMA if itemsize == 2 else plgpu.Layout.WGMMA_8BIT)

    @plgpu.inline_mgpu(
        arg_types=tuple([layout] * len(arrays) for layout, arrays in zip(layouts, arguments, strict=True)),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), layout=layout),
    )
    def run(_: mgpu.LaunchContext, *fragments: list[Fragment]) -> Fragment:
        elements = ir.VectorType.get((4 // itemsize,), mgpu.utils.dtype_to_ir_type(dtype))
        registers = np.empty(layout.to_mgpu().registers_shape(shape), object)
        for i, register in enumerate(make(*fragments)):
            registers.flat[i] = mgpu.utils.bitcast(register, elements)
        return mgpu.FragmentedArray(_registers=registers, _layout=layout.to_mgpu(), _is_signed=None)

    return run(*arguments)


def join_runs(x: jax.Array, layout: Layout, joined: Layout) -> jax.Array:
    """The array in which each lane has the same elements in the same order, but in the longer runs of `joined`."""

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=joined))
    def run(_: mgpu.LaunchContext, x: Fragment) -> Fragment:
        registers = np.empty(joined.to_mgpu().registers_shape(x.shape), object)
        for i, runs in enumerate(x.registers.reshape(registers.size, -1)):
            registers.flat[i] = mgpu.utils.vector_concat(list(runs))
        return mgpu.FragmentedArray(_registers=registers, _layout=joined.to_mgpu(), _is_signed=x.is_signed)

    return run(x)


def interleaved_registers(fragments: list[Fragment]) -> list[Register]:
    """A lane's first element of each of `fragments`, then its second of each, and so on."""
    return [
        vector.extract(run, [], [i])
        for runs in zip(*(fragment.registers.flat for fragment in fragments), strict=True)
        for i in range(ir.VectorType(runs[0].type).shape[0])
        for run in runs
    ]


def constant(bits: int) -> Register:
    return mgpu.c(bits, ir.IntegerType.get_signless(32))


def compute(ptx: str, *operands: Register) -> Register:
    """What `ptx` leaves in `$0`, given the operands as `$1`, `$2` and so on."""
    return mgpu.utils.inline_ptx(ptx, *operands, result_types=ir.IntegerType.get_signless(32))


def _as_index(register: ir.Value) -> ir.Value:
    return arith.index_cast(ir.IndexType.get(), vector.extract(register, [], [0]))


def _address(ref: ir.Value) -> ir.Value:
    """Where `ref` begins, as PTX takes it. That is 32 bits in shared memory, and otherwise 64."""
    bits = 32 if mgpu.utils.is_smem_ref(ref) else 64
    return llvm.ptrtoint(ir.IntegerType.get_signless(bits), mgpu.utils.memref_ptr(ref))
