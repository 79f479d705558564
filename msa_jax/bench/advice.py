"""Which `max_batch` and `chunk_size` make a job fastest, by the cost of its steps and the room for its requests."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from msa_jax.bench.cards import Card
from msa_jax.bench.costs import ITEMSIZE, Costs, Work
from msa_jax.config import ModelConfig
from msa_jax.engine.device.budget import Budget, budget
from msa_jax.engine.device.memory import workspace_bytes
from msa_jax.engine.host.buckets import Sizes, checked_sizes
from msa_jax.engine.host.pacing import IDLE_A_RUNG, rungs
from msa_jax.parallel.mesh import DATA, MODEL, Mesh, planned_mesh
from msa_jax.weights.folding import is_fp8
from msa_jax.weights.formats import FormatOf

_BATCHES = (32, 48, 64, 96, 128, 192, 256, 384, 512)
_ROWS = (384, 512, 640, 768, 1024, 1280, 1536, 2048, 3072, 4096)
"""Of the largest step. They are whole tiles."""
_DOUBT = 8
"""Answers may end this many times sooner than `max_tokens`, and shared prefixes may shorten prompts as much."""
_MARGIN = 0.03
"""Estimates that are this close count as equal."""


class Lengths(NamedTuple):
    """A job: so many requests, and their mean lengths in tokens."""

    requests: float
    prompt: float
    output: float


@dataclasses.dataclass(frozen=True)
class Node:
    """A model on a mesh of cards."""

    costs: Costs
    needs: Budget
    available: int
    """Bytes on each device."""

    @classmethod
    def of(
        cls, config: ModelConfig, format_of: FormatOf, card: Card, mesh: Mesh, available: int, **dtypes: Any
    ) -> "Node":
        """`dtypes` are those of `LLM`."""
        needs = budget(config, format_of, checked_sizes(config, None, None, None, cpu=False), mesh, **dtypes)
        shape, kv_dtype = (mesh.shape[DATA], mesh.shape[MODEL]), dtypes["kv_dtype"] or dtypes["dtype"]
        in_fp8 = is_fp8(dtypes.get("activation_dtype"))
        return cls(Costs.of(config, format_of, card, shape, kv_dtype, dtypes["index_dtype"], in_fp8), needs, available)

    def pages(self, sizes: Sizes) -> int:
        """Longer chunks take more workspace, and so leave fewer."""
        workspace = workspace_bytes(self.costs.config, sizes, ITEMSIZE, planned_mesh(self.costs.data, self.costs.model))
        return self.needs._replace(workspace=workspace).pages(self.available)

    def room(self, sizes: Sizes, job: Lengths) -> float:
        """The requests that a rank runs at once. Each is half-way through its answer, with a page to spare."""
        fitting = self.pages(sizes) / ((job.prompt + job.output / 2) / sizes.page_size + 1.5)
        return max(min(fitting, sizes.max_batch, math.ceil(job.requests / self.costs.data)), 1)

    def seconds(self, sizes: Sizes, job: Lengths) -> float:
        """An estimate in three parts: reading the first prompts, running full, and finishing the last answers."""
        room, steps = self.room(sizes, job), _Steps(self.costs, sizes, job)
        tokens = min(room * job.prompt, sizes.chunk_size)
        first = room * job.prompt / tokens * steps.mixed(min(room / 2, tokens * job.output / job.prompt), tokens)
        decoders, each = steps.steady(room)
        later = max(job.requests / self.costs.data - room, 0)
        return first + later * job.output / decoders * each + (job.output - 1) * steps.decoding(room)


class _Steps:
    """The seconds that a job's steps take."""

    def __init__(self, costs: Costs, sizes: Sizes, job: Lengths) -> None:
        self.costs, self.job, self.ladder = costs, job, sizes.buckets()
        self.sizes = dataclasses.replace(sizes, selecting_ranks=costs.model)
        self.context = job.prompt + job.output / 2

    def decoding(self, decoders: float) -> float:
        bucket = next(bucket for bucket in self.ladder if bucket.num_requests >= decoders)
        bucket = self.sizes.variant(bucket, False, [[int(self.context)] * math.ceil(decoders)])
        return self.costs.step(bucket, Work(decoders, self.context))

    def mixed(self, decoders: float, tokens: float) -> float:
        buckets = [bucket for bucket in self.ladder if bucket.chunk]
        bucket = next((bucket for bucket in buckets if bucket.num_rows >= int(decoders) + tokens), buckets[-1])
        return self.costs.step(bucket, Work(decoders, self.context, tokens, self.job.prompt / 2))

    def steady(self, room: float) -> tuple[float, float]:
        """The requests that decode while prompts are read as fast as answers end, and the mean step."""
        ratio, below = self.job.prompt / self.job.output, 0.0
        paces = list(self._paces(room))
        for index, (most_decoders, chunk) in enumerate(paces):
            tokens = min(max(most_decoders * ratio, below), chunk)
            if tokens < chunk or index == len(paces) - 1:
                break
            below = chunk
        # Steps with `chunk` prompt tokens take turns with those of the rung below.
        decoders, share = tokens / ratio, (tokens - below) / max(chunk - below, 1)
        smaller = self.mixed(decoders, below) if below else self.decoding(decoders)
        return decoders, smaller + share * (self.mixed(decoders, chunk) - smaller)

    def _paces(self, room: float) -> Iterator[tuple[float, float]]:
        """Each chunk that the scheduler reads prompts in, after the most requests that decode while it does."""
        sizes, prompt = self.sizes, self.job.prompt
        if self.costs.data == 1:
            # A lone rank reads a prompt as soon as it has room, or short ones once it has an eighth of its seats.
            together = max(sizes.max_batch // 8, 1) if room == sizes.max_batch and prompt < sizes.chunk_size else 1
            yield room - together / 2, min(together * prompt, sizes.chunk_size)
            return
        for index, bucket in enumerate(rungs(self.ladder)):
            decoders = room * (1 - IDLE_A_RUNG * max(index, 0.5))
            yield decoders, sizes.prompt_room(bucket, math.ceil(decoders))


class Advice(NamedTuple):
    seconds: float
    sizes: Sizes
    default_seconds: float
    """It is infinite if the default sizes leave no room for a request of `max_len`."""


def advise(node: Node, defaults: Sizes, job: Lengths, max_batch: int | None, chunk_size: int | None) -> Advice | None:
    """The fastest sizes that hold a request of `max_len`, if any do. A `max_batch` or `chunk_size` that is given stays.

    A job's true lengths are not known before it runs. So sizes are passed over if, with shorter prompts or shorter
    answers, they would be slower than the `defaults`.
    """
    candidates = [defaults, *_candidates(defaults, max_batch, chunk_size)]
    seconds = {sizes: node.seconds(sizes, job) for sizes in candidates if node.pages(sizes) >= sizes.table_width}
    ranked = sorted(seconds, key=seconds.__getitem__)
    if defaults not in seconds:
        return Advice(seconds[ranked[0]], ranked[0], math.inf) if ranked else None
    doubts = job._replace(prompt=max(job.prompt / _DOUBT, 1)), job._replace(output=max(job.output / _DOUBT, 1))
    limits = {doubt: (1 + _MARGIN) * node.seconds(defaults, doubt) for doubt in doubts}

    def is_better(sizes: Sizes) -> bool:
        is_faster = (1 + _MARGIN) * seconds[sizes] < seconds[defaults]
        return is_faster and all(node.seconds(sizes, doubt) <= limit for doubt, limit in limits.items())

    best = next(filter(is_better, ranked), defaults)
    return Advice(seconds[best], best, seconds[defaults])


def _candidates(defaults: Sizes, max_batch: int | None, chunk_size: int | None) -> Iterator[Sizes]:
    for batch in [max_batch] if max_batch else _BATCHES:
        chunks = [defaults.chunk_size, *(rows - batch + 1 for rows in _ROWS if rows > batch)]
        for chunk in [chunk_size] if chunk_size else chunks:
            yield dataclasses.replace(defaults, max_batch=batch, chunk_size=chunk)
