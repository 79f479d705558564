"""The flash kernel's producer: one warpgroup that keeps rings in shared memory filled with pages of K and V."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.attention import steps_mgpu as steps
from pallas_kernels.cache import FP8
from pallas_kernels.mosaic import DIM, PAGE, Ref

STAGES = 2
WIDENED_ROWS = 32
"""At a time. The consumers leave the producer 32 registers a lane."""


class Ring(NamedTuple):
    """For K or for V. The page of turn `i` lies in slot `i % STAGES`. Turns run on from one tile to the next."""

    pages: Ref
    ready: Ref
    free: Ref
    narrow: Ref
    """Where an E4M3 page lands, to be widened into a slot. Like `landed`, it is None for bfloat16."""
    landed: Ref


class PageRefs(NamedTuple):
    k: Ref
    v: Ref
    stored: jax.Array
    """How many of its rows hold a token. It may exceed the page."""


def scratch(stored: DTypeLike, consumers: int) -> Any:
    return Ring(
        pages=mosaic.operand((STAGES, PAGE, DIM), steps.value_dtype(stored)),
        ready=plgpu.Barrier(num_barriers=STAGES),
        free=plgpu.Barrier(num_arrivals=consumers, num_barriers=STAGES),
        narrow=plgpu.SMEM((PAGE, DIM), FP8) if stored == FP8 else None,
        landed=plgpu.Barrier() if stored == FP8 else None,
    )


def fill(k: Ring, v: Ring, page_at: Callable[[jax.Array], PageRefs], start: jax.Array, count: jax.Array) -> None:
    """Bring `count` pages from turn `start` on, with zeros for the values that no token has written.

    `page_at` counts from 0, and is also asked for one page more.
    """

    def copy(i: jax.Array) -> None:
        page = page_at(i)
        slot = mosaic.rem(start + i, STAGES)
        _wait_until_free(k, start + i)
        plgpu.copy_gmem_to_smem(page.k, k.pages.at[slot], k.ready.at[slot])
        _wait_until_free(v, start + i)
        pl.when(page.stored >= PAGE)(lambda: plgpu.copy_gmem_to_smem(page.v, v.pages.at[slot], v.ready.at[slot]))

        @pl.when(page.stored < PAGE)
        def _() -> None:
            steps.copy_first_rows(page.v, v.pages.at[slot], page.stored)
            _publish(v, slot)

    def fetch(ring: Ring, source: Ref, i: jax.Array | int) -> None:
        pl.when(i < count)(lambda: plgpu.copy_gmem_to_smem(source, ring.narrow, ring.landed))

    def widen(i: jax.Array, stored: jax.Array) -> jax.Array:
        following = page_at(i + 1)
        slot = mosaic.rem(start + i, STAGES)
        _widen(k, start + i)
        _publish(k, slot)
        fetch(k, following.k, i + 1)
        _widen(v, start + i)

        @pl.when(stored < PAGE)
        def _() -> None:
            plgpu.commit_smem()
            steps.clear_stale_rows(v.pages.at[slot], stored)

        _publish(v, slot)
        fetch(v, following.v, i + 1)
        return following.stored

    if k.narrow is None:
        pl.loop(0, count)(copy)
    else:
        first = page_at(jnp.int32(0))
        fetch(k, first.k, 0)
        fetch(v, first.v, 0)
        lax.fori_loop(0, count, widen, first.stored)


def drain(k: Ring, v: Ring, turns: jax.Array) -> None:
    """At the end, as no barrier may be left with an arrival that nothing waits for."""

    @pl.loop(turns, turns + STAGES)
    def _(i: jax.Array) -> None:
        _wait_until_free(k, i)
        _wait_until_free(v, i)


def _wait_until_free(ring: Ring, i: jax.Array) -> None:
    pl.when(i >= STAGES)(lambda: plgpu.barrier_wait(ring.free.at[mosaic.rem(i, STAGES)]))


def _publish(ring: Ring, slot: jax.Array) -> None:
    plgpu.commit_smem()
    plgpu.barrier_arrive(ring.ready.at[slot])


def _widen(ring: Ring, i: jax.Array) -> None:
    """Move the page that has landed to its slot. With 16 lanes to a row, neither side has a bank conflict."""
    plgpu.barrier_wait(ring.landed)
    _wait_until_free(ring, i)

    @pl.loop(0, PAGE // WIDENED_ROWS)
    def _(part: jax.Array) -> None:
        rows = pl.ds(pl.multiple_of(part * WIDENED_ROWS, WIDENED_ROWS), WIDENED_ROWS)
        values = mosaic.load(ring.narrow.at[rows], mosaic.row_layout(8, vector=8))
        ring.pages[mosaic.rem(i, STAGES), rows] = values.astype(ring.pages.dtype)
