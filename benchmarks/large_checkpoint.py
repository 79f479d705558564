"""Writes a random M3 of full width at the disk's speed, with NVFP4 experts and MXFP8 projections.

    python -m benchmarks.large_checkpoint FOLDER --layers 12

The first layer is dense, and each other takes 4.2 GB. Every tensor is cut from one pool of random values, at a place of
its own. It writes fewer layers if the disk or `--seconds` runs out.
"""

import argparse
import dataclasses
import functools
import json
import math
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from msa_jax.config import ModelConfig
from msa_jax.config.export import write_config
from msa_jax.model.weights import WeightSpec
from msa_jax.weights.formats import MXFP8, NVFP4, Formats
from msa_jax.weights.hugging_face.names import spellings
from msa_jax.weights.hugging_face.shards import INDEX
from msa_jax.weights.hugging_face.tensors import DTYPES
from msa_jax.weights.parameters import abstract_model, specs

FILES_A_LAYER = 16
POOL = 2**24
SMALL = {"vocab_size": 512, "hidden_size": 256, "num_heads": 4, "num_kv_heads": 1, "num_experts": 8}
SMALL |= dict.fromkeys(("dense_width", "expert_width", "shared_width"), 128)


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    value: float
    """What fills a scale or a vector, or else the standard deviation."""
    is_random: bool = False

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


def entries(spec: WeightSpec, config: ModelConfig) -> Iterator[Entry]:
    """A token's embedding outweighs what the layers add, so that tokens spread over all experts."""
    parameter, shape = spec.name, spec.shape
    adds = ".down" in parameter or ".out." in parameter
    spread = 1 if parameter == "embed.weight" else shape[-1] ** -0.5 * (0.05 if adds else 1)
    format = Formats(MXFP8, NVFP4).of(spec)
    for name, (*rows, columns) in spellings(parameter, shape, config)[0].items():
        if not rows:
            yield Entry(name, "F32", (columns,), 0)
        elif format is None:
            yield Entry(name, "BF16", (*rows, columns), spread, is_random=True)
        elif format == MXFP8:
            yield Entry(name, "F8_E4M3", (*rows, columns), 64, is_random=True)
            yield Entry(f"{name}_scale_inv", "U8", (*rows, columns // 32), 127 + round(math.log2(spread / 64)))
        else:
            yield Entry(name, "U8", (*rows, columns // 2), 1, is_random=True)
            yield Entry(f"{name}_scale", "F8_E4M3", (*rows, columns // 16), 1)
            yield Entry(f"{name}_scale_2", "F32", (), spread / 3)


@functools.cache
def pool(dtype: str, value: float, is_random: bool) -> np.ndarray:
    rng = np.random.default_rng(0)
    if not is_random:
        return np.full(POOL // 8, value, DTYPES[dtype])
    if dtype == "U8":
        return rng.integers(0, 256, POOL, np.uint8)
    return (value * rng.standard_normal(POOL, np.float32).clip(-6, 6)).astype(DTYPES[dtype])


def write_file(path: Path, tensors: list[Entry]) -> None:
    header, end = {}, 0
    for tensor in tensors:
        start, end = end, end + tensor.num_bytes
        header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text, rng = json.dumps(header).encode(), np.random.default_rng(list(path.name.encode()))
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            values, left = pool(tensor.dtype, tensor.value, tensor.is_random), math.prod(tensor.shape)
            while left:
                piece = values[rng.integers(len(values) // 2) :][:left]
                file.write(piece.view(np.uint8))
                left -= len(piece)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=math.inf, help="begin no layer after this time")
    parser.add_argument("--small", action="store_true", help="a narrow model, to try the benchmarks on a CPU")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    started, folder = time.perf_counter(), options.folder
    folder.mkdir(parents=True)
    kinds = (False,) + (True,) * (options.layers - 1)
    config = dataclasses.replace(ModelConfig(), sparse_layers=kinds, moe_layers=kinds, **SMALL if options.small else {})
    shapes = specs(abstract_model(config.first_layers(2), "bfloat16"))
    placed: dict[str, str] = {}

    with ThreadPoolExecutor(FILES_A_LAYER + 3) as threads:

        def write(name: str, tensors: list[Entry]) -> Future:
            placed.update((tensor.name, f"model-{name}.safetensors") for tensor in tensors)
            return threads.submit(write_file, folder / f"model-{name}.safetensors", tensors)

        outside = [name for name in shapes if not name.startswith("layers.")]
        vocabulary = [write(name.split(".")[0], [*entries(shapes[name], config)]) for name in outside]
        count = 0
        while count < options.layers and (count < 2 or time.perf_counter() - started < options.seconds):
            model_layer = f"layers.{min(count, 1)}."
            own = {f"layers.{count}.{k.removeprefix(model_layer)}": x for k, x in shapes.items() if model_layer in k}
            tensors = [entry for name, spec in own.items() for entry in entries(spec._replace(name=name), config)]
            if shutil.disk_usage(folder).free < 1.5 * sum(tensor.num_bytes for tensor in tensors):
                break
            for tensor in tensors:  # Here, or each thread would make the pools.
                pool(tensor.dtype, tensor.value, tensor.is_random)
            step = -(-len(tensors) // FILES_A_LAYER)
            for done in [write(f"{count}-{i}", tensors[i : i + step]) for i in range(0, len(tensors), step)]:
                done.result()
            count += 1
        for done in vocabulary:
            done.result()

    (folder / INDEX).write_text(json.dumps({"weight_map": placed}))
    quantization = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    keys = write_config(config.first_layers(count)) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(keys))
    size = sum(path.stat().st_size for path in folder.iterdir())
    print(f"{count} layers, {size / 1e9:.1f} GB, written in {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
