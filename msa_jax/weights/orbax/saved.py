"""This project's own checkpoint format: Orbax arrays, and a manifest that points to them.

    folder/msa_jax.json     the format version, the config, the number formats and the name of the folder below
    folder/weights-<id>/    the Orbax checkpoint

A save writes a new weights folder and then replaces the manifest in one rename. Whenever it is killed, the manifest
therefore names a complete checkpoint, the old one or the new. Saves into one folder take turns.
"""

import dataclasses
import functools
import json
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msa_jax.checks import invalid
from msa_jax.config import ModelConfig
from msa_jax.config.model import with_boolean_flags
from msa_jax.config.vision import VisionConfig
from msa_jax.model import Transformer
from msa_jax.trees import num_bytes
from msa_jax.weights.formats import in_format
from msa_jax.weights.orbax.arrays import by_name, write_arrays
from msa_jax.weights.orbax.deferred import Deferred
from msa_jax.weights.savable import SavedWeights
from msa_jax.weights.sources import Source, read_json, resolve
from msa_jax.weights.tokenizer import TOKENIZER_FILES, read_tokenizer_files
from msa_jax.weights.writing import locked, write_atomically
from pallas_kernels.products.quantized import GROUPS

MANIFEST = "msa_jax.json"
GENERATION_CONFIG = "generation_config.json"
FORMAT_VERSION = 1
_WEIGHTS = re.compile(r"weights-[0-9a-f]{32}")


@dataclasses.dataclass(frozen=True)
class Manifest:
    config: ModelConfig
    dtype: str
    weights: str
    mtp_modules: int
    quantized: dict[str, str]
    """The format of each parameter that has one."""
    vision: VisionConfig | None

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        content = read_json(path)
        if (version := content.get("format_version")) != FORMAT_VERSION:
            raise ValueError(f"{path} has format_version={version!r}; this release of msa-jax reads {FORMAT_VERSION}")
        try:
            config, quantized = ModelConfig(**with_boolean_flags(content["config"])), content.get("quantized", {})
            if unknown := set(dict(quantized).values()) - set(GROUPS):
                raise ValueError(f"{path} names the format {unknown.pop()!r}; this release reads {', '.join(GROUPS)}")
            vision = VisionConfig(**content["vision"]) if content.get("vision") else None
            return cls(config, content["dtype"], content["weights"], content.get("mtp_modules", 0), quantized, vision)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error


def save_with_files(model: Transformer, folder: Source, files: Mapping[str, bytes] | None) -> None:
    """Saves `model` with the files from `companion_files`. With None, those in the folder stay."""
    path = check_destination(folder, files)
    weights = SavedWeights(model)
    quantized = {name: format for name, format in weights.formats.items() if format}
    vision = model.vision and model.vision.settings
    manifest = Manifest(
        model.config, model.dtype.name, f"weights-{uuid.uuid4().hex}", len(model.mtp), quantized, vision
    )
    content = json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}, indent=2)
    with locked(path):
        check_destination(folder, files)  # Another save may have come first.
        _remove_unused_weights(path)
        before = companion_files(path)
        try:
            write_arrays(path / manifest.weights, _deferred(weights))
            _replace_companions(path, before if files is None else files)
            write_atomically(path / MANIFEST, content.encode())
        finally:
            _remove_unused_weights(path, own=manifest.weights)
            if _weights_in_use(path) != manifest.weights:
                _replace_companions(path, before)


def companion_files(source: Source) -> dict[str, bytes]:
    """What goes with a model's weights: the tokenizer's files, and the settings for generation."""
    folder = resolve(source, [*TOKENIZER_FILES, GENERATION_CONFIG])
    generation = folder / GENERATION_CONFIG
    return read_tokenizer_files(folder) | ({generation.name: generation.read_bytes()} if generation.exists() else {})


def _replace_companions(folder: Path, files: Mapping[str, bytes]) -> None:
    present = companion_files(folder)
    for name in present.keys() - files.keys():
        (folder / name).unlink()
    for name, content in files.items() - present.items():
        write_atomically(folder / name, content)


def _weights_in_use(folder: Path) -> str | None:
    try:
        return read_json(folder / MANIFEST).get("weights")
    except ValueError:
        return None


def _remove_unused_weights(folder: Path, own: str | None = None) -> None:
    """A manifest that cannot be read might be mended, so beside one, only this save's `own` weights go."""
    in_use = _weights_in_use(folder)
    in_doubt = in_use is None and (folder / MANIFEST).exists()
    for path in folder.iterdir():
        name = _WEIGHTS.match(path.name)
        if name and path.name != in_use and (name[0] == own or not in_doubt):
            shutil.rmtree(path, ignore_errors=True)


def _deferred(weights: SavedWeights) -> dict[str, Deferred]:
    """Every array by its name. None is made before it is written, so that the host never holds them all."""

    @functools.lru_cache(maxsize=1)  # The arrays of one weight are written one after another.
    def arrays_of(weight: str) -> dict[str, Any]:
        return by_name({weight: weights[weight]})

    def array(weight: str, name: str) -> Any:
        return arrays_of(weight)[name]

    return {
        name: Deferred(num_bytes(like), functools.partial(array, weight, name))
        for weight, spec in weights.specs.items()
        for name, like in by_name({weight: in_format(spec, weights.formats[weight])}).items()
    }


def check_destination(folder: Source, files: Mapping[str, bytes] | None = None) -> Path:
    """The absolute path of `folder`, provided that a save there, with those companion files, harms nothing."""
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise invalid("folder", folder, "a path")
    path = Path(folder).expanduser().resolve()
    if path.is_file():
        raise ValueError(f"folder='{folder}' is a file; it must be a folder")
    if (path / "config.json").exists():
        raise ValueError(
            f"folder='{folder}' holds a Hugging Face checkpoint, which a save does not replace; choose another"
        )
    # Tokenizer and weights cannot be swapped in one rename, and a kill between the two must not leave a mismatch.
    if files is not None and not read_tokenizer_files(path).items() <= files.items():
        raise ValueError(f"folder='{folder}' holds another model's tokenizer; choose another folder, or empty it first")
    return path
