"""Weights that stay in 8 or 4 bits in device memory."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.cache import FP8
from pallas_kernels.checks import check_array

GROUPS = {"mxfp8": 32, "nvfp4": 16, "mxfp4": 32, "int4": 32, "int4-asymmetric": 32}
"""Each kind of weight, and how many of its columns share a scale."""
INT4_ZERO = 8
"""The code for 0 in a symmetric weight."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A weight `[..., out, in]`, laid out as checkpoints store it. Its arrays' dtypes tell its kind.

    MXFP8: `codes` are E4M3, and `scales` `[..., out, in / 32]` are uint8 exponents with a bias of 127.
    In the others, `codes` `[..., out, in / 2]` are uint8, two values each, the even column in the low nibble.
    NVFP4: the values are E2M1, and `scales` `[..., out, in / 16]` are E4M3.
    MXFP4: the values are E2M1, and `scales` are as in MXFP8.
    INT4: a value is its nibble minus 8, or minus its group's entry in the uint8 `zeros`. `scales` are floats. Both are
    `[..., out, in / 32]`.

    The float32 `row_scales` `[..., out]` multiply whole rows.
    """

    codes: jax.Array
    scales: jax.Array
    row_scales: jax.Array | None = None
    zeros: jax.Array | None = None

    @property
    def kind(self) -> str:
        """A key of `GROUPS`."""
        if self.codes.dtype == FP8:
            return "mxfp8"
        if self.scales.dtype == FP8:
            return "nvfp4"
        if self.scales.dtype == jnp.uint8:
            return "mxfp4"
        return "int4" if self.zeros is None else "int4-asymmetric"

    @property
    def nvfp4(self) -> bool:
        return self.kind == "nvfp4"

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * (1 if self.kind == "mxfp8" else 2))

    def __getitem__(self, index: jax.Array | int | None) -> "Quantized":
        """Index the first axis."""
        return jax.tree.map(lambda x: x[index], self)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        if self.scales.dtype == jnp.uint8:
            scales = lax.bitcast_convert_type(self.scales.astype(jnp.int32) << 23, jnp.float32)
        else:
            scales = self.scales.astype(jnp.float32)
        if self.row_scales is not None:
            scales = scales * self.row_scales[..., None]
        return (self._groups() * scales[..., None]).reshape(self.shape).astype(dtype)

    def _groups(self) -> jax.Array:
        """The values before scaling: float32 `[..., out, groups, columns in a group]`."""
        if self.kind == "mxfp8":
            return self.codes.astype(jnp.float32).reshape(*self.scales.shape, -1)
        codes = nibbles(self.codes).reshape(*self.scales.shape, -1)
        if self.kind in ("nvfp4", "mxfp4"):
            return _e2m1(codes)
        return codes.astype(jnp.float32) - (INT4_ZERO if self.zeros is None else self.zeros[..., None])


def nibbles(codes: jax.Array) -> jax.Array:
    """uint8 `[...]` -> `[..., 2]`, the low one first."""
    return jnp.stack([codes & 15, codes >> 4], axis=-1)


def _e2m1(codes: jax.Array) -> jax.Array:
    """The top bit is the sign, and the rest count through 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    step = (codes & 7).astype(jnp.float32)
    magnitude = jnp.where(step <= 4, step / 2, jnp.where(step < 7, step - 2, 6))
    return jnp.where(codes & 8, -magnitude, magnitude)


def abstract_weight(kind: str, shape: tuple[int, ...], dtype: DTypeLike) -> Quantized:
    """The shapes and dtypes of a weight's arrays. `dtype` is that of INT4's scales."""
    *rows, columns = shape
    array: Any = jax.ShapeDtypeStruct
    groups = (*rows, columns // GROUPS[kind])
    if kind == "mxfp8":
        return Quantized(array(shape, FP8), array(groups, jnp.uint8))
    codes = array((*rows, columns // 2), jnp.uint8)
    if kind == "nvfp4":
        return Quantized(codes, array(groups, FP8), array(tuple(rows), jnp.float32))
    if kind == "mxfp4":
        return Quantized(codes, array(groups, jnp.uint8))
    return Quantized(codes, array(groups, dtype), zeros=None if kind == "int4" else array(groups, jnp.uint8))


def check_parts(op: str, name: str, weight: Quantized) -> None:
    """Raise unless the arrays of `weight` fit each other."""
    if weight.shape[-1] % (group := GROUPS[weight.kind]):
        raise ValueError(f"{op}: {name} has {weight.shape[-1]} columns; its format needs a multiple of {group}")
    like = abstract_weight(weight.kind, weight.shape, weight.scales.dtype)
    check_array(op, f"{name}.codes", weight.codes, like.codes.shape, like.codes.dtype)
    scale_dtype = jnp.floating if weight.kind.startswith("int4") else like.scales.dtype
    check_array(op, f"{name}.scales", weight.scales, like.scales.shape, scale_dtype)
    if weight.row_scales is not None:
        check_array(op, f"{name}.row_scales", weight.row_scales, weight.shape[:-1], jnp.float32)
    if weight.zeros is not None:
        if like.zeros is None:
            raise ValueError(f"{op}: {name} is {weight.kind} by its dtypes, and only INT4 has zeros")
        check_array(op, f"{name}.zeros", weight.zeros, like.zeros.shape, jnp.uint8)


type Weight = jax.Array | Quantized


def widened(weight: Weight, dtype: DTypeLike) -> jax.Array:
    return weight.dequantize(dtype) if isinstance(weight, Quantized) else weight
