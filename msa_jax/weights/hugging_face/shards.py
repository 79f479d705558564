"""Finds a Hugging Face checkpoint's files, and in their headers the tensors of each parameter."""

import functools
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from msa_jax.checks import first_few, naming
from msa_jax.config import ModelConfig
from msa_jax.config.keys import key_group
from msa_jax.config.quantization import declared_groups
from msa_jax.model.weights import WeightSpec
from msa_jax.weights import formats
from msa_jax.weights.hugging_face.names import Pieces, Shape, canonical, is_skipped, spellings
from msa_jax.weights.hugging_face.stored import Expected, StoredWeight
from msa_jax.weights.hugging_face.tensors import Tensor, list_on_hub, list_tensors
from msa_jax.weights.sources import Snapshot, Source, pin, read_json, resolve

CONFIG_FILES = ("config.json", "generation_config.json", "hf_quant_config.json")
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
_QUANTIZERS_WORDS = ("scale", "zero_point", "g_idx")

type Spell = Callable[[str, Shape, ModelConfig], list[Pieces]]


class NoWeightsError(ValueError):
    """The source is a config alone."""


def read_config(folder: Path) -> ModelConfig:
    generation = folder / "generation_config.json"
    contents = read_keys(folder), read_json(generation) if generation.exists() else None
    with naming(str(folder / "config.json")):
        return ModelConfig.from_hugging_face(*contents)


def read_keys(folder: Path) -> dict[str, Any]:
    """`config.json`. Where that has no `quantization_config`, ModelOpt's own file stands in."""
    keys, modelopt = read_json(folder / "config.json"), folder / "hf_quant_config.json"
    if modelopt.exists() and not formats.quantization_settings(keys):
        content = read_json(modelopt)
        keys["quantization_config"] = {"quant_method": "modelopt", **(key_group(content, "quantization") or content)}
    return keys


def indexed_names(source: Source) -> set[str]:
    """The canonical names in the index of the shards, if there is one. No weights are downloaded."""
    path = resolve(source, [INDEX]) / INDEX
    return set(map(canonical, _read_index(path))) if path.exists() else set()


def stored_names(source: Source) -> list[str]:
    """The canonical name of every tensor. Of a sharded checkpoint, it reads only the index."""
    source = pin(source)
    folder, file = _weights_file(source)
    if file.endswith(".json"):
        return [canonical(name) for name in _read_index(folder / file)]
    (header,) = _headers_on_hub(source, [file]) or _headers_on_disk(source, [file])
    return [canonical(tensor.name) for tensor in header]


def _weights_file(source: Source) -> tuple[Path, str]:
    """The folder, and in it the index of the shards or the one safetensors file, which may still be on the Hub.

    A config may give either a name of its own.
    """
    config = resolve(source, CONFIG_FILES) / "config.json"
    named = read_json(config).get("transformers_weights") if config.exists() else None
    names = [SINGLE, INDEX] if named is None else [_inside(config, named)]
    if not (resolve(source, [INDEX]) / INDEX).exists() and _headers_on_hub(source, names[:1]):
        return config.parent, names[0]
    folder = resolve(source, names)
    for name in names:
        if (folder / name).exists():
            return folder, name
    raise NoWeightsError(f"{folder} holds no weights: it has no {' and no '.join(names)}")


def _read_index(path: Path) -> dict[str, str]:
    placed = read_json(path).get("weight_map")
    if not isinstance(placed, dict):
        raise ValueError(f"{path} is damaged: it needs a weight_map from tensors to files")
    return {tensor: _inside(path, file) for tensor, file in placed.items()}


def _inside(naming: Path, file: Any) -> str:
    if not isinstance(file, str) or file.startswith("/") or ".." in file.split("/"):
        raise ValueError(f"{naming} names {file!r:.80}, which is not a file in its folder")
    return file


