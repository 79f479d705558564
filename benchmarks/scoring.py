"""Times `score_by_layers` on one long prompt, beside its reading alone and its computing alone.

    XLA_CLIENT_MEM_FRACTION=0.22 python -m benchmarks.scoring FOLDER

`benchmarks.large_checkpoint` writes such a folder. Reading brings a part to the device, and computing passes all tokens
through a part that is there. Each is timed on one part of each kind, after a first try that compiles, and added up.
"""

import argparse
import collections
import functools
import gc
import json
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks.loading import seconds
from msa_jax.research import score_by_layers
from msa_jax.research.scoring.passes import Passes
from msa_jax.research.scoring.run import Scorer
from msa_jax.weights.layers import EMBEDDING, HEAD, part_bytes, read_part


def apart(folder: Path, prompt: np.ndarray, scratch: Path) -> dict[str, float]:
    scorer = Scorer(folder)
    checkpoint, config = scorer.checkpoint(), scorer.config
    passes = Passes(checkpoint, [scorer.encode(prompt)], scorer.sizes, scorer.kv_dtype, "auto", False, scratch)
    kinds = list(zip(config.sparse_layers, config.moe_layers, strict=True))
    counts = {EMBEDDING: 1, **collections.Counter(map(kinds.index, kinds)), HEAD: 1}
    print(f"{min(passes.resident, len(passes.chunks))} of {len(passes.chunks)} chunks stay on the device", flush=True)
    embedding = read_part(checkpoint, EMBEDDING)
    totals: dict[str, float] = collections.defaultdict(float)
    for part, count in counts.items():
        module = read_part(checkpoint, part)
        for _ in range(2):
            stream = None if part == EMBEDDING else passes.embed(embedding)
            jax.block_until_ready(stream and stream.on_device)
            start = time.perf_counter()
            if part == EMBEDDING:
                jax.block_until_ready(passes.embed(module).on_device)
            elif part == HEAD:
                passes.logprobs(module, stream)
            else:
                passes.layer(module, part, stream)
            compute = round(time.perf_counter() - start, 3)
        del module
        gc.collect()
        read = seconds(functools.partial(read_part, checkpoint, part))
        figures = {"gb": round(part_bytes(checkpoint, part) / 1e9, 3), "read_s": read, "compute_s": compute}
        print(f"{count} like {part}:", json.dumps(figures), flush=True)
        for name, figure in figures.items():
            totals[name] += count * figure
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokens", type=int, default=2**17)
    options = parser.parse_args()
    prompt = np.random.default_rng(0).integers(Scorer(options.folder).config.vocab_size, size=options.tokens)
    with tempfile.TemporaryDirectory() as scratch:
        totals = apart(options.folder, prompt, Path(scratch))
    print("in all:", json.dumps({name: round(total, 2) for name, total in totals.items()}), flush=True)
    longer = max(totals["read_s"], totals["compute_s"])
    for name in "first call", "second call", "third call":
        gc.collect()
        start = time.perf_counter()
        (scored,) = score_by_layers(options.folder, [prompt])
        taken = time.perf_counter() - start
        print(f"score_by_layers, {name}: {taken:.2f} s, {taken / longer:.2f} times the longer", flush=True)
    print(f"mean log-probability {np.mean(scored.logprobs):.3f}")
    if memory := jax.local_devices()[0].memory_stats():
        print(f"JAX may use {memory['bytes_limit'] / 1e9:.1f} GB; its peak was {memory['peak_bytes_in_use'] / 1e9:.1f}")


if __name__ == "__main__":
    main()
