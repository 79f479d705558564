"""What the engine is made to do. Every request streams, so its text is decoded as it comes."""

import dataclasses
import time
from collections.abc import Generator, Sequence

import numpy as np

from msa_jax.bench.charges import Meter
from msa_jax.engine.host.params import SamplingParams
from msa_jax.engine.host.request import Request
from msa_jax.llm import LLM
from msa_jax.parallel.mesh import DATA

type Rounds = Generator[int, None, None]
"""Each round launches work and waits for the round before. It yields the count of steps or prompts that it launched."""
_STEADY = 0.02
"""A closed loop is steady once its prompts and its output tokens are in their own proportion, to within this."""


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
        """Each client asks again as soon as it has its answer.

        The first requests start evenly spread over their answers. The loop runs for `seconds`, and then until it is
        steady: one that ended with prompts waiting would have counted their tokens and not their work.
        """
        clients *= len(self.ranks)
        done = [i * output_len // clients for i in range(clients)]
        requests = self._start_cached([(prompt_len + count, output_len - count) for count in done], params)
        while not all(len(request.tokens) > request.prompt_len for request in requests):
            self._step()
        charged = self.meter.read()
        start = now = time.perf_counter()
        heard = {request: start for request in requests if not request.finish_reason}
        first_tokens, pauses, tokens, later_tokens = list[float](), list[float](), 0, 0
        while now < start + seconds or abs(len(first_tokens) * output_len - tokens) > _STEADY * tokens:
            while len(heard) < clients:
                heard[self._submit(prompt_len, output_len, params)] = now
            pieces, now = self._step(), time.perf_counter()
            for request, count in pieces:
                tokens += count
                if len(request.tokens) == request.prompt_len + count:
                    first_tokens.append(now - heard[request])
                else:
                    pauses.append(now - heard[request])
                    later_tokens += count
                heard[request] = now
                if request.finish_reason:
                    del heard[request]
        node_seconds, nccl_seconds = (now - start + (self.meter.read() - charged) / 1e3).tolist()
        self._stop(list(heard))
        node_tokens = tokens * self.llm.model.collectives.size(DATA) / len(self.ranks)
        return {
            "seconds": now - start,
            "node_tokens_per_s": node_tokens / node_seconds,
            "node_nccl_tokens_per_s": node_tokens / nccl_seconds,
            "tokens_per_s": tokens / (now - start),
            "prompts_per_s": len(first_tokens) / (now - start),
            "first_token_ms": _percentile(first_tokens, 50),
            "first_token_p99_ms": _percentile(first_tokens, 99),
            "between_tokens_ms": 1e3 * sum(pauses) / later_tokens if later_tokens else None,
            "pause_p99_ms": _percentile(pauses, 99),
        }

    def _submit(self, prompt_len: int, output_len: int, params: SamplingParams) -> Request:
        prompt = self._rng.integers(0, self.llm.model.config.vocab_size, prompt_len)
        params = dataclasses.replace(params, max_tokens=output_len, ignore_eos=True)
        (request,) = self.llm.frontend.requests(prompt, params, stream=True)
        self.engine.submit(request)
        return request

    def _start_cached(self, lengths: Sequence[tuple[int, int]], params: SamplingParams) -> list[Request]:
        """Requests whose prompts the prefix cache seems to hold, so that only their last pages are computed."""
        needed = sum(self.engine.sizes.pages_for(prompt_len) + 1 for prompt_len, _ in lengths[:: len(self.ranks)])
        if needed > self.llm.num_pages:
            raise ValueError(f"the requests need {needed} pages, and the cache has {self.llm.num_pages}; ask for fewer")
        requests = [self._submit(*pair, params) for pair in lengths]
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


def _percentile(seconds: list[float], percent: int) -> float | None:
    return 1e3 * float(np.percentile(seconds, percent)) if seconds else None
