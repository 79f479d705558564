"""Quantized weights for products in FP8, which Hopper's tensor cores do at twice the rate of bfloat16.

Those take E4M3 on both sides, and cannot apply a scale in the middle of a sum. So each row of a weight gets one scale,
which multiplies the finished sum, and the scales of its groups are *folded* into its values. An 8-bit weight is then
ready as it is stored. A 4-bit one keeps a scale for each 16 columns, and `fp8_mgpu` looks up code times scale.

An operand is what one WGMMA takes, 64 rows by 128 columns. Like a patch of `packed.py`, it is one run of words. Lane
`(warp, g, t)` holds the rows `16 warp + 8 h + g`, and of each `half` of the columns the 16 from `16 t` on: one group.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.cache import FP8, FP8_MAX, round_to
from pallas_kernels.products.packed import PATCH, reordered
from pallas_kernels.products.quantized import GROUPS, Quantized, Unpacked, Weight, nibbles

COLUMNS = 2 * PATCH
"""Of an operand. They are as many bytes of a token as a patch's are in bfloat16."""
GROUP = GROUPS["nvfp4"]
SMALLEST_SCALE = 2.0**-100
"""Of a row or a token, so that one of zeros is not divided by zero."""
_GROUP_SCALES = 2.0**-5, 72
"""Within these, every 4-bit value but zero is a normal number in E4M3."""
_E2M1_MIDPOINTS = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5

# A group is two words of 4-bit codes, `p`, or four registers of E4M3, `p` and `r`.
_SIZES = {"warp": 4, "h": 2, "g": 8, "half": 2, "t": 4, "p": 2, "r": 2, "byte": 4}
_STORED = {8: "half p warp g t r h byte", 4: "half warp g t h p r byte"}
_CODES, _SCALES, _STORED_SCALES = "warp h g column half t p r byte", "warp h g column half t", "warp g t half h"


