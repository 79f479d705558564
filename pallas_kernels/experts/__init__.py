"""The routed experts of a mixture-of-experts layer."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels import dispatch
from pallas_kernels.cache import BF16
from pallas_kernels.checks import check_array, check_at_least
from pallas_kernels.experts import backward_mgpu, grouped_mgpu, reference
from pallas_kernels.experts.reference import swiglu
from pallas_kernels.gradients import differentiable
from pallas_kernels.options import BackendLike, Options
from pallas_kernels.products import at_rest, check_weight, unsupported_by_triton
from pallas_kernels.products.folded import Folded
from pallas_kernels.products.fp8_mgpu import tokens_in_fp8
from pallas_kernels.products.quantized import Weight
from pallas_kernels.products.tasks import Tokens

__all__ = ["as_multiplied", "expert_mlp", "swiglu"]


def as_multiplied(x: jax.Array, gate_up: Weight, down: Weight, *, backend: BackendLike) -> jax.Array | Tokens:
    """`x` for `expert_mlp`, already in FP8 if that would round it. The result is the same, from half the bytes."""
    options = Options.of(backend)
    if not (options.forward_only and options.runs_mosaic and isinstance(gate_up, Folded)):
        return x
    return x if grouped_mgpu.unsupported(x, gate_up, down) else tokens_in_fp8(x, interpret=options.interpret)


def expert_mlp(
    x: jax.Array | Tokens,
    expert_ids: jax.Array,
    weights: jax.Array,
    gate_up: Weight,
    down: Weight,
    live: jax.Array,
    *,
    shared: tuple[Weight, Weight] | None = None,
    total_experts: int | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
    backend: BackendLike = "auto",
) -> jax.Array:
    """The weighted sum of each token's experts: `[T, hidden]` -> `[T, hidden]`.

    Args:
        x: With no `shared` expert, it may be what `as_multiplied` gives for the same weights and back end.
        expert_ids: `[T, k]`. An id outside `[0, E)` adds nothing.
        weights: `[T, k]`.
        gate_up: `[E, 2 * inner, hidden]`, the gate's rows first.
        down: `[E, hidden, inner]`.
        live: bool `[T]`. Other rows load no expert and give zeros.
        shared: The `gate_up` and `down` of one more expert, which every live token goes to with a weight of 1.
            If the kernel cannot take its width, it alone runs the reference.
        total_experts: How many the ids were chosen from, if more than these `E`. It tells what load to expect.
    """
    op, tokens = "expert_mlp", x
    if isinstance(x, Tokens):
        assert shared is None
        x = jnp.empty(x.data.shape, BF16)  # Only its shape is used.
    check_array(op, "x", x, ("T", "hidden"))
    check_array(op, "expert_ids", expert_ids, (len(x), "k"), jnp.integer)
    check_array(op, "weights", weights, expert_ids.shape)
    check_weight(op, "down", down, ("E", x.shape[1], "inner"))
    check_weight(op, "gate_up", gate_up, (down.shape[0], 2 * down.shape[2], x.shape[1]))
    check_array(op, "live", live, x.shape[:1], jnp.bool)
    if shared is not None:
        check_weight(op, "shared[1]", shared[1], (x.shape[1], "inner"))
        check_weight(op, "shared[0]", shared[0], (2 * shared[1].shape[1], x.shape[1]))
    total_experts = down.shape[0] if total_experts is None else total_experts
    check_at_least(op, down.shape[0], total_experts=total_experts)
    arguments = tokens, expert_ids, weights, gate_up, down, live
    options = Options.of(backend)
    definition = functools.partial(reference.expert_mlp, platform=options.platform)
    matrices = [gate_up, down, *(shared or ())]
    unsupported = grouped_mgpu.unsupported(x, gate_up, down)
    chosen = dispatch.choose(op, options, unsupported, triton=unsupported or unsupported_by_triton(matrices))
    if chosen == "reference":
        return definition(*arguments, shared, alpha=alpha, limit=limit)
    if chosen == "triton":
        from pallas_kernels.experts import grouped_triton

        kernel = functools.partial(grouped_triton.expert_mlp, total_experts=total_experts, device=options.device)
        run = differentiable(kernel, definition, alpha=alpha, limit=limit)
    else:
        kernel = functools.partial(
            grouped_mgpu.expert_mlp,
            total_experts=total_experts,
            multiprocessors=options.multiprocessors,
            interpret=options.interpret,
            invariant=options.invariant,
            at_rest=at_rest(options, matrices),
        )
        run = differentiable(kernel, definition, backward_mgpu.frozen(**kernel.keywords), alpha=alpha, limit=limit)
    if shared is None or grouped_mgpu.can_join((gate_up, down), shared):
        return run(*arguments, shared)
    to_first, ones = jnp.zeros((len(x), 1), jnp.int32), jnp.ones((len(x), 1))
    if grouped_mgpu.unsupported(x, *shared):
        options = options.with_backend("auto")  # which comes to the reference, and says why
    alone = expert_mlp(
        x, to_first, ones, shared[0][None], shared[1][None], live, alpha=alpha, limit=limit, backend=options
    )
    return run(*arguments, None) + alone
