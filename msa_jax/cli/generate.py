"""`msa generate`: continue prompts from the command line, or run a file of them."""

import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import msa_jax
from msa_jax.cli.plan import parse_mesh
from msa_jax.engine.request import SamplingParams
from msa_jax.speculative.drafts import Draft, Eagle3Draft, MTPDraft, NGramDraft

if TYPE_CHECKING:
    from msa_jax.llm import LLM


def generate(
    model: Annotated[str, typer.Argument(help="A folder, a Hub id or tiny-m3.")] = "tiny-m3",
    prompt: Annotated[list[str] | None, Option("--prompt", "-p", help="Text to continue. May be repeated.")] = None,
    chat: Annotated[bool, Option("--chat", help="Send each --prompt as a user's chat message.")] = False,
    input_path: Annotated[Path | None, Option("--input", help="A JSON Lines file of prompts.")] = None,
    output_path: Annotated[Path | None, Option("--output", help="Its results. Run again to resume.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON record for each --prompt.")] = False,
    max_tokens: Annotated[int, Option(help="The most tokens to generate for a prompt.")] = 64,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, Option(help="Sample from this many likeliest tokens; 0 for all.")] = 0,
    top_p: Annotated[float, Option(help="Sample from the likeliest tokens that hold this share.")] = 1.0,
    seed: Annotated[int, Option(help="The same seed gives the same samples.")] = 0,
    stop: Annotated[list[str] | None, Option(help="End at this string. May be repeated.")] = None,
    n: Annotated[int, Option("--n", "-n", help="Samples for each prompt.")] = 1,
    logprobs: Annotated[int | None, Option(help="Record log-probabilities, with this many top tokens.")] = None,
    draft: Annotated[str | None, Option(help="ngram, mtp, or an EAGLE3 draft's folder or Hub id.")] = None,
    draft_tokens: Annotated[int | None, Option(help="Tokens to draft a step.")] = None,
    dtype: Annotated[str, Option(help="bfloat16 or float32.")] = "bfloat16",
    index_dtype: Annotated[str, Option(help="float8_e4m3fn, bfloat16 or float32.")] = "float8_e4m3fn",
    kv_dtype: Annotated[str | None, Option(help="As --index-dtype. [default: --dtype]")] = None,
    backend: Annotated[str, Option(help="auto, reference, mosaic, triton or interpret.")] = "auto",
    mesh: Annotated[str | None, Option(help="Spread the model over devices.", metavar="DATAxMODEL")] = None,
    max_len: Annotated[int | None, Option(help="The most tokens in a prompt and its answer. [default: 32768]")] = None,
    num_pages: Annotated[int | None, Option(help="The cache's size. [default: from free memory]")] = None,
    max_batch: Annotated[int | None, Option(help="Requests at once. [default: 128; CPU 16]")] = None,
    chunk_size: Annotated[int | None, Option(help="Prompt tokens a step. [default: 8192; CPU 1024]")] = None,
    prefix_caching: Annotated[bool, Option(help="Share the pages of prompts that begin alike.")] = True,
) -> None:
    """Continue prompts, or run a file of them as a job that can be resumed. With neither, tiny-m3 recalls a fact."""
    if (input_path is None) != (output_path is None):
        raise ValueError("--input and --output go together")
    if input_path is not None and (prompt or chat or as_json):
        raise ValueError("--prompt, --chat and --json do not go with --input, whose lines hold the prompts")
    if input_path is None and not prompt and model != "tiny-m3":
        raise ValueError(f"there is no prompt for the model {model!r}; give --prompt TEXT, or --input and --output")
    if input_path is None and not prompt and (chat or as_json or n != 1 or logprobs is not None):
        raise ValueError("--chat, --json, --n and --logprobs need --prompt")
    params = SamplingParams(max_tokens, temperature, top_k, top_p, seed, stop=stop or (), n=n, logprobs=logprobs)
    options: dict[str, Any] = {
        "draft": _parse_draft(draft, draft_tokens),
        "dtype": dtype,
        "index_dtype": index_dtype,
        "kv_dtype": kv_dtype,
        "backend": backend,
        "mesh": None if mesh is None else msa_jax.make_mesh(*parse_mesh(mesh)),
        "max_len": max_len,
        "num_pages": num_pages,
        "max_batch": max_batch,
        "chunk_size": chunk_size,
        "prefix_caching": prefix_caching,
    }
    load = functools.partial(msa_jax.LLM, model, **options)
    if input_path is not None and output_path is not None:
        _run_file(load, input_path, output_path, params)
    elif prompt:
        prompts: list[Any] = [[{"role": "user", "content": text}] if chat else text for text in prompt]
        _run_prompts(load(), prompts, params, as_json or logprobs is not None)
    else:
        from msa_jax.cli.demo import PROMPT_TOKENS, run_demo

        # Sizes for just this one request make the step quicker to compile and to run.
        sizes: dict[str, Any] = {"max_len": PROMPT_TOKENS + max_tokens, "max_batch": 1}
        run_demo(load(**{name: size for name, size in sizes.items() if options[name] is None}), params)


