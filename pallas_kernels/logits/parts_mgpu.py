"""Float32 logits on Hopper, as a sum of parts that each cover 128 columns.

The tokens are bfloat16, and the weight may be float32. Three bfloat16 terms hold a float32 exactly, so the tensor cores
make the same products as float32 arithmetic would.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import intrinsics, mosaic
from pallas_kernels.cache import BF16
from pallas_kernels.dispatch import needs
from pallas_kernels.mosaic import WGMMA, WGMMA_ROWS, Ref

COLUMNS = 128
"""Of the weight, in one part."""


def unsupported(x: jax.Array, weight: jax.Array) -> str | None:
    return needs(dtype=(x.dtype, (BF16,)), weight_dtype=(weight.dtype, (BF16, jnp.dtype(jnp.float32))))


def terms(weight: jax.Array) -> list[jax.Array]:
    """bfloat16 arrays whose sum is `weight`, the smallest first. Masks cut them, since XLA drops casts."""
    if weight.dtype == BF16:
        return [weight]
    largest_first = []
    for _ in range(3):
        term = lax.bitcast_convert_type(lax.bitcast_convert_type(weight, jnp.int32) & -0x10000, jnp.float32)
        largest_first.append(term.astype(jnp.bfloat16))
        weight -= term
    return largest_first[::-1]


def logits(x: jax.Array, weight: jax.Array, *, added_up: bool, interpret: bool, at_rest: bool = False) -> jax.Array:
    """float32 `[at least T, parts, out]`, whose sum over the parts is `x @ weight.T`. `out` is 64 or more.

    Grid: runs of 64 of the weight's rows, tiles of tokens, parts. A router's weight is only 3 MB, so the time is that
    of one trip to memory, if enough CUDA blocks each ask for all of theirs at once. Many tokens or rows fill the GPU
    anyway. With `added_up`, one CUDA block takes the parts from the first to the last, and writes only their sum.
    Otherwise a weight that is `at_rest` comes to shared memory while the kernel before still runs.
    """
    size, rows = min(pl.align_to(len(x), 8), 64), len(weight)
    tiles, parts = pl.cdiv(len(x), size), x.shape[1] // COLUMNS
    runs, written = pl.cdiv(rows, WGMMA_ROWS), 1 if added_up else parts

    early = at_rest and not added_up

    def kernel(x_ref: Ref, weight_ref: Ref, out_ref: Ref, *, x_smem: Ref, weight_smem: Ref, ready: Ref) -> None:
        tokens = pl.ds(lax.axis_index("tile") * size, size)
        start = lax.axis_index("run") * WGMMA_ROWS
        own = pl.ds(jnp.minimum(start, rows - WGMMA_ROWS), WGMMA_ROWS)  # A last run that would overhang moves back.

        def product(part: jax.Array) -> jax.Array:
            columns = pl.ds(part * COLUMNS, COLUMNS)
            if early:
                mosaic.fetch(weight_ref.at[own, columns], weight_smem, ready.at[1], once=tiles == 1)
                mosaic.wait_for_inputs(interpret=interpret)
            plgpu.copy_gmem_to_smem(x_ref.at[tokens, columns], x_smem, ready.at[0])
            if early:
                plgpu.barrier_wait(ready.at[1])
                weights = terms(plgpu.load(weight_smem, layout=WGMMA))
            else:
                weights = terms(mosaic.load(weight_ref.at[own, columns], WGMMA))
            plgpu.barrier_wait(ready.at[0])

            def multiply(accumulator: Ref) -> jax.Array:
                for term in weights:
                    plgpu.wgmma(accumulator, term, x_smem.transpose((1, 0)))
                return accumulator[...]

            return pl.run_scoped(multiply, plgpu.ACC((WGMMA_ROWS, size), jnp.float32))

        def add(part: jax.Array, total: jax.Array) -> jax.Array:
            intrinsics.sync_warps()  # all are done with the tokens of the part before
            return total + product(part)

        first = lax.axis_index("part")
        total = lax.fori_loop(1, parts, add, product(first)) if added_up and parts > 1 else product(first)
        total = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)
        mosaic.store(out_ref.at[tokens, first, pl.ds(start, WGMMA_ROWS)].transpose((1, 0)), total)

    out = mosaic.launch(
        kernel,
        name="msa_logits" if added_up else "msa_router",
        grid={"run": runs, "tile": tiles, "part": written},
        out_type=jax.ShapeDtypeStruct((tiles * size, written, runs * WGMMA_ROWS), jnp.float32),
        scratch={
            "x_smem": mosaic.operand((size, COLUMNS), x.dtype),
            "weight_smem": mosaic.operand((WGMMA_ROWS, COLUMNS), weight.dtype) if early else None,
            "ready": plgpu.Barrier(num_barriers=1 + early),
        },
        waits_itself=early,
        interpret=interpret,
    )(mosaic.in_whole_tiles(x), weight)
    left = rows % WGMMA_ROWS
    return jnp.concatenate([out[..., : rows - left], out[..., -left:]], axis=-1) if left else out
