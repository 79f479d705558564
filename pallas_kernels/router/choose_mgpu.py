"""The router on Hopper: logits in parts, then each token's choice."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import intrinsics, mosaic
from pallas_kernels.cache import BF16
from pallas_kernels.dispatch import at_most, needs
from pallas_kernels.logits import parts_mgpu
from pallas_kernels.logits.parts_mgpu import COLUMNS
from pallas_kernels.mosaic import LANES, WGMMA_ROWS, Ref
from pallas_kernels.precision import product

MOST_FOR_KERNEL = 256
"""More tokens than this fill the GPU without a split of the columns, so cuBLAS multiplies them."""
MOST_IN_PARTS = 1024
"""cuBLAS promises no order of summation. Where one is needed, this many tokens still repay writing out the parts."""
LOWEST_KEY = -(2**31)


def unsupported(x: jax.Array, weight: jax.Array, k: int) -> str | None:
    if weight.shape[0] % WGMMA_ROWS or weight.shape[1] % COLUMNS:
        return f"weight is {list(weight.shape)}, and the kernel needs multiples of {WGMMA_ROWS} by {COLUMNS}"
    return needs(dtype=(x.dtype, (BF16,)), weight_dtype=(weight.dtype, (jnp.float32,))) or at_most(k=(k, 16))


@functools.partial(jax.jit, static_argnames=("k", "scale", "interpret", "invariant", "at_rest"))
def choose_experts(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array,
    live: jax.Array,
    forced: jax.Array | None,
    *,
    k: int,
    scale: float,
    interpret: bool,
    invariant: bool = False,
    at_rest: bool = False,
) -> tuple[jax.Array, jax.Array]:
    if len(x) <= MOST_FOR_KERNEL or invariant:
        parts = parts_mgpu.logits(x, weight, added_up=len(x) > MOST_IN_PARTS, interpret=interpret, at_rest=at_rest)
    else:
        parts = logits_by_term(x, weight, "cpu" if interpret else "gpu")
    return _choose(parts, bias, live.astype(jnp.int32), forced, k=k, scale=scale, interpret=interpret)


def logits_by_term(x: jax.Array, weight: jax.Array, platform: str) -> jax.Array:
    """float32 `[T, 3, E]`, whose sum over the terms is `x @ weight.T`. It is plain JAX."""
    return product("td,ed->te", x, jnp.concatenate(parts_mgpu.terms(weight)), platform).reshape(len(x), 3, -1)


def _choose(
    parts: jax.Array,
    bias: jax.Array,
    live: jax.Array,
    forced: jax.Array | None,
    *,
    k: int,
    scale: float,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """Grid: one CUDA block a token. All four warps add up its logits, and then each ranks a copy without barriers."""
    tokens, (num_experts,) = len(live), bias.shape
    over_warps, in_a_warp = mosaic.vector_layout(math.gcd(num_experts, LANES)), mosaic.vector_layout(32)

    def kernel(
        parts_ref: Ref, bias_ref: Ref, live_ref: Ref, forced_ref: Ref, ids_ref: Ref, weights_ref: Ref, *, scores: Ref
    ) -> None:
        token = lax.axis_index("token")
        is_live, biases = live_ref[token] != 0, mosaic.load(bias_ref, in_a_warp)
        logits = [mosaic.load(parts_ref.at[token, part], over_warps) for part in range(parts.shape[1])]
        scores[...] = 1 / (1 + jnp.exp(-functools.reduce(operator.add, logits)))
        intrinsics.sync_warps()

        bits = lax.bitcast_convert_type(mosaic.load(scores, in_a_warp) + biases, jnp.int32)
        keys = mosaic.select(bits < 0, LOWEST_KEY - bits, bits)  # They rank as the floats do, and a NaN is best.
        expert, chosen = mosaic.iota((num_experts,), 0, in_a_warp), []
        for _ in range(k):
            chosen.append(mosaic.select(keys == keys.max(), expert, num_experts).min())
            keys = mosaic.select(expert != chosen[-1], keys, LOWEST_KEY)
        if forced is not None:
            given = [forced_ref[token, j] for j in range(k)]
            overruled = functools.reduce(jnp.maximum, given) >= 0
            chosen = [jnp.where(overruled, *pair) for pair in zip(given, chosen, strict=True)]

        chosen_scores = [scores[jnp.clip(one, 0, num_experts - 1)] for one in chosen]
        total = functools.reduce(operator.add, chosen_scores)
        for j in range(k):
            ids_ref[token, j] = jnp.where(is_live, chosen[j], -1)
            weights_ref[token, j] = jnp.where(is_live, scale * chosen_scores[j] / total, 0.0)

    return mosaic.launch(
        kernel,
        name="msa_choose_experts",
        grid={"token": tokens},
        out_type=(jax.ShapeDtypeStruct((tokens, k), jnp.int32), jax.ShapeDtypeStruct((tokens, k), jnp.float32)),
        scratch={"scores": plgpu.SMEM((num_experts,), jnp.float32)},
        interpret=interpret,
    )(parts, bias, live, forced)
