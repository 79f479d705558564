"""Writes the figures of README.md and docs/performance.md, and the plot, from the results of `benchmarks.kernels`.

A page names each generated section in a comment: `<!-- NAME -->`, up to the next `<!-- end -->`.
"""

import collections
import itertools
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

from benchmarks.cases import CASES, DECODE, OTHERS, OVERLAPPING_PREFILL, PREFILL
from benchmarks.kernels import RESULTS
from benchmarks.product_cases import PRODUCTS, TOKENS
from benchmarks.whole_model import FIXED_SPLITS

ROOT = Path(__file__).parents[1]
README, PERFORMANCE = ROOT / "README.md", ROOT / "docs" / "performance.md"
type Results = dict[str, dict[str, Any]]

DECODES = {"decode 1 greedy": "Decode, 1 request", "decode 16 greedy": "16", "decode 64 greedy": "64"}
STEPS = DECODES | {"prefill 8192": "Prefill, 8,192 tokens"}
TOP_P_STEPS = ("decode 1 top-p", "decode 16 top-p", "decode 64 top-p", "prefill 8192 top-p")
SHARES = {
    "NVFP4, 1×8": ("nvfp4 1x8", STEPS),
    "NVFP4, 1×8, a DSpark draft of 7 tokens": ("nvfp4 dspark", STEPS),
    "NVFP4, 1×8, invariant": ("nvfp4 invariant", STEPS),
    "NVFP4, 1×8, on the Triton kernels": ("nvfp4 triton", STEPS),
    "MXFP8, 1×8": ("mxfp8 1x8", STEPS),
    "MXFP8, 1×8, top-p": ("mxfp8 1x8", TOP_P_STEPS),
    "MXFP8, 1×8, a draft of 3 tokens": ("mxfp8 draft", STEPS),
    "MXFP8, 1×8, a context of 512K": ("mxfp8 512K", STEPS),
    "NVFP4, 2×4": ("nvfp4 2x4", STEPS),
    "NVFP4, 1×4": ("nvfp4 1x4", STEPS),
}
PARTS = {
    "The experts' two products, the shared one included": "msa_experts",
    "Projections and the head": "msa_linear|msa_widen|nvjet",
    "Routing and combining": "msa_route|msa_choose|msa_combine",
    "Norms": "msa_add_and_norm",
    "Head norms, RoPE, cache write, selection and attention": "msa_",
    "XLA's own kernels": "",
}
"""A kernel belongs to the first part whose pattern its name starts with."""
PUBLISHED = {
    "128K, 1 request": ("SGLang", 5.7, "128K 1x8", "decode 1 greedy"),
    "128K, 16 requests": ("SGLang", 12.5, "128K 1x8", "decode 16 greedy"),
    "128K, 58 requests": ("SGLang", 22.8, "128K 2x4", "decode 29 greedy"),
}
"""Milliseconds a step on eight H200s, each with our job and case. docs/performance.md names the sources."""
SERVED = {
    "MXFP8, 64 clients, 8K in and 1K out: output tokens a second": ("mxfp8 clients", "1,334 (vLLM)"),
    "The same, with FP8 activations": ("mxfp8 clients fp8", ""),
}
AVERAGED = {"Decode and verify": DECODE, "Prefill": PREFILL, "Prefill with overlap": OVERLAPPING_PREFILL}
HEADLINE_CASES = {
    "Prefill of 8,192 tokens at 128K, neighbours selecting similar blocks": "prefill-1x128K-overlap",
    "Prefill of 8,192 tokens at 128K, selecting at random": "prefill-1x128K",
    "Prefill of 8,192 tokens at 1M, selecting at random": "prefill-1x1M",
    "Decode of 1 request at 8K": "decode-1x8K",
    "Decode of 32 requests at 128K": "decode-32x128K",
}


def vllm(results: Results, name: str, kind: str = "fp8") -> float:
    peers = results[f"peers:{name}"]
    return peers["vllm_select"] + vllm_attention(peers, kind)


def vllm_attention(peers: dict, kind: str) -> float:
    """In prefill, the better of its general kernel and its tiled one."""
    return min(filter(None, [peers[f"vllm_attend_{kind}"], peers.get(f"vllm_tiled_{kind}")]))


def flashinfer(results: Results, name: str) -> tuple[float | None, bool]:
    """Its time, and whether that leaves out top-k, which it has no CUDA program for at some shapes."""
    peers = results[f"peers:{name}"]
    select, attend = peers["flashinfer_select"] or peers["flashinfer_score"], peers["flashinfer_attend_fp8"]
    return attend and select + attend, peers["flashinfer_select"] is None


def flashinfer_cell(results: Results, name: str) -> str:
    time, without_top_k = flashinfer(results, name)
    return "≥" * bool(time and without_top_k) + number(time)


