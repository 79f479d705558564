"""Writes the tables and the plot of docs/performance.md from the results of `benchmarks.kernels`."""

import collections
import itertools
import json
import re
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

from benchmarks.cases import CASES, NUMBERED, Case
from benchmarks.kernels import RESULTS
from benchmarks.product_cases import PRODUCTS, TOKENS
from benchmarks.whole_model import FIXED_SPLITS

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
type Results = dict[str, dict[str, Any]]

DECODES = {"decode 1 greedy": "Decode, 1 request", "decode 16 greedy": "16", "decode 64 greedy": "64"}
STEPS = DECODES | {"prefill 8192": "Prefill, 8,192 tokens"}
TOP_P_STEPS = ("decode 1 top-p", "decode 16 top-p", "decode 64 top-p", "prefill 8192 top-p")
SHARES = {
    "NVFP4, 1×8": ("nvfp4 1x8", STEPS),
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
    "The front, selection and attention": "msa_",
    "XLA's own kernels": "",
}
"""A kernel belongs to the first part whose pattern its name starts with."""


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


def best_peer(results: Results, name: str) -> float:
    """The faster selection plus the faster attention, even if they are different peers'."""
    peers = results[f"peers:{name}"]
    select = min(filter(None, [peers["vllm_select"], peers["flashinfer_select"] or peers["flashinfer_score"]]))
    return select + min(filter(None, [vllm_attention(peers, "fp8"), peers["flashinfer_attend_fp8"]]))


def number(x: float | None) -> str:
    return "refused" if x is None else f"{x:.1f}" if x < 100 else f"{x:,.0f}"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def shape(case: Case) -> str:
    longest = max(case.contexts)
    context = "1M" if longest == 2**20 else f"{longest / 1024:.0f}K"
    others = f" and {len(case.contexts) - 1} short" if min(case.contexts) < longest else ""
    heads = f", {case.heads} heads" if case.groups == 1 else ""
    return f"{1 if others else len(case.contexts)} × {case.q_len:,}, {context}{others}{heads}"


def steps(report: dict, names: Iterable[str]) -> list[dict | None]:
    """These cases of one `msa bench`, with None for one that it did not run."""
    by_name = {case["name"]: case for case in report["cases"]}
    return [by_name.get(name) for name in names]


def milliseconds(x: float) -> str:
    return f"{x:.2f}" if x < 10 else number(x)


def whole_model(results: Results) -> str:
    def cell(case: dict) -> str:
        return "**{}** / {} / {}".format(*(milliseconds(case[key]) for key in ("ms", "kernel_ms", "floor_ms")))

    rows = [
        [label, *(cell(case) if case else "" for case in steps(results[f"model:{job}"], names))]
        for label, (job, names) in SHARES.items()
    ]
    return table(["ms: **a step** / in kernels / floor", *STEPS.values()], rows)


def profile(results: Results) -> str:
    cases, sums = steps(results["model:mxfp8 1x8"], STEPS), collections.defaultdict(lambda: [0.0] * len(STEPS))
    for column, case in enumerate(cases):
        for kernel in case["kernels"]:
            part = next(part for part, pattern in PARTS.items() if re.match(pattern, kernel["name"]))
            sums[part][column] += kernel["ms"]
    rows = [[part, *map(milliseconds, sums[part])] for part in PARTS]
    rows.append(["Launches", *(f"{case['launches']:,.0f}" for case in cases)])
    return table(["MXFP8, 1×8, ms", *STEPS.values()], rows)


def fixed_splits(results: Results) -> str:
    jobs = {"The table's": "splits:table"} | {f"Always {count}": f"splits:{count}" for count in FIXED_SPLITS}
    rows = [
        [label, *(f"{case['kernel_ms']:.2f}" for case in steps(results[job], DECODES))] for label, job in jobs.items()
    ]
    return table(["Splits", *DECODES.values()], rows)


def main_table(results: Results) -> str:
    rows = []
    for name, case in CASES.items():
        if f"ours:{name}" not in results:
            continue
        ours, (theirs, partial) = results[f"ours:{name}"], flashinfer(results, name)
        floor = "" if case.correlation else number(case.floor())  # shared pages are read once, so it is no bound there
        fp8 = [f"**{number(ours['fp8'])}**", number(ours["select"]), number(vllm(results, name))]
        fp8 += ["≥" * bool(partial and theirs) + number(theirs), floor]
        rows.append([name, shape(case), *fp8, f"**{number(ours['bf16'])}**", number(vllm(results, name, "bf16"))])
    header = ["Case", "Requests × tokens, context", "Ours", "of which selection", "vLLM", "FlashInfer", "Floor"]
    return table([*header, "Ours, BF16", "vLLM, BF16"], rows)


