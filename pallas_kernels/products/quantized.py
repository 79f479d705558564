"""Weights that stay in 8 or 4 bits in device memory."""

import dataclasses
from typing import Any, Self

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


class Quantized:
    """A weight `[..., out, in]` in 8 or 4 bits, made from a checkpoint's arrays. Their dtypes tell its kind.

    MXFP8: `codes` are E4M3, and `scales` `[..., out, in / 32]` are uint8 exponents with a bias of 127.
    In the others, `codes` `[..., out, in / 2]` are uint8, two values each, the even column in the low nibble.
    NVFP4: the values are E2M1, and `scales` `[..., out, in / 16]` are E4M3.
    MXFP4: the values are E2M1, and `scales` are as in MXFP8.
    INT4: a value is its nibble minus 8, or minus its group's entry in the uint8 `zeros`. `scales` are floats. Both are
    `[..., out, in / 32]`.

    The float32 `row_scales` `[..., out]` multiply whole rows.

    Each layout is a subclass and a pytree. `Unpacked` holds those arrays, and is what calling this class gives. `pack`
    gives a `Packed`, and products in FP8 take a `Folded`. What is defined here holds for all.
    """

    row_scales: jax.Array | None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(Unpacked if cls is Quantized else cls)

    def __init__(
        self, codes: jax.Array, scales: jax.Array, row_scales: jax.Array | None = None, zeros: jax.Array | None = None
    ) -> None:
        """For `help` and type checkers. What runs is the `__init__` of `Unpacked`, which takes the same."""

    @property
    def kind(self) -> str:
        """A key of `GROUPS`."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def unpack(self) -> "Unpacked":
        """The same weight with its `codes`, `scales` and `zeros` as checkpoints store them. A packed one is copied."""
        raise NotImplementedError

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The weight's values, as a plain array."""
        weight = self.unpack()
        scales = weight.group_scales()
        if weight.row_scales is not None:
            scales = scales * weight.row_scales[..., None]
        return (_unscaled(weight) * scales[..., None]).reshape(weight.shape).astype(dtype)

    def __getitem__(self, index: jax.Array | int | None) -> Self:
        """Index the first axis."""
        return jax.tree.map(lambda x: x[index], self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Unpacked(Quantized):
    """A quantized weight, laid out as checkpoints store it."""

    codes: jax.Array
    scales: jax.Array
    row_scales: jax.Array | None = None
    zeros: jax.Array | None = None

    @property
    def kind(self) -> str:
        if self.codes.dtype == FP8:
            return "mxfp8"
        if self.scales.dtype == FP8:
            return "nvfp4"
        if self.scales.dtype == jnp.uint8:
            return "mxfp4"
        return "int4" if self.zeros is None else "int4-asymmetric"

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * (1 if self.kind == "mxfp8" else 2))

    def unpack(self) -> "Unpacked":
        return self

    def group_scales(self) -> jax.Array:
        """The values of `scales`, in float32."""
        if self.scales.dtype == jnp.uint8:
            return lax.bitcast_convert_type(self.scales.astype(jnp.int32) << 23, jnp.float32)
        return self.scales.astype(jnp.float32)


def _unscaled(weight: Unpacked) -> jax.Array:
    """The values before scaling: float32 `[..., out, groups, columns in a group]`."""
    if weight.kind == "mxfp8":
        return weight.codes.astype(jnp.float32).reshape(*weight.scales.shape, -1)
    codes = nibbles(weight.codes).reshape(*weight.scales.shape, -1)
    if weight.kind in ("nvfp4", "mxfp4"):
        return _e2m1(codes)
    return codes.astype(jnp.float32) - (INT4_ZERO if weight.zeros is None else weight.zeros[..., None])


def nibbles(codes: jax.Array) -> jax.Array:
    """uint8 `[...]` -> `[..., 2]`, the low one first."""
    return jnp.stack([codes & 15, codes >> 4], axis=-1)


def _e2m1(codes: jax.Array) -> jax.Array:
    """The top bit is the sign, and the rest count through 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    step = (codes & 7).astype(jnp.float32)
    magnitude = jnp.where(step <= 4, step / 2, jnp.where(step < 7, step - 2, 6))
    return jnp.where(codes & 8, -magnitude, magnitude)


def abstract_weight(kind: str, shape: tuple[int, ...], dtype: DTypeLike) -> Unpacked:
    """The shapes and dtypes of a weight's arrays. `dtype` is that of INT4's scales."""
    *rows, columns = shape
    array: Any = jax.ShapeDtypeStruct
    groups = (*rows, columns // GROUPS[kind])
    if kind == "mxfp8":
        return Unpacked(array(shape, FP8), array(groups, jnp.uint8))
    codes = array((*rows, columns // 2), jnp.uint8)
    if kind == "nvfp4":
        return Unpacked(codes, array(groups, FP8), array(tuple(rows), jnp.float32))
    if kind == "mxfp4":
        return Unpacked(codes, array(groups, jnp.uint8))
    return Unpacked(codes, array(groups, dtype), zeros=None if kind == "int4" else array(groups, jnp.uint8))


def check_parts(op: str, name: str, weight: Unpacked) -> None:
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