@dataclasses.dataclass(frozen=True)
class FoldedFormat:
    bits: int

    @property
    def code_words(self) -> int:
        return PATCH * COLUMNS * self.bits // 32

    @property
    def words(self) -> int:
        """In an operand. After 4-bit codes, each lane has a word with its four scales."""
        return self.code_words + (PATCH * COLUMNS // GROUP // 4 if self.bits == 4 else 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Folded(Quantized):
    """A weight whose products are done in FP8. It takes about the same memory as in a checkpoint."""

    format: FoldedFormat = dataclasses.field(metadata={"static": True})
    words: jax.Array
    """uint32 `[..., out / 64, in / 128, words in an operand]`."""
    row_scales: jax.Array

    @property
    def kind(self) -> str:
        return "mxfp8" if self.format.bits == 8 else "nvfp4"

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, rows, columns, _ = self.words.shape
        return (*leading, rows * PATCH, columns * COLUMNS)

    def unpack(self) -> Unpacked:
        return _unpack(self)


def can_fold(weight: Weight, shape: tuple[int, ...]) -> bool:
    """`shape` is the weight's, or that of a device's part. INT4 has too many values for the kernel's tables."""
    if not isinstance(weight, Quantized) or shape[-2] % PATCH or shape[-1] % COLUMNS:
        return False
    return weight.kind in ("nvfp4", "mxfp4") or (weight.kind == "mxfp8" and weight.row_scales is None)


@functools.partial(jax.jit, static_argnames="cut_by")
def fold(weight: Quantized, cut_by: str | None = None) -> Folded:
    """`weight`, which `can_fold`. Under `shard_map`, `cut_by` is the mesh's axis that cuts its columns, if one does.

    This rounds only values below 2^-14 of their row's largest, and in 4 bits, groups that lie below 2^-10 of it.
    """
    if len(weight.shape) > 2:
        return lax.map(functools.partial(fold, cut_by=cut_by), weight)
    parts, rows = weight.unpack(), weight.shape[0]
    values = dataclasses.replace(parts, row_scales=None).dequantize()

    def units_for(magnitudes: jax.Array) -> jax.Array:
        largest = magnitudes.max(axis=-1, keepdims=True)
        return _power_of_two_above((largest if cut_by is None else lax.pmax(largest, cut_by)) / FP8_MAX)

    if parts.kind == "mxfp8":
        units = units_for(jnp.abs(values))
        codes = _stored(_bits(round_to(values / units, FP8)), _CODES, _STORED[8])
        return Folded(FoldedFormat(8), _as_words(codes), units[:, 0])

    groups = values.reshape(rows, -1, GROUP)
    scales = jnp.abs(parts.group_scales()).repeat(groups.shape[1] // parts.scales.shape[1], axis=1)
    scales = jnp.where((groups != 0).any(axis=-1), scales, 0)  # Checkpoints give a group of zeros any scale.
    units = units_for(6 * scales)
    scales = jnp.clip(scales / units, *_GROUP_SCALES)
    steps = (groups / (scales * units)[..., None]).reshape(values.shape)
    codes = sum(jnp.abs(steps) > midpoint for midpoint in _E2M1_MIDPOINTS) | jnp.signbit(steps) << 3
    codes = _stored(jnp.uint8(codes), _CODES, _STORED[4])
    codes = _moved_signs(codes, _SIGN_ORDER).reshape(*codes.shape[:2], -1, 2)
    words = codes[..., 0] | codes[..., 1] << 4, _stored(_bits(scales.astype(FP8)), _SCALES, _STORED_SCALES)
    row_scales = units[:, 0] if parts.row_scales is None else units[:, 0] * parts.row_scales
    return Folded(FoldedFormat(4), _as_words(jnp.concatenate(words, axis=-1)), row_scales)


def in_e4m3(words: jax.Array, format: FoldedFormat) -> jax.Array:
    """What the tensor cores get of a weight's `words`: `[..., out, in]`. A code times its scale is rounded."""
    codes, scales = _parts(words, format)
    return codes if scales is None else round_to(Unpacked(codes, scales).dequantize(), FP8)


@jax.jit
def _unpack(weight: Folded) -> Unpacked:
    codes, scales = _parts(weight.words, weight.format)
    if scales is not None:
        return Unpacked(codes, scales, weight.row_scales)
    exponents = jnp.uint8(lax.bitcast_convert_type(weight.row_scales, jnp.uint32) >> 23)
    return Unpacked(codes, exponents[..., None].repeat(codes.shape[-1] // GROUPS["mxfp8"], axis=-1))


def _parts(words: jax.Array, format: FoldedFormat) -> tuple[jax.Array, jax.Array | None]:
    """The codes, and in 4 bits their scales, as a checkpoint has them."""
    *leading, rows, columns, _ = words.shape
    stored = lax.bitcast_convert_type(words, jnp.uint8).reshape(-1, columns, 4 * format.words)
    codes, scales = jnp.split(stored, [4 * format.code_words], axis=-1)

    def plain(x: jax.Array, axes: str, stored_axes: str) -> jax.Array:
        return reordered(x, f"column {stored_axes}", axes, _SIZES).reshape(*leading, rows * PATCH, -1)

    if format.bits == 8:
        return lax.bitcast_convert_type(plain(codes, _CODES, _STORED[8]), FP8), None
    codes = plain(_moved_signs(nibbles(codes), [*map(_SIGN_ORDER.index, range(8))]), _CODES, _STORED[4])
    scales = lax.bitcast_convert_type(plain(scales, _SCALES, _STORED_SCALES), FP8)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales


_SIGN_ORDER = [4, 0, 5, 1, 6, 2, 7, 3]
"""Whose sign each nibble of a word holds. Those of the first four values so lie where four bytes have theirs."""


def _moved_signs(codes: jax.Array, order: list[int]) -> jax.Array:
    by_word = codes.reshape(len(codes), -1, 8)
    return (by_word & 7 | jnp.stack([by_word[..., i] for i in order], axis=-1) & 8).reshape(codes.shape)


def _stored(x: jax.Array, axes: str, stored_axes: str) -> jax.Array:
    """`[out, n]` -> `[out / 64, in / 128, values in an operand]`."""
    x = reordered(x.reshape(-1, PATCH, x.shape[1]), axes, f"column {stored_axes}", _SIZES)
    return x.reshape(*x.shape[:2], -1)


def _as_words(stored: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(stored.reshape(*stored.shape[:2], -1, 4), jnp.uint32)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint8)


def _power_of_two_above(x: jax.Array) -> jax.Array:
    """Or equal to it. A NaN stays one, and so reaches the row's results."""
    bits = lax.bitcast_convert_type(jnp.maximum(x, SMALLEST_SCALE), jnp.uint32)
    power = lax.bitcast_convert_type((bits + jnp.uint32(0x007FFFFF)) & jnp.uint32(0x7F800000), jnp.float32)
    return jnp.where(jnp.isnan(x), x, power)
