"""What a run through the layers keeps in its folder, so that it can be killed at any moment and resumed.

    <command>.json              the format version, what the run depends on, and an entry for each finished layer
    <command>-work/stream-<n>   every sequence's stream as it enters layer n
    sparsify-work/keys          the keys of the layer in hand
    sparsify-work/indexer-<n>   a finished layer's weights

A layer is finished once the record, which is replaced in one rename, lists it. Its files are on the disk by then, and
any others are written anew. The work folder goes at the end.
"""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from jax.typing import ArrayLike

from msa_jax.weights.orbax.saved import MANIFEST
from msa_jax.weights.sources import read_json, unreadable
from msa_jax.weights.writing import write_atomically

FORMAT_VERSION = 1
RECORD = "sparsify.json"


class Arrays:
    """A file of arrays that have one shape. Only one of them is in memory at a time."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.path, self._shape, self._dtype = path, shape, dtype
        self._count = math.prod(shape)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Callable[[ArrayLike], object]]:
        """Yields a function that appends an array to a new file."""
        with self.path.open("wb") as file:
            yield lambda array: file.write(self._bytes(array))
        sync(self.path)

    def __setitem__(self, index: int, array: ArrayLike) -> None:
        self.path.touch()
        with self.path.open("r+b") as file:
            file.seek(index * self._count * self._dtype.itemsize)
            file.write(self._bytes(array))

    def __getitem__(self, index: int) -> np.ndarray:
        try:
            flat = np.fromfile(self.path, self._dtype, self._count, offset=index * self._count * self._dtype.itemsize)
            return flat.reshape(self._shape)
        except (OSError, ValueError) as error:
            raise damaged(self.path, error) from error

    def _bytes(self, array: ArrayLike) -> memoryview:
        return np.ascontiguousarray(array, self._dtype).view(np.uint8).data


def sync(*paths: Path) -> None:
    """Waits until these files are on the disk."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())


def damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{unreadable(path, error)}; delete the folder to start again")


class Run:
    """The record of one `command`, which messages call a `noun`."""

    def __init__(self, folder: Path, command: str, noun: str) -> None:
        self.folder, self.work, self._path = folder, folder / f"{command}-work", folder / f"{command}.json"
        self._record: dict[str, Any] = {"format_version": FORMAT_VERSION, "inputs": {}, "layers": []}
        if self._path.exists():
            self._record = read_json(self._path)
            if (version := self._record.get("format_version")) != FORMAT_VERSION:
                raise ValueError(f"{self._path} has format_version={version!r}; this release reads {FORMAT_VERSION}")
            if not isinstance(self._record.get("inputs"), dict) or not isinstance(self._record.get("layers"), list):
                raise ValueError(f"{self._path} is damaged; delete the folder to start again")
        elif any(not path.name.startswith(".") for path in folder.iterdir()):
            raise ValueError(f"folder='{folder}' holds other files; it must be new, empty, or this {noun}'s own")

    @property
    def layers(self) -> list[dict[str, float]]:
        """One entry for each finished layer."""
        return self._record["layers"]

    def began_with_another(self, name: str, value: Any) -> bool:
        return self._record["inputs"].get(name, value) != value

    def require(self, **inputs: Any) -> None:
        """Notes what the result depends on, and refuses to go on with a run that was given something else."""
        for name, value in inputs.items():
            if (before := self._record["inputs"].setdefault(name, value)) != value:
                # Strings are digests, which would tell the user nothing.
                change = f"another {name}" if isinstance(value, str) else f"{name}={before}, not {value}"
                raise ValueError(f"folder='{self.folder}' holds a run with {change}; choose another, or delete it")

    def begin(self) -> None:
        self.commit()
        self.work.mkdir(exist_ok=True)

    def commit(self) -> None:
        write_atomically(self._path, json.dumps(self._record, indent=2).encode())

    def tidy(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)

    def forget(self) -> None:
        """Removes the record too. It first lists no layers, so that a kill meanwhile leaves a run that can start."""
        if self._path.exists():
            self.layers.clear()
            self.commit()
            self.tidy()
            self._path.unlink()
        self._record["inputs"].clear()


class Workspace(Run):
    """That of `sparsify`, where a layer's entry holds its losses."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "sparsify", "conversion")
        if (folder / RECORD).exists():
            self._record["inputs"].setdefault("retrieval", 0.0)  # Release 0.1 had no such setting.

    @property
    def losses(self) -> list[dict[str, float]]:
        return self.layers

    @property
    def saved(self) -> bool:
        return (self.folder / MANIFEST).exists()

    def finish_layer(self, indexer: dict[str, np.ndarray], losses: dict[str, float]) -> None:
        write_atomically(self.work / f"indexer-{len(self.losses)}", safetensors.numpy.save(indexer))
        self.losses.append(losses)
        self.commit()

    def indexer(self, layer: int) -> dict[str, np.ndarray]:
        path = self.work / f"indexer-{layer}"
        try:
            return safetensors.numpy.load(path.read_bytes())
        except (OSError, safetensors.SafetensorError) as error:
            raise damaged(path, error) from error
