"""Products of the same tokens with one or more weights, on Hopper."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref
from pallas_kernels.products import fp8_mgpu
from pallas_kernels.products import product_mgpu as product
from pallas_kernels.products import tiling as tilings
from pallas_kernels.products import widen_mgpu as widen
from pallas_kernels.products.packed import PATCH, Packed, pack
from pallas_kernels.products.quantized import Quantized, Weight
from pallas_kernels.products.tasks import Matrix, Scratch, Task, Tokens
from pallas_kernels.products.tiling import Tiling

WIDEN_FROM = 512
"""From this many tokens on, it is faster to widen a weight once and leave the product to cuBLAS."""
WIDEN_LARGE_FROM = 1280
LARGE_WEIGHTS = 2**24
"""In values. So many fill the GPU with the kernel's largest tiles, at which it is nearly as fast as cuBLAS."""


@functools.partial(jax.jit, static_argnames=("multiprocessors", "interpret", "invariant", "at_rest"))
def linears(
    x: jax.Array,
    weights: Sequence[Weight],
    *,
    multiprocessors: int,
    interpret: bool,
    invariant: bool = False,
    at_rest: bool = False,
) -> list[jax.Array]:
    plain = [weight for weight in weights if isinstance(weight, Quantized) and weight.row_scales is None]
    large = sum(math.prod(weight.shape) for weight in weights) >= LARGE_WEIGHTS
    widens = len(x) >= (WIDEN_LARGE_FROM if large else WIDEN_FROM)
    if widens and len(plain) == len(weights) and not invariant:
        return [jnp.einsum("ti,oi->to", x, widened(pack(weight), interpret=interpret)) for weight in plain]
    matrices = [Matrix.of(weight) for weight in weights]
    shape = tilings.Shape.of(matrices, x.shape[1])
    splits = tilings.invariant_splits(shape, multiprocessors) if invariant else None
    tiling = tilings.for_linear(len(x), shape, multiprocessors, splits)
    return products(x, matrices, tiling, interpret=interpret, at_rest=at_rest)


def products(
    x: jax.Array, matrices: list[Matrix], tiling: Tiling, *, interpret: bool, at_rest: bool = False
) -> list[jax.Array]:
    """`[T, in]` and each `[out, in]` -> each `[T, out]`, in one launch.

    Grid: tiles of tokens, then the N tiles of one weight after another, then the splits of their columns.
    """
    n_tiles = [pl.cdiv(matrix.rows, tiling.rows) for matrix in matrices]
    count, tiles = len(x), pl.cdiv(len(x), tiling.size)
    x = mosaic.in_whole_tiles(x)
    tokens = Tokens(x)
    if matrices[0].in_fp8:
        tokens = fp8_mgpu.tokens_in_fp8(x, room=tiles * tiling.size, interpret=interpret)

    # The projections, which are split, measured no faster with their weights fetched early.
    early = at_rest and tiling.consumers == tiling.splits == 1

    def kernel(tokens: Tokens, matrices: list[Matrix], *out_refs: Ref, scratch: Scratch) -> None:
        row = lax.axis_index("tile") * tiling.size
        for i, (matrix, out) in enumerate(zip(matrices, out_refs, strict=True)):
            n_tile = lax.axis_index("n_tile") - sum(n_tiles[:i])
            task = Task(x=tokens, x_row=row, weight=matrix, expert=0, n_tile=n_tile, out=out, out_row=row, early=early)
            multiply = functools.partial(product.multiply, task, scratch, tiling, size=tiling.size, interpret=interpret)
            pl.when((n_tile >= 0) & (n_tile < n_tiles[i]))(multiply)

    outs = product.launch(
        kernel,
        matrices,
        tiling,
        name="msa_linear",
        grid={"tile": tiles, "n_tile": sum(n_tiles)},
        out_type=[jax.ShapeDtypeStruct((len(x), matrix.rows), x.dtype) for matrix in matrices],
        interpret=interpret,
        waits_itself=early,
    )(tokens, matrices)
    return [out[:count] for out in outs]


def widened(weight: Packed, *, interpret: bool) -> jax.Array:
    """A weight with no row scales, in bfloat16. Grid: one CUDA block a patch."""
    format, (rows, columns) = weight.format, weight.shape

    def kernel(words_ref: Ref, out_ref: Ref, *, smem: Ref) -> None:
        row, column = lax.axis_index("row"), lax.axis_index("column")
        values = widen.values(widen.load(words_ref.at[row, column], 0, format), format, interpret=interpret)
        smem[...] = values * jnp.bfloat16(widen.unit(format))
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, out_ref.at[pl.ds(row * PATCH, PATCH), pl.ds(column * PATCH, PATCH)])
        plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)

    return mosaic.launch(
        kernel,
        name="msa_widen",
        grid={"row": rows // PATCH, "column": columns // PATCH},
        out_type=jax.ShapeDtypeStruct(weight.shape, jnp.bfloat16),
        scratch={"smem": mosaic.operand((PATCH, PATCH), jnp.bfloat16)},
        interpret=interpret,
    )(weight.words)