def _parse_draft(name: str | None, num_tokens: int | None) -> Draft | None:
    length = {} if num_tokens is None else {"num_tokens": num_tokens}
    if name is None:
        if length:
            raise ValueError("--draft-tokens needs --draft")
        return None
    return (
        NGramDraft(**length)
        if name == "ngram"
        else MTPDraft(**length)
        if name == "mtp"
        else Eagle3Draft(name, **length)
    )


def _run_prompts(llm: "LLM", prompts: list[Any], params: SamplingParams, as_json: bool) -> None:
    from msa_jax.jobs.run import as_record

    started = time.perf_counter()
    if as_json or len(prompts) * params.n > 1:
        completions = llm.generate(prompts, params)
        for index in range(len(prompts)):
            samples = completions[index * params.n : (index + 1) * params.n]
            if as_json:
                print(json.dumps({"id": index + 1} | as_record(samples)))
            else:
                for sample in samples:
                    _say(f"--- prompt {index + 1}" + (f", sample {sample.sample_index + 1}" if params.n > 1 else ""))
                    print(_printable(sample.text), flush=True)
    else:
        completions = []
        for piece in llm.stream(prompts, params):
            completions.append(piece)
            print(_printable(piece.text), end="\n" if piece.finish_reason else "", flush=True)
    count = sum(len(completion.token_ids) for completion in completions)
    summary = f"{count} tokens in {time.perf_counter() - started:.1f} s, compilation included"
    if drafted := sum(c.drafted_tokens for c in completions if c.finish_reason):
        summary += f"; {sum(c.accepted_tokens for c in completions if c.finish_reason)} of {drafted} drafts accepted"
    _say(summary)


def _run_file(load: Callable[[], "LLM"], input_path: Path, output_path: Path, params: SamplingParams) -> None:
    from rich import progress
    from rich.console import Console

    from msa_jax.jobs.inputs import survey
    from msa_jax.jobs.results import Results

    total, digest = survey(input_path)
    if output_path.exists() and output_path.samefile(input_path):
        raise ValueError(f"--output {output_path} is the input file")
    with contextlib.closing(Results(output_path, digest)) as results:
        from msa_jax.jobs.run import run_job

        if results.num_done:
            _say(f"Resuming: {results.num_done} of {total} lines are done.")
        llm = load()
        columns = (
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("lines, {task.fields[speed]:,.0f} tokens/s,"),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
        )
        console = Console(stderr=True)
        with progress.Progress(*columns, console=console, speed_estimate_period=600, redirect_stdout=False) as bar:
            task = bar.add_task("", total=total, completed=results.num_done, speed=0)
            started = logged = time.monotonic()

            def on_step(tokens: int) -> None:
                nonlocal logged
                now = time.monotonic()
                bar.update(task, completed=results.num_done, speed=tokens / (now - started))
                # A log file cannot redraw a bar, so it gets a copy now and then.
                if not console.is_terminal and now - logged > 30:
                    console.print(bar.get_renderable())
                    logged = now

            run_job(llm, input_path, digest, results, params, on_step)
            bar.update(task, completed=results.num_done)
    if results.num_failed:
        _say(f'{results.num_failed} of {total} lines failed: see the records with "error" in {output_path}')
        raise typer.Exit(1)


def _printable(text: str) -> str:
    """A terminal would act on a model's control characters, so there they are shown as escapes."""
    if not sys.stdout.isatty():
        return text
    return text.translate({c: f"\\x{c:02x}" for c in [*range(32), *range(127, 160)] if chr(c) not in "\n\t"})


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
