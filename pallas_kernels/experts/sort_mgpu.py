"""Makes the route map on Hopper: a counting sort of the tokens' choices by expert, in one launch."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import intrinsics, mosaic
from pallas_kernels.experts.route_map import RouteMap, RouteShape, route_many
from pallas_kernels.mosaic import LANES, Ref

MOST_CHOICES = 2**17
"""The kernel's work grows with their square, so more are left to XLA."""
BATCH = 32 * LANES
"""So many choices are asked for at once, since each trip to L2 takes longer than counting them does."""
_LAYOUT = mosaic.vector_layout(LANES)


def route(ids: jax.Array, live: jax.Array, tiles: RouteShape, *, interpret: bool) -> RouteMap:
    """Groups the live tokens' choices `[T, k]` by expert. An id that is no expert's goes nowhere.

    Grid: runs of 128 choices, a lane for each. A choice's row lies after the tiles of the lower experts, after its own
    expert's choices in earlier runs, and after those in lower lanes. Every CUDA block counts all the choices for
    itself, so none waits for another.
    """
    choices, k, size, experts = ids.size, ids.shape[1], tiles.size, tiles.num_experts
    if choices > MOST_CHOICES:
        return route_many(ids, live, tiles)
    runs, bins = pl.cdiv(choices, LANES), pl.align_to(experts, LANES)
    batch = min(runs * LANES, BATCH)

    def gather(ref: Ref, indices: jax.Array) -> jax.Array:
        return intrinsics.gather(ref, indices, _LAYOUT, interpret=interpret)

    def scatter(ref: Ref, indices: jax.Array, values: jax.Array, wanted: jax.Array) -> None:
        intrinsics.scatter_to_global(ref, mosaic.select(wanted, indices, -1), values, _LAYOUT, interpret=interpret)

    def kernel(ids_ref: Ref, live_ref: Ref, routes: RouteMap, *, counts: Ref, tiles_of: Ref, run: Ref) -> None:
        first = lax.axis_index("run") * LANES

        def experts_of(choice: jax.Array) -> jax.Array:
            """-1 for one that goes nowhere."""
            read = jnp.minimum(choice, choices - 1)
            expert, is_live = gather(ids_ref, read), gather(live_ref, mosaic.div(read, k)) != 0
            return mosaic.select((choice < choices) & is_live & (expert >= 0) & (expert < experts), expert, -1)

        def count(nth: jax.Array, _: None) -> None:
            """An expert has a bin for the earlier runs and one for the rest. Then comes a spare bin for each lane."""
            choice = nth * batch + mosaic.iota((batch,), 0, _LAYOUT)
            expert = experts_of(choice)
            place = mosaic.select(choice < first, expert, bins + expert)
            place = mosaic.select(expert >= 0, place, 2 * bins + (choice & (LANES - 1)))
            ones = mosaic.full((batch,), 1, jnp.int32, _LAYOUT)
            intrinsics.scatter_into(counts, place, ones, _LAYOUT, "add", interpret=interpret)

        lane = mosaic.iota((LANES,), 0, _LAYOUT)
        run[...] = chosen = experts_of(first + lane)
        counts[...] = mosaic.full(counts.shape, 0, jnp.int32, _LAYOUT)
        intrinsics.sync_warps()
        lax.fori_loop(0, pl.cdiv(choices, batch), count, None)
        intrinsics.sync_warps()
        loads = mosaic.load(counts.at[:bins], _LAYOUT) + mosaic.load(counts.at[bins : 2 * bins], _LAYOUT)
        tiles_of[...] = mosaic.div(loads + size - 1, size)
        intrinsics.sync_warps()

        is_routed, own = chosen >= 0, jnp.maximum(chosen, 0)
        earlier, rest = gather(counts, own), gather(counts, bins + own)
        rank = earlier + _sum(min(choices, LANES), lambda other: mosaic.select(other < lane, run[other], -1) == chosen)
        first_tile = _sum(experts, lambda expert: mosaic.select(expert < chosen, tiles_of[expert], 0))
        row, tile = (tiles.shared + first_tile) * size + rank, first_tile + mosaic.div(rank, size)

        scatter(routes.slot, first + lane, mosaic.select(is_routed, row, -1), first + lane < choices)
        scatter(routes.token, row, mosaic.div(first + lane, k), is_routed)
        opens_tile = is_routed & (mosaic.rem(rank, size) == 0)
        scatter(routes.expert, tile, chosen, opens_tile)
        scatter(routes.load, tile, jnp.minimum(earlier + rest - rank, size), opens_tile)

        @pl.when(first == 0)
        def _() -> None:
            routes.used[0] = mosaic.load(tiles_of, mosaic.vector_layout(32)).sum()

    def ints(length: int) -> Any:
        return jax.ShapeDtypeStruct((length,), jnp.int32)

    by_tile = ints(tiles.routed)
    (routes,) = mosaic.launch(
        kernel,
        name="msa_route",
        grid={"run": runs},
        out_type=[RouteMap(expert=by_tile, load=by_tile, used=ints(1), slot=ints(choices), token=ints(tiles.rows))],
        scratch={
            "counts": plgpu.SMEM((2 * bins + LANES,), jnp.int32),
            "tiles_of": plgpu.SMEM((bins,), jnp.int32),
            "run": plgpu.SMEM((LANES,), jnp.int32),
        },
        interpret=interpret,
    )(ids.ravel(), live)
    return routes._replace(slot=routes.slot.reshape(ids.shape))


def _sum(count: int, term: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Each lane's own sum of `term(i)`, for `i` below `count`."""
    zeros, unroll = mosaic.full((LANES,), 0, jnp.int32, _LAYOUT), math.gcd(count, 16)
    return lax.fori_loop(0, count, lambda i, total: total + term(i).astype(jnp.int32), zeros, unroll=unroll)
