"""The choice to do a model's quantized products in FP8, which its weights are folded for."""

from jax.typing import DTypeLike

import pallas_kernels as pk
from msa_jax.model import Transformer
from msa_jax.model.dtypes import parse_dtype
from msa_jax.model.offload import host_arrays
from msa_jax.model.weights import axes_of
from msa_jax.parallel.placement import Placement, placement
from msa_jax.weights.parameters import parameters, variables
from msa_jax.weights.placing import on_each_part, own_shape
from pallas_kernels.products.folded import Folded, can_fold, fold

FP8 = "float8_e4m3fn"


def is_fp8(activation_dtype: DTypeLike | None) -> bool:
    """Checks a user's `activation_dtype`, which is that or None."""
    if activation_dtype is not None:
        parse_dtype("activation_dtype", activation_dtype, (FP8,))
    return activation_dtype is not None


def asks_for_fp8(activation_dtype: DTypeLike | None, options: pk.Options) -> bool:
    """`is_fp8`, which only the Hopper kernels and the reference can honour."""
    if not is_fp8(activation_dtype):
        return False
    on_another_gpu = options.platform == "gpu" and not options.device.is_hopper
    if options.backend == "triton" or (options.backend == "auto" and on_another_gpu):
        raise ValueError(
            f"activation_dtype is {activation_dtype!r}, but Triton's kernels have no products in FP8; "
            "it needs a Hopper GPU with backend 'auto' or 'mosaic', or backend 'reference'"
        )
    return True


def foldable(model: Transformer) -> dict[str, Placement]:
    """The weights that are yet to be folded, and where they lie. Offloaded ones are bound by their link."""
    mesh, found = model.mesh, {}
    for name, variable in variables(model).items():
        weight = variable.get_value()
        if isinstance(weight, pk.Quantized) and not (isinstance(weight, Folded) or host_arrays(weight)):
            where = Placement() if mesh is None else placement(axes_of(variable), model.config, mesh)
            if can_fold(weight, own_shape(weight, where, mesh)):
                found[name] = where
    return found


def fold_weights(model: Transformer) -> Transformer:
    """In place, so that only one weight is held in both forms at a time. The model may have shapes for its arrays."""
    own = variables(model)
    for name, where in foldable(model).items():
        weight = own[name].get_value()
        cut_by = dict(enumerate(where.spec)).get(len(weight.shape) - 1)
        own[name].set_value(on_each_part(fold, weight, where, model.mesh, cut_by))
    return model


def activation_dtype_of(model: Transformer) -> str | None:
    return FP8 if any(isinstance(weight, Folded) for weight in parameters(model).values()) else None
