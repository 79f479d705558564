"""What a CUDA block of a product is given: its weights, its tokens and its shared memory."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from pallas_kernels.mosaic import Ref
from pallas_kernels.products import folded
from pallas_kernels.products.folded import Folded, FoldedFormat
from pallas_kernels.products.packed import PATCH, Packed, pack
from pallas_kernels.products.quantized import Quantized, Weight

ROW_SCALE_WORDS = PATCH // 2
"""A transposed patch is followed in shared memory by its row scales, in bfloat16."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """A weight as a kernel's argument. Inside the kernel its arrays are refs."""

    data: Any
    """bfloat16 `[E, out, in]`, or packed words `[E, out / 64, words in a row of patches]`."""
    row_scales: Any
    format: Any = dataclasses.field(metadata={"static": True})
    """A `Format`, a `FoldedFormat`, or None for bfloat16."""
    rows: int = dataclasses.field(metadata={"static": True})
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})
    """If so, it stands for the transpose of `data`, and `rows` counts that one's. See `transposed_mgpu`."""

    @staticmethod
    def of(weight: Weight) -> "Matrix":
        weight = pack(weight) if isinstance(weight, Quantized) and not isinstance(weight, Folded) else weight
        weight = weight[None] if len(weight.shape) == 2 else weight
        if not isinstance(weight, Packed | Folded):
            return Matrix(weight, None, None, weight.shape[1])
        words = weight.words.reshape(*weight.words.shape[:2], -1)
        return Matrix(words, weight.row_scales, weight.format, weight.shape[1])

    @property
    def in_fp8(self) -> bool:
        return isinstance(self.format, FoldedFormat)

    @property
    def operand_columns(self) -> int:
        """What one WGMMA takes: 128 bytes of a token."""
        return folded.COLUMNS if self.in_fp8 else PATCH


class Tokens(NamedTuple):
    """A product's other argument: bfloat16 `[T, in]`, or E4M3 with a scale for each row of the result."""

    data: Any
    scales: Any = None


def operand_bytes(weights: Sequence[Matrix]) -> int:
    """The room that one WGMMA's operand of any of them needs."""
    return 4 * max(w.format.words + ROW_SCALE_WORDS * w.transposed if w.format else PATCH**2 // 2 for w in weights)


class Scratch(NamedTuple):
    x: Ref
    weights: Ref
    out: Ref
    ready: Ref
    free: Ref = None
    """Only where a warpgroup of its own brings the copies."""
    cluster: Any = None
    """Only where the columns are split."""
    is_producer: bool | None = None
    """Set inside such a kernel, for that warpgroup."""


class Task(NamedTuple):
    """The tokens from `x_row` on, times one N tile of `weight[expert]`, go to `out` from `out_row` on."""

    x: Tokens
    x_row: jax.Array | int
    weight: Matrix
    expert: jax.Array | int
    n_tile: jax.Array
    out: Ref
    out_row: jax.Array | int
    tokens: jax.Array | None = None
    """If given, these rows of `x` are the tokens, as `rows_mgpu.load_tokens` gives them."""
    halves: Ref = None
    """If given, the two arguments of the activation are written here too, side by side."""
    early: bool = False
    """If so, the kernel has not waited for its inputs yet. The ring does that, once it has asked for its weights."""
