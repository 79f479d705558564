"""`msa plan`: will it fit, how much context is left, and which mesh and sizes suit a job?"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from msa_jax.bench.cards import CARDS, parse_card
from msa_jax.checks import checked_int
from msa_jax.cli.options import parse_draft, parse_mesh, parse_offload
from msa_jax.engine.host.buckets import Sizes, checked_sizes
from msa_jax.engine.host.memory_share import memory_share
from msa_jax.speculative.drafts import for_target

if TYPE_CHECKING:
    from msa_jax.bench.advice import Lengths, Node
    from msa_jax.engine.device.budget import Budget

_NODE_GPUS = 8


def plan(
    model: Annotated[str, typer.Argument(help="A folder, a Hub id or minimax-m3. Only its config is read.")] = (
        "minimax-m3"
    ),
    gpu: Annotated[str, Option(help=f"A device's memory in GiB, or one of {', '.join(CARDS)}.")] = "h100",
    mesh: Annotated[str | None, Option(help="The mesh's shape. [default: 1x1]", metavar="DATAxMODEL")] = None,
    prompt_len: Annotated[int | None, Option(help="Recommend settings for a job with this mean prompt.")] = None,
    output_len: Annotated[int | None, Option(help="The job's mean answer, in tokens.")] = None,
    requests: Annotated[int, Option(help="How many the job has.")] = 100_000,
    gpus: Annotated[int | None, Option(help="For a job with no --mesh, compare those of so many. [default: 8]")] = None,
    weights: Annotated[
        str | None, Option(help="plain, mxfp8, or nvfp4 (with MXFP8 outside the experts). [default: as stored]")
    ] = None,
    dtype: Annotated[str, Option(help="bfloat16 or float32.")] = "bfloat16",
    index_dtype: Annotated[str, Option(help="float8_e4m3fn, bfloat16 or float32.")] = "float8_e4m3fn",
    kv_dtype: Annotated[str | None, Option(help="As --index-dtype. [default: --dtype]")] = None,
    activation_dtype: Annotated[str | None, Option(help="float8_e4m3fn, for the large quantized products.")] = None,
    max_len: Annotated[int | None, Option(help="The most tokens in a prompt and its answer. [default: 32768]")] = None,
    max_batch: Annotated[int | None, Option(help="Requests at once on each data rank. [default: 128]")] = None,
    chunk_size: Annotated[int | None, Option(help="Prompt tokens a step on each data rank. [default: 8192]")] = None,
    mem_fraction: Annotated[
        float | None, Option(help="JAX's share of the memory. [default: $XLA_CLIENT_MEM_FRACTION, or 0.92]")
    ] = None,
    offload: Annotated[str, Option(help="auto, or how many layers keep their experts in host memory.")] = "0",
    draft: Annotated[str | None, Option(help="ngram, mtp, dspark, or a draft's folder or Hub id.")] = None,
    draft_tokens: Annotated[int | None, Option(help="Tokens to draft a step.")] = None,
    vision: Annotated[bool, Option(help="Count the vision tower.")] = False,
    revision: Annotated[str | None, Option(help="A Hub id's branch, tag or commit. [default: main]")] = None,
    draft_revision: Annotated[str | None, Option(help="As --revision, for the draft's Hub id.")] = None,
) -> None:
    """Print each device's memory for weights, workspace and cache. It exits with 1 unless one request fits.

    Given a job's lengths, it first recommends a mesh, --max-batch and --chunk-size.
    """
    from msa_jax.bench.advice import Lengths, Node
    from msa_jax.engine.device.budget import budget, gib
    from msa_jax.engine.device.offloading import Asked, plan_offload
    from msa_jax.parallel.mesh import planned_mesh
    from msa_jax.weights.formats import MXFP8, NVFP4, Formats
    from msa_jax.weights.load import load_config, load_vision_config, stored_formats
    from msa_jax.weights.offload import checked_offload
    from msa_jax.weights.sources import pin

    choices = {"plain": Formats(), MXFP8: Formats(MXFP8, MXFP8), NVFP4: Formats(MXFP8, NVFP4)}
    if weights is not None and weights not in choices:
        raise ValueError(f"--weights is {weights!r}; it must be one of {', '.join(choices)}")
    if mem_fraction is None:
        mem_fraction = memory_share()
    if not 0 < mem_fraction <= 1:
        raise ValueError(f"--mem-fraction is {mem_fraction}; it must be above 0 and at most 1")
    is_job = prompt_len is not None or output_len is not None
    if gpus is not None and (mesh is not None or not is_job):
        raise ValueError("--gpus needs --prompt-len and --output-len, and does not go with --mesh")
    shape, card = parse_mesh(mesh or "1x1"), parse_card(gpu)
    available = math.floor(card.num_bytes * mem_fraction)
    source = pin(model, revision)
    config = load_config(source)
    sizes = checked_sizes(config, max_len, max_batch, chunk_size, cpu=False)
    format_of = stored_formats(source) if weights is None else choices[weights].of
    dtypes: dict[str, Any] = {"dtype": dtype, "index_dtype": index_dtype, "kv_dtype": kv_dtype}
    dtypes["activation_dtype"] = activation_dtype
    layers = checked_offload(parse_offload(offload), config)

    if is_job:
        if draft or layers or vision or dtype != "bfloat16":
            raise ValueError("a job's speed is modelled only in bfloat16, and with no --draft, --offload or --vision")
        job = Lengths(checked_int("--requests", requests, 1, 10**12), *_checked_lengths(prompt_len, output_len, sizes))
        count = checked_int("--gpus", _NODE_GPUS if gpus is None else gpus, 1, _NODE_GPUS)
        shapes = [shape] if mesh else [(data, count // data) for data in range(1, count + 1) if count % data == 0]
        node_on = functools.partial(Node.of, config, format_of, card, available=available, **dtypes)
        shape, sizes = _recommend(shapes, node_on, sizes, job, max_batch, chunk_size)
        if not card.is_timed:
            typer.echo("Nothing was timed on this card. Those speeds are for H100s with as much memory, on NVLink.")
        typer.echo()

    drafted = for_target(parse_draft(draft, draft_tokens, draft_revision), source)
    parts: dict[str, Any] = {"draft": drafted, "vision": load_vision_config(source) if vision else None}
    budget_for = functools.partial(budget, config, format_of, mesh=planned_mesh(*shape), **parts, **dtypes)
    planned = plan_offload(layers, sizes, Asked(max_batch, chunk_size), budget_for, available)
    typer.echo("Each device of a mesh with data={} and model={}:".format(*shape))
    _print_row("Available", available, f"{mem_fraction:.0%} of {gib(card.num_bytes)}")
    _print_memory(planned.needs, planned.sizes, available, shape[0])
    if planned.layers:
        typer.echo("\n".join(planned.describe(config, math.prod(shape), shape[0])))


def _checked_lengths(prompt_len: int | None, output_len: int | None, sizes: Sizes) -> tuple[int, int]:
    if prompt_len is None or output_len is None:
        raise ValueError("--prompt-len and --output-len go together")
    total = checked_int("--prompt-len", prompt_len, 1) + checked_int("--output-len", output_len, 1)
    if total > sizes.max_len:
        raise ValueError(f"--prompt-len and --output-len add up to {total}; --max-len is {sizes.max_len}, so raise it")
    return prompt_len, output_len


def _recommend(
    shapes: list[tuple[int, int]], node_on: Callable[..., "Node"], defaults: Sizes, job: "Lengths", *fixed: int | None
) -> tuple[tuple[int, int], Sizes]:
    """Prints each mesh's best sizes, and returns the fastest of those. If none fits, it returns the first mesh."""
    from msa_jax.bench.advice import advise
    from msa_jax.parallel.mesh import planned_mesh

    nodes, refusals = {}, []
    for shape in shapes:
        try:
            nodes[shape] = node_on(planned_mesh(*shape))
        except ValueError as error:  # The mesh does not divide the model.
            refusals.append(error)
    if not nodes:
        raise refusals[0]
    advised = {shape: advice for shape, node in nodes.items() if (advice := advise(node, defaults, job, *fixed))}
    if not advised:
        typer.echo(f"No mesh holds the model and a request of {defaults.max_len:,} tokens.")
        return next(iter(nodes)), defaults
    row = "  {:<6}{:>11}{:>12}{:>9}{:>10}{:>15}".format
    typer.echo(f"Estimated output tokens a second, for {job.prompt:,} tokens in and {job.output:,} out:")
    typer.echo(row("Mesh", "max_batch", "chunk_size", "Running", "Tokens/s", "With defaults"))
    for shape, (seconds, sizes, default_seconds) in advised.items():
        running, tokens = shape[0] * int(nodes[shape].room(sizes, job)), job.requests * job.output
        rates = (f"{tokens / each:,.0f}" if math.isfinite(each) else "-" for each in (seconds, default_seconds))
        typer.echo(row("{}x{}".format(*shape), sizes.max_batch, sizes.chunk_size, running, *rates))
    best = min(advised, key=lambda shape: advised[shape].seconds)
    sizes = advised[best].sizes
    typer.echo(f"Recommended: --mesh {best[0]}x{best[1]} --max-batch {sizes.max_batch} --chunk-size {sizes.chunk_size}")
    return best, sizes


def _print_memory(needs: "Budget", sizes: Sizes, available: int, data: int) -> None:
    pages = needs.pages(available)
    tokens = pages * sizes.page_size
    _print_row("Weights", needs.weights)
    _print_row("Workspace", needs.workspace, f"an estimate, for chunks of {sizes.chunk_size:,} tokens")
    _print_row("Cache", pages * needs.page, f"{pages:,} pages, at {needs.page // sizes.page_size:,} bytes a token")
    if not pages:
        if needs.offloaded < len(needs.footprint.experts):
            typer.echo("Try --offload auto, which keeps experts in host memory.")
        typer.echo("It does not fit. `msa score` needs room for only two layers, and gives log-probabilities.")
        raise typer.Exit(1)
    typer.echo(f"Context: {tokens:,} tokens" + (f" on each data rank, {data * tokens:,} in all." if data > 1 else "."))
    if pages < needs.request_pages:
        typer.echo(f"One request of {sizes.max_len:,} tokens does not fit: lower --max-len, or take more devices.")
        raise typer.Exit(1)


def _print_row(name: str, num_bytes: int, note: str = "") -> None:
    from msa_jax.engine.device.budget import gib

    typer.echo(f"  {name:<10}{gib(num_bytes):>12}  {note}".rstrip())
