"""Reads a Hugging Face checkpoint: `config.json`, and safetensors in one file or in shards."""

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import pallas_kernels as pk
from msa_jax.config import ModelConfig
from msa_jax.sharding import Mesh, Placement
from msa_jax.weights.formats import Spelling, can_be_quantized, in_format, spelling_of
from msa_jax.weights.names import Pieces, Shape, canonical, count_mtp, is_skipped, spellings
from msa_jax.weights.placing import checked_placement, spread, stream
from msa_jax.weights.progress import loading
from msa_jax.weights.sources import Source, read_json, resolve
from msa_jax.weights.tensors import DTYPES, Tensor, list_tensors, read_rows

CONFIG_FILES = ("config.json", "generation_config.json")
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_FLOATS = ("BF16", "F16", "F32")

type Spell = Callable[[str, Shape, ModelConfig], list[Pieces]]


class _Recipe(NamedTuple):
    """How the checkpoint holds one parameter."""

    pieces: Pieces
    spelling: Spelling | None


def read_config(folder: Path) -> ModelConfig:
    config, generation = (folder / name for name in CONFIG_FILES)
    contents = read_json(config), read_json(generation) if generation.exists() else None
    try:
        return ModelConfig.from_hugging_face(*contents)
    except ValueError as error:
        raise ValueError(f"{config}: {error}") from error


def stored_mtp_modules(source: Source) -> int:
    """How many MTP modules have weights. Of a sharded checkpoint, it reads only the index."""
    folder = resolve(source, [_INDEX, _SINGLE])
    if (folder / _INDEX).exists() and not (folder / _SINGLE).exists():
        return count_mtp(read_json(folder / _INDEX).get("weight_map", {}))
    return count_mtp(Shards(source, mtp=True).tensors)


class Shards:
    """The text model's tensors, by canonical name. With `kept_layers`, later layers' shards need not exist."""

    def __init__(self, source: Source, kept_layers: int | None = None, mtp: bool = False) -> None:
        self.folder = resolve(source, [_INDEX, _SINGLE])
        if (self.folder / _SINGLE).exists():
            files = [_SINGLE]
        elif (self.folder / _INDEX).exists():
            placed = read_json(self.folder / _INDEX).get("weight_map", {})
            files = sorted({file for name, file in placed.items() if not is_skipped(canonical(name), kept_layers, mtp)})
            self.folder = resolve(source, files)
        else:
            raise ValueError(f"{self.folder} holds no weights: it has neither {_SINGLE} nor {_INDEX}")

        self.tensors: dict[str, Tensor] = {}
        for tensor in (tensor for file in files for tensor in list_tensors(self.folder / file)):
            if is_skipped(name := canonical(tensor.name), kept_layers, mtp):
                continue
            if name in self.tensors:
                raise ValueError(f"{tensor.name} is in both {self.tensors[name].path} and {tensor.path}")
            self.tensors[name] = tensor

    def read(
        self,
        wanted: Mapping[str, jax.ShapeDtypeStruct],
        config: ModelConfig,
        spell: Spell = spellings,
        mesh: Mesh | None = None,
    ) -> dict[str, Any]:
        """Builds each wanted parameter on its devices, quantized if it is stored so.

        The host holds one array at a time, and of that only what this process's devices get.
        """
        recipes = self._plan(wanted, config, spell)
        likes = {name: in_format(name, wanted[name], way and way.format) for name, (_, way) in recipes.items()}
        places = {name: checked_placement(name, x, config, mesh) if mesh else Placement() for name, x in likes.items()}
        arrays = {}
        with loading(likes) as advance:
            for name, like in likes.items():
                arrays[name] = self._parameter(recipes[name], like, places[name], mesh)
                advance(like)
        return arrays

    def _parameter(self, recipe: _Recipe, like: Any, where: Placement, mesh: Mesh | None) -> Any:
        pieces, spelling = recipe

        def joined(suffix: str, like: Any) -> jax.Array:
            tensors = [self.tensors[name + suffix] for name in pieces]
            return stream(functools.partial(read_rows, tensors, dtype=like.dtype), like, where, mesh)

        if spelling is None:
            return joined("", like)
        codes, scales = joined(spelling.codes, like.codes), joined(spelling.scales, like.scales)
        if spelling.row_scales is None:
            return pk.Quantized(codes, scales)
        factors = [self.tensors[name + spelling.row_scales] for name in pieces]
        piece_of_row = np.repeat(range(len(pieces)), [math.prod(shape[:-1]) for shape in pieces.values()])

        def factor(piece: int) -> float:
            stored = factors[piece].read().item()
            if spelling.divides and stored == 0:
                raise ValueError(f"{factors[piece].name} is 0; it divides the weights, so it must not be")
            return 1 / stored if spelling.divides else stored

        return pk.Quantized(codes, scales, spread(piece_of_row.reshape(like.row_scales.shape), factor, where, mesh))

    def _plan(
        self, wanted: Mapping[str, jax.ShapeDtypeStruct], config: ModelConfig, spell: Spell
    ) -> dict[str, _Recipe]:
        """Picks each parameter's tensors from the headers, so that every mismatch is reported before any is read."""
        recipes, problems = {}, []
        expected: dict[str, tuple[Shape, tuple[str, ...]]] = {}
        for name, like in wanted.items():
            pieces = max(spell(name, like.shape, config), key=lambda way: sum(map(self._holds, way)))
            ways = {piece: spelling_of(piece, self.tensors) for piece in pieces}
            spelling = next(filter(None, ways.values()), None)
            if spelling and not can_be_quantized(name):
                problems.append(f"{next(iter(pieces))} is quantized, which only a layer's projections may be")
            # Fused tensors share one format, so a piece in another shows up below, as scales that are missing.
            for piece, shape in pieces.items():
                expected |= _stored_as(piece, shape, spelling)
            recipes[name] = _Recipe(pieces, spelling)
        for name, (shape, dtypes) in expected.items():
            if (tensor := self.tensors.get(name)) is None:
                problems.append(f"{name} is missing")
            elif tensor.dtype not in dtypes:
                problems.append(f"{tensor.name} is {tensor.dtype}, not {' or '.join(dtypes)}")
            elif tensor.shape != shape and (shape, tensor.shape) != ((), (1,)):
                problems.append(f"{tensor.name} has shape {tensor.shape}, not {shape}")
        problems += [f"{tensor.name} is unexpected" for name, tensor in self.tensors.items() if name not in expected]
        if problems:
            more = f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
            raise ValueError(f"the tensors in {self.folder} do not match its config: {'; '.join(problems[:8])}{more}")
        return recipes

    def _holds(self, piece: str) -> bool:
        return piece in self.tensors or spelling_of(piece, self.tensors) is not None


def _stored_as(piece: str, shape: Shape, spelling: Spelling | None) -> dict[str, tuple[Shape, tuple[str, ...]]]:
    """The name, shape and possible dtypes of each tensor that holds a piece."""
    if spelling is None:
        return {piece: (shape, _FLOATS)}
    like = in_format(piece, jax.ShapeDtypeStruct(shape, np.float32), spelling.format)
    tensors = {
        piece + suffix: (x.shape, tuple(name for name, dtype in DTYPES.items() if dtype == x.dtype))
        for suffix, x in ((spelling.codes, like.codes), (spelling.scales, like.scales))
    }
    return tensors | ({piece + spelling.row_scales: ((), _FLOATS)} if spelling.row_scales else {})
