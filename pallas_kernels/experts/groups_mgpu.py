"""A step's tokens in tiles of one expert each, and the product of each tile with its own expert's weight, on Hopper."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import intrinsics, mosaic
from pallas_kernels.cache import BF16
from pallas_kernels.experts.routes_mgpu import OneToken, RouteMap, RouteShape, combine, dispatch
from pallas_kernels.experts.sort_mgpu import route
from pallas_kernels.mosaic import Ref
from pallas_kernels.products import fp8_mgpu, rows_mgpu
from pallas_kernels.products import product_mgpu as product
from pallas_kernels.products import tiling as tilings
from pallas_kernels.products.product_mgpu import Activation
from pallas_kernels.products.ring_mgpu import Index
from pallas_kernels.products.tasks import Matrix, Scratch, Task, Tokens
from pallas_kernels.products.tiling import Tiling

DISPATCH_FROM = 3072
"""In a weight's rows. Each N tile fetches the tokens anew, so from here on it pays to copy them into their tiles."""


class Groups(NamedTuple):
    routes: Any
    """A `RouteMap` or `OneToken`."""
    tiles: RouteShape
    mean_load: float
    """The tokens that an expert gets on average."""
    multiprocessors: int
    interpret: bool
    invariant: bool
    """If so, no product is split, as a large one cannot be."""
    at_rest: bool
    """If so, the weights can be asked for while the kernel before still runs."""

    @staticmethod
    def of(
        ids: jax.Array,
        live: jax.Array,
        num_experts: int,
        *,
        shared: bool,
        total_experts: int,
        multiprocessors: int,
        interpret: bool,
        invariant: bool = False,
        at_rest: bool = False,
    ) -> "Groups":
        (tokens, k), ids, live = ids.shape, ids.astype(jnp.int32), live.astype(jnp.int32)
        mean_load = tokens * k / total_experts
        tiles = RouteShape.of(tokens, k, num_experts, tilings.expert_tile_size(tokens, mean_load), shared=shared)
        routes = OneToken(ids, live) if tokens == 1 else route(ids, live, tiles, interpret=interpret)
        return Groups(routes, tiles, mean_load, multiprocessors, interpret, invariant, at_rest)

    def project(
        self,
        x: jax.Array | Tokens,
        matrices: list[Matrix],
        activation: Activation | None = None,
        *,
        gather: bool = False,
        halves: bool = False,
    ) -> list[jax.Array]:
        """Each tile of tokens times its own expert's weights, as `[tiles * size, out]`.

        `matrices` are the routed experts', and then the shared one's if there is one. With `gather` it picks its tiles'
        rows out of the tokens `x`, which are otherwise in tiles already. An `activation` leaves `out / 2` columns, and
        `halves` asks for its arguments as a second result. A tile that has no token is not written, and what the unused
        rows of a tile hold stays there.

        Grid: tiles of tokens, then N tiles, so the tiles of one expert run together and share it in L2.
        """
        tiles, rows = self.tiles, matrices[0].rows
        x = x if isinstance(x, Tokens) else Tokens(x)
        x = x._replace(data=mosaic.in_whole_tiles(x.data)) if gather else x
        tiling = self._tiling(matrices, x.data.shape[1], gated=activation is not None)
        early = self.at_rest and tiling.consumers == 1
        grid_tiles, name = self._grid_tiles(tiling), f"msa_experts_{'in' if gather else 'out'}"
        in_fp8 = matrices[0].in_fp8
        # In a small step, the kernel that rounds the tokens may as well put them in their tiles.
        if gather and (rows >= DISPATCH_FROM if tiling.consumers > 1 else in_fp8):
            tokens, gather = dispatch(x, self.routes, tiles, in_fp8=in_fp8, interpret=self.interpret), False
        else:
            tokens = self._in_fp8(x, gather) if in_fp8 else x

        def kernel(x: Tokens, matrices: list[Matrix], routes: Any, out: Ref, *kept: Ref, scratch: Scratch) -> None:
            def multiply(tile: jax.Array, weight: Matrix, expert: Index, count: Any, size: int = tiles.size) -> None:
                row = tile * tiles.size
                x_row = row if len(x.data) > 1 else 0 * row  # Pallas would refuse a constant, as the tile overhangs.
                task = Task(
                    x, x_row, weight, expert, lax.axis_index("n_tile"), out, row, halves=kept[0] if kept else None
                )
                task = task._replace(early=early and (count is None or not gather))
                if gather and count is not None and isinstance(routes, RouteMap):
                    task = task._replace(tokens=rows_mgpu.load_tokens(routes.token, row, count, size))
                product.multiply(task, scratch, tiling, size=size, activation=activation, interpret=self.interpret)

            tile = lax.axis_index("tile")
            if tiles.shared:
                pl.when(tile < tiles.shared)(lambda: multiply(tile, matrices[1], 0, None))

            @pl.when(tile >= tiles.shared)
            def _() -> None:
                if early and gather:
                    mosaic.wait_for_inputs(interpret=self.interpret)
                elif early:  # The first product has read the routes, so they are finished. L1 may hold older ones.
                    intrinsics.instruction("fence.acquire.gpu;")
                expert, count = routes.tile(tile - tiles.shared, tiles)
                for too_small, size in itertools.pairwise((0, *tiling.narrow, tiles.size)):
                    fits = (count > too_small) & (count <= size)
                    pl.when(fits)(functools.partial(multiply, tile, matrices[0], expert, count, size))

            if grid_tiles < tiles.total:

                @pl.loop(tile + grid_tiles, tiles.shared + routes.used[0], step=grid_tiles)
                def _(tile: jax.Array) -> None:
                    multiply(tile, matrices[0], *routes.tile(tile - tiles.shared, tiles))

        widths = [rows // 2 if activation else rows] + [rows] * halves
        return product.launch(
            kernel,
            matrices,
            tiling,
            name=name + "_backward" * matrices[0].transposed,
            grid={"tile": grid_tiles, "n_tile": rows // tiling.rows},
            out_type=[jax.ShapeDtypeStruct((tiles.total * tiles.size, width), BF16) for width in widths],
            interpret=self.interpret,
            waits_itself=early,
        )(tokens, matrices, self.routes)

    def combine(self, rows: jax.Array, weights: jax.Array, live: jax.Array) -> jax.Array:
        weights, live = weights.astype(jnp.float32), live.astype(jnp.int32)
        return combine(rows, self.routes, weights, live, self.tiles, interpret=self.interpret)

    def _tiling(self, matrices: list[Matrix], columns: int, *, gated: bool) -> Tiling:
        tiles_an_expert = max(min(self.mean_load, 1), self.mean_load / self.tiles.size)
        tiling = tilings.choose(
            tilings.Shape.of(matrices, columns)._replace(rows=(matrices[0].rows,)),
            size=self.tiles.size,
            tiles=self.tiles.shared + math.ceil(self.tiles.num_experts * tiles_an_expert),
            gated=gated,
            ragged=True,
            multiprocessors=self.multiprocessors,
            splits=1 if self.invariant else None,
        )
        if not matrices[0].transposed:
            return tiling
        # The transposed patches of a longer step would not lie side by side.
        stages = tiling.stages * (tiling.depth if tiling.consumers > 1 else 1)
        return dataclasses.replace(tiling, depth=1, stages=stages)

    def _grid_tiles(self, tiling: Tiling) -> int:
        """With two consumers even a CUDA block with no tile takes up a whole multiprocessor.

        So that grid has only the tiles that this device's share of the choices can need, and goes round again for more.
        """
        routed = math.ceil(self.tiles.num_experts * (1 + self.mean_load / self.tiles.size))
        return min(self.tiles.shared + routed, self.tiles.total) if tiling.consumers > 1 else self.tiles.total

    def _in_fp8(self, x: Tokens, gather: bool) -> Tokens:
        """With a scale for each row of each tile."""
        tiles = self.tiles

        def is_used(row: jax.Array, routes: Any) -> jax.Array:
            tile = mosaic.div(row, tiles.size) - tiles.shared
            return (tile < 0) | (mosaic.rem(row, tiles.size) < routes.tile(jnp.maximum(tile, 0), tiles)[1])

        if not gather:
            return fp8_mgpu.tokens_in_fp8(x.data, is_used, self.routes, interpret=self.interpret)
        codes, scales = fp8_mgpu.tokens_in_fp8(x.data, interpret=self.interpret) if x.scales is None else x
        row = jnp.arange(tiles.rows)
        token = jnp.where(row < tiles.shared * tiles.size, row, self.routes.token)
        return Tokens(codes, scales.at[token].get(mode="clip"))
