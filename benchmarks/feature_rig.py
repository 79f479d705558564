"""What `benchmarks.features` runs on: random weights behind real engines, a stopwatch, a batch job and a server."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import json
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from flax import nnx

from benchmarks.made_up_language import made_up_text, made_up_tokenizer
from msa_jax import LLM, DSparkDraft, ModelConfig, MTPDraft, NGramDraft, SamplingParams
from msa_jax.bench.random_draft import RandomDrafter
from msa_jax.bench.random_model import fill_randomly, random_model
from msa_jax.bench.share import Share
from msa_jax.bench.whole_head import WholeBatchHead
from msa_jax.config.vision import VisionConfig
from msa_jax.engine.host.plan import Needs, Plan
from msa_jax.parallel.collectives import Collectives
from msa_jax.serving.jobs import inputs
from msa_jax.serving.jobs.results import Results
from msa_jax.serving.jobs.run import run_job
from msa_jax.speculative.eagle.drafter import Eagle3Config, Eagle3Drafter
from msa_jax.weights import load_config
from msa_jax.weights.formats import MXFP8, NVFP4, Formats

DRAFTS = ("ngram", "mtp", "eagle3", "dspark")


class Rig:
    """One device's share of M3 on 1×8 with NVFP4 experts, or all of tiny-m3."""

    def __init__(self, source: str, layers: int | None, *, mtp: bool, vision: bool) -> None:
        config, self.source, self.is_toy = load_config(source), source, source == "tiny-m3"
        config = config if layers is None else config.first_layers(layers)
        config = dataclasses.replace(config, num_mtp_modules=int(mtp), eos_token_ids=(), max_positions=2**20)
        tower = VisionConfig(num_layers=1 if self.is_toy else 32) if vision else None
        if self.is_toy:
            config, formats, collectives = dataclasses.replace(config, vocab_size=2**14), Formats(), Collectives()
        else:
            formats, collectives = Formats(MXFP8, NVFP4), Share(data=1, model=8)
        self.model, self.sizes = random_model(
            config, formats.of, collectives, "bfloat16", "float8_e4m3fn", int(mtp), tower
        )
        self.model.output_head.__class__ = WholeBatchHead
        self.tokenizer = made_up_tokenizer(config.vocab_size)
        self._rng = random.Random(0)

    def llm(self, counts: Sequence[int], *, draft: str | None = None, **options: Any) -> LLM:
        """An engine that keeps to the buckets for these counts of requests, and to its largest for prompts."""
        options = {"max_batch": max(counts), "kv_dtype": "float8_e4m3fn", "prefix_caching": False} | options
        llm = LLM(self.model, tokenizer=self.tokenizer, draft=draft and self._draft(draft), **options)
        llm.engine.compiles_ahead = False  # It would start on the other buckets while these are timed.
        *ladder, for_prompts = llm.engine.scheduler.buckets
        decoding = {next(bucket for bucket in ladder if bucket.num_requests >= count) for count in counts}
        llm.engine.scheduler.buckets = [*sorted(decoding), for_prompts]
        return llm

    def texts(self, count: int, num_tokens: int) -> list[str]:
        return [made_up_text(self.tokenizer, num_tokens, self._rng) for _ in range(count)]

    def _draft(self, kind: str) -> Any:
        if kind == "dspark":
            return RandomDrafter(DSparkDraft(self.source), self.model)
        return self._eagle() if kind == "eagle3" else {"ngram": NGramDraft(min_match=1), "mtp": MTPDraft()}[kind]

    def _eagle(self) -> Eagle3Drafter:
        """Of the published sizes: one dense layer and a head, which every device holds whole."""
        target, dtype = self.model.config, self.model.dtype
        sizes = {name: getattr(target, name) for name in ("vocab_size", "hidden_size", "num_heads", "num_kv_heads")}
        keys = {"model_type": "llama", "num_hidden_layers": 1, "intermediate_size": 3 * target.hidden_size}
        keys |= {"num_attention_heads": sizes.pop("num_heads"), "num_key_value_heads": sizes.pop("num_kv_heads")}
        layer = ModelConfig.from_hugging_face(keys | sizes | {"head_dim": target.head_dim})
        layer, depth = dataclasses.replace(layer, block_size=target.block_size), target.num_layers
        taps = 2, depth // 2, max(depth - 3, 0)
        config = Eagle3Config(layer, taps, target.hidden_size, target.vocab_size, True, True, own_embedding=False)
        drafter = nnx.eval_shape(lambda: Eagle3Drafter(config, 3, dtype=dtype, rngs=nnx.Rngs(0)))
        fill_randomly(drafter, layer, Formats().of, Collectives(), dtype)
        drafter.target_ids.set_value(jax.numpy.arange(target.vocab_size))
        return drafter


