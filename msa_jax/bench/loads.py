"""What the engine is made to do. Every request streams, so its text is decoded as it comes."""

import contextlib
import copy
import dataclasses
import gc
import time
from collections.abc import Generator, Sequence
from typing import NamedTuple, cast

import numpy as np

from msa_jax.bench.charges import Meter
from msa_jax.bench.ranks import AllRanks
from msa_jax.engine.device.runner import Runner
from msa_jax.engine.host.params import SamplingParams
from msa_jax.engine.host.request import Request
from msa_jax.engine.loop import Engine
from msa_jax.llm import LLM
from msa_jax.parallel.mesh import DATA

type Rounds = Generator[int, None, None]
"""Each round launches work and waits for the round before. It yields the count of steps or prompts that it launched."""
_STEADY = 0.02
"""A closed loop is steady once its prompts and its output tokens are in their own proportion, to within this."""
_SETTLING = 0.2
"""The share of its calls, from the first on, that is left out of the figures."""
_CLIENT = "closed loop"
"""The scheduler takes requests that name a client to be a server's."""


class _Moment(NamedTuple):
    """A closed loop after a call: its totals so far, and the seconds that the call's tokens were waited for."""

    time: float
    busy: float
    """The seconds for which this thread has worked."""
    charged: np.ndarray
    prefilled: int
    tokens: int
    first_tokens: list[float]
    pauses: list[float]


