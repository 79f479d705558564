"""Feeds a job's lines to an `LLM`, and writes each result as soon as it is complete."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from msa_jax.engine.host.params import SamplingParams
from msa_jax.engine.host.request import Request
from msa_jax.llm import LLM
from msa_jax.model import Transformer
from msa_jax.model.weights import axes_of
from msa_jax.parallel.mesh import MODEL, axis_size
from msa_jax.parallel.placement import placement
from msa_jax.serving.jobs import hosts, inputs
from msa_jax.serving.jobs.lines import OpenAILine, OwnLine
from msa_jax.serving.jobs.results import Stamp, Tally, tokenizer_digest
from msa_jax.serving.openai.objects import parse_object
from msa_jax.weights.parameters import variables
from pallas_kernels.products.quantized import Quantized

_BYTES_PER_TOKEN = 256
"""More than any token takes in JSON. It bounds the memory that one line can claim."""
_BYTES_FOR_IMAGES = 2**26
_STAMPED_COLUMNS = 512
"""Release 0.1 padded a device's share of a quantized weight's columns to a multiple of this, and stamps count those."""


@dataclasses.dataclass
class Tokens:
    """Of the lines that one run has finished. A prompt counts once, however many samples it has."""

    prompt: int = 0
    cached: int = 0
    """Those of the prompts' tokens that came from the prefix cache."""
    generated: int = 0

    def add(self, request: Request) -> None:
        if request.sample == 0:
            self.prompt += request.prompt_len
            self.cached += request.cached
        self.generated += len(request.tokens) - request.prompt_len


def run_job(
    llm: LLM,
    path: Path,
    digest: str,
    results: Tally,
    defaults: SamplingParams,
    on_step: Callable[[int], None],
    *,
    shard: range | None = None,
    openai_model: str | None = None,
) -> Tokens:
    """Run the lines of `path` that `results` lacks. `on_step` is told how many tokens have been generated.

    `shard` picks among the lines that are not blank. With `openai_model`, the name to answer by, they are OpenAI's.
    """
    stamp = Stamp(digest, _model_digest(llm), _settings_digest(llm, defaults, shard), tokenizer_digest(llm.tokenizer))
    hosts.check_same("an option, the model or its tokenizer", f"{stamp} {llm.engine.sizes} {llm.num_pages}")
    with hosts.all_or_none():
        results.begin(stamp)
    hosts.share_progress(results)
    takes_images = llm.model.vision is not None
    max_bytes = (_BYTES_FOR_IMAGES if takes_images else 2**20) + _BYTES_PER_TOKEN * llm.max_len
    pending: dict[Request, tuple[OwnLine | OpenAILine, list[Request]]] = {}

    def requests() -> Iterator[Request]:
        lines = inputs.surveyed_lines(path, digest)
        for number, data in lines if shard is None else itertools.islice(lines, shard.start, shard.stop):
            if number in results:
                continue
            line = OwnLine(number) if openai_model is None else OpenAILine(number, openai_model)
            samples, problem = [], None
            try:
                if len(data) > max_bytes:
                    raise ValueError(f"the line is longer than {max_bytes} bytes, far more than max_len tokens")
                samples = line.read(parse_object("the line", data), llm.frontend, defaults, path.parent)
            except ValueError as error:
                problem = str(error)
            if takes_images and b"image" in data:
                # Each process reads its own copy of a file, and they must all plan the same steps.
                keys = [part.key for sample in samples[:1] for part in sample.embedded]
                hosts.check_same(f"an image of line {number}", repr(keys))
            if problem is not None:
                results.write(line.failure(problem, 400))
            pending.update(dict.fromkeys(samples, (line, samples)))
            yield from samples

    tokens, generated = Tokens(), llm.engine.num_generated
    with contextlib.closing(llm.engine.run(requests())) as steps:
        for advanced in steps:
            for request in (request for request in advanced if request.finish_reason):
                tokens.add(request)
                line, samples = pending.pop(request)
                if any(sample in pending for sample in samples):
                    continue
                if cause := next((sample.error for sample in samples if sample.error), None):
                    results.write(line.failure(cause, 500))
                else:
                    results.write(line.result([llm.frontend.completion(sample) for sample in samples]))
            on_step(llm.engine.num_generated - generated)
    return tokens


def _model_digest(llm: LLM) -> str:
    """Follows the weights, not their path, so a job may resume on another machine. A draft changes no result."""
    kept = {name: weight for name, weight in variables(llm.model).items() if not name.startswith("mtp.")}
    weights = [total for weight in kept.values() for total in _checksums(weight, llm.model)]
    caches = [(str(cache.kv_dtype), str(cache.index_dtype)) for cache in llm.engine.runner.state.caches]
    return _digest([sorted(weights), caches, _changed_fields(llm.model.config)])


def _settings_digest(llm: LLM, defaults: SamplingParams, shard: range | None) -> str:
    bounds = [] if shard is None else [shard.start, shard.stop]
    return _digest([_changed_fields(defaults), llm.engine.sizes.max_len, *bounds])


def _changed_fields(settings: Any) -> dict[str, Any]:
    """Only those that differ from their defaults, so that a field added in a later release leaves a digest alone."""
    values = dataclasses.asdict(settings)
    return {f.name: values[f.name] for f in dataclasses.fields(settings) if values[f.name] != f.default}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _checksums(variable: nnx.Param, model: Transformer) -> list[int]:
    """Stored stamps take codes and scales as checkpoints have them, and each expert's rows in their own order."""
    weight, axes, order = variable.get_value(), axes_of(variable), None
    if model.mesh is not None and "experts" in axes:
        order = placement(axes, model.config, model.mesh).order
    arrays = jax.tree.leaves(weight.unpack() if isinstance(weight, Quantized) else weight)
    ranks = axis_size(model.mesh, MODEL)
    if ranks > 1 and isinstance(weight, Quantized) and axes in (("hidden", "heads"), ("hidden", "width")):
        arrays = [_with_padded_shares(array, weight.shape[1], ranks) if array.ndim == 2 else array for array in arrays]
    return [int(_checksum(array, order)) for array in arrays]


@jax.jit(static_argnums=(1, 2))
def _with_padded_shares(array: jax.Array, columns: int, ranks: int) -> jax.Array:
    """Codes or scales of a weight with so many `columns`. Each rank's share is padded by repeating it."""
    own = columns // ranks
    padded = np.arange(ranks)[:, None] * own + np.arange(own + -own % _STAMPED_COLUMNS) % own
    step = columns // array.shape[1]
    return array[:, padded.ravel()[::step] // step]


@jax.jit
def _checksum(array: jax.Array, order: jax.Array | None) -> jax.Array:
    """A sum of the bits, weighted by place. Being in integers, it is the same on every device.

    `order` holds the places along axis 1, if they are not the usual ones.
    """
    bits = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}")).astype(jnp.uint32)
    place = jnp.uint32(0)
    for axis, size in enumerate(array.shape):
        index = order if axis == 1 and order is not None else jnp.arange(size)
        place = place * size + jax.lax.broadcast_in_dim(index.astype(jnp.uint32), array.shape, (axis,))
    return (bits * (2 * place + 1)).sum(dtype=jnp.uint32)
