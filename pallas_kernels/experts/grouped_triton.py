"""The experts in Triton: a route map, two grouped products, combine."""

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.experts import reference
from pallas_kernels.experts.route_map import RouteMap, RouteShape
from pallas_kernels.experts.routes_triton import combine, route
from pallas_kernels.options import Device
from pallas_kernels.products import tiling_triton as tilings
from pallas_kernels.products.product_triton import Product, add_splits, multiply, operands
from pallas_kernels.products.quantized import Weight
from pallas_kernels.products.tasks import Matrix
from pallas_kernels.products.tiling import Shape
from pallas_kernels.products.tiling_triton import WARPS, Tiling

type SwiGLU = tuple[float, float]


@functools.partial(jax.jit, static_argnames=("total_experts", "alpha", "limit", "device"))
def expert_mlp(
    x: jax.Array,
    expert_ids: jax.Array,
    weights: jax.Array,
    gate_up: Weight,
    down: Weight,
    live: jax.Array,
    shared: tuple[Weight, Weight] | None,
    *,
    total_experts: int,
    alpha: float,
    limit: float,
    device: Device,
) -> jax.Array:
    (tokens, k), num_experts = expert_ids.shape, down.shape[0]
    mean_load = tokens * k / total_experts
    size = tilings.expert_tile_size(tokens, mean_load)
    tiles = RouteShape.of(tokens, k, num_experts, size, shared=shared is not None)
    routes = route(expert_ids.astype(jnp.int32), live, tiles)

    def project(rows: jax.Array, routed: Weight, shared: Weight | None, swiglu: SwiGLU | None) -> jax.Array:
        matrices = [Matrix.of(weight) for weight in (routed, shared) if weight is not None]
        tiling = tilings.choose(
            Shape.of(matrices, routed.shape[2])._replace(rows=routed.shape[1:2]),
            size=size,
            tiles=tiles.shared + round(num_experts * max(min(mean_load, 1), mean_load / size)),
            gated=swiglu is not None,
            ragged=True,
            device=device,
        )
        return grouped_product(rows, matrices, routes, tiles, tiling, swiglu)

    shared_gate_up, shared_down = shared or (None, None)
    inner = project(x, gate_up, shared_gate_up, (float(alpha), float(limit)))
    return combine(project(inner, down, shared_down, None), routes, weights, live, tiles)


def grouped_product(
    x: jax.Array, matrices: list[Matrix], routes: RouteMap, tiles: RouteShape, tiling: Tiling, swiglu: SwiGLU | None
) -> jax.Array:
    """Each tile of tokens times its own expert's weights, as `[tiles * size, out]`. Unused rows are not written.

    `matrices` are the routed experts', and then the shared one's if there is one. The first product has a `swiglu`: it
    picks its tiles' rows out of the tokens `x`, and gives `out / 2` columns. The second one's `x` is in tiles already.

    Grid: tiles and their N tiles, so that the programs that run together share tokens and weights in L2; then splits.
    """
    whole = tiling.splits == 1
    routed, *shared = (
        Product(
            matrix.format,
            matrix.rows,
            x.shape[1],
            tilings.for_shared(tiling, matrices[0], matrix),
            swiglu if whole else None,
        )
        for matrix in matrices
    )
    width = routed.rows // 2 if routed.swiglu else routed.rows
    parts = triton_launch.launch(
        msa_experts,
        *(x, *operands(matrices), routes.expert, routes.load, routes.used, routes.token if swiglu else None),
        *(len(routes.slot), tiles.shared, tiles.total),
        grid=(tiles.total * routed.n_tiles, tiling.splits),
        out=jax.ShapeDtypeStruct((tiling.splits, tiles.total * tiles.size, width), x.dtype if whole else jnp.float32),
        WIDTH=width,
        SIZES=(0, *tiling.narrow, tiling.size),
        ROUTED=routed,
        SHARED=shared[0] if shared else None,
        num_warps=WARPS,
        num_stages=tiling.stages,
    )
    sums = add_splits(parts)
    if swiglu and not whole:
        gate, up = jnp.split(sums, 2, axis=1)
        sums = reference.swiglu(gate, up, *swiglu)
    return sums.astype(x.dtype)


@triton.jit
def msa_experts(
    x_ptr: tl.tensor, routed_ptr: tl.tensor, routed_scales_ptr: tl.tensor, shared_ptr: tl.tensor,
    shared_scales_ptr: tl.tensor, expert_ptr: tl.tensor, load_ptr: tl.tensor, used_ptr: tl.tensor, token_ptr: tl.tensor,
    tokens: int, shared_tiles: int, all_tiles: int, out_ptr: tl.tensor,
    WIDTH: tl.constexpr, SIZES: tl.constexpr, ROUTED: tl.constexpr, SHARED: tl.constexpr,
) -> None:  # fmt: skip
    SIZE: tl.constexpr = ROUTED.tiling.size
    tile, n_tile, split = tl.program_id(0) // ROUTED.n_tiles, tl.program_id(0) % ROUTED.n_tiles, tl.program_id(1)
    first_row = tile.to(tl.int64) * SIZE
    out_ptr += split.to(tl.int64) * all_tiles * (SIZE * WIDTH)

    if SHARED is not None and tile < shared_tiles:
        row = first_row + tl.arange(0, SIZE)
        x_rows, only = x_ptr + tl.minimum(row, tokens - 1) * SHARED.columns, tl.zeros((), tl.int32)
        multiply(
            x_rows, shared_ptr, shared_scales_ptr, only, n_tile, split, out_ptr + row * WIDTH, row < tokens, SHARED
        )
    # As an `else`, this would get shared memory of its own from Triton 3.9, and the two would not fit together.
    routed = tl.maximum(tile - shared_tiles, 0)
    expert, count = tl.load(expert_ptr + routed), tl.load(load_ptr + routed)
    count = tl.where((tile >= shared_tiles) & (routed < tl.load(used_ptr)), count, 0)
    for i in tl.static_range(1, len(SIZES)):
        if SIZES[i - 1] < count and count <= SIZES[i]:
            _routed_tile(
                x_ptr, routed_ptr, routed_scales_ptr, token_ptr, out_ptr, expert, first_row, count, n_tile, split,
                WIDTH, SIZES[i], ROUTED,
            )  # fmt: skip


@triton.jit
def _routed_tile(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, scales_ptr: tl.tensor, token_ptr: tl.tensor, out_ptr: tl.tensor,
    expert: tl.tensor, first_row: tl.tensor, count: tl.tensor, n_tile: tl.tensor, split: tl.tensor,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, PRODUCT: tl.constexpr,
) -> None:  # fmt: skip
    """Unused rows repeat the last used one, so that the loop needs no mask."""
    place = tl.arange(0, SIZE)
    source = first_row + tl.minimum(place, count - 1)
    if token_ptr is not None:
        source = tl.load(token_ptr + source).to(tl.int64)
    x_rows, out_rows = x_ptr + source * PRODUCT.columns, out_ptr + (first_row + place) * WIDTH
    multiply(x_rows, weight_ptr, scales_ptr, expert, n_tile, split, out_rows, place < count, PRODUCT)
