"""How long a start takes, from an empty cache and then from a full one. Each figure is from a new process.

    python -m benchmarks.start_up                   # both parts; the share needs 35 GB of an H100
    python -m benchmarks.start_up generate          # `msa generate`, on any device
    python -m benchmarks.start_up share --layers 4

The share is one device's of M3 on a 1×8 mesh, with random NVFP4 weights and `LLM`'s default sizes. Its clock starts
once the weights are on the device, so nothing is compiled while they load.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any

PROMPT_TOKENS = 8192


def time_share(layers: int, is_cold: bool, warms_up: bool, options: dict[str, Any]) -> None:
    """Prints the seconds from the weights to each milestone, and then the time of a decode step."""
    import jax

    from msa_jax import LLM, SamplingParams
    from msa_jax.bench.random_model import random_model
    from msa_jax.bench.share import Share
    from msa_jax.engine.device.compile_worker import most_workers
    from msa_jax.weights import load_config
    from msa_jax.weights.formats import MXFP8, NVFP4, Formats

    config = load_config("minimax-m3").first_layers(layers)
    model, _ = random_model(config, Formats(MXFP8, NVFP4).of, Share(data=1, model=8), "bfloat16", "float8_e4m3fn")
    print(f"  {jax.devices()[0].device_kind}, {layers} layers, {most_workers()} workers", flush=True)
    start = time.perf_counter()

    def reached(milestone: str) -> None:
        print(f"  {time.perf_counter() - start:6.1f} s  {milestone}", flush=True)

    llm = LLM(model, **options)
    reached(f"LLM, with {llm.num_pages} pages")
    prompt, sizes = list(range(PROMPT_TOKENS)), llm.engine.sizes
    if is_cold:
        next(llm.stream(prompt))
        reached(f"the first token of a prompt of {PROMPT_TOKENS:,}")
    llm.engine.runner.warm(sorted(sizes.variants(*sizes.buckets())))
    reached("the programs of plain requests")
    if warms_up:
        llm.warmup()
        reached("all of warmup()")
    arrivals = [(time.perf_counter(), len(x.token_ids)) for x in llm.stream(prompt, SamplingParams(max_tokens=256))]
    milliseconds = 1e3 * (arrivals[-1][0] - arrivals[1][0]) / sum(count for _, count in arrivals[2:])
    largest = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"  A step of one request takes {milliseconds:.3f} ms. The largest worker took {largest:.1f} GiB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["generate", "share"])
    parser.add_argument("--layers", type=int, default=60)
    parser.add_argument("--options", type=json.loads, default={}, help="Arguments for the share's LLM, in JSON.")
    parser.add_argument("--warmup", action="store_true", help="Go on to all of warmup().")
    parser.add_argument("--inside", choices=["empty", "full"], help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.inside:
        return time_share(given.layers, given.inside == "empty", given.warmup, given.options)
    for part in [given.part] if given.part else ["generate", "share"]:
        with tempfile.TemporaryDirectory() as home:
            environment = os.environ | {"XDG_CACHE_HOME": home}
            environment.pop("JAX_COMPILATION_CACHE_DIR", None)
            for cache in ("empty", "full"):
                print(f"{part}, {cache} cache:", flush=True)
                command = ["-c", "from msa_jax.cli import main; main()", "generate"]
                if part == "share":
                    command = ["-m", "benchmarks.start_up", *sys.argv[1:], "--inside", cache]
                start, before = time.perf_counter(), sum(os.times()[2:4])
                subprocess.run([sys.executable, *command], env=environment, check=True)
                wall, busy = time.perf_counter() - start, sum(os.times()[2:4]) - before
                kept = sum(file.stat().st_size for file in os.scandir(f"{home}/msa-jax/programs")) / 2**20
                print(
                    f"  The process took {wall:.1f} s, and {busy:.1f} s of CPU. {kept:,.0f} MiB are kept.", flush=True
                )


if __name__ == "__main__":
    main()
