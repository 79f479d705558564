"""Measure the sparse decode kernels and their splits on this GPU, and fit the policy's table to the times."""

import functools
import json
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import mosaic, timing, triton_launch
from pallas_kernels.attention import attend_mgpu, policy, sparse_attention
from pallas_kernels.attention.policy import TUNED_TOP_K, Ladder
from pallas_kernels.cache import FP8, Cache, init_cache
from pallas_kernels.mosaic import DIM, PAGE
from pallas_kernels.spans import Spans

GROUPS = (4, 2, 1)
CONTEXTS = (8192, 200064)
FITTED_Q_LENS, HELD_OUT_Q_LENS = (1, 2, 4, 8), (3, 5, 6, 7)
FITTED_BATCHES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64)
HELD_OUT_BATCHES = (1, 2, 4, 8, 16, 32, 64)
TRITON = 0
"""Stands among the splits for the Triton kernel, which chooses its own. It is timed only to judge the fit against."""
_HEADS, _PAGES, _REQUESTS = 16, 32768, 64


class Point(NamedTuple):
    groups: int
    batch: int
    q_len: int
    context: int

    @property
    def geometry(self) -> str:
        return f"{self.groups * _HEADS}/{self.groups}"

    @property
    def rows(self) -> int:
        return self.batch * self.q_len * self.groups * _HEADS


type Times = dict[Point, dict[int, float]]
"""Microseconds, by splits."""


def shapes() -> dict[tuple[int, int], list[Point]]:
    """The points by groups and tokens. Those of one shape share their compiled programs."""
    sizes = [(b, q) for b in FITTED_BATCHES for q in FITTED_Q_LENS]
    sizes += [(b, q) for b in HELD_OUT_BATCHES for q in HELD_OUT_Q_LENS]
    out: dict[tuple[int, int], list[Point]] = {}
    for point in (Point(g, b, q, context) for g in GROUPS for b, q in sizes for context in CONTEXTS):
        out.setdefault((point.groups, point.batch * point.q_len), []).append(point)
    return out


def candidates(groups: int, tokens: int) -> list[int]:
    """The splits that give each multiprocessor from half a block to ten."""
    count, pairs = mosaic.multiprocessors(), groups * tokens
    options = [s for s in (1, 2, 3, 4, 6, 8, 16) if count / 2 <= s * pairs <= 10 * count]
    return (options or [1 if pairs > count else 16]) + [TRITON] * triton_launch.launches_in_graphs()


def compile_shape(groups: int, tokens: int) -> dict[int, Any]:
    def call(splits: int, shared: tuple, table: jax.Array) -> jax.Array:
        q, cache, blocks, q_lens, kv_lens = shared
        spans = Spans(table, q_lens, kv_lens, min(tokens, 8))
        if splits == TRITON:
            return sparse_attention(q, cache, blocks, spans, backend="triton")
        return attend_mgpu.attention(q, cache, blocks, spans, scale=DIM**-0.5, splits=splits, interpret=False)

    timing.normal.lower(0, _cache_shape(groups)._k.shape, FP8).compile()
    inputs = _inputs(Point(groups, 1, tokens, CONTEXTS[0]), _cache_shape(groups)), _tables()[: _calls(groups, tokens)]
    return {s: timing.program(functools.partial(call, s)).lower(*inputs).compile() for s in candidates(groups, tokens)}


def time_shape(programs: dict[int, Any], points: list[Point]) -> Iterator[tuple[Point, dict[int, float]]]:
    for point in points:
        cache, tables = _device_data(point.groups)
        inputs = jax.device_put(_inputs(point, cache)), tables[: _calls(point.groups, point.batch * point.q_len)]
        yield point, {s: timing.kernel_microseconds(run, *inputs) / len(inputs[1]) for s, run in programs.items()}


def fit(times: Times) -> dict[str, Ladder]:
    """For each number of rows among the fitted query lengths, the splits that are fastest on average."""
    ladders: dict[str, Ladder] = {}
    fitted = [point for point in times if point.q_len in FITTED_Q_LENS]
    for geometry in sorted({point.geometry for point in fitted}):
        ladder, start = ladders.setdefault(geometry, []), 0
        for rows in sorted({point.rows for point in fitted if point.geometry == geometry}):
            alike = [times[point] for point in fitted if (point.geometry, point.rows) == (geometry, rows)]
            means = {s: statistics.geometric_mean(t[s] for t in alike) for s in alike[0] if s != TRITON}
            best = min(means, key=means.__getitem__)
            if not ladder or ladder[-1][1] != best:
                ladder.append((start, best))
            start = rows + 1  # fewer rows never need more waves, so a choice also serves the gap below it
    return ladders


def losses(times: Times, ladders: dict[str, Ladder]) -> dict[Point, float]:
    """The choice's time over the best candidate's, at the query lengths that were not fitted."""

    def loss(point: Point) -> float:
        splits = policy.rung(ladders[point.geometry], point.rows)
        return times[point].get(splits, np.inf) / min(times[point].values())

    return {point: loss(point) for point in times if point.q_len in HELD_OUT_Q_LENS}


def save(ladders: dict[str, Ladder]) -> None:
    """Add this GPU's ladders to the user's table."""
    path = policy.table_path()
    devices = policy.read_table(path) | {jax.devices()[0].device_kind: ladders}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps({"format_version": policy.FORMAT_VERSION, "devices": devices}) + "\n")
    draft.replace(path)
    policy.measured.cache_clear()


def _calls(groups: int, tokens: int) -> int:
    """Enough, each on pages of its own, that a program reads more than L2 holds."""
    return 32 if groups * tokens <= 128 else 16


def _cache_shape(groups: int) -> Cache:
    return jax.eval_shape(lambda: init_cache(_PAGES, groups, index_dim=0, kv_dtype=FP8))


@functools.cache
def _tables() -> list[np.ndarray]:
    return list(np.random.default_rng(0).integers(0, _PAGES, (32, _REQUESTS, max(CONTEXTS) // PAGE), np.int32))


@functools.lru_cache(maxsize=1)
def _device_data(groups: int) -> tuple[Cache, list[jax.Array]]:
    return timing.normal_like((_cache_shape(groups), _tables()))


def _inputs(point: Point, cache: Cache) -> tuple:
    rng, tokens, own = np.random.default_rng(0), point.batch * point.q_len, point.context // PAGE - 1
    spare = np.sort(rng.integers(0, own - TUNED_TOP_K + 2, (tokens, point.groups, TUNED_TOP_K), np.int32))
    blocks = spare + np.arange(TUNED_TOP_K, dtype=np.int32)
    blocks[..., -1] = own
    q = rng.standard_normal((tokens, point.groups * _HEADS, DIM), np.float32).astype(jnp.bfloat16)
    q_lens = np.where(np.arange(_REQUESTS) < point.batch, point.q_len, 0).astype(np.int32)
    return q, cache, blocks, q_lens, np.full(_REQUESTS, point.context, np.int32)