def summary(results: Results) -> str:
    rows = []
    patterns = {"Decode, D1 to D8": r"D\d", "Prefill, P1 to P5": r"P\d", "Overlapping prefill, P1o to P5o": r"P\do"}
    for label, pattern in patterns.items():
        names = [name for name in CASES if re.fullmatch(pattern, name)]
        ours = {kind: [results[f"ours:{name}"][kind] for name in names] for kind in ("fp8", "bf16")}
        theirs = [(kind, [vllm(results, name, kind) for name in names]) for kind in ours]
        theirs.append(("fp8", [best_peer(results, name) for name in names]))
        rows.append([label, *(f"{geometric_mean(times) / geometric_mean(ours[kind]):.3f}" for kind, times in theirs)])
    return table(["Their time over ours, geometric mean", "vLLM", "vLLM, BF16", "Best peer"], rows)


def plain_table(results: Results, prefix: str, columns: dict[str, str]) -> str:
    found = {name.removeprefix(prefix): figures for name, figures in results.items() if name.startswith(prefix)}
    rows = [[name, *(number(row[key]) if key in row else "" for key in columns)] for name, row in found.items()]
    return table(["Case", *columns.values()], rows)


def back_ends(results: Results) -> str:
    def cell(job: str, kind: str) -> str:
        return number(results[job][kind]) if job in results else "not run"

    columns = [("triton", "fp8"), ("triton", "bf16"), ("reference", "fp8")]
    rows = [[name, *(cell(f"{job}:{name}", kind) for job, kind in columns)] for name in NUMBERED]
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


def placement(results: Results) -> str:
    rows = []
    for format, routing in itertools.product(("mxfp8", "nvfp4"), ("even", "skewed")):
        jobs = f"placement:{format} cut", f"placement:{format} whole"
        if any(cells := [side_by_side(results, jobs, f"{routing} {tokens}") for tokens in TOKENS]):
            rows.append([f"{format.upper()}, {routing} routing", *cells])
    return table(["Cut / whole, by tokens", *(f"{tokens:,}" for tokens in TOKENS)], rows)


def plot(results: Results) -> Figure:
    names, figure = ["P1", "P2", "P3", "P5"], Figure(figsize=(6.4, 3.8), layout="constrained")
    axes, contexts = figure.subplots(), [max(CASES[name].contexts) / 1024 for name in names]
    lines = {
        "vLLM": [vllm(results, name) for name in names],
        "FlashInfer, without top-k": [flashinfer(results, name)[0] or float("nan") for name in names],
        "msa-jax": [results[f"ours:{name}"]["fp8"] for name in names],
    }
    for label, times in lines.items():
        axes.plot(contexts, [time / 1e3 for time in times], marker="o", label=label)
    axes.plot(contexts, [CASES[name].floor() / 1e3 for name in names], color="gray", linestyle=":", label="floor")
    axes.set(xlabel="Context, K tokens", ylabel="Select + attend, ms", xticks=contexts, ylim=0)
    axes.set_title("One layer, a chunk of 8,192 tokens, FP8 caches, H100")
    axes.legend()
    return figure


def main() -> None:
    results, text = json.loads(RESULTS.read_text()), PAGE.read_text()
    sections = {
        "whole model": whole_model(results),
        "profile": profile(results),
        "splits": fixed_splits(results),
        "cases": main_table(results),
        "summary": summary(results),
        "back ends": back_ends(results),
        "padding": plain_table(
            results,
            "padding:",
            {"exact": "Exact", "quarter_full": "Bucket a quarter full", "wide_table": "Table 8 times wider"},
        ),
        "dense": plain_table(
            results, "dense:", {"bf16": "BF16", "fp8": "FP8", "cudnn": "cuDNN, BF16", "fp8_floor": "Floor, FP8"}
        ),
        "training": plain_table(
            results,
            "training:",
            {
                "random": "Ours",
                "hot_first_block": "With a hot block",
                "functional": "Through `functional`",
                "cudnn": "Dense cuDNN",
            },
        ),
        "products": products(results),
        "placement": placement(results),
    }
    for name, section in sections.items():
        text = re.sub(
            f"(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{section}\n\g<2>", text, count=1, flags=re.DOTALL
        )
    PAGE.write_text(text)
    plot(results).savefig(PAGE.with_name("prefill.png"), dpi=110)


if __name__ == "__main__":
    main()
