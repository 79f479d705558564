"""What the Triton kernels share on the device: reading `Spans`, the range of ranked blocks, and widening E4M3.

Each program works out its own place from the lengths. That takes less time than the launch of a planning step.
"""

import triton
import triton.language as tl

type Spans = tuple[tl.tensor, tl.tensor, tl.tensor]
"""For each request: its first row, its live rows, and its length."""


@triton.jit
def load_spans(
    q_lens_ptr: tl.tensor, kv_lens_ptr: tl.tensor, requests: int, rows: int, max_q_len: int, capacity: int,
    REQUESTS: tl.constexpr,
) -> Spans:  # fmt: skip
    """As in `spans.live_rows`, a request whose lengths contradict the shapes keeps its rows, but none is live."""
    request = tl.arange(0, REQUESTS)
    q_lens = tl.minimum(tl.maximum(tl.load(q_lens_ptr + request, request < requests, 0), 0), rows + 1)
    kv_lens = tl.load(kv_lens_ptr + request, request < requests, 0)
    ends = tl.cumsum(q_lens, 0)
    fits = (ends <= rows) & (q_lens <= max_q_len) & (q_lens <= kv_lens) & (kv_lens <= capacity)
    return ends - q_lens, tl.where(fits, q_lens, 0), kv_lens


@triton.jit
def locate(row: tl.tensor, starts: tl.tensor, q_lens: tl.tensor, kv_lens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The request of a row, and how many tokens the row sees. Both are 0 for padding."""
    owns = (starts <= row) & (row < starts + q_lens)
    return pick(owns, tl.arange(0, starts.shape[0])), pick(owns, kv_lens - q_lens + row - starts + 1)


@triton.jit
def pick(mask: tl.tensor, values: tl.tensor) -> tl.tensor:
    """The one value under the mask, or 0. Triton cannot index a vector in registers."""
    return tl.sum(tl.where(mask, values, 0), 0)


@triton.jit
def ranked_end(visible: tl.tensor, TOP_K: tl.constexpr, LOCAL: tl.constexpr, INIT: tl.constexpr) -> tl.tensor:
    """A row ranks the blocks from `INIT` to here, as `ranking.Quota` has it: none if it gets all that are `visible`."""
    return tl.where(visible > TOP_K, visible - LOCAL, INIT)


# Four bytes become two pairs of float16. Moved down one bit, E4M3's exponent and mantissa read as a float16 that is 256
# times too small, subnormals included. Only in NaN are all seven bits set, so only there does adding one carry into
# the top bit of the exponent. This is PTX because Triton would not work on both halves of a register at once.
_WIDEN = tl.constexpr("""{
.reg .b32 pair, magnitude, carry, factor;
mov.b32 factor, 0x5c005c00;
""" + "".join(f"""
prmt.b32 pair, $2, 0, {selector};
and.b32 magnitude, pair, 0x7f007f00;
shr.u32 magnitude, magnitude, 1;
add.u32 carry, magnitude, 0x00800080;
lop3.b32 magnitude, carry, 0x40004000, magnitude, 0xea;
lop3.b32 pair, pair, 0x80008000, magnitude, 0xea;
mul.f16x2 {result}, pair, factor;
""" for result, selector in (("$0", "0x1404"), ("$1", "0x3424"))) + "}")  # fmt: skip


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """E4M3, or its bytes, as float16, which is exact. Other types stay as they are."""
    if x.dtype == tl.uint8:
        x = tl.inline_asm_elementwise(_WIDEN, "=r,=r,r", [x], tl.float16, is_pure=True, pack=4)
    elif x.dtype == tl.float8e4nv:
        x = x.to(tl.float16)
    return x
