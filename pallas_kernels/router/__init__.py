"""Which experts each token goes to."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from pallas_kernels import dispatch, triton_launch
from pallas_kernels.checks import check_array
from pallas_kernels.gradients import differentiable
from pallas_kernels.mosaic import WGMMA_ROWS
from pallas_kernels.options import BackendLike, Options
from pallas_kernels.router import backward, choose_mgpu, reference


def choose_experts(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array,
    live: jax.Array,
    *,
    k: int,
    scale: float,
    forced: jax.Array | None = None,
    backend: BackendLike = "auto",
) -> tuple[jax.Array, jax.Array]:
    """Each token's `k` experts, best first, and their weights: int32 and float32 `[T, k]`.

    A score is the sigmoid of a logit. The best by score plus `bias` are chosen, the lower id winning a tie. Their
    weights are their scores, without the bias, made to add up to `scale`.

    Args:
        x: `[T, hidden]`.
        weight: `[E, hidden]`.
        bias: `[E]`.
        live: bool `[T]`. Other rows get the expert -1 and the weight 0.
        forced: `[T, k]`, experts to use in place of the best. A row of -1 is chosen as usual.
    """
    op = "choose_experts"
    check_array(op, "x", x, ("T", "hidden"))
    check_array(op, "weight", weight, ("E", x.shape[1]))
    check_array(op, "bias", bias, weight.shape[:1])
    check_array(op, "live", live, x.shape[:1], jnp.bool)
    if forced is not None:
        check_array(op, "forced", forced, (len(x), k), jnp.integer)
    options = Options.of(backend)
    if options.invariant and (missing := -len(weight) % WGMMA_ROWS):
        # No reference can stand in for the kernel, so it gets more experts, which no token chooses.
        weight, bias = jnp.pad(weight, ((0, missing), (0, 0))), jnp.pad(bias, (0, missing), constant_values=-jnp.inf)
        options = dataclasses.replace(options, weights_at_rest=False)
    arguments = x, weight, bias, live, forced
    definition = functools.partial(reference.choose_experts, platform=options.platform)
    triton = triton_launch.router_unsupported(x, weight, k)
    chosen = dispatch.choose_if_able(op, options, choose_mgpu.unsupported(x, weight, k), triton=triton)
    if chosen == "reference":
        return definition(*arguments, k=k, scale=scale)
    if chosen == "triton":
        from pallas_kernels.router import choose_triton

        kernel = functools.partial(choose_triton.choose_experts, platform=options.platform)
    else:
        kernel = functools.partial(
            choose_mgpu.choose_experts,
            interpret=options.interpret,
            invariant=options.invariant,
            at_rest=options.weights_at_rest,
        )
    return differentiable(kernel, definition, backward.frozen(kernel), k=k, scale=scale)(*arguments)