def compile_for(llm: LLM, *, decoding: bool = True, single_steps: bool = True, **needs: bool) -> None:
    """Side by side, which is far quicker than at first use. Nothing here is greedy."""
    buckets = {bucket for bucket in llm.engine.scheduler.buckets if decoding or bucket.chunk}
    buckets |= {bucket._replace(steps=1) for bucket in buckets if single_steps}
    rules = llm.frontend.warmup() if needs.get("rules") else None
    llm.engine.runner.warm(sorted(buckets), Needs(**needs), rules)


class Times(NamedTuple):
    whole_ms: float
    step_ms: float | None
    """Of a step in which all requests decode, if there are such."""
    host_ms: float | None
    """The processor time that the engine's thread takes for such a step."""


def timed(llm: LLM, run: Callable[[], Any]) -> Times:
    """A `run` that returns a float has timed itself, in seconds."""
    scheduler, calls = llm.engine.scheduler, list[tuple[int, int, float, float]]()
    busy_so_far = [0.0]

    def plan(real: Any = scheduler.plan) -> Any:
        busy_so_far[0] = time.thread_time()  # Under a grammar, `update` runs on another thread.
        return real()

    def update(plan: Plan, results: Any, real: Any = scheduler.update) -> Any:
        decoding = 0 if plan.bucket.chunk else sum(int(own.num_tokens[:, -1].astype(bool).sum()) for own in results)
        calls.append((decoding, plan.bucket.steps, time.perf_counter(), busy_so_far[0]))
        return real(plan, results)

    gc.freeze()  # A full collection takes as long as dozens of steps, and would hit one case by chance.
    with mock.patch.multiple(scheduler, plan=plan, update=update):
        start = time.perf_counter()
        own = run()
        whole = own if isinstance(own, float) else time.perf_counter() - start
    full = max(call[0] for call in calls)
    pairs = [(before, call) for before, call in itertools.pairwise(calls) if before[0] == call[0] == full > 0]
    steps = sum(call[1] for _, call in pairs)
    wall, busy = (1e3 * sum(call[i] - before[i] for before, call in pairs) / steps if steps else None for i in (2, 3))
    return Times(1e3 * whole, wall, busy)


def job(llm: LLM, lines: list[dict[str, Any]], defaults: SamplingParams) -> None:
    """From a file to a file, but without the digests of the weights and the tokenizer, which a job takes only once."""
    digests = dict.fromkeys(("model_digest", "tokenizer_digest"), lambda _: "0" * 64)
    with tempfile.TemporaryDirectory() as folder, mock.patch.multiple("msa_jax.serving.jobs.run", **digests):
        (path := Path(folder) / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        _, digest = inputs.survey(path)
        with contextlib.closing(Results(path.with_name("out.jsonl"), digest)) as results:
            run_job(llm, path, digest, results, defaults, lambda _: None)
        assert results.num_done == len(lines) and not results.num_failed


@contextlib.contextmanager
def _serving(llm: LLM) -> Iterator[int]:
    import uvicorn

    from msa_jax.serving.server.app import Settings, make_app

    server = uvicorn.Server(uvicorn.Config(make_app(llm, Settings("m", None, 2**24, 1024)), log_level="warning"))
    interval = sys.getswitchinterval()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sys.setswitchinterval(0.0002)  # As `msa serve` does.
        (thread := threading.Thread(target=functools.partial(server.run, [listener]))).start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
            sys.setswitchinterval(interval)


def serve(llm: LLM, path: str, bodies: list[dict[str, Any]], clients: int) -> float:
    """Seconds until `clients` have had all their answers."""
    with _serving(llm) as port:
        order = {"port": port, "path": path, "bodies": [body | {"model": "m"} for body in bodies], "clients": clients}
        command = [sys.executable, "-P", str(Path(__file__).with_name("http_clients.py"))]
        return float(subprocess.check_output(command, input=json.dumps(order), text=True))
