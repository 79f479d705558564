"""The decode kernels' loop: one warpgroup streams pages past the queries of one or two tokens.

WGMMA needs 64 rows and a token has 8 or 16 heads, so the products are transposed: keys are the rows and heads the
columns, and no arithmetic is spent on padding. K and V each have one buffer, refilled as soon as it is read; the CUDA
blocks that share a multiprocessor keep memory busy between them.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike

from pallas_kernels import mosaic
from pallas_kernels.attention import e4m3_mgpu as e4m3
from pallas_kernels.attention import steps_mgpu as steps
from pallas_kernels.attention.steps_mgpu import COLUMNS, LOWEST, Softmax
from pallas_kernels.cache import FP8, Cache, in_pool
from pallas_kernels.mosaic import DIM, PAGE, WGMMA, WGMMA_ROWS, Ref
from pallas_kernels.spans import Spans, Tiles


class Pools(NamedTuple):
    """What the loop reads from global memory: as arrays, or inside a kernel as refs."""

    q: Any
    k: Any
    v: Any
    table: Any


class Buffers(NamedTuple):
    q: Ref
    weights: Ref
    k: Ref
    v: Ref
    k_ready: Ref
    v_ready: Ref
    padding: list[Ref]


class Window(NamedTuple):
    """In place of the causal mask: a token sees its request's positions from `start` to `end`, and some before."""

    size: int
    """Before `start`, a token at position p sees those above `p - size`."""
    start: jax.Array
    end: jax.Array


class _Place(NamedTuple):
    block: jax.Array
    """-1 where there is nothing to read."""
    page: jax.Array


class _State(NamedTuple):
    top: jax.Array
    totals: jax.Array
    """`[64, columns]`. The sum over keys crosses warps, so all but its first step waits until the end."""
    out: jax.Array


def pools(q: jax.Array, cache: Cache, spans: Spans) -> Pools:
    return Pools(q, cache._k, e4m3.in_pairs(cache._v) if cache.kv_dtype == FP8 else cache._v, spans.page_table)


