"""Which tokens each expert's tiles hold, and the way back from those tiles to the tokens, on Hopper."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import intrinsics, mosaic
from pallas_kernels.experts.route_map import RouteMap, RouteShape, route_many
from pallas_kernels.mosaic import LANES, Ref
from pallas_kernels.products import fp8_mgpu
from pallas_kernels.products.tasks import Tokens

MOST_FOR_KERNEL = 128
"""In tokens. The kernel is one launch, but its work grows with their square, so more are left to XLA."""


class OneToken(NamedTuple):
    """A single token needs no map: each choice is a tile, and all read the token where it is."""

    ids: jax.Array
    live: jax.Array

    def tile(self, index: jax.Array, tiles: RouteShape) -> tuple[jax.Array, jax.Array]:
        expert = self.ids[0, index]
        return expert, jnp.where((expert >= 0) & (expert < tiles.num_experts), self.live[0], 0)

    def row(self, token: jax.Array, choice: int, tiles: RouteShape) -> jax.Array:
        return jnp.where(self.tile(jnp.int32(choice), tiles)[1] > 0, (tiles.shared + choice) * tiles.size, -1)


type Routes = RouteMap | OneToken


def route(ids: jax.Array, live: jax.Array, tiles: RouteShape, *, interpret: bool) -> RouteMap:
    """Groups the live tokens' choices `[T, k]` by expert. An id that is no expert's goes nowhere."""
    if len(ids) <= MOST_FOR_KERNEL:
        return _route_few(ids, live, tiles, interpret=interpret)
    return route_many(ids, live, tiles)


def _route_few(ids: jax.Array, live: jax.Array, tiles: RouteShape, *, interpret: bool) -> RouteMap:
    """Grid: one CUDA block a token.

    Each works out its own rows, so none waits for another: with a lane for each expert, it counts all the choices, and
    those that come before its own.
    """
    (tokens, k), size = ids.shape, tiles.size
    experts = pl.align_to(tiles.num_experts, LANES)
    by_expert, by_choice = mosaic.vector_layout(LANES), mosaic.vector_layout(math.gcd(tokens * k, LANES))

    def kernel(ids_ref: Ref, live_ref: Ref, routes: RouteMap, *, ids_smem: Ref) -> None:
        token = lax.axis_index("token")
        all_ids, all_live = mosaic.load(ids_ref, by_choice), mosaic.load(live_ref, by_choice)
        ids_smem[...] = mosaic.select((all_live != 0) & (all_ids < tiles.num_experts), all_ids, -1)
        intrinsics.sync_warps()
        own = [ids_smem[token * k + j] for j in range(k)]
        expert = mosaic.iota((experts,), 0, by_expert)

        def count_token(other: jax.Array, counts: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            before, loads = counts
            before = jnp.where(other == token, loads, before)
            for j in range(k):
                loads += (expert == ids_smem[other * k + j]).astype(jnp.int32)
            return before, loads

        zeros = mosaic.full((experts,), 0, jnp.int32, by_expert)
        before, loads = lax.fori_loop(0, tokens, count_token, (zeros, zeros), unroll=math.gcd(tokens, 4))
        tiles_of = mosaic.div(loads + size - 1, size)

        for j, chosen in enumerate(own):
            repeats = sum((other == chosen).astype(jnp.int32) for other in own[:j])
            rank = jnp.where(expert == chosen, before, 0).sum() + repeats
            first_tile = jnp.where(expert < chosen, tiles_of, 0).sum()
            slot = (tiles.shared + first_tile) * size + rank
            routes.slot[token, j] = jnp.where(chosen >= 0, slot, -1)

            @pl.when(chosen >= 0)
            def _(slot: jax.Array = slot) -> None:
                routes.token[slot] = token

            @pl.when((chosen >= 0) & (mosaic.rem(rank, size) == 0))
            def _(chosen: jax.Array = chosen, rank: jax.Array = rank, first_tile: jax.Array = first_tile) -> None:
                tile = first_tile + mosaic.div(rank, size)
                routes.expert[tile] = chosen
                routes.load[tile] = jnp.minimum(jnp.where(expert == chosen, loads, 0).sum() - rank, size)

        @pl.when(token == 0)
        def _() -> None:
            routes.used[0] = tiles_of.sum()

    def ints(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.int32)

    routes = RouteMap(
        expert=ints(tiles.routed), load=ints(tiles.routed), used=ints(1), slot=ints(tokens, k), token=ints(tiles.rows)
    )
    return mosaic.launch(
        kernel,
        name="msa_route",
        grid={"token": tokens},
        out_type=[routes],
        scratch={"ids_smem": plgpu.SMEM((tokens * k,), jnp.int32)},
        reduces_across_warps=True,
        interpret=interpret,
    )(ids.ravel(), jnp.repeat(live, k))[0]


def dispatch(x: jax.Array, routes: Routes, tiles: RouteShape, *, in_fp8: bool, interpret: bool) -> Tokens:
    """Copies each token to its rows: `[T, hidden]` -> `[tiles * size, hidden]`. The other rows are left unwritten.

    Grid: tokens. One that has no row on this device is not read.
    """
    tokens, k = (routes.slot if isinstance(routes, RouteMap) else routes.ids).shape
    shape = tiles.total * tiles.size, x.shape[1]

    def read(x_ref: Ref, token: jax.Array) -> Callable[[Tokens, jax.Array], None]:
        """Returns what writes it to a row."""
        if in_fp8:
            rounded = fp8_mgpu.rounded(x_ref.at[pl.ds(token, 1)], interpret=interpret)
            return lambda out, row: fp8_mgpu.store(out, row, rounded)
        values = mosaic.load(x_ref.at[token], mosaic.wide_layout(x.shape[1]))
        return lambda out, row: mosaic.store(out.data.at[row], values)

    def kernel(x_ref: Ref, routes: Routes, out: Tokens) -> None:
        token = lax.axis_index("token")
        rows = [routes.row(token, j, tiles) for j in range(k)] + [token] * bool(tiles.shared)

        @pl.when(functools.reduce(jnp.maximum, rows) >= 0)
        def _() -> None:
            write = read(x_ref, token)
            for row in rows:
                pl.when(row >= 0)(functools.partial(write, out, row))

    return mosaic.launch(
        kernel,
        name="msa_dispatch",
        grid={"token": tokens},
        out_type=[fp8_mgpu.shapes(shape) if in_fp8 else Tokens(jax.ShapeDtypeStruct(shape, x.dtype))],
        reduces_across_warps=in_fp8,
        interpret=interpret,
    )(x, routes)[0]


def combine(
    rows: jax.Array, routes: Routes, weights: jax.Array, live: jax.Array, tiles: RouteShape, *, interpret: bool
) -> jax.Array:
    """The weighted sum of each token's rows, plus the shared expert's: `[tiles * size, hidden]` -> `[T, hidden]`.

    Grid: tokens, then runs of columns. A choice that has no row reads row 0, which stays in L2, and ignores it.
    """
    (tokens, k), hidden = weights.shape, rows.shape[1]
    columns = math.gcd(hidden, 2048)
    layout = mosaic.wide_layout(columns)

    def kernel(rows_ref: Ref, routes: Routes, weights_ref: Ref, live_ref: Ref, out_ref: Ref) -> None:
        token, part = lax.axis_index("token"), pl.ds(lax.axis_index("part") * columns, columns)
        terms = [(routes.row(token, j, tiles), weights_ref[token, j]) for j in range(k)]
        if tiles.shared:
            terms.append((jnp.where(live_ref[token] != 0, token, -1), 1.0))
        total = mosaic.full((columns,), 0, jnp.float32, layout)
        for row, weight in terms:
            values = mosaic.load(rows_ref.at[jnp.maximum(row, 0), part], layout).astype(jnp.float32)
            total = jnp.where(row >= 0, total + values * weight, total)
        mosaic.store(out_ref.at[token, part], total.astype(rows.dtype))

    return mosaic.launch(
        kernel,
        name="msa_combine",
        grid={"token": tokens, "part": hidden // columns},
        out_type=jax.ShapeDtypeStruct((tokens, hidden), rows.dtype),
        interpret=interpret,
    )(rows, routes, weights, live)
