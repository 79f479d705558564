"""This project's own checkpoint format: Orbax arrays, and a manifest that points to them.

    folder/msa_jax.json     the format version, the config, the number formats and the name of the folder below
    folder/weights-<id>/    the Orbax checkpoint

A save writes a new weights folder and then replaces the manifest in one rename. Whenever it is killed, the manifest
therefore names a complete checkpoint, the old one or the new.
"""

import dataclasses
import functools
import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from msa_jax.config import ModelConfig
from msa_jax.model import Transformer
from msa_jax.sharding import Mesh, Placement, placement
from msa_jax.weights.formats import MXFP8, NVFP4, format_of, in_format
from msa_jax.weights.parameters import abstract_model, parameters
from msa_jax.weights.placing import checked_placement, place, unplace
from msa_jax.weights.progress import loading
from msa_jax.weights.sources import Source, read_json, resolve

MANIFEST = "msa_jax.json"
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

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        content = read_json(path)
        if (version := content.get("format_version")) != FORMAT_VERSION:
            raise ValueError(f"{path} has format_version={version!r}; this release of msa-jax reads {FORMAT_VERSION}")
        try:
            config, quantized = ModelConfig(**content["config"]), content.get("quantized", {})
            if unknown := set(dict(quantized).values()) - {MXFP8, NVFP4}:
                raise ValueError(f"{path} names the format {unknown.pop()!r}; this release reads {MXFP8} and {NVFP4}")
            return cls(config, content["dtype"], content["weights"], content.get("mtp_modules", 0), quantized)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error


def save_model(model: Transformer, folder: Source) -> None:
    """Saves `model` for `load_model`. An earlier save in `folder` is replaced only once this one is complete."""
    import orbax.checkpoint as ocp

    if not isinstance(model, Transformer):
        raise ValueError(f"model is a {type(model).__name__}; it must be a Transformer, as load_model returns")
    if jax.process_count() > 1:
        raise ValueError(f"save_model runs in a single process, and there are {jax.process_count()}")
    folder = check_destination(folder)
    folder.mkdir(parents=True, exist_ok=True)
    weights = _off_mesh(model)
    quantized = {name: format for name, weight in weights.items() if (format := format_of(weight))}
    manifest = Manifest(model.config, model.dtype.name, f"weights-{uuid.uuid4().hex}", len(model.mtp), quantized)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / manifest.weights, _flat(weights))
        checkpointer.wait_until_finished()
    content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    write_atomically(folder / MANIFEST, json.dumps(content, indent=2).encode())
    for path in folder.iterdir():
        if _WEIGHTS.match(path.name) and path.name != manifest.weights:
            shutil.rmtree(path)


def _off_mesh(model: Transformer) -> dict[str, Any]:
    """The parameters in their original shapes, so that a save does not depend on the mesh."""
    weights = parameters(model)
    if model.mesh is not None:
        for name, like in parameters(abstract_model(model.config, model.dtype, mtp_modules=len(model.mtp))).items():
            like = in_format(name, like, format_of(weights[name]))
            where = placement(name, like, model.config, model.mesh)
            weights[name] = jax.tree.map(functools.partial(unplace, where=where), weights[name], like)
    return weights


def _flat(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Arrays by name. Those of a quantized weight are `name.codes`, `name.scales` and `name.row_scales`."""
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(weights)}


def check_destination(folder: Source) -> Path:
    """The absolute path of `folder`, provided that a save there harms nothing."""
    path = Path(folder).expanduser().resolve()
    if path.is_file():
        raise ValueError(f"folder='{folder}' is a file; it must be a folder")
    if (path / "config.json").exists():
        raise ValueError(f"folder='{folder}' holds a Hugging Face checkpoint, which a save would hide; choose another")
    return path


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def restore(
    source: Source, manifest: Manifest, wanted: Mapping[str, jax.ShapeDtypeStruct], mesh: Mesh | None = None
) -> dict[str, Any]:
    """Reads the wanted parameters, and no others, in the wanted dtypes. The host holds one layer at a time."""
    path = (resolve(source, [f"{manifest.weights}/*"]) / manifest.weights).resolve()
    likes = {name: in_format(name, like, manifest.quantized.get(name)) for name, like in wanted.items()}
    places = {name: checked_placement(name, x, manifest.config, mesh) for name, x in likes.items() if mesh}

    def target(name: str, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        if mesh is None:
            sharding: Any = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        else:  # Orbax cuts only evenly, so a weight that is reordered is read whole, and cut on the devices.
            sharding = (places[name] if places[name].order is None else Placement()).sharding(mesh, x.ndim)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    arrays = {}
    with loading(likes) as advance:
        for _, names in itertools.groupby(likes, key=lambda name: name.split(".")[:2]):
            layer = {name: jax.tree.map(functools.partial(target, name), likes[name]) for name in names}
            for name, weight in jax.tree.unflatten(jax.tree.structure(layer), _read(path, _flat(layer))).items():
                if mesh is not None:
                    weight = jax.tree.map(functools.partial(place, where=places[name], mesh=mesh), weight)
                arrays[name] = weight
            advance(layer)
    return arrays


def _read(path: Path, targets: dict[str, jax.ShapeDtypeStruct]) -> list[jax.Array]:
    import orbax.checkpoint as ocp

    layouts = {
        name: ocp.ArrayRestoreArgs(dtype=x.dtype, sharding=x.sharding, global_shape=x.shape)
        for name, x in targets.items()
    }
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            arrays = checkpointer.restore(path, ocp.args.PyTreeRestore(targets, layouts, partial_restore=True))
    except jax.errors.JaxRuntimeError:
        raise
    except Exception as error:  # Orbax reports a damaged file as a bare Exception.
        raise ValueError(f"{path} is incomplete or damaged: {' '.join(str(error).split()):.300}") from error
    if missing := [name for name in targets if not isinstance(arrays.get(name), jax.Array)]:
        raise ValueError(f"{path} does not match its manifest: {missing[0]} is missing")
    return [arrays[name] for name in targets]
