"""Which attention kernel runs on Hopper, and over how many CUDA blocks a row is split.

The choice rests on the device, the head geometry and the query-head rows: the rows of `q` times its heads. Triton's
kernel is no candidate, as the sweep never finds it more than a few percent faster.
"""

import functools
import json
import os
from pathlib import Path
from typing import NamedTuple

import jax

from pallas_kernels import mosaic
from pallas_kernels.checks import check_at_least

FORMAT_VERSION = 1
LONGEST_DECODE = 32
"""Up to this `max_q_len`, sparse attention always takes the decode kernel."""
PREFILL_ROWS = 16384
"""From this many query-head rows on, sharing pages among a prompt's tokens repays the cost of sorting them."""
FP8_PREFILL_ROWS = 49152
"""The same for an FP8 cache, whose pages the decode kernel reads about twice as fast."""
SORTING_COST = {8: 0.68, 16: 1.12}
"""Of one choice in the sorted kernel, by the heads of a group, in the flash kernel's visits (see `unions_mgpu`)."""
FEW_BLOCKS = 48
"""Among this few, even unrelated tokens choose so alike that sorting gains nothing."""
LARGEST_CLUSTER = 8
"""The splits of a row make a cluster, and CUDA promises one this large. A table may ask for 16, having measured it."""
TUNED_TOP_K = 16
SHIPPED_TABLE = Path(__file__).with_name("dispatch.json")

type Ladder = list[tuple[int, int]]
"""Rising query-head rows, each with the splits to use from there on."""
type Table = dict[str, dict[str, Ladder]]
"""By device kind, then by geometry, as in "64/4"."""

_override: int | None = None


class Strategy(NamedTuple):
    splits: int
    """0 for the prefill kernels."""
    reason: str


def set_prefill_threshold(rows: int | None) -> None:
    """Send sparse attention with `max_q_len` above 32 to the prefill kernels from this many query-head rows on.

    None restores the default, or the environment's `MSA_PREFILL_THRESHOLD`, which is read once. A function that
    `jax.jit` has already traced keeps its choice.
    """
    global _override
    if rows is not None:
        check_at_least("set_prefill_threshold", 0, rows=rows)
    _override = rows


def plan(
    q_shape: tuple[int, ...], groups: int, max_q_len: int, top_k: int | None, *, fp8: bool, interpret: bool = False
) -> Strategy:
    """`top_k` is None for dense attention."""
    tokens, heads, _ = q_shape
    if top_k is None:
        decode = max_q_len <= 8
        return Strategy(int(decode), f"{'decode' if decode else 'prefill'} kernel, as max_q_len is {max_q_len}")
    rows, threshold = tokens * heads, _environment_threshold() if _override is None else _override
    if threshold is None:
        threshold = FP8_PREFILL_ROWS if fp8 else PREFILL_ROWS
    if max_q_len > LONGEST_DECODE and rows >= threshold:
        return Strategy(0, f"prefill kernels, as {rows} query-head rows reach the threshold, {threshold}")
    ladder = measured().get(jax.devices()[0].device_kind, {}).get(f"{heads}/{groups}")
    if ladder and top_k == TUNED_TOP_K:
        splits = rung(ladder, rows)
        return Strategy(splits, f"decode kernel with {splits} splits, measured for {rows} query-head rows")
    wave = 2 * mosaic.multiprocessors(interpret)
    splits = min(max(wave // (tokens * groups), 1), top_k, LARGEST_CLUSTER)
    splits = -(-top_k // -(-top_k // splits))  # the fewest that leave none with more blocks than that
    return Strategy(splits, f"decode kernel with {splits} splits, the default for {rows} query-head rows")


def sorting_cost(q_shape: tuple[int, ...], groups: int, table_shape: tuple[int, ...]) -> float | None:
    """`SORTING_COST`, or None where the rows of a full bucket see so few blocks that sorting is not worth a launch."""
    tokens, heads, _ = q_shape
    requests, width = table_shape
    mean_visible = width - tokens / requests / mosaic.PAGE / 2
    return None if mean_visible <= FEW_BLOCKS else SORTING_COST[8 if heads // groups <= 8 else 16]


def rung(ladder: Ladder, rows: int) -> int:
    return next(splits for start, splits in reversed(ladder) if start <= rows)


def table_path() -> Path:
    """Where `msa tune` saves."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "msa-jax" / "dispatch.json"


@functools.cache
def measured() -> Table:
    """The table that ships with the package, and over it the user's."""
    return read_table(SHIPPED_TABLE) | read_table(table_path())


def read_table(path: Path) -> Table:
    if not path.exists():
        return {}
    try:
        saved = json.loads(path.read_bytes())
        if saved["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"its format version is {saved['format_version']}, and this release reads {FORMAT_VERSION}"
            )
        return {
            device: {geometry: _checked(ladder) for geometry, ladder in ladders.items()}
            for device, ladders in saved["devices"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is no dispatch table ({error}); delete it and run `msa tune` again") from None


def _checked(ladder: list[list[int]]) -> Ladder:
    rungs = sorted((int(start), int(splits)) for start, splits in ladder)
    if not rungs or rungs[0][0] != 0 or any(not 1 <= splits <= TUNED_TOP_K for _, splits in rungs):
        raise ValueError(f"{ladder} must start at 0 rows and give 1 to {TUNED_TOP_K} splits")
    return rungs


@functools.cache
def _environment_threshold() -> int | None:
    text = os.environ.get("MSA_PREFILL_THRESHOLD", "").strip()
    if not text:
        return None
    if not text.isdecimal():
        raise ValueError(f"MSA_PREFILL_THRESHOLD is {text!r}; it must be a whole number of query-head rows")
    return int(text)
