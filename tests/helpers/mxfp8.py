"""MXFP8 checkpoints made with PyTorch alone, for tests that run where compressed-tensors is not installed."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def round_to_mxfp8(source, folder):
    """Rounds the matrices of the released-layout `source` in place, and writes their codes to `folder`."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    homes = {}
    for file in source.glob("*.safetensors"):
        plain = load_file(file)
        quantized = dict(plain)
        for name, weight in plain.items():
            if re.fullmatch(r"language_model.*(_proj|\.w[123])\.weight", name):
                groups = weight.to(DEVICE).float().unflatten(-1, (-1, 32))
                exponents = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil()
                codes = (groups / exponents.exp2()).to(torch.float8_e4m3fn)
                quantized[name] = codes.flatten(-2).cpu()
                quantized[f"{name}_scale_inv"] = (exponents[..., 0] + 127).byte().cpu()
                plain[name] = (codes.float() * exponents.exp2()).flatten(-2).to(weight)
        save_file(quantized, folder / file.name, {"format": "pt"})
        save_file(plain, rounded := file.with_suffix(".rounded"), {"format": "pt"})
        rounded.replace(file)
        homes |= dict.fromkeys(quantized, file.name)
    if (source / "model.safetensors.index.json").exists():
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    method = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": method}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
