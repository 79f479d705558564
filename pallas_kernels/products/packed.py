"""Quantized weights in the order in which the Hopper kernels read them.

A weight is cut into patches of 64 rows by 64 columns, the left operand of one WGMMA. A patch is one run of 32-bit
words, its codes, scales and zero points, so one plain copy brings it to shared memory. There each lane finds its own
values side by side, with their bits arranged so that a few shifts and masks turn a word into bfloat16 registers.

Lane `(warp, g, t)` of a WGMMA holds the elements at row `16 warp + 8 h + g` and column `8 c + 2 t + b`. Its register
`2 c + h` has `b = 0` in the low half and `b = 1` in the high half.
"""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.cache import BF16, FP8
from pallas_kernels.checks import check_type
from pallas_kernels.products.quantized import GROUPS, Quantized, Unpacked, check_parts, nibbles

PATCH = 64


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How 16 bits hold several small floats, so that each can be moved to where a bfloat16 has its own fields.

    There it reads as its true value times `2 ** -shortfall`, subnormals too, since only the exponent's bias differs.
    An integer is all fraction, and so reads as a subnormal.
    """

    bits: int
    fraction_bits: int
    signed: bool
    shortfall: int
    moves: tuple[tuple[tuple[int, int], ...], ...]
    """For each of the floats, the left shifts and masks whose results are joined."""

    def spread(self, words: jax.Array) -> list[jax.Array]:
        """The bfloat16 bit patterns in uint16 or uint32 `words`. In the latter, each result holds two."""
        both_halves = 0x10001 if words.dtype == jnp.uint32 else 1

        def moved(shift: int, mask: int) -> jax.Array:
            return _shifted(words, shift) & words.dtype.type(mask * both_halves)

        return [functools.reduce(operator.or_, (moved(*move) for move in moves)) for moves in self.moves]

    def encode(self, codes: jax.Array) -> jax.Array:
        """Bit patterns `[..., floats, 2]` -> uint32 `[...]`: the inverse of `decode`."""
        codes = codes.astype(jnp.uint16)
        sign = codes >> self._magnitude_bits << 15
        patterns = sign | (codes & self._magnitude_mask) << (7 - self.fraction_bits)
        parts = [
            _shifted(patterns[..., i, :] & jnp.uint16(mask), -shift)
            for i, moves in enumerate(self.moves)
            for shift, mask in moves
        ]
        return lax.bitcast_convert_type(functools.reduce(operator.or_, parts), jnp.uint32)

    def decode(self, words: jax.Array) -> jax.Array:
        """uint32 `[...]` -> the bit patterns as checkpoints have them, `[..., floats, 2]`."""
        patterns = jnp.stack(self.spread(lax.bitcast_convert_type(words, jnp.uint16)), axis=-2)
        magnitude = patterns >> (7 - self.fraction_bits) & self._magnitude_mask
        return (patterns >> 15 << self._magnitude_bits | magnitude).astype(self.storage)

    @property
    def storage(self) -> DTypeLike:
        """The unsigned integer that holds one bit pattern."""
        return jnp.uint16 if self.bits == 16 else jnp.uint8

    @property
    def _magnitude_bits(self) -> int:
        return self.bits - 1 if self.signed else self.bits

    @property
    def _magnitude_mask(self) -> int:
        return 2**self._magnitude_bits - 1


def _shifted(x: jax.Array, left: int) -> jax.Array:
    if left == 0:
        return x
    return x << left if left > 0 else x >> -left


E8M0 = Encoding(bits=8, fraction_bits=0, signed=False, shortfall=0, moves=(((7, 0x7F80),), ((-1, 0x7F80),)))
E4M3 = Encoding(
    bits=8, fraction_bits=3, signed=True, shortfall=120, moves=(((0, 0x87F0),), ((4, 0x80F0), (-4, 0x0700)))
)
E2M1 = Encoding(
    bits=4,
    fraction_bits=1,
    signed=True,
    shortfall=126,
    moves=(((0, 0x81C0),), ((3, 0x81C0),), ((6, 0x81C0),), ((1, 0x8000), (-4, 0x00C0), (-5, 0x0100))),
)
BFLOAT16 = Encoding(bits=16, fraction_bits=7, signed=True, shortfall=0, moves=(((0, 0xFFFF),),))
UINT8 = Encoding(bits=8, fraction_bits=7, signed=False, shortfall=133, moves=(((0, 0x00FF),), ((-8, 0x00FF),)))
UINT4 = Encoding(
    bits=4, fraction_bits=7, signed=False, shortfall=133, moves=tuple(((-4 * i, 0x000F),) for i in range(4))
)


@dataclasses.dataclass(frozen=True)
class Format:
    kind: str
    codes: Encoding
    scales: Encoding
    zeros: Encoding | None = None

    @property
    def group(self) -> int:
        """How many columns share a scale."""
        return GROUPS[self.kind]

    @property
    def code_words(self) -> int:
        return PATCH * PATCH * self.codes.bits // 32

    @property
    def scale_words(self) -> int:
        return PATCH * PATCH // self.group * self.scales.bits // 32

    @property
    def zero_words(self) -> int:
        return PATCH * PATCH // self.group * self.zeros.bits // 32 if self.zeros else 0

    @property
    def words(self) -> int:
        """In a patch."""
        return self.code_words + self.scale_words + self.zero_words


FORMATS = {
    format.kind: format
    for format in (
        Format("mxfp8", E4M3, E8M0),
        Format("nvfp4", E2M1, E4M3),
        Format("mxfp4", E2M1, E8M0),
        Format("int4", UINT4, BFLOAT16),
        Format("int4-asymmetric", UINT4, BFLOAT16, zeros=UINT8),
    )
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed(Quantized):
    """A quantized weight in the kernels' order. It takes the same memory as in a checkpoint's."""

    format: Format = dataclasses.field(metadata={"static": True})
    words: jax.Array
    """uint32 `[..., out / 64, in / 64, words in a patch]`."""
    row_scales: jax.Array | None = None

    @property
    def kind(self) -> str:
        return self.format.kind

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, rows, columns, _ = self.words.shape
        return (*leading, rows * PATCH, columns * PATCH)

    def unpack(self) -> Unpacked:
        return _unpack(self)


def can_pack(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 2 and shape[-2] % PATCH == 0 and shape[-1] % PATCH == 0


def pack(weight: Quantized) -> Packed:
    """`weight` as the Hopper kernels read it. They repack any other `Quantized` in every call, so do it once.

    INT4's scales are rounded to bfloat16, as the kernels multiply in that. Nothing else changes its value.
    """
    if isinstance(weight, Packed):
        return weight
    check_type("pack", "weight", weight, Quantized)
    if not can_pack(weight.shape):
        raise ValueError(f"pack: weight has shape {list(weight.shape)}; the last two must be multiples of {PATCH}")
    check_parts("pack", "weight", weight.unpack())
    return _pack(weight.unpack())


# A patch's axes in a checkpoint, and in words. `load` counts a lane's 16-byte loads, and `word` the words of one. The
# floats of a word are registers: `h` with 8-bit codes, and `c` (here the lowest bit of it) and `h` with 4-bit ones.
_SIZES = {"warp": 4, "h": 2, "g": 8, "t": 4, "b": 2, "load": 2, "word": 4, "c": 2, "scale_word": 2, "group": 2}
_CODE_AXES_BY_BITS = {
    8: ("warp h g", "load word t b", "load warp g t word h b"),
    4: ("warp h g", "word c t b", "warp g t word c h b"),
}
_SCALE_AXES_BY_GROUP = {
    32: ("warp h g", "group", "warp g group h"),
    16: ("warp h g", "scale_word group", "warp g scale_word group h"),
}


def reordered(x: jax.Array, before: str, after: str, sizes: dict[str, int]) -> jax.Array:
    """`x` with all but its first axis split into the axes `before`, in the order `after`. One of them needs no size."""
    names = before.split()
    x = x.reshape(len(x), *(sizes.get(name, -1) for name in names))
    return x.transpose([0, *(1 + names.index(name) for name in after.split())])


def _to_patches(x: jax.Array, axes: tuple[str, str, str], encoding: Encoding) -> jax.Array:
    """`[rows of patches, 64, columns]` -> uint32 `[rows of patches, columns of patches, words]`."""
    rows, columns, packed = axes
    x = reordered(x, f"{rows} patch {columns}", f"patch {packed}", _SIZES)
    return encoding.encode(x.reshape(*x.shape[:2], -1, len(encoding.moves), 2))


def _from_patches(words: jax.Array, axes: tuple[str, str, str], encoding: Encoding) -> jax.Array:
    rows, columns, packed = axes
    x = reordered(encoding.decode(words), f"patch {packed}", f"{rows} patch {columns}", _SIZES)
    return x.reshape(len(words), PATCH, -1)


@jax.jit
def _pack(weight: Unpacked) -> Packed:
    *leading, rows, columns = weight.shape
    format = FORMATS[weight.kind]
    codes = lax.bitcast_convert_type(weight.codes, jnp.uint8)
    scales = weight.scales.astype(BF16) if format.scales == BFLOAT16 else weight.scales
    scales = lax.bitcast_convert_type(scales, format.scales.storage)
    row_scales = weight.row_scales
    # Moving its bits would turn E4M3's NaN into 480, so a NaN is passed on to the scale above it.
    if format.scales == E4M3 and row_scales is not None:
        row_scales = jnp.where(jnp.isnan(weight.scales).any(axis=-1), jnp.nan, row_scales)
    if format.codes == E4M3:
        scales = jnp.where(jnp.isnan(weight.codes).reshape(*scales.shape, -1).any(axis=-1), 255, scales)
    else:
        codes = nibbles(codes)

    def by_group(x: Any, encoding: Encoding) -> jax.Array:
        return _to_patches(x.reshape(-1, PATCH, x.shape[-1]), _SCALE_AXES_BY_GROUP[format.group], encoding)

    parts = [
        _to_patches(codes.reshape(-1, PATCH, columns), _CODE_AXES_BY_BITS[format.codes.bits], format.codes),
        by_group(scales, format.scales),
    ]
    if format.zeros:
        parts.append(by_group(weight.zeros, format.zeros))
    words = jnp.concatenate(parts, axis=-1)
    return Packed(format, words.reshape(*leading, rows // PATCH, columns // PATCH, format.words), row_scales)


@jax.jit
def _unpack(weight: Packed) -> Unpacked:
    format, rows = weight.format, weight.shape[:-1]
    words = weight.words.reshape(-1, *weight.words.shape[-2:])
    codes, scales, zeros = jnp.split(words, [format.code_words, format.code_words + format.scale_words], axis=-1)

    def by_group(words: jax.Array, encoding: Encoding) -> jax.Array:
        return _from_patches(words, _SCALE_AXES_BY_GROUP[format.group], encoding).reshape(*rows, -1)

    codes = _from_patches(codes, _CODE_AXES_BY_BITS[format.codes.bits], format.codes).reshape(*rows, -1)
    scale_dtype = {E8M0: jnp.dtype("uint8"), E4M3: FP8, BFLOAT16: BF16}[format.scales]
    return Unpacked(
        lax.bitcast_convert_type(codes, FP8) if format.codes == E4M3 else codes[..., ::2] | codes[..., 1::2] << 4,
        lax.bitcast_convert_type(by_group(scales, format.scales), scale_dtype),
        weight.row_scales,
        by_group(zeros, format.zeros) if format.zeros else None,
    )
