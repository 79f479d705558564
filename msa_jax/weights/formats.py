"""The quantized formats, and how checkpoints spell them."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from pallas_kernels.quantized import MXFP8_GROUP, NVFP4_GROUP

MXFP8, NVFP4 = "mxfp8", "nvfp4"


class Spelling(NamedTuple):
    """What a checkpoint appends to a weight's name for each array of a `pk.Quantized`."""

    format: str
    codes: str
    scales: str
    row_scales: str | None = None
    """One number for the whole tensor. It is repeated for each row, so that it survives the fusing of tensors."""
    divides: bool = False


_SPELLINGS = (
    Spelling(MXFP8, "", "_scale_inv"),  # Despite its name, this scale multiplies.
    Spelling(NVFP4, "", "_scale", "_scale_2"),  # ModelOpt
    Spelling(NVFP4, "_packed", "_scale", "_global_scale", divides=True),  # compressed-tensors, and M3.1
)


class Formats(NamedTuple):
    """What a model's two kinds of matrix are stored in. None is the model's own dtype."""

    linears: str | None = None
    experts: str | None = None

    def of(self, parameter: str) -> str | None:
        if not can_be_quantized(parameter):
            return None
        return self.experts if _is_experts(parameter) else self.linears


def spelling_of(weight: str, tensors: Container[str]) -> Spelling | None:
    """A weight is known to be quantized by the scales beside it, whatever the config lists."""
    return next((way for way in _SPELLINGS if weight + (way.row_scales or way.scales) in tensors), None)


def can_be_quantized(parameter: str) -> bool:
    """The vocabulary is looked up by row, and it and the routers give float32, which `pk.linear` does not."""
    linears = ("qkv.weight", "index_qk.weight", "out.weight", "gate_up.weight", "down.weight", "merge.weight")
    return parameter.endswith(linears) or _is_experts(parameter)


def _is_experts(parameter: str) -> bool:
    return parameter.endswith((".gate_up", ".down"))


def format_of(weight: Any) -> str | None:
    return (NVFP4 if weight.nvfp4 else MXFP8) if isinstance(weight, pk.Quantized) else None


def group_size(format: str) -> int:
    """How many columns share a scale."""
    return MXFP8_GROUP if format == MXFP8 else NVFP4_GROUP


def in_format(parameter: str, like: Any, format: str | None) -> Any:
    """The shapes and dtypes that the weight `like` has in `format`."""
    if format is None:
        return like
    *rows, columns = like.shape
    if columns % (group := group_size(format)):
        raise ValueError(f"{parameter} has {columns} columns; {format} needs a multiple of {group}")
    array: Any = jax.ShapeDtypeStruct
    if format == MXFP8:
        return pk.Quantized(array(like.shape, jnp.float8_e4m3fn), array((*rows, columns // group), jnp.uint8))
    return pk.Quantized(
        array((*rows, columns // 2), jnp.uint8),
        array((*rows, columns // group), jnp.float8_e4m3fn),
        array(tuple(rows), jnp.float32),
    )


def declared_formats(config: Mapping[str, Any]) -> Formats:
    """What `config.json` says of the weights. It serves to size a model before any weight is at hand."""
    keys = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}
    if keys.get("quant_method") == "mxfp8":
        return Formats(MXFP8, NVFP4 if keys.get("moe_quant_algo") else MXFP8)
    if keys.get("quant_algo") == "MIXED_PRECISION":
        layers = keys.get("quantized_layers") or {}
        algorithms = {".experts." in name: str(layer.get("quant_algo")).lower() for name, layer in layers.items()}
        if unknown := set(algorithms.values()) - {MXFP8, NVFP4}:
            raise ValueError(f"quantization_config.quantized_layers holds {unknown.pop()}; it must be MXFP8 or NVFP4")
        return Formats(algorithms.get(False), algorithms.get(True))
    return Formats(NVFP4, NVFP4) if keys.get("quant_algo") == "NVFP4" else Formats()
