"""`msa bench`: how fast would this model run?"""

import dataclasses
import functools
import json
import re
import sys
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from typer import Option

from msa_jax.checks import checked_choice, checked_float, checked_int
from msa_jax.cli.options import DTYPES, EngineOptions, parse_mesh, with_engine_options

if TYPE_CHECKING:
    from msa_jax.bench.cases import Bench
    from msa_jax.bench.link import Link

_SPARE_CALLS = 16
"""More than a timed request runs for."""


@with_engine_options
def bench(
    model: Annotated[str, typer.Argument(help="A folder, a Hub id or minimax-m3. Only its config is read.")],
    weights: Annotated[
        str | None, Option(help="plain, mxfp8, or nvfp4 (with MXFP8 outside the experts). [default: as stored]")
    ] = None,
    layers: Annotated[int | None, Option(help="Keep only this many layers, from the first on.")] = None,
    requests: Annotated[str, Option(help="Time decoding at these counts on each data rank; 0 for none.")] = "1,16,64",
    context: Annotated[int, Option(help="Tokens that each request has before it decodes.")] = 8192,
    sampling: Annotated[str, Option(help="greedy, top-p, or both with a comma.")] = "greedy",
    prefill: Annotated[int, Option(help="Time prompts of this many tokens; 0 for none.")] = 8192,
    clients: Annotated[int, Option(help="Run a closed loop of this many clients on each data rank.")] = 0,
    output_len: Annotated[int, Option(help="Tokens that a client asks for, after a prompt of --context.")] = 1024,
    seconds: Annotated[float, Option(help="The closed loop runs this long, and then until it is steady.")] = 20,
    host_memory: Annotated[
        float | None, Option(help="GiB to pin with --offload. Further layers share those bytes. [default: 3/4 of free]")
    ] = None,
    warmup: Annotated[bool, Option("--warmup", help="Compile every bucket, to time a start.")] = False,
    profile: Annotated[bool, Option("--profile", help="List the time by kernel. It needs an NVIDIA GPU.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    *,
    engine: EngineOptions,
) -> None:
    """Time the engine on random weights. With a mesh larger than the machine, time one device's share."""
    import jax

    from msa_jax.bench.cases import SAMPLERS
    from pallas_kernels.timing import NO_KERNEL_SEEN

    if not re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4})*", requests):
        raise ValueError(f"--requests is {requests!r}; it must be counts with commas between, such as 1,16,64")
    counts = [count for count in map(int, requests.split(",")) if count]
    samplers = [checked_choice("--sampling", name, SAMPLERS) for name in sampling.split(",")]
    checked_int("--context", context, 1)
    checked_int("--prefill", prefill, 0)
    checked_int("--clients", clients, 0)
    checked_int("--output-len", output_len, 1)
    checked_float("--seconds", seconds, 0, above=True)
    host_bytes = None if host_memory is None else checked_float("--host-memory", host_memory, 0, above=True) * 2**30
    if not (counts or prefill or clients or warmup):
        raise ValueError("there is nothing to time; give --requests, --prefill, --clients or --warmup")
    on_gpu = jax.default_backend() == "gpu"
    if profile and not on_gpu:
        raise ValueError(f"--profile needs an NVIDIA GPU, and JAX runs on the {jax.default_backend()}")
    most = max(*counts, clients, 1)
    if engine.max_batch is not None and engine.max_batch < most:
        raise ValueError(f"--max-batch is {engine.max_batch}; it must hold the {most} requests asked for")
    if not warmup:
        engine = dataclasses.replace(engine, max_batch=engine.max_batch or most)

    load = _Load(most, context + output_len * bool(clients), prefill)
    runs, link, report = _build(model, weights, layers, engine, load, host_bytes)
    cases = [runs.decode(count, context, sampler) for sampler in samplers for count in counts]
    cases += [runs.prefill(prefill)] if prefill else []
    buckets = runs.needed_buckets(cases)
    if warmup or clients:
        buckets += runs.all_buckets() if warmup else runs.loop_buckets(clients, context + output_len, samplers[0])
    _say(f"Compiling {len(set(buckets))} programs")
    report["compilation"] = runs.compile(buckets)
    report["cases"] = []
    for case in cases:
        report["cases"].append(runs.time(case))
        _say(f"{case.name}: {report['cases'][-1]['ms']:.2f} ms")
    if link is not None:
        floors = [link.step_floor(count * runs.runner.sizes.width) for _ in samplers for count in counts]
        for figures, floor in zip(report["cases"], [*floors, link.prompt_floor(prefill)], strict=False):
            figures["link_floor_ms"] = floor
    if clients:
        figures = runs.loads.closed_loop(clients, context, output_len, SAMPLERS[samplers[0]], seconds)
        report["closed_loop"] = {"clients": clients, "prompt_len": context, "output_len": output_len, **figures}
    for case, figures in zip(cases, report["cases"], strict=True) if on_gpu else ():
        if not (kernels := runs.profile(case)):
            _say(f"{NO_KERNEL_SEEN} The kernels' times are left out.")
            break
        figures |= {name: value for name, value in kernels.items() if profile or name != "kernels"}
    typer.echo(json.dumps(report) if as_json else "\n".join(_lines(report)))