def best_peer(results: Results, name: str) -> float:
    """The faster selection plus the faster attention, even if they are different peers'."""
    peers = results[f"peers:{name}"]
    select = min(filter(None, [peers["vllm_select"], peers["flashinfer_select"] or peers["flashinfer_score"]]))
    return select + min(filter(None, [vllm_attention(peers, "fp8"), peers["flashinfer_attend_fp8"]]))


def number(x: float | None) -> str:
    return "refused" if x is None else f"{x:.1f}" if x < 100 else f"{x:,.0f}"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def steps(report: dict, names: Iterable[str]) -> list[dict | None]:
    """These cases of one `msa bench`, with None for one that it did not run."""
    by_name = {case["name"]: case for case in report["cases"]}
    return [by_name.get(name) for name in names]


def milliseconds(x: float) -> str:
    return f"{x:.2f}" if x < 10 else number(x)


def whole_model(results: Results) -> str:
    def cell(case: dict) -> str:
        return "**{}** / {} / {}".format(*(milliseconds(case[key]) for key in ("node_ms", "ms", "floor_ms")))

    rows = [
        [label, *(cell(case) if case else "" for case in steps(results[f"model:{job}"], names))]
        for label, (job, names) in SHARES.items()
    ]
    return table(["ms: **node** / share / the share's floor", *STEPS.values()], rows)


def node(results: Results) -> str:
    rows = []
    for label, (engine, theirs, job, name) in PUBLISHED.items():
        report = results[f"h200:{job}"]
        (case,) = steps(report, [name])
        ours = [milliseconds(case[key]) for key in ("node_ms", "node_nccl_ms", "ms")]
        mesh = report["mesh"].replace("x", "×")
        rows.append([f"NVFP4, {label}: ms a step", mesh, f"**{ours[0]}**", *ours[1:], f"{theirs} ({engine})"])
    for label, (job, theirs) in SERVED.items():
        loop = results[f"h200:{job}"]["closed_loop"]
        ours = [number(loop[key]) for key in ("node_tokens_per_s", "node_nccl_tokens_per_s", "tokens_per_s")]
        rows.append([label, "1×8", f"**{ours[0]}**", *ours[1:], theirs])
    return table(["Eight H200s", "Mesh", "Node, modelled", "With NCCL alone", "Share, measured", "Published"], rows)


def closed_loop(results: Results) -> str:
    jobs = {
        "1×8, 64 clients": "model:nvfp4 clients",
        "1×8, 64 clients, invariant": "model:nvfp4 invariant clients",
        "4×2, 85 clients a rank, `--chunk-size 684`": "job:4x2",
        "8×1, 43 clients a rank, `--chunk-size 342`": "job:8x1",
        "The same, with FP8 activations": "job:8x1 fp8",
    }
    columns = {
        "node_tokens_per_s": "Node: output tokens a second",
        "tokens_per_s": "Share: the same, for one `data` rank",
        "first_token_ms": "Share: median ms to the first token",
        "between_tokens_ms": "Share: mean ms between tokens",
        "pause_p99_ms": "Share: pause in a stream, 99th percentile, ms",
    }
    rows = [[label, *(number(results[job]["closed_loop"][key]) for key in columns)] for label, job in jobs.items()]
    return table(["Mesh and load", *columns.values()], rows)


def profile(results: Results) -> str:
    cases, sums = steps(results["model:mxfp8 1x8"], STEPS), collections.defaultdict(lambda: [0.0] * len(STEPS))
    for column, case in enumerate(cases):
        for kernel in case["kernels"]:
            part = next(part for part, pattern in PARTS.items() if re.match(pattern, kernel["name"]))
            sums[part][column] += kernel["ms"]
    rows = [[part, *map(milliseconds, sums[part])] for part in PARTS]
    rows.append(["All kernels", *(milliseconds(case["kernel_ms"]) for case in cases)])
    rows.append(["Launches", *(f"{case['launches']:,.0f}" for case in cases)])
    return table(["MXFP8, 1×8, ms", *STEPS.values()], rows)


def fixed_splits(results: Results) -> str:
    jobs = {"The table's": "splits:table"} | {f"Always {count}": f"splits:{count}" for count in FIXED_SPLITS}
    rows = [
        [label, *(f"{case['kernel_ms']:.2f}" for case in steps(results[job], DECODES))] for label, job in jobs.items()
    ]
    return table(["Splits", *DECODES.values()], rows)