class Loads:
    """Counts of requests are for each `data` rank that is there."""

    def __init__(self, llm: LLM) -> None:
        self.llm, self.engine = llm, llm.engine
        self.ranks = llm.engine.scheduler.ranks
        self.meter = Meter(llm.engine.runner)
        self._rng = np.random.default_rng(0)

    def decode(self, count: int, context: int, params: SamplingParams, steps: int) -> Rounds:
        """`count` requests that decode from `context` tokens on, in calls of `steps` steps."""
        requests = self._start_cached([(context, self.llm.max_len)] * (count * len(self.ranks)), params)
        try:
            while not all(len(request.tokens) > context for request in requests):
                self._step()
            while True:
                self._step()
                if any(request.seat is None for request in requests):
                    raise ValueError(f"{count} requests of {context} tokens outgrow the cache; ask for fewer")
                yield steps
        finally:
            self._stop(requests)

    def prefill(self, length: int) -> Rounds:
        """One prompt after another, each for a single token."""
        requests: list[Request] = []
        try:
            while True:
                requests += (latest := [self._submit(length, 1, SamplingParams()) for _ in self.ranks])
                while not all(request.in_flight or request.finish_reason for request in latest):
                    self._step()
                yield 1
        finally:
            self._stop(requests)

    def closed_loop(
        self, clients: int, prompt_len: int, output_len: int, params: SamplingParams, seconds: float
    ) -> dict[str, float | None]:
        """Each client asks again as soon as it has its answer. A share has the clients of all `data` ranks.

        The first requests start evenly spread over their answers. The loop runs for `seconds`, and then until it is
        steady: one that ended with prompts waiting would have counted their tokens and not their work.
        """
        loads = self if len(self.ranks) == self.llm.model.collectives.size(DATA) else self._with_all_ranks()
        serving = loads._serve(clients * len(loads.ranks), prompt_len, output_len, params)
        with contextlib.closing(serving), _frozen_heap():
            moments = [next(serving)]
            for last in serving:
                moments.append(last)
                first = moments[start := int(_SETTLING * len(moments))]
                tokens, prompts = last.tokens - first.tokens, (last.prefilled - first.prefilled) / prompt_len
                if last.time >= moments[0].time + seconds and abs(prompts * output_len - tokens) < _STEADY * tokens:
                    break
        seconds, moments = last.time - first.time, moments[start + 1 :]
        node_seconds, nccl_seconds = (seconds + (last.charged - first.charged) / 1e3).tolist()
        first_tokens = [wait for moment in moments for wait in moment.first_tokens]
        pauses = [pause for moment in moments for pause in moment.pauses]
        later_tokens, present = tokens - len(first_tokens), len(self.ranks) / len(loads.ranks)
        return {
            "seconds": seconds,
            "node_tokens_per_s": tokens / node_seconds,
            "node_nccl_tokens_per_s": tokens / nccl_seconds,
            "tokens_per_s": present * tokens / seconds,
            "prompts_per_s": present * prompts / seconds,
            "first_token_ms": _percentile(first_tokens, 50),
            "first_token_p99_ms": _percentile(first_tokens, 99),
            "between_tokens_ms": 1e3 * sum(pauses) / later_tokens if later_tokens else None,
            "pause_p99_ms": _percentile(pauses, 99),
            "host_busy_percent": 100 * (last.busy - first.busy) / seconds,
        }

    def _with_all_ranks(self) -> "Loads":
        loads = copy.copy(self)
        loads.engine = Engine(cast(Runner, AllRanks(self.engine.runner)))
        loads.engine.scheduler.buckets, loads.ranks = self.engine.scheduler.buckets, loads.engine.scheduler.ranks
        return loads

    def _serve(
        self, clients: int, prompt_len: int, output_len: int, params: SamplingParams
    ) -> Generator[_Moment, None, None]:
        done = [i * output_len // clients for i in range(clients)]
        requests = self._start_cached([(prompt_len + count, output_len - count) for count in done], params, _CLIENT)
        while not all(len(request.tokens) > request.prompt_len for request in requests):
            self._step()
        now, tokens, first_tokens, pauses = time.perf_counter(), 0, list[float](), list[float]()
        heard = {request: now for request in requests if not request.finish_reason}
        try:
            while True:
                totals = time.thread_time(), self.meter.read(), self.engine.num_prefilled, tokens
                yield _Moment(now, *totals, first_tokens, pauses)
                while len(heard) < clients:
                    heard[self._submit(prompt_len, output_len, params, _CLIENT)] = now
                pieces, now, first_tokens, pauses = self._step(), time.perf_counter(), [], []
                for request, count in pieces:
                    tokens += count
                    is_first = len(request.tokens) == request.prompt_len + count
                    (first_tokens if is_first else pauses).append(now - heard[request])
                    heard[request] = now
                    if request.finish_reason:
                        del heard[request]
        finally:
            self._stop(list(heard))

    def _submit(self, prompt_len: int, output_len: int, params: SamplingParams, client: str | None = None) -> Request:
        prompt = self._rng.integers(0, self.llm.model.config.vocab_size, prompt_len)
        params = dataclasses.replace(params, max_tokens=output_len, ignore_eos=True)
        (request,) = self.llm.frontend.requests(prompt, params, stream=True)
        request.client = client
        self.engine.submit(request)
        return request

    def _start_cached(
        self, lengths: Sequence[tuple[int, int]], params: SamplingParams, client: str | None = None
    ) -> list[Request]:
        """Requests whose prompts the prefix cache seems to hold, so that only their last pages are computed."""
        needed = sum(self.engine.sizes.pages_for(prompt_len) + 1 for prompt_len, _ in lengths[:: len(self.ranks)])
        if needed > self.llm.num_pages:
            raise ValueError(f"the requests need {needed} pages, and the cache has {self.llm.num_pages}; ask for fewer")
        requests = [self._submit(*pair, params, client) for pair in lengths]
        for index, request in enumerate(requests):
            rank = self.ranks[index % len(self.ranks)]
            pages = [rank.pool.take() for _ in rank.keys(request)]
            for page, key in zip(pages, rank.keys(request), strict=True):
                rank.pool.publish(page, key)
            rank.pool.release(pages)
        return requests

    def _step(self) -> list[tuple[Request, int]]:
        """The requests that advanced, and by how many tokens."""
        pieces = [(request, self.llm.frontend.piece(request)) for request in self.engine.step()]
        if error := next((piece.error for _, piece in pieces if piece.error), None):
            raise RuntimeError(error)
        return [(request, len(piece.token_ids)) for request, piece in pieces]

    def _stop(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self.engine.abort(request)
        while not self.engine.idle:
            self.engine.step()


@contextlib.contextmanager
def _frozen_heap() -> Generator[None, None, None]:
    """As in `msa serve`. A full collection would go through all of JAX, and no step runs meanwhile."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _percentile(seconds: list[float], percent: int) -> float | None:
    return 1e3 * float(np.percentile(seconds, percent)) if seconds else None
