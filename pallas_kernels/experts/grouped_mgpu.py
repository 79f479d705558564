"""The experts on Hopper: a route map, two grouped products, combine."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.experts.reference import swiglu
from pallas_kernels.experts.routes_mgpu import OneToken, RouteMap, Routes, RouteShape, combine, route
from pallas_kernels.mosaic import LANES, Ref
from pallas_kernels.products import product_mgpu as product
from pallas_kernels.products import rows_mgpu
from pallas_kernels.products import tiling as tilings
from pallas_kernels.products.product_mgpu import Activation
from pallas_kernels.products.quantized import Quantized, Weight
from pallas_kernels.products.tasks import Matrix, Scratch, Task, patch_bytes
from pallas_kernels.products.tiling import Tiling


def unsupported(x: jax.Array, gate_up: Weight, down: Weight) -> str | None:
    if x.shape[1] % LANES:
        return f"hidden is {x.shape[1]}, and the kernel needs a multiple of {LANES}"
    return product.unsupported(x, [gate_up, down])


def can_join(routed: Sequence[Weight], shared: Sequence[Weight]) -> bool:
    """Whether the shared expert can be one more group of the routed experts' products."""

    def kind(weight: Weight) -> tuple:
        return weight.shape[-2:], "quantized" if isinstance(weight, Quantized) else weight.dtype

    return [*map(kind, routed)] == [*map(kind, shared)]


@functools.partial(jax.jit, static_argnames=("total_experts", "alpha", "limit", "multiprocessors", "interpret"))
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
    multiprocessors: int,
    interpret: bool,
) -> jax.Array:
    (tokens, k), num_experts = expert_ids.shape, down.shape[0]
    ids, live = expert_ids.astype(jnp.int32), live.astype(jnp.int32)
    mean_load = tokens * k / total_experts
    size = tilings.expert_tile_size(tokens, mean_load)
    tiles = RouteShape.of(tokens, k, num_experts, size, shared=shared is not None)
    likely_tiles = tiles.shared + math.ceil(num_experts * max(min(mean_load, 1), mean_load / size))
    routes = OneToken(ids, live) if tokens == 1 else route(ids, live, tiles, interpret=interpret)

    def project(rows: jax.Array, routed: Weight, shared: Weight | None, activation: Activation | None) -> jax.Array:
        matrices = [Matrix.of(weight) for weight in (routed, shared) if weight is not None]
        tiling = tilings.choose(
            size=size,
            tiles=likely_tiles,
            rows=routed.shape[1:2],
            columns=routed.shape[2],
            patch_bytes=patch_bytes(matrices),
            gated=activation is not None,
            ragged=True,
            multiprocessors=multiprocessors,
        )
        return grouped_product(rows, matrices, routes, tiles, tiling, activation, interpret=interpret)

    shared_gate_up, shared_down = shared or (None, None)
    activation = functools.partial(swiglu, alpha=alpha, limit=limit)
    inner = project(mosaic.in_whole_tiles(x), gate_up, shared_gate_up, activation)
    rows = project(inner, down, shared_down, None)
    return combine(rows, routes, weights.astype(jnp.float32), live, tiles, interpret=interpret)


def grouped_product(
    x: jax.Array,
    matrices: list[Matrix],
    routes: Routes,
    tiles: RouteShape,
    tiling: Tiling,
    activation: Activation | None = None,
    *,
    interpret: bool,
) -> jax.Array:
    """Each tile of tokens times its own expert's weights, as `[tiles * size, out]`.

    `matrices` are the routed experts', and then the shared one's if there is one. The first product has an
    `activation`: it picks its tiles' rows out of the tokens `x`, and gives `out / 2` columns. The second one's `x` is
    in tiles already. A tile that has no token is not written, and what the unused rows of a tile hold stays there.

    Grid: tiles of tokens, then N tiles, so the tiles of one expert run together and share it in L2.
    """

    def kernel(x_ref: Ref, matrices: list[Matrix], routes: Routes, out_ref: Ref, *, scratch: Scratch) -> None:
        tile, n_tile = lax.axis_index("tile"), lax.axis_index("n_tile")
        row = tile * tiles.size

        def run(weight: Matrix, expert: jax.Array | int, size: int, count: jax.Array | None = None) -> None:
            x_row = row if len(x) > 1 else 0 * row  # Pallas would refuse a constant, as the tile overhangs.
            task = Task(x=x_ref, x_row=x_row, weight=weight, expert=expert, n_tile=n_tile, out=out_ref, out_row=row)
            if activation and count is not None and isinstance(routes, RouteMap):
                task = task._replace(tokens=rows_mgpu.load_tokens(routes.token, row, count, size))
            product.multiply(task, scratch, tiling, size=size, activation=activation, interpret=interpret)

        if tiles.shared:
            pl.when(tile < tiles.shared)(lambda: run(matrices[1], 0, tiles.size))

        @pl.when(tile >= tiles.shared)
        def _() -> None:
            expert, count = routes.tile(tile - tiles.shared, tiles)
            for too_small, size in zip((0, *tiling.narrow), (*tiling.narrow, tiles.size), strict=True):
                pl.when((count > too_small) & (count <= size))(functools.partial(run, matrices[0], expert, size, count))

    rows = matrices[0].rows
    columns = rows // 2 if activation else rows
    return product.launch(
        kernel,
        matrices,
        tiling,
        name="msa_experts_in" if activation else "msa_experts_out",
        grid={"tile": tiles.total, "n_tile": rows // tiling.rows},
        out_type=[jax.ShapeDtypeStruct((tiles.total * tiles.size, columns), x.dtype)],
        interpret=interpret,
    )(x, matrices, routes)[0]