class _Load(NamedTuple):
    """The largest that the cases ask for."""

    requests: int
    context: int
    prompt: int

    def grown(self, width: int, steps_a_call: int) -> int:
        """A request decodes while the others are seated, and then through the calls that are timed."""
        return self.context + width * (self.requests + _SPARE_CALLS * steps_a_call)


def _build(
    source: str, weights: str | None, layers: int | None, engine: EngineOptions, load: _Load, host_bytes: float | None
) -> tuple["Bench", "Link | None", dict[str, Any]]:
    import jax

    from msa_jax.bench.cases import Bench
    from msa_jax.bench.link import Link, sharing_layers
    from msa_jax.bench.random_draft import RandomDrafter
    from msa_jax.bench.random_model import numbered_tokenizer, random_model
    from msa_jax.bench.share import Share
    from msa_jax.engine.device.budget import budget
    from msa_jax.engine.device.compiling import use_compile_cache
    from msa_jax.engine.device.memory import free_bytes
    from msa_jax.engine.device.offloading import Asked, plan_offload
    from msa_jax.engine.host.buckets import checked_sizes
    from msa_jax.llm import LLM
    from msa_jax.parallel.collectives import Collectives
    from msa_jax.parallel.mesh import make_mesh, planned_mesh
    from msa_jax.speculative.drafts import MAX_DRAFT_TOKENS, DSparkDraft, MTPDraft, for_target
    from msa_jax.weights.folding import fold_weights
    from msa_jax.weights.formats import MXFP8, NVFP4, Formats
    from msa_jax.weights.load import load_config, load_vision_config, stored_formats
    from msa_jax.weights.offload import checked_offload
    from msa_jax.weights.sources import pin

    formats = {"plain": Formats(), MXFP8: Formats(MXFP8, MXFP8), NVFP4: Formats(MXFP8, NVFP4)}
    pinned, options = pin(source, engine.revision), dataclasses.replace(engine, mesh=None, revision=None).arguments()
    format_of = stored_formats(pinned) if weights is None else formats[checked_choice("--weights", weights, formats)].of
    options["draft"] = for_target(options["draft"], pinned)
    mtp_modules = int(isinstance(options["draft"], MTPDraft))
    config = load_config(pinned) if layers is None else load_config(pinned).first_layers(layers)
    config = dataclasses.replace(config, num_mtp_modules=mtp_modules)
    shape = parse_mesh(engine.mesh or "1x1")
    is_share = planned_mesh(*shape).size > jax.device_count()
    mesh = None if is_share or engine.mesh is None else make_mesh(*shape)
    collectives = Share(data=shape[0], model=shape[1]) if is_share else Collectives(mesh)

    cpu = jax.default_backend() == "cpu"
    sizes = checked_sizes(config, None, engine.max_batch, engine.chunk_size, cpu=cpu, decode_steps=engine.decode_steps)
    width = (options["draft"].num_tokens or MAX_DRAFT_TOKENS) + 1 if options["draft"] else 1
    needed = max(load.grown(width, sizes.buckets()[0].steps), load.prompt + 2 * width)
    options["max_len"] = engine.max_len or max(sizes.max_len, needed)
    if not needed <= options["max_len"] <= config.max_positions:
        limit = min(options["max_len"], config.max_positions)
        raise ValueError(f"the requests grow to {needed} tokens, above the limit of {limit}; ask for shorter ones")
    dtypes = {name: options[name] for name in DTYPES}
    tower = load_vision_config(pinned) if engine.vision else None
    parts = {"mesh": planned_mesh(*shape), "draft": options["draft"], "vision": tower}
    budget_for, available = (
        functools.partial(budget, config, format_of, **parts, **dtypes),
        free_bytes(jax.local_devices()[0]),
    )
    sizes = dataclasses.replace(sizes, max_len=options["max_len"])
    pages = max(load.requests * sizes.pages_for(load.grown(width, engine.decode_steps or 1)), sizes.table_width)
    asked = Asked(engine.max_batch, engine.chunk_size, engine.num_pages or pages, cpu)
    plan = plan_offload(checked_offload(options["offload"], config), sizes, asked, budget_for, available)
    plan.needs.check(available, engine.num_pages)
    sharing = sharing_layers(plan, 1 if mesh is None else len(mesh.local_devices), host_bytes)
    options |= {name: getattr(plan.sizes, name) for name in ("max_batch", "chunk_size", "decode_steps")}
    if plan.layers:
        options["num_pages"] = asked.num_pages

    _say("Making random weights")
    use_compile_cache()
    model, own = random_model(
        config,
        format_of,
        collectives,
        engine.dtype,
        engine.index_dtype,
        mtp_modules,
        tower,
        offload=plan.layers,
        sharing=sharing,
    )
    if engine.activation_dtype is not None:
        fold_weights(model)  # `LLM` would fold a copy, for which the card has no room.
    link = Link(model, plan) if plan.layers else None
    if cpu and engine.num_pages is None:
        options["num_pages"] = sizes.max_batch * (needed // sizes.page_size + 3) + 2 * sizes.pages_for(needed)
    if isinstance(options["draft"], DSparkDraft):
        options["draft"] = RandomDrafter(options["draft"], model)
    llm = LLM(model, tokenizer=numbered_tokenizer(config.vocab_size), **options)
    report = {
        "model": source,
        "layers": config.num_layers,
        "weights": weights or "as stored",
        "weight_bytes": sum(size.num_bytes for size in own.values()),
        "mesh": "{}x{}".format(*shape),
        "share": is_share,
        "draft": engine.draft,
        "device": jax.devices()[0].device_kind,
    }
    if link is not None:
        report["offload"] = {
            "layers": plan.layers,
            "sharing_layers": sharing,
            "host_bytes": plan.host_bytes,
            "link_bytes_per_s": link.bytes_per_s,
            "chunk_size": plan.sizes.chunk_size,
        }
    return Bench(llm, own), link, report


def _lines(report: dict[str, Any]) -> list[str]:
    lines = [
        "{model}, {layers} layers, mesh {mesh}, on {device}. Random weights ({weights}): ".format(**report)
        + f"{report['weight_bytes'] / 2**30:,.1f} GiB a device."
    ]
    if offload := report.get("offload"):
        lines.append(
            f"Of those, {offload['host_bytes'] / 2**30:,.1f} GiB are in host memory: the experts of "
            f"{offload['layers']} layers. The link carries {offload['link_bytes_per_s'] / 1e9:.1f} GB/s, and a chunk "
            f"has {offload['chunk_size']:,} tokens."
        )
        if sharing := offload["sharing_layers"]:
            lines.append(f"To spare the host's memory, {sharing} of those layers share their bytes with the others.")
    if report["share"]:
        lines.append(
            "Measured: one device's share, with no collectives. Modelled: the node, with published times for them."
        )
        lines.append("'All NCCL' is the node if XLA's own kernel for small sums were no faster than NCCL.")
    lines.append(
        "{programs} programs were ready in {seconds:.0f} s, the slowest in {slowest_seconds:.0f} s.".format(
            **report["compilation"]
        )
    )
    if report["cases"]:
        titles = {"ms": "share", "node_ms": "node", "node_nccl_ms": "all NCCL"} if report["share"] else {"ms": "ms"}
        titles |= {"kernel_ms": "in kernels", "floor_ms": "floor", "host_ms": "host busy"}
        titles |= {"link_floor_ms": "link floor"} if offload else {}
        titles |= {"launches": "launches", "collectives": "collectives", "collective_bytes": "their bytes"}
        lines += ["", f"{'ms a step or prompt':<20}" + "".join(f"{title:>12}" for title in titles.values())]
        for case in report["cases"]:
            cells = (_number(case.get(key), 2 if key.endswith("ms") else 0) for key in titles)
            lines.append(f"{case['name']:<20}" + "".join(f"{cell:>12}" for cell in cells))
    if loop := report.get("closed_loop"):
        loop = {name: _number(value, 1 if isinstance(value, float) else 0) for name, value in loop.items()}
        lines += [
            "",
            "{clients} clients, {prompt_len} tokens in and {output_len} out: {tokens_per_s} tokens/s".format(**loop),
            "  to the first token: {first_token_ms} ms; 99% within {first_token_p99_ms}".format(**loop),
            "  between tokens: {between_tokens_ms} ms; 99% of pauses within {pause_p99_ms}".format(**loop),
            "  the host is busy for {host_busy_percent}% of the time".format(**loop),
        ]
        if report["share"]:
            node = "  the node, modelled: {node_tokens_per_s} tokens/s; with all NCCL, {node_nccl_tokens_per_s}"
            lines.append(node.format(**loop))
    for case in report["cases"]:
        if "kernels" in case:
            lines += ["", f"{case['name']}:", f"{'ms':>10}{'launches':>10}{'µs each':>10}"]
            lines += [
                f"{k['ms']:>10.3f}{k['launches']:>10.1f}{1e3 * k['ms'] / k['launches']:>10.1f}  {k['name']:.80}"
                for k in case["kernels"]
            ]
    return lines


def _number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