class Shards:
    """The model's tensors, by canonical name. The shards of what `is_skipped` leaves out need not exist.

    Without `download`, shards that are still on the Hub may be known by their headers alone. Then `readable` is False.
    """

    def __init__(
        self,
        source: Source,
        kept_layers: int | None = None,
        mtp: bool = False,
        vision: bool = False,
        *,
        download: bool = True,
    ) -> None:
        skipped = functools.partial(is_skipped, kept_layers=kept_layers, mtp=mtp, vision=vision)
        source = pin(source)
        self.folder, file = _weights_file(source)
        homes = _read_index(self.folder / file) if file.endswith(".json") else None
        files = [file] if homes is None else sorted({home for x, home in homes.items() if not skipped(canonical(x))})
        headers = None if download else _headers_on_hub(source, files)
        self.readable = headers is None
        if headers is None:
            headers = _headers_on_disk(source, files)

        self.tensors: dict[str, Tensor] = {}
        for tensor in _without_old_copies(dict(zip(files, headers, strict=True)), homes or {}):
            if skipped(name := canonical(tensor.name)):
                continue
            if (other := self.tensors.get(name)) and self.readable and not _same_values(other, tensor):
                raise ValueError(
                    f"{other.name} in {other.path} and {tensor.name} in {tensor.path} are one weight with different "
                    "values, and no index says which counts"
                )
            self.tensors[name] = tensor
        self.paths = {tensor.path for tensor in self.tensors.values()}

    def plan(
        self,
        wanted: Mapping[str, WeightSpec],
        config: ModelConfig,
        spell: Spell = spellings,
        extras_allowed: bool = False,
    ) -> dict[str, StoredWeight]:
        """Picks each parameter's tensors from the headers, so that every mismatch is reported before any is read.

        With `extras_allowed`, tensors that no parameter needs get a warning, as in Transformers, and not an error.
        """
        weights, problems = {}, []
        expected: Expected = {}
        for name, spec in wanted.items():
            pieces = max(spell(name, spec.shape, config), key=lambda way: sum(map(self._holds, way)))
            # Fused tensors share one format, so a piece in another shows up below, as scales that are missing.
            spelling = next(filter(None, map(self._spelling, pieces)), None)
            if spelling and not spec.quantizable:
                problems.append(f"{next(iter(pieces))} is quantized, which only a layer's projections may be")
            weights[name] = StoredWeight(spec, pieces, spelling, self.tensors)
            expected |= weights[name].expected()
        for name, (shape, dtypes) in expected.items():
            if (tensor := self.tensors.get(name)) is None:
                problems.append(f"{name} is missing")
            elif tensor.dtype not in dtypes:
                problems.append(f"{tensor.name} is {tensor.dtype}, not {' or '.join(dtypes)}")
            elif tensor.shape != shape and (shape, tensor.shape) != ((), (1,)):
                problems.append(f"{tensor.name} has shape {tensor.shape}, not {shape}")
        extras = [tensor.name for name, tensor in self.tensors.items() if name not in expected]
        if problems or _change_a_weight(extras, expected) or (extras and not extras_allowed):
            problems += [f"{name} is unexpected" for name in extras]
            raise ValueError(f"the tensors in {self.folder} do not match its config: {first_few(problems)}")
        if extras and self.readable:
            warnings.warn(
                f"{self.folder} holds tensors that its config does not use: {first_few(extras)}", stacklevel=1
            )
        return weights

    def _holds(self, piece: str) -> bool:
        return piece in self.tensors or formats.spelling_of(piece, self.tensors) is not None

    def _spelling(self, piece: str) -> formats.Spelling | None:
        """Asymmetric INT4 that has lost its zero points would pass for symmetric, so there the config counts too."""
        way = formats.spelling_of(piece, self.tensors)
        return formats.INT4_WITH_ZEROS if way and way.format == formats.INT4 and self._only_asymmetric else way

    @functools.cached_property
    def _only_asymmetric(self) -> bool:
        declared = {format for _, format in declared_groups(formats.quantization_settings(read_keys(self.folder)))}
        return formats.INT4_ASYMMETRIC in declared and formats.INT4 not in declared


def _without_old_copies(headers: Mapping[str, list[Tensor]], homes: Mapping[str, str]) -> list[Tensor]:
    """A tool that replaces a tensor may write a new shard, point the index at it, and leave the old copy where it was.

    An old copy goes with its scales. Any other tensor that the index does not list counts, as in Transformers.
    """
    tensors = [tensor for header in headers.values() for tensor in header]
    unlisted = {x for file, header in headers.items() for x in header if homes and homes.get(x.name) != file}
    if not unlisted:
        return tensors
    indexed = {canonical(x.name) for x in tensors if x not in unlisted}
    old = {(x.path, x.name) for x in unlisted if canonical(x.name) in indexed}

    def is_old(x: Tensor) -> bool:
        return any((x.path, x.name.removesuffix(suffix)) in old for suffix in formats.SUFFIXES)

    return [x for x in tensors if not (x in unlisted and is_old(x))]


def _change_a_weight(extras: list[str], expected: Expected) -> bool:
    """Whether any of these unused tensors is a quantizer's, in a module that is loaded. It must not be left out."""
    suspects = [canonical(name) for name in extras if any(word in name for word in _QUANTIZERS_WORDS)]
    modules = {name.rpartition(".")[0] for name in expected} if suspects else set()
    return any(name[:end] in modules for name in suspects for end, letter in enumerate(name) if letter == ".")


def _headers_on_disk(source: Source, files: list[str]) -> list[list[Tensor]]:
    """Those files that are on the Hub are downloaded."""
    folder = resolve(source, files)
    return [list_tensors(folder / file) for file in files]


def _headers_on_hub(source: Source, files: list[str]) -> list[list[Tensor]] | None:
    """None if there is nothing to download, or if the Hub does not give them: the download then says what is wrong."""
    if not isinstance(source, Snapshot) or all((source.folder / file).exists() for file in files):
        return None
    try:
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(functools.partial(list_on_hub, source), files))
    except Exception:  # The Hub client's errors share no base class across its versions.
        return None


def _same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and np.array_equal(first.read(), second.read())
