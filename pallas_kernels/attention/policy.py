"""Which attention kernel runs on Hopper, and over how many CUDA blocks a row is split.

The choice rests on the device, the head geometry and the query-head rows: the rows of `q` times its heads. Triton's
kernel is no candidate, as the sweep never finds it more than a few percent faster.
"""

import math
from typing import NamedTuple

from pallas_kernels.mosaic import PAGE
from pallas_kernels.options import Options
from pallas_kernels.tuning import TUNED_TOP_K, Ladder

LONGEST_DECODE = 32
"""Up to this `max_q_len`, sparse attention always takes the decode kernel."""
LONGEST_DENSE_DECODE = 8
PREFILL_ROWS = 16384
"""From this many query-head rows on, sharing pages among a prompt's tokens repays the cost of sorting them."""
FP8_PREFILL_ROWS = {8: 24576, 16: 49152}
"""The same for an FP8 cache, whose pages the decode kernel reads about twice as fast, by the heads of a group."""
FLASH_PAIRS = 512
"""From this many tokens times groups on, it pays to look for tiles that the flash kernel could take over."""
SORTING_COST = {8: 0.68, 16: 1.12}
"""Of one choice in the sorted kernel, by the heads of a group, in the flash kernel's visits (see `unions_mgpu`)."""
DECODING_COST = {8: 1.3, 16: 1.15}
"""The same in the decode kernel, from an FP8 cache."""
FEW_BLOCKS = 48
"""Among this few, even unrelated tokens choose so alike that sorting gains nothing."""
LARGEST_CLUSTER = 8
"""The splits of a row make a cluster, and CUDA promises one this large. A table may ask for 16, having measured it."""
MOST_INVARIANT_BLOCKS = 16
"""Hopper's largest cluster, since an invariant row has a split for each of its blocks."""


class Splits(NamedTuple):
    number: int
    """The CUDA blocks that share a row in the decode kernel, or 0 for the prefill kernels."""
    reason: str


def splits(
    q_shape: tuple[int, ...], groups: int, max_q_len: int, top_k: int | None, options: Options, *, fp8: bool
) -> Splits:
    """`top_k` is None for dense attention."""
    tokens, heads, _ = q_shape
    if options.invariant and top_k is None:
        return Splits(0, "prefill kernel, which alone gives a row one order of summation")
    if options.invariant and (top_k or 0) > MOST_INVARIANT_BLOCKS:
        raise ValueError(f"invariant=True takes a top_k of up to {MOST_INVARIANT_BLOCKS}, and it is {top_k}")
    if top_k is None:
        decode = max_q_len <= LONGEST_DENSE_DECODE
        return Splits(int(decode), f"{'decode' if decode else 'prefill'} kernel, as max_q_len is {max_q_len}")
    rows, threshold = tokens * heads, options.prefill_threshold
    if threshold is None:
        threshold = FP8_PREFILL_ROWS[_padded_heads(heads, groups)] if fp8 else PREFILL_ROWS
    if max_q_len > LONGEST_DECODE and rows >= threshold:
        return Splits(0, f"prefill kernels, as {rows} query-head rows reach the threshold, {threshold}")
    if options.invariant:
        return Splits(1 << (top_k - 1).bit_length(), "decode kernel with a split for each block")
    ladder = dict(options.ladders).get(f"{heads}/{groups}")
    if ladder and top_k == TUNED_TOP_K:
        count = rung(ladder, rows)
        return Splits(count, f"decode kernel with {count} splits, measured for {rows} query-head rows")
    wave = 2 * options.multiprocessors
    most = min(max(wave // (tokens * groups), 1), top_k, LARGEST_CLUSTER)
    blocks_each = math.ceil(top_k / most)
    count = math.ceil(top_k / blocks_each)  # More would leave the longest split as long, and some empty.
    return Splits(count, f"decode kernel with {count} splits, the default for {rows} query-head rows")


def sorting_cost(q_shape: tuple[int, ...], groups: int, table_shape: tuple[int, ...]) -> float | None:
    """`SORTING_COST`, or None where the rows of a full bucket see so few blocks that sorting is not worth a launch."""
    tokens, heads, _ = q_shape
    requests, width = table_shape
    mean_visible = width - tokens / requests / PAGE / 2
    return None if mean_visible <= FEW_BLOCKS else SORTING_COST[_padded_heads(heads, groups)]


def decoding_cost(
    q_shape: tuple[int, ...], groups: int, max_q_len: int, options: Options, *, fp8: bool
) -> float | None:
    """`DECODING_COST`, or None where the decode kernel runs alone: as it does below any threshold of the user's."""
    tokens, heads, _ = q_shape
    is_small = max_q_len <= LONGEST_DECODE or tokens * groups < FLASH_PAIRS
    if is_small or options.invariant or options.prefill_threshold is not None:
        return None
    return DECODING_COST[_padded_heads(heads, groups)] * (1 if fp8 else 2)


def _padded_heads(heads: int, groups: int) -> int:
    return 8 if heads // groups <= 8 else 16


def rung(ladder: Ladder, rows: int) -> int:
    return next(splits for start, splits in reversed(ladder) if start <= rows)