def layer_table(results: Results, names: Iterable[str]) -> str:
    rows = []
    for name in names:
        if f"ours:{name}" not in results:
            continue
        ours, case = results[f"ours:{name}"], CASES[name]
        floor = "" if case.correlation else number(case.floor())  # shared pages are read once, so it is no bound there
        fp8 = [f"**{number(ours['fp8'])}**", number(ours["select"]), number(vllm(results, name))]
        fp8 += [flashinfer_cell(results, name), floor]
        rows.append([name, *fp8, f"**{number(ours['bf16'])}**", number(vllm(results, name, "bf16"))])
    return table(
        ["Case", "Ours", "of which selection", "vLLM", "FlashInfer", "Floor", "Ours, BF16", "vLLM, BF16"], rows
    )


def summary(results: Results) -> str:
    rows = []
    for label, names in AVERAGED.items():
        ours = {kind: [results[f"ours:{name}"][kind] for name in names] for kind in ("fp8", "bf16")}
        theirs = [(kind, [vllm(results, name, kind) for name in names]) for kind in ours]
        theirs.append(("fp8", [best_peer(results, name) for name in names]))
        ratios = [f"{geometric_mean(times) / geometric_mean(ours[kind]):.3f}" for kind, times in theirs]
        rows.append([f"{label}, {len(names)} cases", *ratios])
    return table(["Their time over ours, geometric mean", "vLLM", "vLLM, BF16", "Best peer"], rows)


def whole_prefill(results: Results) -> str:
    sparse, dense = results["whole:sparse 1M"]["seconds"], results["whole:cudnn 128K"]["seconds"]
    extrapolated = dense * 8**2
    return (
        f"A whole prefill of 1M tokens through one layer, in chunks of 8,192, takes {sparse} s. Dense cuDNN attention\n"
        f"takes {dense} s at 128K, which extrapolates to {extrapolated:.1f} s at 1M: "
        f"{extrapolated / sparse:.0f} times as long."
    )


def front(results: Results) -> str:
    figures = results["front:8192"]
    return f"For 8,192 tokens it takes {number(figures['time'])} µs. Its bytes alone take {number(figures['floor'])}."


def plain_table(results: Results, prefix: str, columns: dict[str, str]) -> str:
    found = {name.removeprefix(prefix): figures for name, figures in results.items() if name.startswith(prefix)}
    rows = [[name, *(number(row[key]) if key in row else "" for key in columns)] for name, row in found.items()]
    return table(["Case", *columns.values()], rows)


def back_ends(results: Results) -> str:
    def cell(job: str, kind: str) -> str:
        return number(results[job][kind]) if job in results else "not run"

    columns = [("triton", "fp8"), ("triton", "bf16"), ("reference", "fp8")]
    rows = [[name, *(cell(f"{job}:{name}", kind) for job, kind in columns)] for name in DECODE | PREFILL]
    return table(["Case", "Triton", "Triton, BF16", "Plain JAX"], rows)


def side_by_side(results: Results, jobs: tuple[str, str], key: str) -> str:
    """Two jobs' figures, with a dash for one that has not been measured."""
    figures = [results.get(job, {}).get(key) for job in jobs]
    return " / ".join(number(x) if x else "-" for x in figures) if any(figures) else ""


def products(results: Results) -> str:
    rows = []
    for name, case in PRODUCTS.items():
        jobs = f"products:{name}", f"humming:{name}"
        rows.append([name, *(side_by_side(results, jobs, str(tokens)) for tokens in TOKENS)])
        if not case.shape:
            alone = [results[jobs[0]].get(f"{tokens} alone") for tokens in TOKENS]
            rows.append(["of ours, the two products", *(number(x) if x else "" for x in alone)])
    return table(["Ours / Humming, by tokens", *(f"{tokens:,}" for tokens in TOKENS)], rows)


def products_mean(results: Results) -> str:
    ratios = [
        results[f"humming:{name}"][str(tokens)] / results[f"products:{name}"][str(tokens)]
        for name, case in PRODUCTS.items()
        for tokens in case.tokens
    ]
    mean = geometric_mean(ratios)
    return f"Over these {len(ratios)} pairs, Humming takes {mean:.2f} times as long as we do, as a geometric mean."


def placement(results: Results) -> str:
    rows = []
    for format, routing in itertools.product(("mxfp8", "nvfp4"), ("even", "skewed")):
        jobs = f"placement:{format} cut", f"placement:{format} whole"
        if any(cells := [side_by_side(results, jobs, f"{routing} {tokens}") for tokens in TOKENS]):
            rows.append([f"{format.upper()}, {routing} routing", *cells])
    return table(["Sliced / whole, by tokens", *(f"{tokens:,}" for tokens in TOKENS)], rows)


