"""Copies scattered tokens straight into a WGMMA's operand, so that no gathered copy of them is ever written.

Hopper's TMA copies only boxes, so these are the older copies of 16 bytes a lane. Eight lanes share a token's 64
columns. No barrier reports their arrival: each lane closes them into groups, and waits for its own.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels import mosaic
from pallas_kernels.mosaic import LANES, Ref
from pallas_kernels.products.packed import PATCH

AT_ONCE = 16
"""Tokens that a warpgroup copies with one instruction."""
_LAYOUT = mosaic.shared_by_lanes(8)
# JAX 0.12 takes inline code to write every ref unless told otherwise, and JAX 0.11 cannot be told.
_READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def load_tokens(tokens_ref: Ref, first: jax.Array, count: jax.Array, size: int) -> jax.Array:
    """A tile's `count` tokens, and then -1. It reads `size` entries, rounded up to `AT_ONCE`."""
    size = pl.align_to(size, AT_ONCE)
    tokens = mosaic.load(tokens_ref.at[pl.ds(first, size)], _LAYOUT)
    return mosaic.select(mosaic.iota((size,), 0, _LAYOUT) < count, tokens, -1)


def copy(x_ref: Ref, tokens: jax.Array, column: jax.Array, smem: Ref, *, interpret: bool) -> None:
    """Start copying 64 columns of each token to the `mosaic.operand` `smem`. The row of a -1 is left as it is."""
    if interpret:  # which runs no PTX
        rows = x_ref[:, pl.ds(column, PATCH)].at[tokens[: smem.shape[0]]]
        smem[...] = rows.get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
        return
    swizzled = plgpu.RefType(mosaic.operand(smem.shape, smem.dtype).transforms)

    @plgpu.inline_mgpu(arg_types=(_READ_ONLY, _LAYOUT, swizzled))
    def start(_: mgpu.LaunchContext, source: ir.Value, tokens: mgpu.FragmentedArray, target: ir.Value) -> None:
        i32 = ir.IntegerType.get_signless(32)
        lane = arith.remui(mgpu.thread_idx(), mgpu.c(LANES, i32))
        row, piece = (op(lane, mgpu.c(8, i32)) for op in (arith.divui, arith.remui))
        # The swizzle moves a row's eight pieces about by the row's place among eight.
        place = arith.xori(piece, arith.remui(row, mgpu.c(8, i32)))
        first_target = arith.addi(arith.muli(row, mgpu.c(8, i32)), place)
        for i, token in enumerate(tokens.registers.flat):
            ptx = f"""{{
                .reg .pred live; .reg .b64 from; .reg .b32 to;
                setp.ge.s32 live, $0, 0;
                mad.wide.u32 from, $1, 16, $2;
                mad.wide.u32 from, $0, {2 * x_ref.shape[1]}, from;
                mad.lo.u32 to, $3, 16, $4;
                @live cp.async.cg.shared.global.L2::256B [to + {i * AT_ONCE * PATCH * 2}], [from], 16;
            }}"""
            token = vector.extract(token, dynamic_position=[], static_position=[0])
            mgpu.utils.inline_ptx(ptx, token, piece, mosaic.address(source), first_target, mosaic.address(target))

    start(x_ref.at[:, pl.ds(column, PATCH)], tokens, smem)


def close_group() -> None:
    mosaic.instruction("cp.async.commit_group;")


def wait(younger: int) -> None:
    """Until all but the `younger` last groups of this lane have landed."""
    mosaic.instruction(f"cp.async.wait_group {younger};")


def show_to_wgmma() -> None:
    """What has landed. This is `plgpu.commit_smem` without its barrier, for a warpgroup that has just passed one."""
    mosaic.instruction("fence.proxy.async.shared::cta;")
