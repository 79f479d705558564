"""Quantized products with bfloat16 activations, through the public functions."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from benchmarks.ours import BF16, FP8, Measure, Shape
from benchmarks.product_cases import EXPERTS, HIDDEN, PRODUCTS, RANKS, TOKENS, WIDTH, routing
from pallas_kernels.timing import kernel_microseconds, microseconds, normal, normal_like, program


@functools.partial(jax.jit, static_argnums=(1, 2))
def weight(seed: int, format: str, shape: tuple[int, ...]) -> pk.Quantized:
    *rows, columns = shape
    if format == "mxfp8":
        return pk.pack(pk.Quantized(normal(seed, shape, FP8), jnp.full((*rows, columns // 32), 121, jnp.uint8)))
    codes = jax.random.bits(jax.random.key(seed), (*rows, columns // 2), jnp.uint8)
    return pk.pack(pk.Quantized(codes, jnp.abs(normal(seed, (*rows, columns // 16), FP8)), jnp.full(rows, 0.005)))


def compiled_weight(format: str, *shape: int) -> tuple[Any, Any]:
    """A function from a seed to such a weight, and that weight's shapes."""
    return weight.lower(0, format, shape).compile(), weight.eval_shape(0, format, shape)


def compiled_experts(format: str, count: int, width: int) -> tuple[Any, Any]:
    makers, shapes = zip(
        compiled_weight(format, count, 2 * width, HIDDEN), compiled_weight(format, count, HIDDEN, width), strict=True
    )
    return lambda seed: tuple(make(seed) for make in makers), shapes


def experts(tokens: tuple[jax.Array, jax.Array], weights: tuple[pk.Quantized, pk.Quantized]) -> jax.Array:
    x, ids = tokens
    return pk.expert_mlp(x, ids, jnp.ones(ids.shape), *weights, jnp.ones(len(x), bool), total_experts=EXPERTS)


def products(name: str) -> Measure:
    """Microseconds a call, for each count of tokens."""
    case = PRODUCTS[name]
    if case.shape:
        call, (make, like) = pk.linear, compiled_weight(case.format, *case.shape)
        shapes: dict[int, Any] = {count: Shape((count, case.shape[1]), BF16) for count in case.tokens}
    else:
        call, (make, like) = experts, compiled_experts(case.format, EXPERTS // RANKS, WIDTH)
        shapes = {count: (Shape((count, HIDDEN), BF16), routing(count)) for count in case.tokens}
    runs = {count: program(call).lower(x, [like] * case.copies).compile() for count, x in shapes.items()}

    def measure() -> dict:
        weights, figures = [make(seed) for seed in range(case.copies)], {}
        for count, run in runs.items():
            time = microseconds(functools.partial(run, normal_like(shapes[count]), weights))
            figures[str(count)] = round(time / case.copies, 1)
        if not case.shape:  # Last, since the profiler slows launches.
            for count, run in runs.items():
                time = kernel_microseconds(run, normal_like(shapes[count]), weights, named="msa_experts")
                figures[f"{count} alone"] = round(time / case.copies, 1)
        return figures

    return measure


def placement(format: str, cut: bool) -> Measure:
    """The fullest of eight devices, each with an eighth of the experts or, if `cut`, of every expert's width.

    Microseconds for each count of tokens and kind of routing: the mean over eight routings.
    """
    count, width = (EXPERTS, WIDTH // RANKS) if cut else (EXPERTS // RANKS, WIDTH)
    make, like = compiled_experts(format, count, width)

    def call(shared: tuple, ids: jax.Array) -> jax.Array:
        return experts((shared[0], ids), shared[1])

    def routings(tokens: int, skewed: bool) -> list[np.ndarray]:
        every = [routing(tokens, seed, skewed) for seed in range(8)]
        return every if cut else [ids - count * fullest_rank(ids) for ids in every]

    xs = {tokens: Shape((tokens, HIDDEN), BF16) for tokens in TOKENS}
    runs = {tokens: program(call).lower((x, like), routings(tokens, False)).compile() for tokens, x in xs.items()}

    def measure() -> dict:
        weights, figures = make(0), {}
        for (tokens, run), (kind, skewed) in itertools.product(runs.items(), {"even": False, "skewed": True}.items()):
            inputs = (normal_like(xs[tokens]), weights), normal_like(routings(tokens, skewed))
            figures[f"{kind} {tokens}"] = round(microseconds(functools.partial(run, *inputs)) / 8, 1)
        return figures

    return measure


def fullest_rank(ids: np.ndarray) -> int:
    """The one with the most tiles of 128 rows, which in decode is the one that reads the most experts."""
    tiles = -(-np.bincount(ids.ravel(), minlength=EXPERTS) // 128)
    return int(tiles.reshape(RANKS, -1).sum(axis=1).argmax())
