"""Times `load_model` beside reading the same files, and beside copying as many bytes to the device.

    python -m benchmarks.loading FOLDER --layers 5

`benchmarks.large_checkpoint` writes such a folder, whose first five layers make 22 GB with the vocabulary. The files
are read from the system's cache if it holds them, and with `--cold` from the disk. The baselines are bare loops over
pinned memory. In `both_s` each thread reads a piece and copies it, which shows how far this host can overlap the two.
"""

import argparse
import functools
import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

import pallas_kernels as pk
from msa_jax.engine.device.compiling import use_compile_cache
from msa_jax.trees import num_bytes
from msa_jax.weights import load_model
from msa_jax.weights.hugging_face import slabs
from msa_jax.weights.hugging_face.shards import Shards
from msa_jax.weights.load import Checkpoint
from pallas_kernels import timing

THREADS = 16
PIECE_BYTES = 2**26


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return round(time.perf_counter() - start, 3)


def evict(files: set[Path]) -> None:
    """Takes these files out of the system's cache."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def baselines(files: set[Path], timed: Callable[[Callable[[], Any]], float]) -> dict[str, float]:
    pieces = [(path, start) for path in sorted(files) for start in range(0, path.stat().st_size, PIECE_BYTES)]
    size = sum(path.stat().st_size for path in files)
    buffers = [slabs.pinned_bytes(PIECE_BYTES) for _ in range(THREADS)]

    def read(thread: int, then_copy: bool = False) -> None:
        for path, start in pieces[thread::THREADS]:
            with path.open("rb") as file:
                file.seek(start)
                count = file.readinto(buffers[thread])
            if then_copy:
                jax.device_put(buffers[thread][:count]).block_until_ready()

    def copy(thread: int) -> None:
        for _ in range(thread, round(size / PIECE_BYTES), THREADS):
            jax.device_put(buffers[thread]).block_until_ready()

    with ThreadPoolExecutor(THREADS) as pool:
        steps = {"read_s": read, "copy_s": copy, "both_s": functools.partial(read, then_copy=True)}
        times = {name: timed(lambda f=step: list(pool.map(f, range(THREADS)))) for name, step in steps.items()}
    return {"gb": round(size / 1e9, 2), **times}


def repacking_speed(folder: Path) -> float:
    """In GB/s, for a slab of the second layer's experts."""
    checkpoint = Checkpoint(folder, "bfloat16", num_layers=2)
    like = checkpoint.files.like(checkpoint.specs["layers.1.mlp.gate_up"])
    slab = jax.device_put(jax.tree.map(lambda x: np.ones((4, *x.shape[1:]), x.dtype), like))
    return num_bytes(slab) / timing.microseconds(lambda: pk.pack(slab)) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--threads", type=int, nargs="*", default=[], help="also load with these numbers of threads")
    parser.add_argument("--cold", action="store_true", help="read from the disk each time; it needs Linux")
    options = parser.parse_args()
    use_compile_cache()
    files = Shards(options.folder, options.layers).paths

    def once(call: Callable[[], Any]) -> float:
        if options.cold:
            evict(files)
        return seconds(call)

    def timed(call: Callable[[], Any]) -> float:
        return min(once(call) for _ in range(1 if options.cold else 3))

    # The loads come first, since the baselines would start the compiler and pin memory for them.
    jax.devices()
    load = functools.partial(load_model, options.folder, "bfloat16", num_layers=options.layers)
    loads = {"the first load, with compilation": once(load), "a later load": timed(load)}
    figures = baselines(files, timed)
    print(json.dumps(figures), flush=True)
    for name, taken in loads.items():
        print(f"{name}: {taken} s, {taken / max(figures['read_s'], figures['copy_s']):.2f} times the longer")
    for slabs.THREADS in options.threads:
        print(f"with {slabs.THREADS} threads: {timed(load)} s", flush=True)
    print(f"repacking alone: {repacking_speed(options.folder):.1f} GB/s")


if __name__ == "__main__":
    main()
