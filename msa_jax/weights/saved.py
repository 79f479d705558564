"""This project's own checkpoint format: Orbax arrays, and a manifest that points to them.

    folder/msa_jax.json     the format version, the config, the dtype and the name of the folder below
    folder/weights-<id>/    the Orbax checkpoint

A save writes a new weights folder and then replaces the manifest in one rename. Whenever it is killed, the manifest
therefore names a complete checkpoint, the old one or the new.
"""

import dataclasses
import json
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

import jax

from msa_jax.config import ModelConfig
from msa_jax.model import Transformer
from msa_jax.weights.parameters import parameters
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

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        content = read_json(path)
        if (version := content.get("format_version")) != FORMAT_VERSION:
            raise ValueError(f"{path} has format_version={version!r}; this release of msa-jax reads {FORMAT_VERSION}")
        try:
            return cls(
                ModelConfig(**content["config"]), content["dtype"], content["weights"], content.get("mtp_modules", 0)
            )
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error


def save_model(model: Transformer, folder: Source) -> None:
    """Saves `model` for `load_model`. An earlier save in `folder` is replaced only once this one is complete."""
    import orbax.checkpoint as ocp

    if not isinstance(model, Transformer):
        raise ValueError(f"model is a {type(model).__name__}; it must be a Transformer, as load_model returns")
    folder = check_destination(folder)
    folder.mkdir(parents=True, exist_ok=True)
    manifest = Manifest(model.config, model.dtype.name, f"weights-{uuid.uuid4().hex}", len(model.mtp))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / manifest.weights, parameters(model))
        checkpointer.wait_until_finished()
    content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    write_atomically(folder / MANIFEST, json.dumps(content, indent=2).encode())
    for path in folder.iterdir():
        if _WEIGHTS.match(path.name) and path.name != manifest.weights:
            shutil.rmtree(path)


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


def restore(source: Source, manifest: Manifest, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    """Reads the wanted parameters, and no others, in the wanted dtypes."""
    import orbax.checkpoint as ocp

    path = (resolve(source, [f"{manifest.weights}/*"]) / manifest.weights).resolve()
    device = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    targets = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device) for name, x in wanted.items()}
    layouts = {
        name: ocp.ArrayRestoreArgs(dtype=x.dtype, sharding=device, global_shape=x.shape) for name, x in wanted.items()
    }
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            arrays = checkpointer.restore(path, ocp.args.PyTreeRestore(targets, layouts, partial_restore=True))
    except jax.errors.JaxRuntimeError:
        raise
    except Exception as error:  # Orbax reports a damaged file as a bare Exception.
        raise ValueError(f"{path} is incomplete or damaged: {' '.join(str(error).split()):.300}") from error
    if missing := [name for name in wanted if not isinstance(arrays.get(name), jax.Array)]:
        raise ValueError(f"{path} does not match its manifest: {missing[0]} is missing")
    return arrays
