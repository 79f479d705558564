"""Drives the scheduler and the runner, with the host one step ahead of the device."""

import contextlib
import itertools
import operator
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from msa_jax.engine.ranks import Ranks
from msa_jax.engine.request import Request
from msa_jax.engine.runner import Outputs, Runner
from msa_jax.engine.scheduler import Plan, Scheduler


class Engine:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.scheduler = self._new_scheduler()
        self.num_prefilled = 0
        self.num_generated = 0
        self._in_flight: tuple[Plan, Outputs] | None = None
        self.lock = threading.RLock()
        self._torn = False

    def run(self, requests: Iterable[Request]) -> Generator[list[Request], None, None]:
        """After each step, yield those of `requests` that have new tokens or have finished.

        Requests are drawn only as seats come near. Several runs may be under way at once, and then share steps.
        """
        with self.lock, self._turn():
            scheduler = self.scheduler
        source, lengths = iter(requests), dict[Request, int]()
        seats = self.runner.num_ranks * self.runner.sizes.max_batch
        try:
            while True:
                arrivals = list(itertools.islice(source, 2 * seats - len(lengths)))
                lengths.update((request, len(request.tokens)) for request in arrivals)
                if not lengths:
                    return
                with self.lock, self._turn():
                    if current := scheduler is self.scheduler:
                        scheduler.add(arrivals)
                        self._step()
                    advanced = [r for r, length in lengths.items() if r.finish_reason or len(r.tokens) > length]
                    for request in advanced:
                        lengths[request] = len(request.tokens)
                        if request.finish_reason:
                            del lengths[request]
                if not current:
                    raise RuntimeError("these requests were lost when another call on the same LLM was interrupted")
                yield advanced
        finally:
            for request in lengths:
                request.abort()

    def warmup(self) -> None:
        with self.lock, self._turn():
            for bucket in self.runner.sizes.buckets():
                self.runner.warm(bucket)

    def _new_scheduler(self) -> Scheduler | Ranks:
        sizes, num_pages, count = self.runner.sizes, self.runner.num_pages, self.runner.num_ranks
        return Scheduler(sizes, num_pages) if count == 1 else Ranks(sizes, num_pages, count)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Ctrl-C can land on any line of a step, so after an unfinished turn the engine starts from empty pages."""
        if self._torn:
            self._in_flight = None
            self.scheduler = self._new_scheduler()
            self.runner.restore()
        self._torn = True
        yield
        self._torn = False

    def _step(self) -> None:
        """Launch the next step, then collect the one before it."""
        previous, plan = self._in_flight, self.scheduler.plan()
        self._in_flight = (plan, self.runner.launch(plan)) if plan else None
        if previous:
            self._collect(*previous)
        self.scheduler.retire()

    def _collect(self, plan: Plan, outputs: Outputs) -> None:
        count = self.runner.num_ranks
        by_rank = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), jax.device_get(outputs))
        for rank, share in enumerate(plan.by_rank(count)):
            self._collect_rank(share, *jax.tree.map(operator.itemgetter(rank), by_rank))

    def _collect_rank(self, plan: Plan, choice: Any, logprobs: Any, scores: Any, chosen: Any) -> None:
        tokens, accepted, drafted = (array.tolist() for array in choice)
        if chosen is not None:
            _record(plan, chosen, accepted, drafted)
        next_row = 0
        for b, (request, _, emits, start, end) in enumerate(plan.rows):
            first_row, next_row = next_row, next_row + end - start
            request.in_flight -= emits
            if request.finish_reason:
                continue
            if request.scoring:
                last = end == request.prompt_len
                request.logprobs += scores[first_row : next_row - last].tolist()
                request.finish_reason = "length" if last else None
            elif emits:
                request.drafted += drafted[b]
                for i, token in enumerate(tokens[b][: accepted[b] + 1]):
                    if (count := request.params.logprobs) is not None:
                        logprob, top_ids, top_logprobs = (array[b, i].tolist() for array in logprobs)
                        request.logprobs.append(logprob)
                        request.top_logprobs.append(dict(zip(top_ids[:count], top_logprobs[:count], strict=True)))
                    request.accepted += i < accepted[b]
                    self.num_generated += 1
                    request.append(token)
                    if request.finish_reason:
                        break
                self.scheduler.seal(request, len(request.tokens) - 1)
        self.num_prefilled += next_row


def _record(plan: Plan, chosen: np.ndarray, accepted: list[int], drafted: list[int]) -> None:
    """Writes a step's choices on the tapes, before its tokens are appended. Those of rejected drafts are left out."""
    row = 0
    for b, (request, _, _, start, end) in enumerate(plan.rows):
        count = standing = end - start
        if plan.bucket.decode:
            start, count, standing = len(request.tokens) - 1, drafted[b] + 1, accepted[b] + 1
        if request.tape and request.tape.recording and not request.finish_reason:
            request.tape.write(start, chosen[row : row + standing])
        row += count
