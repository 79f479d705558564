"""Writes a model as Transformers' own class for it would: `config.json`, safetensors shards and their index.

The config is written last, so a folder without one is the remains of a killed export, which the next one writes over.
"""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import pallas_kernels as pk
from msa_jax.config import ModelConfig
from msa_jax.config.export import write_config
from msa_jax.config.families import FAMILIES
from msa_jax.config.vision import write_vision_config
from msa_jax.model import Transformer
from msa_jax.weights.hugging_face.names import exported
from msa_jax.weights.hugging_face.shards import INDEX, SINGLE
from msa_jax.weights.orbax.saved import MANIFEST, check_destination
from msa_jax.weights.savable import SavedWeights
from msa_jax.weights.sources import Source
from msa_jax.weights.writing import locked, write_atomically

SHARD_BYTES = 5 * 10**9
"""A parameter is never split, so a larger one has a shard to itself."""


def check_export_folder(folder: Source, files: Mapping[str, bytes] | None) -> Path:
    """Many files cannot be replaced in one step, so an export never writes over a model."""
    path = check_destination(folder, files)
    if (path / MANIFEST).exists() or (path / SINGLE).exists():
        raise ValueError(f"folder='{folder}' holds a model, which an export does not replace; choose another")
    return path


def export(model: Transformer, folder: Source, files: Mapping[str, bytes] | None) -> None:
    """`files` are the model's `companion_files`."""
    config, extras = write_config(model.config), dict(files or {})
    if model.vision is not None:
        tower, processor = write_vision_config(model.vision.settings)
        kind = {"model_type": "minimax_m3_vl", "architectures": [FAMILIES["minimax_m3_vl"].architecture]}
        config = kind | tower | {"text_config": config}
        extras["preprocessor_config.json"] = _json(processor)
    config["dtype"] = model.dtype.name
    weights = SavedWeights(model)
    path = check_export_folder(folder, files)
    with locked(path):
        check_export_folder(folder, files)  # Another export may have come first.
        before = set(path.iterdir())
        try:
            for name, content in _weight_files(model, weights):
                write_atomically(path / name, content)
                del content  # before the next shard is made
            for name, content in extras.items():
                write_atomically(path / name, content)
            write_atomically(path / "config.json", _json(config))
        except BaseException:
            for written in set(path.iterdir()) - before:
                written.unlink()
            raise


def _weight_files(model: Transformer, weights: SavedWeights) -> Iterator[tuple[str, bytes]]:
    """The name and content of each shard, and then of the index. The host holds one shard at a time."""
    shards = _shards({name: math.prod(spec.shape) * spec.dtype.itemsize for name, spec in weights.specs.items()})
    homes: dict[str, str] = {}
    total_bytes = 0
    has_tower = model.vision is not None
    for number, parameters in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors: dict[str, np.ndarray] = {}
        for parameter in parameters:
            tensors |= exported_tensors(parameter, weights[parameter], model.config, model.dtype, has_tower)
        total_bytes += sum(tensor.nbytes for tensor in tensors.values())
        homes |= dict.fromkeys(tensors, file)
        yield file, safetensors.numpy.save(tensors, metadata={"format": "pt"})
    yield INDEX, _json({"metadata": {"total_size": total_bytes}, "weight_map": homes})


def exported_tensors(
    parameter: str, weight: Any, config: ModelConfig, dtype: np.dtype, has_tower: bool
) -> dict[str, np.ndarray]:
    """One parameter on the host, as Transformers' model holds it."""
    whole = _on_host(weight, dtype)
    pieces = exported(parameter, whole.shape, config, has_tower)
    ends = np.cumsum([math.prod(shape) for shape in pieces.values()])
    values = np.split(whole.ravel(), ends[:-1])
    return {name: flat.reshape(shape) for (name, shape), flat in zip(pieces.items(), values, strict=True)}


def _shards(sizes: Mapping[str, int]) -> list[list[str]]:
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= size
    return shards


def _on_host(weight: Any, dtype: np.dtype) -> np.ndarray:
    """A quantized weight is widened to `dtype`, as the model's products do, and one expert at a time."""
    if not isinstance(weight, pk.Quantized):
        return np.ascontiguousarray(weight)
    if len(weight.shape) == 2:
        return np.ascontiguousarray(weight.dequantize(dtype))
    whole = np.empty(weight.shape, dtype)
    for expert in range(len(whole)):
        whole[expert] = _on_host(weight[expert], dtype)
    return whole


def _json(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
