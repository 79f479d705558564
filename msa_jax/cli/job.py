"""`msa generate --input`: sets up a batch job, and shows its progress."""

import contextlib
import dataclasses
import functools
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import typer

from msa_jax.cli.options import DTYPES
from msa_jax.engine.host.params import SamplingParams
from msa_jax.progress import logged_bar
from msa_jax.serving.jobs import files, inputs, stamps
from msa_jax.serving.jobs.lengths import mean_lengths
from msa_jax.serving.jobs.results import Results, Tally

if TYPE_CHECKING:
    from msa_jax.llm import LLM
    from msa_jax.serving.jobs.run import Tokens

_LEAST_SECONDS_SAVED = 60
"""Other sizes than the defaults may need their programs compiled."""


class Part(NamedTuple):
    number: int = 0
    total: int = 1


def parse_part(option: str, text: str | None) -> Part:
    if text is None:
        return Part()
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not found or int(found[1]) >= int(found[2]):
        raise ValueError(f"{option} is {text!r:.40}; it must be I/N, with I from 0 to N - 1, such as 0/4")
    return Part(int(found[1]), int(found[2]))


@dataclasses.dataclass(frozen=True)
class Job:
    model: str
    input: Path
    output: Path
    settings: dict[str, Any]
    """The sampling options that the user gave."""
    shard: Part
    writes: bool
    """Of several processes, only the first does."""


def run_file(job: Job, load: functools.partial["LLM"]) -> None:
    """`load` holds the arguments of `LLM` that the user gave."""
    from msa_jax.serving.jobs import hosts

    with contextlib.ExitStack() as stack:
        with hosts.all_or_none():
            if job.input.exists() and job.output.exists() and job.output.samefile(job.input):
                raise ValueError(f"--output {job.output} is the input file")
            total, digest = inputs.survey(job.input)
            results = stack.enter_context(contextlib.closing(Results(job.output, digest))) if job.writes else Tally()
            if job.writes and not stamps.is_earlier(results.stamp):
                files.check_nulls(job.input)
        hosts.check_same("--input", digest)
        lines = range(total * job.shard.number // job.shard.total, total * (job.shard.number + 1) // job.shard.total)
        if results.num_done:
            say(f"Resuming: {results.num_done} of {len(lines)} lines are done.")

        from msa_jax.serving.jobs.run import run_job

        is_openai = inputs.is_openai(job.input)
        llm = load(**advised_sizes(job, lines, is_openai, load.keywords))
        defaults = dataclasses.replace(llm.frontend.default_params() if is_openai else SamplingParams(), **job.settings)
        options: dict[str, Any] = {
            "shard": lines if job.shard.total > 1 else None,
            "openai_model": job.model if is_openai else None,
        }
        started = time.monotonic()
        with _progress(results, len(lines), shown=job.writes) as on_step:
            tokens = run_job(llm, job.input, digest, results, defaults, on_step, **options)
    if job.writes:
        if not lines:  # Whoever gathers the shards' outputs expects one from each.
            job.output.touch()
        say(_summary(tokens, time.monotonic() - started))
    if results.num_failed:
        say(f'{results.num_failed} of {len(lines)} lines failed: see the records with an "error" in {job.output}')
        raise typer.Exit(1)


def advised_sizes(job: Job, lines: range, is_openai: bool, given: dict[str, Any]) -> dict[str, Any]:
    """What `msa plan` recommends for the job's lengths, where its cost model applies and the gain is worth having."""
    from msa_jax.bench.advice import Lengths, Node, advise
    from msa_jax.bench.cards import TIMED
    from msa_jax.engine.device.memory import free_bytes
    from msa_jax.engine.host.buckets import checked_sizes
    from msa_jax.parallel.mesh import default_device, planned_mesh
    from msa_jax.weights.load import load_config, stored_formats
    from msa_jax.weights.sources import pin

    card = TIMED.get(default_device().device_kind)
    is_modelled = given["backend"] in ("auto", "mosaic") and given["dtype"] == "bfloat16"
    if card is None or not is_modelled or any(given[name] for name in ("draft", "offload", "vision", "num_pages")):
        return {}
    source, mesh = pin(job.model, given["revision"]), given["mesh"]
    config, fixed = load_config(source), (given["max_batch"], given["chunk_size"])
    defaults = checked_sizes(config, given["max_len"], *fixed, cpu=False, decode_steps=given["decode_steps"])
    max_tokens = job.settings.get("max_tokens", None if is_openai else SamplingParams().max_tokens)
    if not (means := mean_lengths(job.input, lines, max_tokens, defaults.max_len)):
        return {}
    dtypes = {name: given[name] for name in DTYPES}
    available = free_bytes(default_device(), mesh)
    node = Node.of(config, stored_formats(source), card, mesh or planned_mesh(1, 1), available, **dtypes)
    # The lines that are done count too, so that a resumed job finds its programs compiled.
    advice = advise(node, defaults, Lengths(len(lines) * job.settings.get("n", 1), *means), *fixed)
    if advice is None or advice.default_seconds - advice.seconds < _LEAST_SECONDS_SAVED:
        return {}
    sizes = {"max_batch": advice.sizes.max_batch, "chunk_size": advice.sizes.chunk_size}
    if job.writes:
        flags = "--max-batch {max_batch} --chunk-size {chunk_size}".format(**sizes)
        say(f"Using {flags}, for prompts of about {means[0]:,.0f} tokens and answers of up to {means[1]:,.0f}.")
    return sizes


@contextlib.contextmanager
def _progress(results: Tally, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Gives the function that takes the number of tokens generated so far."""
    with logged_bar(shown=shown, total=total, initial=results.num_done, unit=" lines") as bar:
        started = time.monotonic()

        def on_step(tokens: int) -> None:
            bar.set_postfix_str(f"{tokens / (time.monotonic() - started):,.0f} tokens/s", refresh=False)
            bar.update(results.num_done - bar.n)

        yield on_step
        bar.update(results.num_done - bar.n)


def _summary(tokens: "Tokens", seconds: float) -> str:
    prompt, cached, generated = (f"{count:,} ({count / seconds:,.0f}/s)" for count in dataclasses.astuple(tokens))
    return f"Tokens in {seconds:,.1f} s, compilation included: prompt {prompt}, cached {cached}, generated {generated}"


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
