"""The way from the tokens to their experts' tiles, and back, on Hopper."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.experts.route_map import RouteMap, RouteShape
from pallas_kernels.mosaic import Ref
from pallas_kernels.products import fp8_mgpu
from pallas_kernels.products.tasks import Tokens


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


def dispatch(x: Tokens, routes: Routes, tiles: RouteShape, *, in_fp8: bool, interpret: bool) -> Tokens:
    """Copies each token to its rows: `[T, hidden]` -> `[tiles * size, hidden]`. The other rows are left unwritten.

    Grid: tokens. One that has no row on this device is not read.
    """
    tokens, k = (routes.slot if isinstance(routes, RouteMap) else routes.ids).shape
    shape = tiles.total * tiles.size, x.data.shape[1]

    def read(x: Tokens, token: jax.Array) -> Callable[[Tokens, jax.Array], None]:
        """Returns what writes it to a row."""
        if in_fp8 and x.scales is None:
            rounded = fp8_mgpu.rounded(x.data.at[pl.ds(token, 1)], interpret=interpret)
            return lambda out, row: fp8_mgpu.store(out, row, rounded)
        values = mosaic.load(x.data.at[token], mosaic.wide_layout(shape[1]))
        scale = x.scales[token] if in_fp8 else None

        def write(out: Tokens, row: jax.Array) -> None:
            mosaic.store(out.data.at[row], values)
            if in_fp8:
                out.scales[row] = scale

        return write

    def kernel(x: Tokens, routes: Routes, out: Tokens) -> None:
        token = lax.axis_index("token")
        rows = [routes.row(token, j, tiles) for j in range(k)] + [token] * bool(tiles.shared)

        @pl.when(functools.reduce(jnp.maximum, rows) >= 0)
        def _() -> None:
            write = read(x, token)
            for row in rows:
                pl.when(row >= 0)(functools.partial(write, out, row))

    return mosaic.launch(
        kernel,
        name="msa_dispatch",
        grid={"token": tokens},
        out_type=[fp8_mgpu.shapes(shape) if in_fp8 else Tokens(jax.ShapeDtypeStruct(shape, x.data.dtype))],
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
