"""Times a layer's routed experts in each 4-bit format, at M3's widths, beside NVFP4.

python -m benchmarks.formats
"""

import argparse
import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from pallas_kernels import timing
from pallas_kernels.products.quantized import abstract_weight

KINDS = ("nvfp4", "mxfp4", "int4", "int4-asymmetric")


def random_arrays(kind: str, shape: tuple[int, ...], rng: np.random.Generator) -> pk.Quantized:
    """A weight on the host, with values of about 0.01."""
    like = abstract_weight(kind, shape, jnp.bfloat16)
    codes = np.frombuffer(rng.bytes(like.codes.size), np.uint8).reshape(like.codes.shape)
    if kind == "mxfp8":  # Without the lowest bit of the exponent, no code is NaN.
        return pk.Quantized((codes & 0xF7).view(like.codes.dtype), np.full(like.scales.shape, 115, np.uint8))
    if kind == "mxfp4":
        return pk.Quantized(codes, rng.integers(118, 120, like.scales.shape, np.uint8))
    scales = rng.uniform(0.5, 1, like.scales.shape)
    if kind == "nvfp4":
        return pk.Quantized(codes, scales.astype(like.scales.dtype), np.full(shape[:-1], 0.004, np.float32))
    zeros = None if like.zeros is None else rng.integers(6, 10, like.zeros.shape, np.uint8)
    return pk.Quantized(codes, (scales * 0.003).astype(like.scales.dtype), zeros=zeros)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 64, 8192])
    parser.add_argument("--sizes", type=int, nargs=3, default=[128, 6144, 3072], metavar=("EXPERTS", "HIDDEN", "WIDTH"))
    arguments = parser.parse_args()
    experts, hidden, width = arguments.sizes

    def weights(kind: str) -> list[pk.Quantized]:
        """Every expert has the same values, in memory of its own."""
        shapes = (1, 2 * width, hidden), (1, hidden, width)
        one = [pk.pack(random_arrays(kind, shape, np.random.default_rng(0))) for shape in shapes]
        return jax.tree.map(lambda x: jnp.repeat(x, experts, axis=0), one)

    def compiled(kind: str, tokens: int) -> functools.partial:
        ids = np.random.default_rng(0).random((tokens, experts)).argsort()[:, :4].astype(np.int32)
        x = timing.normal(0, (tokens, hidden), jnp.bfloat16)
        inputs = x, jnp.asarray(ids), jnp.ones(ids.shape), *by_kind[kind], jnp.ones(tokens, bool)
        return functools.partial(jax.jit(pk.expert_mlp).lower(*inputs).compile(), *inputs)

    with ThreadPoolExecutor() as pool:
        by_kind = dict(zip(KINDS, pool.map(weights, KINDS), strict=True))
        runs = {(kind, tokens): pool.submit(compiled, kind, tokens) for tokens in arguments.tokens for kind in KINDS}
    for tokens in arguments.tokens:
        calls = [runs[kind, tokens].result() for kind in KINDS]
        if jax.default_backend() == "gpu":
            times = [timing.kernel_microseconds(call.func, *call.args) for call in calls]
        else:
            times = [timing.microseconds(call) for call in calls]
        cells = (f"{kind} {time:,.0f} µs ({time / times[0]:.2f})" for kind, time in zip(KINDS, times, strict=True))
        print(f"{tokens} tokens:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
