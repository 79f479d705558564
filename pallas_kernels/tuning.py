"""The settings that a user can tune: the prefill threshold and the dispatch table. `Options` takes a copy of both."""

import functools
import json
import os
from pathlib import Path

from pallas_kernels.checks import check_at_least

FORMAT_VERSION = 1
TUNED_TOP_K = 16
SHIPPED_TABLE = Path(__file__).with_name("attention") / "dispatch.json"

type Ladder = tuple[tuple[int, int], ...]
"""Rising query-head rows, each with the decode kernel's splits from there on."""
type Table = dict[str, dict[str, Ladder]]
"""By device kind, then by geometry, as in "64/4"."""

_override: int | None = None


def set_prefill_threshold(rows: int | None) -> None:
    """Send sparse attention with `max_q_len` above 32 to the prefill kernels from this many query-head rows on.

    None restores the default, or the environment's `MSA_PREFILL_THRESHOLD`, which is read once. A function that
    `jax.jit` has already traced keeps its choice.
    """
    global _override
    if rows is not None:
        check_at_least("set_prefill_threshold", 0, rows=rows)
    _override = None if rows is None else int(rows)


def prefill_threshold() -> int | None:
    return _environment_threshold() if _override is None else _override


def table_path() -> Path:
    """Where `msa tune` saves."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "msa-jax" / "dispatch.json"


@functools.cache
def measured() -> Table:
    """The table that ships with the package, and over it the user's."""
    shipped = read_table(SHIPPED_TABLE)
    shipped["NVIDIA H200"] = shipped["NVIDIA H100 80GB HBM3"]  # It is the same chip, with other memory.
    return shipped | read_table(table_path())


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
    rungs = tuple(sorted((int(start), int(splits)) for start, splits in ladder))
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
