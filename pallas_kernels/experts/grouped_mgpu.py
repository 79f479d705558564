"""The grouped product: each tile of tokens times its own expert's weights."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.cache import BF16, FP8
from pallas_kernels.dispatch import needs
from pallas_kernels.experts import widen_mgpu as widen
from pallas_kernels.experts.reference import swiglu
from pallas_kernels.experts.routes import Routes, combine, route
from pallas_kernels.mosaic import WGMMA, WGMMA_ROWS, Ref
from pallas_kernels.quantized import MXFP8_GROUP, NVFP4_GROUP, Quantized, Weight

SCALES = 16
"""How many scales of a row one copy brings: TMA moves no less than 16 bytes."""


@dataclasses.dataclass(frozen=True)
class Tiling:
    size: int
    """Tokens in a tile."""
    depth: int
    """Input columns in a step."""
    stages: int
    warpgroups: int
    slices: int
    """Of 64 weight rows, for each warpgroup."""

    @staticmethod
    def of(size: int, weight: Weight, gated: bool) -> "Tiling":
        if size >= 64:  # bound by arithmetic and by L2, so two warpgroups share the tokens
            depth = 64 if not isinstance(weight, Quantized) else 256 if weight.nvfp4 else 128
            return Tiling(size, depth, {64: 4, 128: 3, 256: 2}[depth], 2 - weight.shape[1] // 128 % 2, 2)
        return Tiling(size, 256 if isinstance(weight, Quantized) else 128, 3, 1, 2 if gated else 1)


def objection(x: jax.Array, *weights: Weight) -> str | None:
    for weight in weights:
        multiple = 512 if isinstance(weight, Quantized) else 128
        if not isinstance(weight, Quantized) and weight.dtype != BF16:
            return f"a weight is {weight.dtype}, and the kernel needs bfloat16, MXFP8 or NVFP4"
        if weight.shape[-2] % 128 or weight.shape[-1] % multiple:
            return f"a weight is {list(weight.shape[-2:])}, and the kernel needs multiples of 128 by {multiple}"
    return needs(dtype=(x.dtype, (BF16,)))


@functools.partial(jax.jit, static_argnames=("alpha", "limit", "interpret"))
def expert_mlp(
    x: jax.Array,
    expert_ids: jax.Array,
    weights: jax.Array,
    gate_up: Weight,
    down: Weight,
    live: jax.Array,
    *,
    alpha: float,
    limit: float,
    interpret: bool,
) -> jax.Array:
    routes, rows = gather(x, expert_ids, live, down.shape[0])
    activation = functools.partial(swiglu, alpha=alpha, limit=limit)
    inner = product(rows, gate_up, routes.expert, routes.live, activation, interpret=interpret)
    return combine(product(inner, down, routes.expert, routes.live, interpret=interpret), routes, weights)


@functools.partial(jax.jit, static_argnames="interpret")
def linear(x: jax.Array, weight: Weight, *, interpret: bool) -> jax.Array:
    size = _tile_size(len(x))
    tiles = pl.cdiv(len(x), size)
    rows = jnp.pad(x, ((0, tiles * size - len(x)), (0, 0)))
    return product(rows, weight[None], jnp.zeros(tiles, int), jnp.full(tiles, size), interpret=interpret)[: len(x)]


def gather(x: jax.Array, expert_ids: jax.Array, live: jax.Array, num_experts: int) -> tuple[Routes, jax.Array]:
    """The route map, and the tokens in its order."""
    # Twice the mean load, so that most experts need one tile and their weights are read once.
    size = _tile_size(min(pl.cdiv(2 * expert_ids.size, num_experts), len(x)))
    routes = route(expert_ids, live, num_experts, size)
    return routes, x.at[routes.token.ravel()].get(mode="fill", fill_value=0)


def _tile_size(tokens: int) -> int:
    return min(max(pl.next_power_of_2(tokens), 8), 128)


def product(
    x: jax.Array,
    weight: Weight,
    expert: jax.Array,
    count: jax.Array,
    activation: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    *,
    interpret: bool,
) -> jax.Array:
    """`[tiles * size, in]` and `[E, out, in]` -> `[tiles * size, out]`. A tile whose `count` is 0 is not written.

    With an `activation`, the weight's two halves give its two arguments and the result has `out / 2` columns.

    Grid: tiles, then stretches of weight rows, so the tiles of one expert run together and share it in L2. The product
    is transposed, with the weights on the left: tiles can then be as narrow as 8 tokens, and quantized weights are
    widened in registers. Weights and tokens stream through a ring of TMA copies.
    """
    (_, rows, columns), quantized = weight.shape, isinstance(weight, Quantized)
    size, depth, stages, warpgroups, slices = dataclasses.astuple(
        Tiling.of(len(x) // len(expert), weight, bool(activation))
    )
    codes, scales, row_scales, *_ = *jax.tree.leaves(weight), None, None
    nvfp4, steps, own_tokens = codes.dtype == jnp.uint8, columns // depth, size // warpgroups
    code_depth, scale_depth = codes.shape[2] // steps, depth // (NVFP4_GROUP if nvfp4 else MXFP8_GROUP)

    def kernel(
        x_ref: Ref, codes_ref: Ref, scales_ref: Ref, row_scales_ref: Ref, expert_ref: Ref, count_ref: Ref, out_ref: Ref,
        *, x_smem: Ref, codes_smem: Ref, scales_smem: Ref = None, ready: Ref, free: Ref,
    ) -> None:  # fmt: skip
        tile, warpgroup = lax.axis_index("tile"), lax.axis_index("warpgroup") if warpgroups > 1 else 0
        stretch, expert = lax.axis_index("stretch") * warpgroups + warpgroup, expert_ref[tile]
        if activation:
            starts = [stretch * WGMMA_ROWS, stretch * WGMMA_ROWS + rows // 2]
        else:
            starts = [(stretch * slices + s) * WGMMA_ROWS for s in range(slices)]
        weight_rows = [pl.ds(start, WGMMA_ROWS) for start in starts]

        def fetch(i: jax.Array, slot: jax.Array) -> None:
            def copy(source: Ref, target: Ref) -> None:
                plgpu.copy_gmem_to_smem(source, target, ready.at[slot])

            tokens = pl.ds(tile * size + warpgroup * own_tokens, own_tokens)
            copy(x_ref.at[tokens, pl.ds(i * depth, depth)], x_smem.at[slot, pl.ds(warpgroup * own_tokens, own_tokens)])
            for s, part in enumerate(weight_rows):
                place = slot, warpgroup * slices + s
                copy(codes_ref.at[expert, part, pl.ds(i * code_depth, code_depth)], codes_smem.at[place])
                if quantized:
                    first = (i * scale_depth) & -SCALES
                    copy(scales_ref.at[expert, part, pl.ds(first, SCALES)], scales_smem.at[place])

        def release(i: jax.Array) -> None:
            slot = mosaic.rem(i, stages)
            plgpu.barrier_arrive(free)
            plgpu.barrier_wait(free)
            pl.when(i + stages < steps)(lambda: fetch(i + stages, slot))

        def multiply(*accumulators: Ref) -> list[jax.Array]:
            @pl.loop(0, steps)
            def _(i: jax.Array) -> None:
                slot = mosaic.rem(i, stages)
                plgpu.barrier_wait(ready.at[slot])
                for s, acc in enumerate(accumulators):
                    place = slot, warpgroup * slices + s
                    if not quantized:
                        plgpu.wgmma(acc, codes_smem.at[place], x_smem.at[slot].transpose((1, 0)))
                        continue
                    first = (i * scale_depth) & (SCALES - 1)
                    slabs = (widen.nvfp4 if nvfp4 else widen.mxfp8)(codes_smem.at[place], scales_smem.at[place], first)
                    for j, slab in enumerate(slabs):
                        plgpu.wgmma(acc, slab, x_smem.at[slot, :, pl.ds(j * widen.SLAB, widen.SLAB)].transpose((1, 0)))
                if quantized:
                    plgpu.wgmma_wait(0)
                    plgpu.commit_smem()
                    release(i)
                elif size < 64:
                    plgpu.wgmma_wait(0)
                    release(i)
                else:  # this step's products keep the tensor cores busy while the step before is released
                    plgpu.wgmma_wait(slices)
                    pl.when(i > 0)(lambda: release(i - 1))

            return [acc[...] for acc in accumulators]

        @pl.when(count_ref[tile] > 0)
        def _() -> None:
            pl.loop(0, min(stages, steps))(lambda i: fetch(i, i))
            outs = pl.run_scoped(multiply, *[plgpu.ACC((WGMMA_ROWS, size), jnp.float32)] * slices)
            if row_scales is not None:
                factors = [mosaic.load(row_scales_ref.at[expert, part], WGMMA.reduce(1)) for part in weight_rows]
                outs = [out * mosaic.spread(factor, out.shape, 0) for out, factor in zip(outs, factors, strict=True)]
            for part, out in zip(weight_rows, [activation(*outs)] if activation else outs, strict=False):
                transposed = plgpu.layout_cast(out.astype(x.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
                mosaic.store(out_ref.at[pl.ds(tile * size, size), part].transpose((1, 0)), transposed)

    ring = stages, warpgroups * slices, WGMMA_ROWS
    return mosaic.launch(
        kernel,
        name="msa_grouped_product",
        grid={"tile": len(expert), "stretch": rows // (warpgroups * slices * WGMMA_ROWS)},
        warpgroups=warpgroups,
        out_type=jax.ShapeDtypeStruct((len(x), rows // 2 if activation else rows), x.dtype),
        scratch={
            "x_smem": mosaic.operand((stages, size, depth), x.dtype),
            "codes_smem": mosaic.operand((*ring, code_depth), codes.dtype),
            **({"scales_smem": plgpu.SMEM((*ring, SCALES), FP8 if nvfp4 else jnp.uint8)} if quantized else {}),
            "ready": plgpu.Barrier(num_arrivals=warpgroups * (1 + slices * (1 + quantized)), num_barriers=stages),
            "free": plgpu.Barrier(num_arrivals=warpgroups),
        },
        interpret=interpret,
    )(widen.nibble_order(x) if nvfp4 else x, codes, scales, row_scales, expert, count)
