"""Timing calls that are too short to time alone."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic.gpu import profiler
from jax.typing import DTypeLike


def program(call: Callable[[Any, Any], jax.Array], loops: int = 1) -> Any:
    """One jitted function of `(shared, inputs)` that makes `call(shared, x)` for each input, with one small result.

    It does so `loops` times over, in a loop on the device, which keeps a slow host out of the shortest times.
    """

    def run(shared: Any, inputs: Sequence[Any]) -> jax.Array:
        def once(_: Any, before: jax.Array) -> jax.Array:
            _, tied = lax.optimization_barrier((before, shared))  # so that XLA moves nothing out of the loop
            outputs = lax.optimization_barrier([call(tied, x) for x in inputs])
            return jnp.stack([out[(0,) * out.ndim].astype(jnp.float32) for out in outputs]).sum()

        return lax.fori_loop(0, loops, once, jnp.float32(0))

    return jax.jit(run)


def compiled(function: Callable[..., Any], *inputs: Any) -> Any:
    """For inputs that may be mere shapes, so that many processes can compile while none holds the GPU's memory."""
    return jax.jit(function).lower(*inputs).compile()


def kernel_microseconds(run: Any, *inputs: Any, named: str = "") -> float:
    """What the kernels of a compiled program take together, by the GPU's own clock: the median of 3 runs.

    The host's pace has no part in it, so it tells close candidates apart quickly. Only kernels with `named` in their
    names count.
    """
    _, runs = profiler.Cupti(finalize=False).measure(run, aggregate=False, iterations=3)(*inputs)
    return 1e3 * statistics.median(sum(ms for name, ms in launches if named in name) for launches in runs)


def microseconds(run: Callable[[], Any]) -> float:
    """By the host's clock: the median of 7 rounds, each of about 20 ms or two runs.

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
    runs = max(round(0.02 / one_round(2)), 2)
    return statistics.median(one_round(runs) for _ in range(7)) * 1e6


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Real data, since a GPU multiplies zeros faster."""
    return jax.random.normal(jax.random.key(seed), shape).astype(dtype)


def normal_like(tree: Any) -> Any:
    """Fill each `jax.ShapeDtypeStruct` of `tree` with unit-normal values. Arrays move to the device as they are."""
    seeds = itertools.count()
    return jax.tree.map(
        lambda x: normal(next(seeds), x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else jnp.asarray(x), tree
    )
