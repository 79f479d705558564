import functools
import shutil

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import pallas_kernels as pk
from msa_jax.weights import load_model, save_model
from msa_jax.weights.formats import format_of
from msa_jax.weights.load import stored_formats
from msa_jax.weights.parameters import parameters
from tests.checkpoints import random_tokens, torch_logits, write_m3
from tests.quantized import quantize

LAYER = "language_model.model.layers.1"
EXPERT = f"{LAYER}.block_sparse_moe.experts.3.w3"


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    source = write_m3(
        tmp_path_factory.mktemp("m3"), sparse=(0, 1), moe=(0, 1), block_size=8, top_k=3, shared_intermediate_size=64
    )
    return functools.cache(lambda kind: quantize(source, tmp_path_factory.mktemp("twins"), kind))


def logits(folder, tokens):
    return jax.jit(lambda model: model(np.array([tokens]), np.array([len(tokens)])))(load_model(folder))[0]


@pytest.mark.parametrize("kind", ["mxfp8", "nvfp4", "m3.1"])
def test_weights_stay_quantized_and_decode_as_compressed_tensors_does(twins, kind):
    quantized, plain = (parameters(load_model(folder)) for folder in twins(kind))
    declared = stored_formats(twins(kind)[0])
    for name, weight in quantized.items():
        wide = any(part in name for part in ("norm", "router", "embed", "head"))
        expected = None if wide else "nvfp4" if kind != "mxfp8" and len(weight.shape) == 3 else "mxfp8"
        assert format_of(weight) == declared(name) == expected, name
        values = weight if wide else jax.jit(pk.Quantized.dequantize)(weight)
        # NVFP4's three factors are multiplied in another order there, and one is a divisor.
        np.testing.assert_allclose(values, plain[name], rtol=3e-7 if expected == "nvfp4" else 0, err_msg=name)
    if kind != "mxfp8":
        assert len(np.unique(quantized["layers.1.mlp.gate_up"].row_scales)) == 2 * 8


@pytest.mark.parametrize("kind", ["mxfp8", "nvfp4"])
def test_logits_match_transformers(twins, kind):
    """Transformers reads the MXFP8 checkpoint itself. It cannot read NVFP4 on a CPU, and gets the decoded twin."""
    (quantized, plain), tokens = twins(kind), random_tokens(70)
    expected = torch_logits(quantized if kind == "mxfp8" else plain, tokens)
    np.testing.assert_allclose(logits(quantized, tokens), expected, atol=1e-4)


def test_orbax_keeps_the_quantized_bytes(twins, tmp_path):
    model = load_model(twins("m3.1")[0], dtype="bfloat16")
    save_model(model, tmp_path)
    restored = parameters(load_model(tmp_path, dtype="bfloat16"))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), restored, parameters(model))
    assert [stored_formats(tmp_path)(f"layers.1.mlp.{x}") for x in ("down", "shared.down.weight")] == ["nvfp4", "mxfp8"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{EXPERT}.weight_scale_2": None}, "experts.3.w3.weight_scale_2 is missing"),
        ({f"{LAYER}.self_attn.k_proj.weight_scale_inv": None}, "k_proj.weight_scale_inv is missing"),
        ({f"{LAYER}.self_attn.o_proj.weight_scale_inv": None}, "o_proj.weight is F8_E4M3, not BF16"),
        ({f"{LAYER}.self_attn.o_proj.weight_scale_inv": torch.ones(64, 4)}, "weight_scale_inv is F32, not U8"),
        ({f"{EXPERT}.weight_scale": torch.ones(32, 2).to(torch.float8_e4m3fn)}, r"shape \(32, 2\), not \(32, 4\)"),
        ({"language_model.lm_head.weight_scale_inv": torch.ones(256, 2).byte()}, "lm_head.weight is quantized"),
    ],
)
def test_a_scale_that_is_lost_or_wrong_is_named(twins, tmp_path, changes, message):
    file = shutil.copytree(twins("nvfp4")[0], tmp_path / "copy") / "model.safetensors"
    save_file({name: x.clone() for name, x in (load_file(file) | changes).items() if x is not None}, file)
    with pytest.raises(ValueError, match=message):
        load_model(file.parent)
