"""Reads a Hugging Face checkpoint: `config.json`, and safetensors in one file or in shards."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError, safe_open

from msa_jax.config import ModelConfig
from msa_jax.weights.names import Pieces, Shape, canonical, count_mtp, is_skipped, spellings
from msa_jax.weights.sources import Source, read_json, resolve, unreadable

CONFIG_FILES = ("config.json", "generation_config.json")
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_FLOATS = ("BF16", "F16", "F32")

type Spell = Callable[[str, Shape, ModelConfig], list[Pieces]]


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
    return count_mtp(Shards(source, mtp=True).places)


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

        self.places: dict[str, tuple[Path, str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        for path in (self.folder / file for file in files):
            with _open(path) as shard:
                for stored in shard.keys():  # noqa: SIM118 (a shard is not iterable)
                    name = canonical(stored)
                    if is_skipped(name, kept_layers, mtp):
                        continue
                    if name in self.places:
                        raise ValueError(f"{stored} is in both {self.places[name][0]} and {path}")
                    header = shard.get_slice(stored)
                    self.places[name] = path, stored
                    self.shapes[name], self.dtypes[name] = tuple(header.get_shape()), header.get_dtype()

    def read(
        self, wanted: Mapping[str, jax.ShapeDtypeStruct], config: ModelConfig, spell: Spell = spellings
    ) -> dict[str, jax.Array]:
        """Builds each wanted parameter on the device. The host holds one matrix at a time."""
        plan = self._plan(wanted, config, spell)
        arrays = {}
        for name in track(
            plan, "Loading", console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
        ):
            matrices = [jax.device_put(x).block_until_ready() for piece in plan[name] for x in self.matrices(piece)]
            arrays[name] = _join(matrices, wanted[name].shape, wanted[name].dtype).block_until_ready()
        return arrays

    def _plan(self, wanted: Mapping[str, jax.ShapeDtypeStruct], config: ModelConfig, spell: Spell) -> dict[str, Pieces]:
        """Picks each parameter's tensors from the headers, so that every mismatch is reported before any is read."""
        plan = {
            name: max(spell(name, like.shape, config), key=lambda pieces: len(pieces.keys() & self.shapes.keys()))
            for name, like in wanted.items()
        }
        expected = {name: shape for pieces in plan.values() for name, shape in pieces.items()}
        problems = []
        for name, shape in expected.items():
            if name not in self.shapes:
                problems.append(f"{name} is missing")
            elif self.dtypes[name] not in _FLOATS:
                problems.append(f"{self.places[name][1]} is {self.dtypes[name]}, not one of {', '.join(_FLOATS)}")
            elif self.shapes[name] != shape:
                problems.append(f"{self.places[name][1]} has shape {self.shapes[name]}, not {shape}")
        problems += [f"{stored} is unexpected" for name, (_, stored) in self.places.items() if name not in expected]
        if problems:
            more = f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
            raise ValueError(f"the tensors in {self.folder} do not match its config: {'; '.join(problems[:8])}{more}")
        return plan

    def matrices(self, name: str) -> Iterator[np.ndarray]:
        """A tensor, or each expert of a stacked one, which at full size is 9 GiB."""
        path, stored = self.places[name]
        with _open(path) as shard:
            if len(self.shapes[name]) < 3:
                yield shard.get_tensor(stored)
            else:
                stack = shard.get_slice(stored)
                yield from (stack[expert] for expert in range(self.shapes[name][0]))


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except (OSError, SafetensorError) as error:
        raise unreadable(path, error) from error


@functools.partial(jax.jit, static_argnums=(1, 2))
def _join(matrices: list[jax.Array], shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    return jnp.concatenate([matrix.astype(dtype) for matrix in matrices]).reshape(shape)