def plot(results: Results) -> Figure:
    names = [f"prefill-1x{context}" for context in ("8K", "128K", "512K", "1M")]
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes, contexts = figure.subplots(), [max(CASES[name].contexts) / 1024 for name in names]
    lines = {
        "vLLM": [vllm(results, name) for name in names],
        "FlashInfer, without top-k": [flashinfer(results, name)[0] or math.nan for name in names],
        "msa-jax": [results[f"ours:{name}"]["fp8"] for name in names],
    }
    for label, times in lines.items():
        axes.plot(contexts, [time / 1e3 for time in times], marker="o", label=label)
    axes.plot(contexts, [CASES[name].floor() / 1e3 for name in names], color="gray", linestyle=":", label="floor")
    axes.set(xlabel="Context, K tokens", ylabel="Select + attend, ms", xticks=contexts, ylim=0)
    axes.set_title("One layer, a chunk of 8,192 tokens, FP8 caches, H100")
    axes.legend()
    return figure


def headline_steps(results: Results) -> str:
    def cell(case: dict) -> str:
        return f"**{milliseconds(case['node_ms'])}** ({milliseconds(case['ms'])})"

    rows = [
        [format.upper(), *(cell(case) for case in steps(results[f"model:{format} 1x8"], STEPS))]
        for format in ("nvfp4", "mxfp8")
    ]
    return table(["Experts' format", *STEPS.values()], rows)


def headline_layer(results: Results) -> str:
    """The fastest of each row is bold."""
    rows = []
    for label, name in HEADLINE_CASES.items():
        times = [results[f"ours:{name}"]["fp8"], vllm(results, name), flashinfer(results, name)[0] or math.inf]
        cells = [*map(number, times[:2]), flashinfer_cell(results, name)]
        fastest = times.index(min(times))
        cells[fastest] = f"**{cells[fastest]}**"
        rows.append([label, *cells])
    return table(["Step and context", "msa-jax", "vLLM", "FlashInfer"], rows)


def headline_ratios(results: Results) -> str:
    measured = [name for name in CASES if f"ours:{name}" in results]
    ratios = [vllm(results, name) / results[f"ours:{name}"]["fp8"] for name in measured]
    training = results["training:64K"]["cudnn"] / results["training:64K"]["random"]
    return (
        f"Over all {len(ratios)} cases, the faster of vLLM's kernels takes {min(ratios):.1f} to {max(ratios):.1f} "
        "times as long as ours.\n"
        f"Forward plus backward at 64K tokens is {training:.1f} times as fast as dense cuDNN attention."
    )


def readme_sections(results: Results) -> dict[str, str]:
    return {
        "node": node(results),
        "steps": headline_steps(results),
        "layer": headline_layer(results),
        "ratios": headline_ratios(results),
    }


def performance_sections(results: Results) -> dict[str, str]:
    padding = {"exact": "Exact", "quarter_full": "Bucket a quarter full", "wide_table": "Page table 8 times wider"}
    dense = {"bf16": "BF16", "fp8": "FP8", "cudnn": "cuDNN, BF16", "fp8_floor": "Floor, FP8"}
    training = {
        "random": "Ours",
        "hot_first_block": "With a hot block",
        "functional": "Through `functional`",
        "cudnn": "Dense cuDNN",
    }
    return {
        "node": node(results),
        "whole model": whole_model(results),
        "closed loop": closed_loop(results),
        "profile": profile(results),
        "splits": fixed_splits(results),
        "cases": layer_table(results, DECODE | PREFILL | OVERLAPPING_PREFILL),
        "summary": summary(results),
        "other cases": layer_table(results, OTHERS),
        "whole prefill": whole_prefill(results),
        "back ends": back_ends(results),
        "padding": plain_table(results, "padding:", padding),
        "dense": plain_table(results, "dense:", dense),
        "training": plain_table(results, "training:", training),
        "front": front(results),
        "products": products(results),
        "products mean": products_mean(results),
        "placement": placement(results),
    }


def filled(page: Path, sections: dict[str, str]) -> str:
    text = page.read_text()
    for name, section in sections.items():
        before, start, rest = text.partition(f"<!-- {name} -->\n")
        _, end, after = rest.partition("<!-- end -->")
        if not end:
            raise ValueError(f"{page.name} has no section from <!-- {name} --> to <!-- end -->")
        text = f"{before}{start}{section}\n{end}{after}"
    return text


def pages(results: Results) -> dict[Path, str]:
    """The text that each page should have."""
    sections = {README: readme_sections(results), PERFORMANCE: performance_sections(results)}
    return {page: filled(page, sections[page]) for page in sections}


def measured() -> Results:
    return json.loads(RESULTS.read_text()) | json.loads(RESULTS.with_name("h200.json").read_text())


def main() -> None:
    results = measured()
    for page, text in pages(results).items():
        page.write_text(text)
    plot(results).savefig(PERFORMANCE.with_name("prefill.png"), dpi=110)


if __name__ == "__main__":
    main()
