"""Feeds a job's lines to an `LLM`, and writes each result as soon as it is complete."""

import contextlib
import dataclasses
import itertools
import json
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from msa_jax.engine.host.params import SamplingParams
from msa_jax.engine.host.request import Request
from msa_jax.llm import LLM
from msa_jax.serving.jobs import earlier, hosts, inputs, stamps
from msa_jax.serving.jobs.digests import model_digest, settings_digest, tokenizer_digest
from msa_jax.serving.jobs.images import ImageFiles
from msa_jax.serving.jobs.lines import OpenAILine, OwnLine
from msa_jax.serving.jobs.results import Tally
from msa_jax.serving.openai.objects import parse_object

_BYTES_PER_TOKEN = 256
"""More than any token takes in JSON. It bounds the memory that one line can claim."""
_BYTES_FOR_IMAGES = 2**26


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

    def own_lines() -> Iterator[tuple[int, tuple[int, bytes]]]:
        lines = enumerate(inputs.surveyed_lines(path, digest))
        return lines if shard is None else itertools.islice(lines, shard.start, shard.stop)

    takes_images, is_openai = llm.model.vision is not None, openai_model is not None
    with hosts.all_or_none():
        images = ImageFiles((data for _, (_, data) in own_lines()) if takes_images else (), path.parent)
    hosts.share_progress(results)
    if is_earlier := stamps.is_earlier(results.stamp):
        defaults = earlier.defaults(defaults, is_openai)
        digests = earlier.digests(llm, defaults, shard, results.stamp)
    else:
        digests = {"model": model_digest(llm), "settings": settings_digest(llm, defaults, shard)}
    digests |= {"input": digest, "tokenizer": tokenizer_digest(llm.tokenizer), "images": images.digest}
    salt = _begin(llm, results, digests, is_openai)

    max_bytes = (_BYTES_FOR_IMAGES if takes_images else 2**20) + _BYTES_PER_TOKEN * llm.max_len
    pending: dict[Request, tuple[OwnLine | OpenAILine, list[Request]]] = {}

    def new_line(number: int) -> OwnLine | OpenAILine:
        if openai_model is not None:
            return OpenAILine(number, openai_model)
        return earlier.EarlierLine(number, llm) if is_earlier else OwnLine(number)

    def requests() -> Iterator[Request]:
        for index, (number, data) in own_lines():
            if number in results:
                continue
            line, samples, problem = new_line(number), [], None
            try:
                if len(data) > max_bytes:
                    raise ValueError(f"the line is longer than {max_bytes} bytes, far more than max_len tokens")
                fields = parse_object("the line", data)
                llm.frontend.reseed(_entropy(salt, index, fields))
                samples = line.read(fields, llm.frontend, defaults, path.parent)
            except ValueError as error:
                problem = error
            if takes_images and b"image" in data:
                with hosts.all_or_none():
                    images.check_unchanged(data)
                # Each process decodes its own copy of a file, and they must all plan the same steps.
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
                completions = [llm.frontend.completion(sample) for sample in samples]
                cause = next((completion.error for completion in completions if completion.error), None)
                results.write(line.result(completions) if cause is None else line.failure(cause, 500))
            on_step(llm.engine.num_generated - generated)
    return tokens


def _begin(llm: LLM, results: Tally, digests: dict[str, str], is_openai: bool) -> str:
    """Stamps a new job, or checks one that is resumed, and returns its salt.

    A new job in OpenAI's format draws a salt, since each run of such a batch has samples of its own.
    """
    hosts.check_same("an option, an image, the model or its tokenizer", f"{digests} {llm.engine.sizes} {llm.num_pages}")
    with hosts.all_or_none():
        results.begin(digests, salt=hosts.from_first(secrets.token_hex(5).encode()).decode() if is_openai else "0")
    return stamps.parts_of(results.stamp).get("salt", "")


def _entropy(salt: str, index: int, fields: dict[str, Any]) -> str:
    """What a line's fresh seeds follow from. It is the same whenever, and in whichever shard, the line runs.

    `index` counts the lines that are not blank.
    """
    try:
        return json.dumps([salt, index, fields], sort_keys=True)
    except RecursionError:  # Such a line is refused when it is read.
        return ""
