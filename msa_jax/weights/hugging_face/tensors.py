"""Reads chosen rows of the tensors in safetensors files.

The `safetensors` package checks a file, but its NumPy reader knows no FP8, so the bytes are read here.
"""

import bisect
import itertools
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from msa_jax.weights.sources import Snapshot, unreadable

DTYPES = {
    "BF16": jnp.dtype("bfloat16"),
    "F16": jnp.dtype("float16"),
    "F32": jnp.dtype("float32"),
    "F64": jnp.dtype("float64"),
    "F8_E4M3": jnp.dtype("float8_e4m3fn"),
    "U8": jnp.dtype("uint8"),
    "I32": jnp.dtype("int32"),
    "I64": jnp.dtype("int64"),
}


class Tensor(NamedTuple):
    """A stored tensor, seen as a matrix whose rows run along its last axis."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return math.prod(self.shape[-1:])

    @property
    def element(self) -> np.dtype:
        if self.dtype not in DTYPES:
            raise ValueError(f"{self.name} in {self.path} is {self.dtype}, not one of {', '.join(DTYPES)}")
        return DTYPES[self.dtype]

    def fill(self, out: np.ndarray, start: int, descriptor: int) -> None:
        """Fills the contiguous `out` from row `start` on, in its own dtype."""
        stored = out if out.dtype == self.element else np.empty(out.shape, self.element)
        left, offset = stored.reshape(-1).view(np.uint8).data, self.offset + start * self.width * stored.itemsize
        while left:
            if not (count := os.preadv(descriptor, [left], offset)):
                raise ValueError(f"{self.path} was cut short while it was read")
            left, offset = left[count:], offset + count
        if stored is not out:
            out[...] = stored

    def read(self) -> np.ndarray:
        out = np.empty(self.shape, self.element)
        with self.path.open("rb") as file:
            self.fill(out, 0, file.fileno())
        return out


class Run(NamedTuple):
    """Consecutive rows of one tensor of a stack."""

    tensor: int
    start: int
    place: slice
    """Among the rows that were asked for."""


class Stack:
    """Tensors of one width, laid end to end."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self.width = tensors[0].width
        self._starts = list(itertools.accumulate((tensor.num_rows for tensor in tensors), initial=0))

    def runs(self, rows: np.ndarray) -> Iterator[Run]:
        breaks = (np.flatnonzero(rows[1:] - rows[:-1] != 1) + 1).tolist()
        for first, end in itertools.pairwise([0, *breaks, len(rows)]):
            while first < end:
                row = int(rows[first])
                tensor = bisect.bisect(self._starts, row) - 1
                stop = min(first + self._starts[tensor + 1] - row, end)
                yield Run(tensor, row - self._starts[tensor], slice(first, stop))
                first = stop

    def read(self, rows: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Fills `out` with these rows, and reads no other.

        After each system call a thread must wait for the interpreter, so a file is opened once, and a run is one read.
        """
        for path, runs in itertools.groupby(self.runs(rows), lambda run: self.tensors[run.tensor].path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                for run in runs:
                    self.tensors[run.tensor].fill(out[run.place], run.start, descriptor)
            finally:
                os.close(descriptor)
        return out


def list_tensors(path: Path) -> list[Tensor]:
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header, data_start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    except (OSError, SafetensorError) as error:
        raise unreadable(path, error) from error
    return [
        Tensor(path, name, entry["dtype"], tuple(entry["shape"]), data_start + entry["data_offsets"][0])
        for name, entry in header.items()
        if name != "__metadata__"
    ]


def list_on_hub(snapshot: Snapshot, file: str) -> list[Tensor]:
    """The tensors of a file that is not downloaded, from its header alone. They cannot be read."""
    import huggingface_hub

    header = huggingface_hub.parse_safetensors_file_metadata(snapshot.repository, file, revision=snapshot.folder.name)
    return [Tensor(snapshot.folder / file, name, x.dtype, tuple(x.shape), -1) for name, x in header.tensors.items()]
