"""Timing JAX programs, and making their inputs."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_kernels as pk
from benchmarks.cases import DIM, PAGE, Case


def program(call: Callable[..., jax.Array], **options: Any) -> Callable[..., jax.Array]:
    """One jitted function of `(shared, inputs)` that makes `call(shared, x)` for each input, with one small result."""

    def run(shared: Any, inputs: Sequence[Any]) -> jax.Array:
        outputs = lax.optimization_barrier([call(shared, x) for x in inputs])
        return sum(out[(0,) * out.ndim].astype(jnp.float32) for out in outputs)

    return jax.jit(run, **options)


def microseconds(run: Callable[[], Any]) -> float:
    """The median of 7 rounds, each of about 10 ms or two runs.

    A round is timed from the end of a run before it, so that the device is never waiting for the host to start.
    """

    def one_round(runs: int) -> float:
        before, last = run(), run()
        jax.block_until_ready(before)
        start = time.perf_counter()
        for _ in range(runs - 1):
            last = run()
        jax.block_until_ready(last)
        return (time.perf_counter() - start) / runs

    one_round(1)
    runs = max(round(0.01 / one_round(2)), 2)
    return statistics.median(one_round(runs) for _ in range(7)) * 1e6


def per_call(call: Callable[..., jax.Array], shared: Any, inputs: Sequence[Any]) -> float:
    compiled = program(call).lower(shared, inputs).compile()
    return microseconds(lambda: compiled(shared, inputs)) / len(inputs)


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], dtype: Any = jnp.bfloat16) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape).astype(dtype)


def random_cache(num_pages: int, groups: int, kv_dtype: Any, **options: Any) -> pk.Cache:
    pools, tree = jax.tree.flatten(jax.eval_shape(lambda: pk.init_cache(num_pages, groups, kv_dtype=kv_dtype, **options)))
    return tree.unflatten(normal(seed, pool.shape, pool.dtype) for seed, pool in enumerate(pools))


def page_tables(case: Case, num_pages: int, width: int | None = None) -> list[np.ndarray]:
    rng, shape = np.random.default_rng(0), (len(case.contexts), case.width)
    tables = [np.resize(rng.permutation(num_pages), shape).astype(np.int32) for _ in range(case.calls)]
    return [np.pad(table, ((0, 0), (0, (width or case.width) - case.width))) for table in tables]


def lengths(case: Case) -> tuple[jax.Array, jax.Array]:
    return jnp.asarray(np.full(len(case.contexts), case.q_len, np.int32)), jnp.asarray(case.contexts, jnp.int32)


def queries(case: Case, heads: int = 16) -> tuple[jax.Array, jax.Array]:
    """Index queries in E4M3, as the fused front gives them, and queries in bfloat16."""
    shape = (case.rows, case.groups, DIM)
    return normal(10, shape, jnp.float8_e4m3fn), normal(11, (case.rows, case.groups * heads, DIM))


def skewed_selection(case: Case, top_k: int = 16) -> np.ndarray:
    """Every row takes the first block, and shares about 13 of its 16 with the other rows of its 64-token stretch."""
    rng, out = np.random.default_rng(0), []
    for context in case.contexts:
        for start in range(context - case.q_len, context, 64):
            own = np.arange(start, min(start + 64, context))[:, None, None] // PAGE
            shape = (len(own), case.groups, case.width)
            scores = rng.normal(size=shape[1:]) + 0.15 * rng.normal(size=shape)
            block = np.arange(case.width)
            scores = np.where((block == 0) | (block == own), np.inf, np.where(block < own, scores, -np.inf))
            out.append(np.sort(np.argpartition(-scores, top_k)[..., :top_k]))
    return np.concatenate(out).astype(np.int32)
