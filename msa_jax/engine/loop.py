"""The engine as its clients see it: `submit`, `step` and `abort`, with the host one call ahead of the device."""

import concurrent.futures
import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

from msa_jax.engine.device.runner import Runner
from msa_jax.engine.host.guiding import forbidden_tokens
from msa_jax.engine.host.plan import Needs, Plan, Results
from msa_jax.engine.host.request import Request, Rules
from msa_jax.engine.host.scheduler import Scheduler

LOST = "the request was lost when another call on the same LLM was interrupted"


class Load(NamedTuple):
    """Over all ranks."""

    waiting: int
    running: int
    free_pages: int


class Engine:
    def __init__(self, runner: Runner, *, compiles_ahead: bool = False) -> None:
        self.runner, self.sizes, self.compiles_ahead = runner, runner.sizes, compiles_ahead
        self.scheduler = Scheduler(self.sizes, runner.num_pages, runner.num_ranks)
        self.lock = threading.RLock()
        """Held by `step`. Another thread holds it to read a request that is still running."""
        self._arrivals: deque[Request] = deque()
        self._unfinished: dict[Request, None] = {}
        self._in_flight: tuple[Plan, Results] | None = None
        self.closed = self._torn = False
        self._lost: list[Request] = []
        self._helper = concurrent.futures.ThreadPoolExecutor(1, "msa-guides")

    def submit(self, request: Request) -> None:
        """Queue a request, from any thread. It must fit the engine's `max_len` and its pool."""
        self._arrivals.append(request)

    def abort(self, request: Request) -> None:
        """End a request, from any thread. The next `step` frees its pages, and does not report it."""
        self.scheduler.abort(request)
        self._unfinished.pop(request, None)

    def step(self) -> list[Request]:
        """Launch the next call, then collect the one before. Returns the requests that gained tokens or finished."""
        with self._turn():
            while self._arrivals:
                # Listed first and checked after, so that an `abort` from another thread cannot slip in between.
                self._unfinished[request := self._arrivals[0]] = None
                if request.finish_reason:
                    self._unfinished.pop(request, None)
                else:
                    self.scheduler.add(request)
                self._arrivals.popleft()
            advanced = list(self._lost)
            plan = self.scheduler.plan()
            if plan and any(span.guided for span in plan.spans):
                # A guide must see its request's last token before it can say what may follow. The layers need not wait,
                # and XLA takes milliseconds to launch them, without Python's lock. So the guides get their own thread.
                launch_layers = self.runner.prepare_layers(plan)
                guided = self._helper.submit(lambda: (self._collect(), forbidden_tokens(plan, self.sizes)))
                launch_layers()
                collected, forbidden = guided.result()
                advanced += collected
                launched: Any = plan, self.runner.launch_next_tokens(plan, forbidden)
            else:
                launched = plan and (plan, self.runner.launch(plan))
                advanced += self._collect()
            self._in_flight = launched
            self.scheduler.retire()
            self._lost.clear()
            return advanced

    def run(self, requests: Iterable[Request]) -> Generator[list[Request], None, None]:
        """Submit `requests` as seats come near, and after each step yield those that gained tokens or finished.

        Several runs may be under way at once, and then share steps. Closing one aborts the rest of its requests.
        """
        self.expect_requests()
        source, lengths = iter(requests), dict[Request, int]()
        seats = self.runner.num_ranks * self.sizes.max_batch
        try:
            while True:
                for request in itertools.islice(source, 2 * seats - len(lengths)):
                    lengths[request] = len(request.tokens)
                    self.submit(request)
                if not lengths:
                    return
                with self.lock:
                    self.step()
                    advanced = [r for r, length in lengths.items() if r.finish_reason or len(r.tokens) > length]
                    for request in advanced:
                        if request.error is LOST:
                            raise RuntimeError(LOST)
                        lengths[request] = len(request.tokens)
                        if request.finish_reason:
                            del lengths[request]
                yield advanced
        finally:
            for request in lengths:
                self.abort(request)

    def expect_requests(self) -> None:
        """If it `compiles_ahead`, start on the programs of all plain requests, in the background."""
        with self.lock:
            self.check_open()
            if self.compiles_ahead:
                self.compiles_ahead = False
                with self._turn():
                    self.runner.start_compiling()

    def check_open(self) -> None:
        if self.closed:
            raise ValueError("the LLM is closed; make a new one")

    def warmup(self, rules: Rules | None = None, *, embeds: bool = False, tapes: bool = False) -> None:
        """Compile every bucket, with guides and scores.

        If asked, also for requests with `rules` of this kind, with embeddings in their prompts, and with tapes.
        """
        with self._turn():
            buckets = self.sizes.variants(*self.scheduler.buckets)
            buckets |= {bucket._replace(steps=1) for bucket in buckets}
            self.runner.warm(sorted(buckets), Needs(embeds, tapes, tapes, rules is not None, scores=True), rules)

    def close(self) -> None:
        """Free the cache and the programs, once the step under way has ended. Any later step is refused."""
        with self.lock:
            self._helper.shutdown()
            self.closed, self._in_flight = True, None
            self.runner.close()

    @property
    def idle(self) -> bool:
        """Whether `step` has nothing to do."""
        seated = any(rank.running or rank.waiting for rank in self.scheduler.ranks)
        return not (seated or self._arrivals or self._in_flight or self._lost or self._torn)

    @property
    def load(self) -> Load:
        ranks = self.scheduler.ranks
        running = sum(not request.finish_reason for rank in ranks for request in list(rank.running))
        waiting = max(len(self._arrivals) + len(self._unfinished) - running, 0)
        return Load(waiting, running, sum(rank.pool.num_free for rank in ranks))

    @property
    def cache_dtypes(self) -> list[tuple[str, str]]:
        """For each layer's cache, the names of the dtypes of K and V and of the index keys."""
        return [(str(cache.kv_dtype), str(cache.index_dtype)) for cache in self.runner.state.caches]

    @property
    def num_prefilled(self) -> int:
        return self.scheduler.num_prefilled

    @property
    def num_generated(self) -> int:
        return self.scheduler.num_generated

    def _collect(self) -> list[Request]:
        if self._in_flight is None:
            return []
        (plan, launched), self._in_flight = self._in_flight, None
        advanced = self.scheduler.update(plan, self.runner.read(launched))
        for request in advanced:
            if request.finish_reason:
                self._unfinished.pop(request, None)
        return advanced

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Ctrl-C can land on any line of a step, so after an unfinished turn the engine starts from empty pages."""
        with self.lock:
            self.check_open()
            if self._torn:
                self._start_over()
            self._torn = True
            yield
            self._torn = False

    def _start_over(self) -> None:
        self._helper.submit(int).result()  # It may still be at work for the step that was interrupted.
        for request in list(self._unfinished):
            self.scheduler.fail(request, LOST)
            if request.finish_reason != "abort":
                self._lost.append(request)
        self._unfinished.clear()
        self._in_flight = None
        self.scheduler.reset(self.runner.num_pages)
        self.runner.restore()
