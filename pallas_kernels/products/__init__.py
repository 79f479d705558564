"""Products of tokens with weights, which may be quantized. The experts' kernels are built from the same parts."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels import dispatch
from pallas_kernels.checks import check_array
from pallas_kernels.gradients import differentiable
from pallas_kernels.options import BackendLike, Options
from pallas_kernels.products import backward_mgpu, linear_mgpu, product_mgpu, reference
from pallas_kernels.products.folded import Folded
from pallas_kernels.products.packed import Packed
from pallas_kernels.products.quantized import Quantized, Unpacked, Weight, check_parts


def linear(x: jax.Array, weight: Weight, *, backend: BackendLike = "auto") -> jax.Array:
    """`x @ weight.T`: `[T, in]` and `[out, in]` -> `[T, out]`. A `Quantized` weight is widened inside the kernel."""
    return linears(x, [weight], backend=backend)[0]


def linears(x: jax.Array, weights: Sequence[Weight], *, backend: BackendLike = "auto") -> list[jax.Array]:
    """`linear` with each of `weights`. The kernel does them all in one launch, so either all or none are quantized."""
    op = "linear"
    check_array(op, "x", x, ("T", "in"))
    for weight in weights:
        check_weight(op, "weight", weight, ("out", x.shape[1]))
    options = Options.of(backend)
    if len({isinstance(weight, Folded) for weight in weights}) > 1:
        return [linear(x, weight, backend=options) for weight in weights]
    definition = functools.partial(reference.linears, platform=options.platform)
    unsupported = product_mgpu.unsupported(x, weights)
    chosen = dispatch.choose(op, options, unsupported, triton=unsupported or unsupported_by_triton(weights))
    if chosen == "reference":
        return definition(x, weights)
    if chosen == "triton":
        from pallas_kernels.products import linear_triton

        return differentiable(functools.partial(linear_triton.linears, device=options.device), definition)(x, weights)
    kernel = functools.partial(
        linear_mgpu.linears,
        multiprocessors=options.multiprocessors,
        interpret=options.interpret,
        invariant=options.invariant,
        at_rest=at_rest(options, weights),
    )
    return differentiable(kernel, definition, backward_mgpu.frozen(kernel, interpret=options.interpret))(x, weights)


def at_rest(options: Options, weights: Sequence[Weight]) -> bool:
    """Whether the kernel can ask for them before its wait. One that is not packed yet is packed by the same program."""
    return options.weights_at_rest and all(isinstance(weight, Packed | Folded) for weight in weights)


def unsupported_by_triton(weights: Sequence[Weight]) -> str | None:
    in_fp8 = any(isinstance(weight, Folded) for weight in weights)
    return "a weight is folded, and only Hopper's kernels multiply in FP8" if in_fp8 else None


def check_weight(op: str, name: str, weight: Weight, shape: tuple[int | str, ...]) -> None:
    if not isinstance(weight, Quantized):
        return check_array(op, name, weight, shape)
    check_array(op, name, jax.ShapeDtypeStruct(weight.shape, jnp.float32), shape)
    if isinstance(weight, Unpacked):
        check_parts(op, name, weight)
