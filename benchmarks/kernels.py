"""Times the kernels and the whole model, and adds the results to a JSON file.

    python -m benchmarks.kernels                              everything
    python -m benchmarks.kernels ours:decode peers:prefill    the jobs whose names start so
    python -m benchmarks.kernels model:                       all 60 layers, through `msa bench`
    python -m benchmarks.kernels h200: --output benchmarks/h200.json

It needs an 80 GB GPU. `python -m benchmarks.report` turns the file into the tables of the README and
docs/performance.md.
"""

import argparse
import functools
import importlib
import importlib.util
import json
import os
from collections.abc import Callable
from pathlib import Path

from benchmarks import harness
from benchmarks.cases import CASES, DECODE, PREFILL, K
from benchmarks.product_cases import PRODUCTS
from benchmarks.whole_model import COMMANDS, FIXED_SPLITS, H200_COMMANDS, JOBS

RESULTS = Path(__file__).with_name("h100.json")


def _start(module: str, function: str, *arguments: object) -> Callable[[], dict]:
    """Imports in the job's own process, so that JAX and PyTorch never share one."""
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments)


def jobs() -> dict[str, harness.Job]:
    found: dict[str, tuple] = {f"model:{name}": ("whole_model", "share", text) for name, text in COMMANDS.items()}
    found |= {f"h200:{name}": ("whole_model", "share", text) for name, text in H200_COMMANDS.items()}
    found |= {f"splits:{count or 'table'}": ("whole_model", "with_splits", count) for count in (None, *FIXED_SPLITS)}
    found |= {f"ours:{name}": ("ours", "sparse", name) for name in CASES}
    if importlib.util.find_spec("vllm") or importlib.util.find_spec("flashinfer"):
        found |= {f"peers:{name}": ("peers", "sparse", name) for name in CASES}
    found |= {f"reference:{name}": ("ours", "reference", name) for name in DECODE | PREFILL}
    if importlib.util.find_spec("jax_triton"):
        found |= {f"triton:{name}": ("ours", "triton", name) for name in DECODE | PREFILL}
    padded = "decode-1x8K", "decode-8x128K", "verify-4x8K", "prefill-1x128K"
    found |= {f"padding:{name}": ("ours", "padding", name) for name in padded}
    found |= {f"dense:prefill {k}K": ("ours", "dense", k * K, 1, k * K) for k in (8, 32)}
    found |= {f"dense:decode {n} x {k}K": ("ours", "dense", 1, n, k * K) for n, k in ((16, 128), (1, 1024))}
    found |= {"whole:sparse 1M": ("ours", "whole_prefill"), "whole:cudnn 128K": ("ours", "dense_baseline")}
    found |= {"front:8192": ("ours", "front"), "training:64K": ("ours", "training")}
    found |= {f"products:{name}": ("products", "products", name) for name in PRODUCTS}
    if importlib.util.find_spec("humming"):
        found |= {f"humming:{name}": ("products_peer", "products", name) for name in PRODUCTS}
    for format in ("mxfp8", "nvfp4"):
        found[f"placement:{format} whole"] = ("products", "placement", format, False)
        found[f"placement:{format} cut"] = ("products", "placement", format, True)
    # Last, as they need the whole card.
    found |= {f"job:{mesh}": ("whole_model", "share", text) for mesh, text in JOBS.items()}
    return {name: functools.partial(_start, *job) for name, job in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefixes", nargs="*", default=[""])
    parser.add_argument("--output", type=Path, default=RESULTS)
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 16), help="that compile at once")
    arguments = parser.parse_args()
    chosen = {name: job for name, job in jobs().items() if name.startswith(tuple(arguments.prefixes))}
    if arguments.output == RESULTS:
        chosen = {name: job for name, job in chosen.items() if not name.startswith("h200:")}
    if not chosen:
        parser.error(f"no job starts so; there are: {', '.join(jobs())}")
    results = json.loads(arguments.output.read_text()) if arguments.output.exists() else {}
    for name, figures in harness.run(chosen, arguments.processes):
        print(name, json.dumps(figures), flush=True)
        results[name] = figures
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
        arguments.output.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
