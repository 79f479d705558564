import functools
import json
import shutil

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import pallas_kernels as pk
from msa_jax.weights import load_config, load_model, save_model
from msa_jax.weights.checksums import _checksums
from msa_jax.weights.formats import format_of
from msa_jax.weights.hugging_face import slabs
from msa_jax.weights.load import Checkpoint, stored_formats
from msa_jax.weights.parameters import abstract_model, parameters, specs, variables
from pallas_kernels.products.packed import Packed
from tests.helpers.checkpoints import random_tokens, torch_logits, write_m3
from tests.helpers.quantized import SCHEMES, quantize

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


def formats_by_name(source):
    format_of = stored_formats(source)
    return {name: format_of(spec) for name, spec in specs(abstract_model(load_config(source), "float32")).items()}.get


@pytest.mark.parametrize("kind", ["mxfp8", "nvfp4", "m3.1"])
def test_weights_stay_quantized_and_decode_as_compressed_tensors_does(twins, kind):
    quantized, plain = (parameters(load_model(folder)) for folder in twins(kind))
    declared = formats_by_name(twins(kind)[0])
    for name, weight in quantized.items():
        wide = any(part in name for part in ("norm", "router", "embed", "head"))
        expected = None if wide else "nvfp4" if kind != "mxfp8" and len(weight.shape) == 3 else "mxfp8"
        assert format_of(weight) == declared(name) == expected, name
        values = weight if wide else jax.jit(pk.Quantized.dequantize)(weight)
        # NVFP4's three factors are multiplied in another order there, and one is a divisor.
        np.testing.assert_allclose(values, plain[name], rtol=3e-7 if expected == "nvfp4" else 0, err_msg=name)
    if kind != "mxfp8":
        assert len(np.unique(quantized["layers.1.mlp.gate_up"].row_scales)) == 2 * 8


@pytest.mark.parametrize("kind", SCHEMES)
def test_each_format_of_compressed_tensors_decodes_to_its_own_values(twins, tmp_path, kind):
    folder = shutil.copytree(twins(kind)[0], tmp_path / "copy")
    index = {"weight_map": dict.fromkeys(load_file(folder / "model.safetensors"), "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    declared, plain = formats_by_name(folder), parameters(load_model(twins(kind)[1]))
    for name, weight in parameters(load_model(folder)).items():
        wide = any(part in name for part in ("norm", "router", "embed", "head", "index"))
        assert format_of(weight) == declared(name) == (None if wide else kind.removeprefix("ct-")), name
        values = weight if wide else jax.jit(pk.Quantized.dequantize)(weight)
        np.testing.assert_allclose(values, plain[name], rtol=3e-7 if kind == "ct-nvfp4" else 0, err_msg=name)
    assert formats_by_name(twins(kind)[0])("layers.1.mlp.down") == kind.removeprefix("ct-")  # by the config alone


def test_slabs_give_the_same_arrays_as_whole_parameters(twins, monkeypatch):
    for kind in "m3.1", "ct-int4-asymmetric":
        checkpoint = Checkpoint(twins(kind)[0], "bfloat16")
        names = ["embed.weight", "layers.1.attention.qkv.weight", "layers.1.mlp.gate_up"]
        whole = checkpoint.read(names)
        with monkeypatch.context() as patch:
            patch.setattr(slabs, "SLAB_BYTES", 7000)
            jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), checkpoint.read(whole), whole)
        assert isinstance(whole[names[1]], Packed) and isinstance(whole[names[2]], Packed)


@pytest.mark.parametrize("kind", ["mxfp8", "nvfp4", "ct-int4-asymmetric"])
def test_logits_match_transformers(twins, kind):
    """Transformers reads the MXFP8 checkpoint itself. For the others it gets the decoded twin."""
    (quantized, plain), tokens = twins(kind), random_tokens(70)
    expected = torch_logits(quantized if kind == "mxfp8" else plain, tokens)
    np.testing.assert_allclose(logits(quantized, tokens), expected, atol=1e-4)


def test_packing_leaves_a_jobs_stamp_alone(twins):
    packed, stored = (load_model(twins("m3.1")[0], dtype) for dtype in ("bfloat16", "float32"))
    name = "layers.1.mlp.gate_up"
    assert isinstance(parameters(packed)[name], Packed) and not isinstance(parameters(stored)[name], Packed)
    assert _checksums(variables(packed)[name], packed, False) == _checksums(variables(stored)[name], stored, False)


def test_orbax_keeps_the_quantized_bytes(twins, tmp_path):
    model = load_model(twins("m3.1")[0], dtype="bfloat16")
    save_model(model, tmp_path)
    restored = parameters(load_model(tmp_path, dtype="bfloat16"))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), restored, parameters(model))
    assert [formats_by_name(tmp_path)(f"layers.1.mlp.{x}") for x in ("down", "shared.down.weight")] == [
        "nvfp4",
        "mxfp8",
    ]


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


@pytest.mark.parametrize(
    ("drop", "changes", "message"),
    [
        ("_zero_point", {}, "q_proj.weight_zero_point is missing"),
        ("none", {f"{LAYER}.self_attn.o_proj.weight_g_idx": torch.zeros(128).int()}, "weight_g_idx is unexpected"),
        ("none", {f"{LAYER}.self_attn.o_proj.weight_scale": torch.ones(64, 8)}, r"weight_scale has shape \(64, 8\)"),
    ],
)
def test_int4_that_would_be_misread_is_named(twins, tmp_path, drop, changes, message):
    file = shutil.copytree(twins("ct-int4-asymmetric")[0], tmp_path / "copy") / "model.safetensors"
    save_file({name: x.clone() for name, x in (load_file(file) | changes).items() if not name.endswith(drop)}, file)
    with pytest.raises(ValueError, match=message):
        load_model(file.parent)


def scheme(**weights):
    weights = {"type": "int", "num_bits": 4, "group_size": 128} | weights
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "quark"}, "quant_method='quark'"),
        ({"quant_method": "gptq"}, "quant_method='gptq'"),
        (scheme(num_bits=8), "config_groups.g.weights has type='int', num_bits=8"),
        (scheme(group_size=16), "group_size=16, which is not implemented"),
        (scheme(type="float", num_bits=8, group_size=None, strategy="block"), "type='float', num_bits=8"),
        (scheme(actorder="group"), "actorder='group' is not implemented"),
        (scheme() | {"format": "marlin-24"}, "format='marlin-24'"),
        (scheme() | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (scheme() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (scheme() | {"config_groups": {"W4A16": ["Linear"]}}, "must be an object"),
        ({"quant_method": "modelopt", "quantized_layers": {"x": {"quant_algo": "FP8"}}}, "holds FP8"),
    ],
)
def test_what_cannot_be_loaded_is_refused_from_the_config(tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": settings}))
    with pytest.raises(ValueError, match=message):
        load_config(tmp_path)


def test_modelopts_own_file_counts(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert formats_by_name(tmp_path)("layers.0.mlp.down.weight") == "nvfp4"
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    with pytest.raises(ValueError, match="quant_algo='W4A8_AWQ' is not implemented"):
        load_config(tmp_path)
