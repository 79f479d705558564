"""The ring of copies through which a product's weights and tokens stream, and the loop that multiplies them.

With few tokens, one warpgroup does both, and the multiprocessor's other CUDA blocks work while it waits. With many, the
registers hold only two warpgroups' sums, and the tensor cores would idle while those ask for copies.
So then a producer asks for them, and two consumers only widen and multiply.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import intrinsics, mosaic
from pallas_kernels.mosaic import Ref
from pallas_kernels.products import fp8_mgpu, rows_mgpu, transposed_mgpu
from pallas_kernels.products import widen_mgpu as widen
from pallas_kernels.products.folded import FoldedFormat
from pallas_kernels.products.packed import PATCH
from pallas_kernels.products.tasks import Scratch, Task
from pallas_kernels.products.tiling import Tiling

type Index = jax.Array | int

MOST_MMA_TOKENS = 16
"""With so few, each warp multiplies for itself (`mma`), which spares it a WGMMA's waits and gives the same bits."""


class Step(NamedTuple):
    n: jax.Array
    """Counted through all repeats."""
    slot: jax.Array
    """`n % stages`. The loops carry it, since that remainder takes a long chain of slow scalar instructions."""


@dataclasses.dataclass(frozen=True)
class _Ring:
    """Each step has its tokens and weights in one slot."""

    task: Task
    scratch: Scratch
    tiling: Tiling
    size: int
    patch_rows: Callable[[Any, Index], list[jax.Array]]
    """For a repeat and a consumer, the row of patches that each slice reads."""
    interpret: bool

    @property
    def columns(self) -> int:
        """Of one WGMMA."""
        return self.task.weight.operand_columns

    @property
    def steps(self) -> int:
        """In one repeat."""
        return self.task.x.data.shape[1] // (self.columns * self.tiling.depth * self.tiling.splits)

    @property
    def total(self) -> int:
        return self.steps * self.tiling.repeats

    @property
    def scattered(self) -> bool:
        return self.task.tokens is not None

    def _words(self, slot: jax.Array, buffer: Index, column: int) -> Any:
        """One operand as it is stored, from shared memory."""
        format, smem = self.task.weight.format, self.scratch.weights
        if format is None:
            weights = smem.at[slot, buffer, :, pl.ds(column * PATCH, PATCH)]
            return weights.transpose((1, 0)) if self.task.weight.transposed else weights
        if self.task.weight.transposed:
            return transposed_mgpu.load(smem.at[slot, buffer], smem.at[slot, 0], format)
        load = fp8_mgpu.load if self.task.weight.in_fp8 else widen.load
        return load(smem.at[slot, buffer], column * format.words, format)

    def _operand(self, words: Any) -> Any:
        format = self.task.weight.format
        if format is None:
            return words
        if self.task.weight.transposed:
            return transposed_mgpu.values(words, format, interpret=self.interpret)
        values = fp8_mgpu.values if self.task.weight.in_fp8 else widen.values
        return values(words, format, interpret=self.interpret)

    def _tokens(self, slot: jax.Array, column: int) -> Ref:
        columns = pl.ds(column * self.columns, self.columns)
        return self.scratch.x.at[slot, pl.ds(0, self.size), columns].transpose((1, 0))

    def _start_products(
        self, slot: jax.Array, sums: Sequence[Ref], consumer: Index, after_each: Callable[[int], None] | None = None
    ) -> None:
        """Start each of the consumer's WGMMAs in `slot`. None is waited for, unless by `after_each`."""
        places = list(itertools.product(range(self.tiling.depth), range(len(sums))))

        def words_of(nth: int) -> Any:
            return self._words(slot, consumer * len(sums) + places[nth][1], places[nth][0])

        # The compiler moves no load across a WGMMA, so each one's words are asked for one ahead. But eight folded bits
        # are loaded into the very registers that the same WGMMA of the step before may still be reading.
        ahead = 0 if after_each and self.task.weight.format == FoldedFormat(bits=8) else 1
        words = [*map(words_of, range(ahead))]
        for nth, (column, s) in enumerate(places):
            if nth + ahead < len(places):
                words.append(words_of(nth + ahead))
            plgpu.wgmma(sums[s], self._operand(words[nth]), self._tokens(slot, column))
            if after_each:
                after_each(nth)

    def _in_accumulators(self, accumulate: Callable[[Sequence[Ref]], None]) -> list[jax.Array]:
        def run(*sums: Ref) -> list[jax.Array]:
            accumulate(sums)
            return [accumulator[...] for accumulator in sums]

        return pl.run_scoped(run, *[plgpu.ACC((PATCH, self.size), jnp.float32)] * self.tiling.slices)

    def _step(self, n: Index) -> Step:
        return Step(jnp.int32(n), mosaic.rem(jnp.int32(n), self.tiling.stages))

    def _after(self, step: Step) -> Step:
        return Step(step.n + 1, mosaic.select(step.slot != self.tiling.stages - 1, step.slot + 1, 0))

    def _loop(self, first: Index, end: Index, body: Callable[[Step, Any], Any], carry: Any = None) -> Any:
        """`lax.fori_loop` over steps."""

        def turn(n: jax.Array, state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            step = Step(n, state[0])
            return self._after(step).slot, body(step, state[1])

        return lax.fori_loop(first, end, turn, (self._step(first).slot, carry))[1]

    def _place(self, step: Step) -> tuple[Index, jax.Array]:
        """A step's repeat, and how many WGMMAs' columns come before its own."""
        split = lax.axis_index("split") if self.tiling.splits > 1 else 0
        repeat = mosaic.div(step.n, self.steps) if self.tiling.repeats > 1 else 0
        return repeat, ((split - repeat) * self.steps + step.n) * self.tiling.depth

    def _fetch_weights(self, step: Step) -> None:
        weight, expert, depth, slot = self.task.weight, self.task.expert, self.tiling.depth, step.slot
        repeat, column = self._place(step)
        rows = [row for consumer in range(self.tiling.consumers) for row in self.patch_rows(repeat, consumer)]
        copy = functools.partial(mosaic.fetch, barrier=self.scratch.ready.at[slot], once=self.tiling.reads_once)
        if weight.transposed:
            return transposed_mgpu.fetch(weight, expert, rows, column, self.scratch.weights.at[slot], copy)
        for s, row in enumerate(rows):
            if weight.format:
                words = weight.format.words
                source = weight.data.at[expert, row, pl.ds(column * words, depth * words)]
                target = self.scratch.weights.at[slot, s, pl.ds(0, depth * words)]
                copy(source, target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
            else:
                source = weight.data.at[expert, pl.ds(row * PATCH, PATCH), pl.ds(column * PATCH, depth * PATCH)]
                copy(source, self.scratch.weights.at[slot, s])

    def _fetch_tokens(self, step: Step) -> None:
        task, (_, column) = self.task, self._place(step)
        columns = pl.ds(column * self.columns, self.tiling.depth * self.columns)
        target = self.scratch.x.at[step.slot, pl.ds(0, self.size)]
        if task.tokens is None:  # Rows past the end of `x` arrive as zeros.
            source = task.x.data.at[pl.ds(task.x_row, self.size), columns]
            plgpu.copy_gmem_to_smem(source, target, self.scratch.ready.at[step.slot])
        else:
            rows_mgpu.copy(task.x.data, task.tokens, columns, target, interpret=self.interpret)

    def _report_tokens(self, step: Step) -> None:
        """Scattered ones, whose copies do not tell the barrier themselves."""
        plgpu.barrier_arrive(self.scratch.ready.at[step.slot])


class OwnRing(_Ring):
    """The one warpgroup refills each slot when it has used it."""

    def fill(self) -> None:
        # Scattered tokens wait for their indices, and an early kernel's for the one before. Neither holds weights up.
        tokens_wait = self.scattered or self.task.early

        @pl.loop(0, self.tiling.stages)
        def _(n: jax.Array) -> None:
            self._fetch_weights(Step(n, n))
            if not tokens_wait:
                self._fetch_tokens(Step(n, n))

        if self.task.early:
            mosaic.wait_for_inputs(interpret=self.interpret)
        if tokens_wait:

            @pl.loop(0, self.tiling.stages)
            def _(n: jax.Array) -> None:
                self._fetch_tokens(Step(n, n))
                if self.scattered:
                    rows_mgpu.close_group()

    def sums(self, repeat: jax.Array, consumer: Index) -> list[jax.Array]:
        """`[64, size]` for each slice."""
        weight, steps = self.task.weight, (repeat * self.steps, (repeat + 1) * self.steps)

        def by_wgmma(sums: Sequence[Ref], step: Step, _: None) -> None:
            self._wait_for(step, plgpu.commit_smem)
            self._start_products(step.slot, sums, consumer)
            plgpu.wgmma_wait(0)
            self._refill(step)

        def by_mma(step: Step, sums: list[jax.Array]) -> list[jax.Array]:
            assert weight.format is not None
            self._wait_for(step, intrinsics.sync_warps)
            sums = list(sums)
            for column in range(self.tiling.depth):
                tokens = plgpu.load(self._tokens(step.slot, column), layout=plgpu.Layout.MMA_RHS(jnp.bfloat16))
                for s in range(len(sums)):
                    words, lhs = self._words(step.slot, s, column), plgpu.Layout.MMA_LHS(jnp.bfloat16)
                    weights = widen.values(words, weight.format, lhs, interpret=self.interpret)
                    if self.interpret:
                        sums[s] += jnp.dot(weights, tokens, preferred_element_type=jnp.float32)
                    else:
                        sums[s] = plgpu.mma(sums[s], weights, tokens)
            self._refill(step)
            return sums

        widens_to_bf16 = weight.format and not (weight.transposed or weight.in_fp8)
        if self.size > MOST_MMA_TOKENS or not widens_to_bf16:
            return self._in_accumulators(lambda sums: self._loop(*steps, functools.partial(by_wgmma, sums)))
        zeros = mosaic.full((PATCH, self.size), 0, jnp.float32, plgpu.Layout.MMA_ACC(jnp.bfloat16))
        return self._loop(*steps, by_mma, [zeros] * self.tiling.slices)

    def _wait_for(self, step: Step, share: Callable[[], None]) -> None:
        """`share` lets all warps see the scattered tokens that each has copied."""
        if self.scattered:
            rows_mgpu.wait(younger=self.tiling.stages - 1)
            share()
        plgpu.barrier_wait(self.scratch.ready.at[step.slot])

    def _fetch_tokens(self, step: Step) -> None:
        super()._fetch_tokens(step)
        if self.scattered:  # They are waited for apart, so the barrier need not.
            self._report_tokens(step)

    def _refill(self, used: Step) -> None:
        step = Step(used.n + self.tiling.stages, used.slot)

        @pl.when(step.n < self.total)
        def _() -> None:
            if self.interpret:  # On a GPU each warp's loads are over, since its products have used them.
                plgpu.commit_smem()
            intrinsics.sync_warps()
            self._fetch_weights(step)
            self._fetch_tokens(step)

        if self.scattered:  # even an empty one, so that `rows_mgpu.wait` always counts the same
            rows_mgpu.close_group()


class SharedRing(_Ring):
    """One warpgroup runs `produce`, and two others `sums`. A slot is free once both have used it."""

    def produce(self) -> None:
        stages = self.tiling.stages
        # Scattered tokens are reported this many steps after they were asked for, when waiting for them costs nothing.
        lag = min(2, stages - 2) if self.scattered else 0

        def fetch(step: Step, unreported: Step) -> Step:
            @pl.when(step.n < self.total)
            def _() -> None:
                pl.when(step.n >= stages)(lambda: self._wait_until_free(step))
                self._fetch_weights(step)
                self._fetch_tokens(step)

            if self.scattered:
                rows_mgpu.close_group()
                rows_mgpu.wait(younger=lag)
                pl.when(unreported.n >= 0)(lambda: self._report_tokens(unreported))
            return self._after(unreported)

        self._loop(0, self.total + lag, fetch, Step(jnp.int32(-lag), jnp.int32(-lag % stages)))
        # This leaves the ring as it was found.
        self._loop(max(self.total - stages, 0), self.total, lambda step, _: self._wait_until_free(step))

    def sums(self, repeat: jax.Array, consumer: Index) -> list[jax.Array]:
        """Each patch is widened while the one before it is multiplied, so a slot is given back in the next step."""
        first, end = repeat * self.steps, (repeat + 1) * self.steps

        def accumulate(sums: Sequence[Ref]) -> None:
            def one(step: Step, before: jax.Array) -> jax.Array:
                def wait_for_the_one_before(nth: int) -> None:
                    plgpu.wgmma_wait(1)
                    if nth == 0:  # That was the last product of the step before.
                        pl.when(step.n > first)(lambda: self._release(before))

                self._wait_for(step)
                self._start_products(step.slot, sums, consumer, wait_for_the_one_before)
                return step.slot

            last = self._loop(first, end, one, jnp.int32(0))
            plgpu.wgmma_wait(0)
            self._release(last)

        return self._in_accumulators(accumulate)

    def _wait_for(self, step: Step) -> None:
        plgpu.barrier_wait(self.scratch.ready.at[step.slot])
        if self.scattered:  # The producer cannot do this, as it would then wait for its later copies too.
            rows_mgpu.show_to_wgmma()

    def _wait_until_free(self, step: Step) -> None:
        plgpu.barrier_wait(self.scratch.free.at[step.slot])

    def _release(self, slot: jax.Array) -> None:
        if self.interpret:  # as in `OwnRing`
            plgpu.commit_smem()
        plgpu.barrier_arrive(self.scratch.free.at[slot])
