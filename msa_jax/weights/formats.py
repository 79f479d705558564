"""The quantized formats, and how checkpoints spell them."""

from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import jax

import pallas_kernels as pk
from msa_jax.config.quantization import declared_groups
from msa_jax.model.weights import WeightSpec
from pallas_kernels.products.quantized import GROUPS, abstract_weight

MXFP8, NVFP4, MXFP4, INT4, INT4_ASYMMETRIC = "mxfp8", "nvfp4", "mxfp4", "int4", "int4-asymmetric"


class Spelling(NamedTuple):
    """What a checkpoint appends to a weight's name for each of its tensors."""

    format: str
    codes: str
    scales: str
    row_scales: str | None = None
    """One number for the whole tensor. It is repeated for each row, so that it survives the fusing of tensors."""
    divides: bool = False
    zeros: str | None = None
    shape: str | None = None
    """It holds nothing that the config does not, but tells INT4 from MXFP4 by name alone."""


INT4_WITH_ZEROS = Spelling(INT4_ASYMMETRIC, "_packed", "_scale", zeros="_zero_point", shape="_shape")
# Each comes before those whose tensors are a part of its own.
_SPELLINGS = (
    Spelling(MXFP8, "", "_scale_inv"),  # Despite its name, this scale multiplies.
    Spelling(NVFP4, "", "_scale", "_scale_2"),  # ModelOpt. The rest are compressed-tensors'.
    Spelling(NVFP4, "_packed", "_scale", "_global_scale", divides=True),
    INT4_WITH_ZEROS,
    Spelling(INT4, "_packed", "_scale", shape="_shape"),
    Spelling(MXFP4, "_packed", "_scale"),
    Spelling(MXFP8, "", "_scale"),
)
SUFFIXES = {suffix for way in _SPELLINGS for suffix in way[1:] if isinstance(suffix, str)}
"""All that any spelling appends to a weight's name, the empty string included."""


class Formats(NamedTuple):
    """What a model's two kinds of matrix are stored in. None is the model's own dtype."""

    linears: str | None = None
    experts: str | None = None

    def of(self, weight: WeightSpec) -> str | None:
        if not weight.quantizable:
            return None
        return self.experts if weight.is_experts else self.linears


type FormatOf = Callable[[WeightSpec], str | None]
"""Tells each weight's quantized format, or None for a plain one."""


def spelling_of(weight: str, tensors: Container[str]) -> Spelling | None:
    """A weight is known to be quantized by the tensors beside it, whatever the config lists."""
    for way in _SPELLINGS:
        mark = way.row_scales or way.zeros or way.shape or way.codes or way.scales
        if weight + mark in tensors:
            return way
    return None


def format_of(weight: Any) -> str | None:
    return weight.kind if isinstance(weight, pk.Quantized) else None


def in_format(weight: WeightSpec, format: str | None) -> Any:
    """The shapes and dtypes of the arrays that hold `weight` in `format`."""
    if format is None:
        return jax.ShapeDtypeStruct(weight.shape, weight.dtype)
    if (columns := weight.shape[-1]) % GROUPS[format]:
        raise ValueError(f"{weight.name} has {columns} columns; {format} needs a multiple of {GROUPS[format]}")
    return abstract_weight(format, weight.shape, weight.dtype)


def quantization_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}


def declared_formats(config: Mapping[str, Any]) -> Formats:
    """What `config.json` says of the weights, but for the exceptions that it may list."""
    keys = quantization_settings(config)
    if keys.get("quant_method") == "mxfp8":
        return Formats(MXFP8, NVFP4 if keys.get("moe_quant_algo") else MXFP8)
    if keys.get("quant_algo") in ("NVFP4", "MXFP8"):
        return Formats(keys["quant_algo"].lower(), keys["quant_algo"].lower())
    by_kind = {"experts" in targets.replace("shared_experts", ""): format for targets, format in declared_groups(keys)}
    # A target of compressed-tensors may be the class Linear, which covers the experts too.
    covers_all = keys.get("quant_method") == "compressed-tensors"
    return Formats(by_kind.get(False), by_kind.get(True) or (by_kind.get(False) if covers_all else None))
