"""The cases that are timed: by the host's clock, and on a GPU also kernel by kernel."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax

from msa_jax.bench import floor
from msa_jax.bench.loads import Loads, Rounds
from msa_jax.bench.random_model import Size, random_pages
from msa_jax.engine.host.buckets import Bucket
from msa_jax.engine.host.params import SamplingParams
from msa_jax.llm import LLM
from msa_jax.parallel import collectives

SAMPLERS = {"greedy": SamplingParams(), "top-p": SamplingParams(temperature=1.0, top_p=0.95)}
WARM_ROUNDS = 2
TIMED_CALLS = 6
TIMED_PROMPTS = 2


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    bucket: Bucket
    rounds: Callable[[], Rounds]
    num_rounds: int
    floor_ms: float | None


class Bench:
    def __init__(self, llm: LLM, sizes: dict[str, Size]) -> None:
        self.llm, self.sizes, self.loads = llm, sizes, Loads(llm)
        self.runner, self.ladder = llm.engine.runner, llm.engine.sizes.buckets()
        self.program = llm.engine.sizes.program
        self.runner.state = self.runner.state._replace(caches=random_pages(self.runner.state.caches))

    def decode(self, count: int, context: int, sampler: str) -> Case:
        params, model = SAMPLERS[sampler], self.llm.model
        bucket = self.program(next(b for b in self.ladder if b.num_requests >= count), not params.temperature)
        caches = jax.eval_shape(lambda: model.init_cache(1, self.runner.state.caches[0].kv_dtype))
        num_bytes = floor.decode_bytes(model, self.sizes, caches, count, self.runner.sizes.width, context)
        rounds = functools.partial(self.loads.decode, count, context, params, bucket.steps)
        return Case(f"decode {count} {sampler}", bucket, rounds, TIMED_CALLS, floor.milliseconds(num_bytes))

    def prefill(self, length: int) -> Case:
        bucket = self.program(next((b for b in self.ladder if b.chunk >= length), self.ladder[-1]), True)
        least = floor.milliseconds(flops=floor.prefill_flops(self.llm.model, self.sizes, length))
        return Case(f"prefill {length}", bucket, functools.partial(self.loads.prefill, length), TIMED_PROMPTS, least)

    def needed_buckets(self, cases: list[Case]) -> list[Bucket]:
        """Those of the cases, and one for the last pages of their prompts."""
        for_prompts = max((case.bucket for case in cases if case.bucket.chunk), default=self.ladder[-1])
        return [case.bucket for case in cases] + [self.program(for_prompts, case.bucket.greedy) for case in cases]

    def compile(self, buckets: list[Bucket]) -> dict[str, float]:
        """Compile these, and keep the engine to them."""
        start, buckets = time.perf_counter(), sorted(set(buckets))
        seconds = self.runner.warm(buckets)
        self.llm.engine.scheduler.buckets = sorted({bucket._replace(greedy=False) for bucket in buckets})
        return {"programs": len(buckets), "seconds": time.perf_counter() - start, "slowest_seconds": max(seconds)}

    def time(self, case: Case) -> dict[str, Any]:
        """Milliseconds for a decode step or a whole prompt. `host_ms` is the part for which this thread works."""
        with contextlib.closing(case.rounds()) as rounds:
            sum(itertools.islice(rounds, WARM_ROUNDS))
            wall, busy = time.perf_counter(), time.thread_time()
            count = sum(itertools.islice(rounds, case.num_rounds))
            wall, busy = time.perf_counter() - wall, time.thread_time() - busy
        sent = list(collectives.transfers(self.runner.trace(case.bucket).jaxpr.jaxpr))
        return {
            "name": case.name,
            "ms": 1e3 * wall / count,
            "host_ms": 1e3 * busy / count,
            "floor_ms": case.floor_ms,
            "steps_a_call": case.bucket.steps,
            "collectives": len(sent),
            "collective_bytes": sum(collective.num_bytes for collective in sent),
        }

    def profile(self, case: Case) -> dict[str, Any]:
        """By the GPU's own clock, for one device. The profiler slows launches, so call it after all of `time`."""
        from jax._src.lib import mosaic_gpu

        cupti: Any = mosaic_gpu._mosaic_gpu_ext
        with contextlib.closing(case.rounds()) as rounds:
            next(rounds)
            jax.block_until_ready(self.runner.state)
            cupti._cupti_init()
            try:
                count = next(rounds) * len(self.runner.state.seats.position.addressable_shards)
                jax.block_until_ready(self.runner.state)
            finally:
                launches = cupti._cupti_get_timings(False)
        return summed_by_kernel(launches, count)


def summed_by_kernel(launches: list[tuple[str, float]], count: int) -> dict[str, Any]:
    """From each launch's name and milliseconds in `count` steps. Names that differ only in a number add up."""
    kinds = collections.defaultdict(list)
    for name, ms in launches:
        kinds[name.rstrip("_0123456789") or name].append(ms)
    kernels = [{"name": name, "launches": len(ms) / count, "ms": sum(ms) / count} for name, ms in kinds.items()]
    return {
        "kernel_ms": sum(ms for _, ms in launches) / count,
        "launches": len(launches) / count,
        "kernels": sorted(kernels, key=lambda kernel: kernel["ms"], reverse=True),
    }