def buffers(cache: Cache, columns: int, grid_size: int, multiprocessors: int, invariant: bool = False) -> Any:
    """For `columns` heads in all, in a grid of `grid_size` CUDA blocks."""
    dtype, fp8 = steps.value_dtype(cache.kv_dtype), cache.kv_dtype == FP8
    return Buffers(
        q=mosaic.operand((columns, DIM), jnp.bfloat16 if invariant else dtype),
        # With one buffer for the weights, the compiler would keep all its addresses in registers for good.
        weights=mosaic.operand((2, columns, PAGE), dtype),
        k=mosaic.operand((PAGE, DIM), cache.kv_dtype),
        v=mosaic.operand((PAGE, DIM // 2), jnp.uint16) if fp8 else mosaic.operand((PAGE, DIM), dtype),
        k_ready=plgpu.Barrier(),
        v_ready=plgpu.Barrier(),
        padding=e4m3.occupancy_padding(grid_size, multiprocessors) if fp8 else [],
    )


def results(count: int, heads: int, cache: Cache) -> Softmax:
    """The shapes that `store` writes to. From an E4M3 cache, it writes two bfloat16 channels at a time."""
    shapes = Softmax.shapes(count, heads)
    words = jax.ShapeDtypeStruct((count, heads, DIM // 2), jnp.uint32)
    return shapes._replace(out=words) if cache.kv_dtype == FP8 else shapes


def store(target: Softmax, result: Softmax) -> None:
    """One token's result of `PageLoop.attend`, to one of `results`."""
    mosaic.store(target.out.transpose((1, 0)), result.out)
    mosaic.store(target.log_sums, result.log_sums)


@dataclasses.dataclass(frozen=True)
class PageLoop:
    """One group's pages, as the tokens of `tile` see them. Tokens past the tile's count repeat its last."""

    pools: Pools
    smem: Buffers
    tile: Tiles
    group: jax.Array
    interpret: bool
    window: Window | None = None
    invariant: bool = False
    """If so, it is given one block at most, and rounds as the sorted kernel does."""
    read_once: bool = False
    """Whether L2 need not keep the pages."""

    @property
    def fp8(self) -> bool:
        return self.pools.k.dtype == FP8

    @property
    def heads(self) -> int:
        return self.pools.q.shape[1]

    @property
    def last_position(self) -> jax.Array:
        return (self.tile.position + self.tile.live if self.window is None else self.window.end) - 1

    def attend(
        self, count: jax.Array, block_at: Callable[[jax.Array], jax.Array], scale: float, cache: Cache
    ) -> list[Softmax]:
        """Each token's attention over `count` blocks, transposed. `block_at` is also asked for the two steps after."""
        columns = self.smem.q.shape[0]
        tokens = range(columns // self.heads)

        def locate(i: jax.Array) -> _Place:
            block = block_at(i)
            wanted = (i < count) & (block >= 0) & (block <= mosaic.div(self.last_position, PAGE))
            return _Place(
                jnp.where(wanted, block, -1), self.pools.table[self.tile.request, jnp.where(wanted, block, 0)]
            )

        queries = jnp.concatenate([self._query(token) for token in tokens])
        first, second = locate(jnp.int32(0)), locate(jnp.int32(1))
        self._fetch_keys(first)
        self._fetch_values(first)
        in_float16 = self.smem.q.dtype == jnp.float16
        self.smem.q[...], unit = e4m3.queries_in_float16(queries) if in_float16 else (queries, 1.0)
        plgpu.commit_smem()
        factor = unit * (scale * cache.k_scale * mosaic.LOG2_E)

        def step(i: jax.Array, carry: tuple[_State, _Place, _Place]) -> tuple[_State, _Place, _Place]:
            state, place, following = carry
            after_that = locate(i + 2)  # so that no copy waits for the page table

            def skip(state: _State) -> _State:
                self._fetch_keys(following)
                self._fetch_values(following)
                return state

            read = functools.partial(self._read, factor, self.smem.weights.at[i & 1], place, following)
            return lax.cond(self._exists(place), read, skip, state), following, after_that

        zeros = mosaic.full((DIM, columns), 0, jnp.float32, WGMMA)
        totals = mosaic.full((WGMMA_ROWS, columns), 0, jnp.int32 if self.invariant else jnp.float32, WGMMA)
        state = _State(mosaic.full((columns,), LOWEST, jnp.float32, COLUMNS), totals, zeros)
        state, _, _ = lax.fori_loop(0, count, step, (state, first, second))

        total = state.totals.sum(axis=0)
        total = steps.from_fixed_point(total) if self.invariant else total
        log_sums = state.top + jnp.log2(total)
        out = plgpu.layout_cast(steps.normalise(state.out, total, 1, cache.v_scale), plgpu.Layout.WGMMA_TRANSPOSED)
        if self.fp8:
            out = e4m3.interleave(out)
        by_token = [slice(token * self.heads, (token + 1) * self.heads) for token in tokens]
        return [Softmax(out[:, own], log_sums[own]) for own in by_token]

    def _query(self, token: int) -> jax.Array:
        pair = (self.tile.row + jnp.minimum(token, self.tile.live - 1)) * self.pools.k.shape[1] + self.group
        return mosaic.load(self.pools.q.at[pair], mosaic.row_layout(self.heads, vector=8))

    def _exists(self, place: _Place) -> jax.Array:
        return (place.block >= 0) & in_pool(place.page, self.pools.k.shape[0])

    def _fetch_keys(self, place: _Place) -> None:
        @pl.when(self._exists(place))
        def _() -> None:
            mosaic.fetch(self.pools.k.at[place.page, self.group], self.smem.k, self.smem.k_ready, once=self.read_once)

    def _fetch_values(self, place: _Place) -> None:
        @pl.when(self._exists(place))
        def _() -> None:
            mosaic.fetch(self.pools.v.at[place.page, self.group], self.smem.v, self.smem.v_ready, once=self.read_once)

    def _visible(self, shape: tuple[int, ...], first_key: jax.Array) -> jax.Array:
        """Of the page that starts at position `first_key`: which keys, the rows, each column's token sees."""
        token = mosaic.div(mosaic.iota(shape[1:], 0, COLUMNS), self.heads)
        key, own = mosaic.iota(shape, 0, WGMMA), self.tile.position + token - first_key
        if self.window is None:
            return key <= mosaic.broadcast(own, shape, 1)
        lowest = jnp.minimum(own - (self.window.size - 1), self.window.start - first_key)
        return (key >= mosaic.broadcast(lowest, shape, 1)) & (key < self.window.end - first_key)

    def _weigh(self, logits: jax.Array, visible: jax.Array, factor: Any, state: _State) -> tuple[jax.Array, _State]:
        """A page's softmax weights, and the state with all but their product with V."""
        if self.invariant:
            top, weights = steps.page_weights(jnp.where(visible, logits, -jnp.inf), factor, 1)
            fixed = steps.in_fixed_point(weights)
            return weights, _State(top, fixed[:WGMMA_ROWS] + fixed[WGMMA_ROWS:], state.out)
        logits = jnp.where(visible, logits * factor, -jnp.inf)
        top = jnp.maximum(state.top, logits.max(axis=0))
        weights = jnp.exp2(logits - mosaic.broadcast(top, logits.shape, 1))
        decay = jnp.exp2(state.top - top)
        totals, out = (x * mosaic.broadcast(decay, x.shape, 1) for x in (state.totals, state.out))
        return weights, _State(top, totals + weights[:WGMMA_ROWS] + weights[WGMMA_ROWS:], out)

    def _read(self, factor: ArrayLike, weights_smem: Ref, place: _Place, following: _Place, state: _State) -> _State:
        """One step of the online softmax."""
        smem = self.smem
        plgpu.barrier_wait(smem.k_ready)
        logits = e4m3.logits(smem.k, smem.q) if self.fp8 else steps.product(smem.k, smem.q.transpose((1, 0)))
        weights, (top, totals, out) = self._weigh(
            logits, self._visible(logits.shape, place.block * PAGE), factor, state
        )
        weights_smem.transpose((1, 0))[...] = weights.astype(weights_smem.dtype)
        plgpu.commit_smem()
        self._fetch_keys(following)

        plgpu.barrier_wait(smem.v_ready)
        stored = self.last_position + 1 - place.block * PAGE

        @pl.when(stored < PAGE)
        def _() -> None:
            steps.clear_stale_rows(smem.v, stored)
            plgpu.commit_smem()

        if self.fp8:
            out = e4m3.add_values(out, smem.v, weights_smem, interpret=self.interpret)
        else:
            out = steps.accumulate(out, smem.v.transpose((1, 0)), weights_smem.transpose((1, 0)))
        plgpu.commit_smem()  # all are done with the values
        self._fetch_values(following)
        return _State(top, totals, out)
