"""Quantized checkpoints. compressed-tensors encodes them, and decodes them again into plain twins."""

import json
import re
import shutil

import torch
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor as MXFP4
from compressed_tensors.compressors.mxfp8.base import MXFP8QuantizationCompressor as MXFP8
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor as NVFP4
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor as INT4
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

_MXFP8 = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}
CONFIGS = {
    "mxfp8": _MXFP8 | {"ignored_layers": ["lm_head", "vision_tower", "multi_modal_projector", "patch_merge_mlp"]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": None},
    "m3.1": _MXFP8 | {"moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized", "group_size": 16},
}


def _int4_scheme(**settings):
    return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=4, type="int", **settings))


# Checkpoints that are compressed-tensors' throughout: the format that it names, and the scheme.
SCHEMES = {
    "ct-mxfp8": ("mxfp8-quantized", preset_name_to_scheme("MXFP8", ["Linear"])),
    "ct-nvfp4": ("nvfp4-pack-quantized", preset_name_to_scheme("NVFP4", ["Linear"])),
    "ct-mxfp4": ("mxfp4-pack-quantized", preset_name_to_scheme("MXFP4", ["Linear"])),
    "ct-int4": ("pack-quantized", _int4_scheme(strategy="channel")),
    "ct-int4-asymmetric": ("pack-quantized", _int4_scheme(group_size=32, symmetric=False)),
}


def quantize(source, folder, kind):
    """Writes the one-file, released-layout checkpoint `source` as `folder/quantized` and `folder/plain`."""
    encode = _throughout if kind in SCHEMES else _as_released
    plain, config = load_file(source / "model.safetensors"), json.loads((source / "config.json").read_text())
    quantized, config["quantization_config"] = encode(plain, kind)
    for name, tensors in ("quantized", quantized), ("plain", plain):
        shutil.copytree(source, folder / name)
        save_file(tensors, folder / name / "model.safetensors", metadata={"format": "pt"})
    (folder / "quantized/config.json").write_text(json.dumps(config))
    return folder / "quantized", folder / "plain"


def _is_projection(name):
    return re.fullmatch(r"language_model.*(_proj|\.w[123])\.weight", name)


def _as_released(plain, kind):
    """The quantized tensors and their config. It puts the decoded weights in `plain`."""
    quantized, layers = {}, {}
    for name, weight in plain.items():
        if not _is_projection(name):
            quantized[name] = weight
            continue
        module, nvfp4 = name.removesuffix(".weight"), kind != "mxfp8" and ".experts." in name
        tensors, plain[name] = _nvfp4(weight.float(), kind) if nvfp4 else _mxfp8(weight.float())
        quantized |= {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}
        layers[module] = {"quant_algo": "NVFP4", "group_size": 16} if nvfp4 else {"quant_algo": "MXFP8"}
    return quantized, CONFIGS[kind] | ({"quantized_layers": layers} if kind == "nvfp4" else {})


def _throughout(plain, kind):
    """As `_as_released`. Like the AWQ release it spares the indexer. It has KV scales, and experts named gate_proj."""
    (format, scheme), quantized = SCHEMES[kind], {}
    for name, weight in plain.items():
        if not _is_projection(name) or "index" in name:
            quantized[name] = weight
            continue
        if kind == "ct-nvfp4":
            tensors, plain[name] = _nvfp4(weight.float(), "m3.1")
        elif kind == "ct-mxfp8":
            tensors, plain[name] = _mxfp8(weight.float(), "weight_scale")
        else:
            tensors, plain[name] = _round_trip(weight.float(), MXFP4 if kind == "ct-mxfp4" else INT4, scheme)
        module = name.removesuffix(".weight")
        module = module.replace(".w1", ".gate_proj").replace(".w2", ".down_proj").replace(".w3", ".up_proj")
        quantized |= {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}
        if module.endswith(("k_proj", "v_proj")):
            quantized[module.replace("_proj", "_scale")] = torch.tensor([0.02])
    settings = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=format,
        ignore=["lm_head", "re:.*index_._proj", "re:.*gate$"],
        kv_cache_scheme=QuantizationArgs(num_bits=8, type="float"),
        quantization_status="compressed",
    )
    return quantized, json.loads(settings.model_dump_json())


def _round_trip(weight, compressor, scheme):
    groups = weight.unflatten(-1, (-1, scheme.weights.group_size or weight.shape[-1]))
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    stored = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
    return stored, compressor.decompress(stored, scheme)["weight"].float()


def _largest(weight, group):
    return weight.unflatten(-1, (-1, group)).abs().amax(-1)


def _mxfp8(weight, scale_name="weight_scale_inv"):
    scheme = preset_name_to_scheme("MXFP8", ["Linear"])
    scale = torch.exp2(torch.ceil(torch.log2(_largest(weight, 32) / 448)))
    stored = MXFP8.compress({"weight": weight, "weight_scale": scale}, scheme)
    codes, scales = stored["weight"], stored["weight_scale"]
    decoded = dequantize(codes, decompress_mx_scale(scales).float(), args=scheme.weights, dtype=torch.float32)
    return {"weight": codes, scale_name: scales}, decoded


def _nvfp4(weight, kind):
    scheme = preset_name_to_scheme("NVFP4", ["Linear"])
    divisor = (448 * 6 / weight.abs().max()).reshape(1)
    scale = (_largest(weight, 16) / 6 * divisor).clamp(max=448).to(torch.float8_e4m3fn).float()
    stored = NVFP4.compress({"weight": weight, "weight_scale": scale, "weight_global_scale": divisor}, scheme)
    codes, scales = stored["weight_packed"], stored["weight_scale"]
    # These are the steps of its `decompress`, which would round the result to bfloat16.
    values = unpack_fp4_from_uint8(codes, *weight.shape).float()
    decoded = dequantize(values, scales.float(), args=scheme.weights, global_scale=divisor, dtype=torch.float32)
    if kind == "m3.1":
        tensors = {"weight_packed": codes, "weight_global_scale": divisor, "input_global_scale": torch.ones(1)}
    else:
        tensors = {"weight": codes, "weight_scale_2": 1 / divisor[0], "input_scale": torch.tensor(1.0)}
    return tensors | {"weight_scale": scales}, decoded
