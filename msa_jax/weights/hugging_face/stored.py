"""From the tensors that hold a parameter in a Hugging Face checkpoint to the rows of its arrays."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from msa_jax.model.weights import WeightSpec
from msa_jax.weights.formats import INT4, INT4_ASYMMETRIC, Spelling, in_format
from msa_jax.weights.hugging_face.names import Pieces, Shape
from msa_jax.weights.hugging_face.tensors import DTYPES, Stack, Tensor

_FLOATS = ("BF16", "F16", "F32", "F64")

type Expected = dict[str, tuple[Shape, tuple[str, ...]]]
"""The shape and the possible dtypes of tensors, by name."""


class StoredWeight:
    """One parameter of the model, which `spec` describes. Laid end to end, its `pieces` are its rows."""

    def __init__(
        self,
        spec: WeightSpec,
        pieces: Pieces,
        spelling: Spelling | None,
        tensors: Mapping[str, Tensor],
    ) -> None:
        self.spec = spec
        self.like = in_format(spec, spelling and spelling.format)
        self.pieces = pieces
        self.spelling = spelling
        self._tensors = tensors
        self._stacks: dict[str, Stack] = {}

    def expected(self) -> Expected:
        """What the headers must say."""
        return {
            piece + suffix: entry
            for piece, shape in self.pieces.items()
            for suffix, entry in _by_suffix(shape, self.spelling, self._int4_groups).items()
        }

    def read(self, rows: np.ndarray, out: Any) -> None:
        """Fills `out`, which is `like` with only these rows, and with its leading axes flattened."""
        way = self.spelling
        if way is None:
            self._stack("").read(rows, out.reshape(len(rows), -1))
            return
        if self._int4_groups is None:
            self._stack(way.codes).read(rows, out.codes)
            self._stack(way.scales).read(rows, out.scales)
        else:
            self._read_int4(way, rows, out)
        if way.row_scales:
            self._read_row_scales(way, rows, out.row_scales)

    @functools.cached_property
    def _int4_groups(self) -> int | None:
        """How many scales a row of INT4 has. It is 1 where the first piece's make no sense, so that they are named."""
        if self.spelling is None or self.spelling.format not in (INT4, INT4_ASYMMETRIC):
            return None
        scales = self._tensors.get(next(iter(self.pieces)) + self.spelling.scales)
        return scales.width if scales and scales.width and self.like.scales.shape[-1] % scales.width == 0 else 1

    def _read_int4(self, way: Spelling, rows: np.ndarray, out: Any) -> None:
        """A scale or a zero point for more than 32 columns is repeated for each 32."""
        groups = self._stack(way.scales).width
        # A word holds 8 columns, lowest nibble first. So its bytes are in the order that `pk.Quantized` wants.
        self._stack(way.codes).read(rows, out.codes.view(np.int32))
        scales = self._stack(way.scales).read(rows, np.empty((len(rows), groups), out.scales.dtype))
        out.scales.reshape(len(rows), groups, -1)[...] = scales[..., None]
        if way.zeros:
            # Here a word holds 8 rows.
            needed, word_of_row = np.unique(rows // 8, return_inverse=True)
            words = self._stack(way.zeros).read(needed, np.empty((len(needed), groups), np.int32))
            zeros = words[word_of_row] >> (rows % 8 * 4).astype(np.int32)[:, None] & 15
            out.zeros.reshape(len(rows), groups, -1)[...] = zeros[..., None]

    def _read_row_scales(self, way: Spelling, rows: np.ndarray, out: np.ndarray) -> None:
        runs, stack = list(self._stack(way.codes).runs(rows)), self._stack(str(way.row_scales))
        pieces = np.array([run.tensor for run in runs])
        factors = stack.read(pieces, np.empty((len(pieces), 1))).ravel()
        for run, factor in zip(runs, factors.tolist(), strict=True):
            if way.divides and not factor:
                raise ValueError(f"{stack.tensors[run.tensor].name} is 0; it divides the weights, so it must not be")
            out[run.place] = 1 / factor if way.divides else factor

    def _stack(self, suffix: str) -> Stack:
        if suffix not in self._stacks:
            tensors = [self._tensors[piece + suffix] for piece in self.pieces]
            if len(self.like.shape) == 1:  # A vector's entries count as its rows.
                tensors = [tensor._replace(shape=(math.prod(tensor.shape), 1)) for tensor in tensors]
            self._stacks[suffix] = Stack(tensors)
        return self._stacks[suffix]


@functools.cache
def _by_suffix(shape: Shape, way: Spelling | None, int4_groups: int | None) -> Expected:
    """The tensors of one piece."""
    if way is None:
        return {"": (shape, _FLOATS)}
    if int4_groups is not None:
        *leading, rows, columns = shape
        tensors: Expected = {
            way.codes: ((*leading, rows, columns // 8), ("I32",)),
            way.scales: ((*leading, rows, int4_groups), _FLOATS),
            str(way.shape): ((len(shape),), ("I32", "I64")),
        }
        return tensors | ({way.zeros: ((*leading, rows // 8, int4_groups), ("I32",))} if way.zeros else {})
    like = in_format(WeightSpec("", shape, np.dtype("float32")), way.format)
    tensors = {
        suffix: (x.shape, tuple(name for name, dtype in DTYPES.items() if dtype == x.dtype))
        for suffix, x in ((way.codes, like.codes), (way.scales, like.scales))
    }
    return tensors | ({way.row_scales: ((), _FLOATS)} if way.row_scales else {})
