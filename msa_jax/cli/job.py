"""`msa generate --input`: sets up a batch job, and shows its progress."""

import contextlib
import dataclasses
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import typer

from msa_jax.engine.host.params import SamplingParams
from msa_jax.progress import logged_bar
from msa_jax.serving.jobs import files, inputs, stamps
from msa_jax.serving.jobs.results import Results, Tally

if TYPE_CHECKING:
    from msa_jax.llm import LLM
    from msa_jax.serving.jobs.run import Tokens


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


def run_file(job: Job, load: Callable[[], "LLM"]) -> None:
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

        llm, is_openai = load(), inputs.is_openai(job.input)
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
