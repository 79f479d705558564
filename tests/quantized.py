"""Quantized checkpoints. compressed-tensors encodes them, and decodes them again into plain twins."""

import json
import re
import shutil

import torch
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.mxfp8.base import MXFP8QuantizationCompressor as MXFP8
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor as NVFP4
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import load_file, save_file

_MXFP8 = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}
CONFIGS = {
    "mxfp8": _MXFP8 | {"ignored_layers": ["lm_head", "vision_tower", "multi_modal_projector", "patch_merge_mlp"]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": None},
    "m3.1": _MXFP8 | {"moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized", "group_size": 16},
}


def quantize(source, folder, kind):
    """Writes the one-file, released-layout checkpoint `source` as `folder/quantized` and `folder/plain`."""
    quantized, plain, layers = {}, load_file(source / "model.safetensors"), {}
    for name, weight in plain.items():
        if not re.fullmatch(r"language_model.*(_proj|\.w[123])\.weight", name):
            quantized[name] = weight
            continue
        module, nvfp4 = name.removesuffix(".weight"), kind != "mxfp8" and ".experts." in name
        tensors, plain[name] = _nvfp4(weight.float(), kind) if nvfp4 else _mxfp8(weight.float())
        quantized |= {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}
        layers[module] = {"quant_algo": "NVFP4", "group_size": 16} if nvfp4 else {"quant_algo": "MXFP8"}
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = CONFIGS[kind] | ({"quantized_layers": layers} if kind == "nvfp4" else {})
    for name, tensors in ("quantized", quantized), ("plain", plain):
        shutil.copytree(source, folder / name)
        save_file(tensors, folder / name / "model.safetensors", metadata={"format": "pt"})
    (folder / "quantized/config.json").write_text(json.dumps(config))
    return folder / "quantized", folder / "plain"


def _largest(weight, group):
    return weight.unflatten(-1, (-1, group)).abs().amax(-1)


def _mxfp8(weight):
    scheme = preset_name_to_scheme("MXFP8", ["Linear"])
    scale = torch.exp2(torch.ceil(torch.log2(_largest(weight, 32) / 448)))
    stored = MXFP8.compress({"weight": weight, "weight_scale": scale}, scheme)
    codes, scales = stored["weight"], stored["weight_scale"]
    decoded = dequantize(codes, decompress_mx_scale(scales).float(), args=scheme.weights, dtype=torch.float32)
    return {"weight": codes, "weight_scale_inv": scales}, decoded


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
