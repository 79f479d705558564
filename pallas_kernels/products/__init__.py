"""Products of tokens with weights, which may be quantized. The experts' kernels are built from the same parts."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels import dispatch
from pallas_kernels.checks import check_array
from pallas_kernels.gradients import differentiable
from pallas_kernels.options import BackendLike, Options
from pallas_kernels.products import backward_mgpu, fp8, linear_mgpu, product_mgpu, reference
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
    definition = functools.partial(reference.linears, platform=options.platform)
    in_fp8 = fp8.applies(options, weights, len(x))
    unsupported = product_mgpu.unsupported(x, weights)
    chosen = dispatch.choose(op, options, unsupported, triton=unsupported)
    if chosen == "reference":
        return definition(x, weights, in_fp8=in_fp8)
    if chosen == "triton":
        from pallas_kernels.products import linear_triton

        return differentiable(functools.partial(linear_triton.linears, device=options.device), definition)(x, weights)
    kernel = functools.partial(
        linear_mgpu.linears,
        multiprocessors=options.multiprocessors,
        interpret=options.interpret,
        in_fp8=in_fp8,
        invariant=options.invariant,
        at_rest=at_rest(options, weights),
    )
    return differentiable(kernel, definition, backward_mgpu.frozen(kernel, interpret=options.interpret))(x, weights)


def at_rest(options: Options, weights: Sequence[Weight]) -> bool:
    """Whether the kernel can ask for them before its wait. One that is not packed yet is packed by the same program."""
    return options.weights_at_rest and all(isinstance(weight, Packed) for weight in weights)


def check_weight(op: str, name: str, weight: Weight, shape: tuple[int | str, ...]) -> None:
    if not isinstance(weight, Quantized):
        return check_array(op, name, weight, shape)
    check_array(op, name, jax.ShapeDtypeStruct(weight.shape, jnp.float32), shape)
    if isinstance(weight, Unpacked):
        check_parts(op, name, weight)
