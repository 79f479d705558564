"""Folders that are unusual, and that Transformers loads. Each gives its logits, and warns of what is ignored."""

import contextlib
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from msa_jax import load_model
from tests.helpers.checkpoints import random_tokens, torch_logits, write_llama, write_m3

ABSENT = object()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), num_attention_heads=16, num_key_value_heads=8)


@pytest.fixture
def llama(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: x for key, x in config.items() if x is not ABSENT}))


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def assert_same_logits(folder, warning=None):
    tokens = random_tokens(24)
    with pytest.warns(UserWarning, match=warning) if warning else contextlib.nullcontext():
        model = load_model(folder)
    np.testing.assert_allclose(model(np.array([tokens]), np.array([24]))[0], torch_logits(folder, tokens), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5 is ignored"),
        ({"rotary_dim": 2}, "rotary_dim=2 is ignored"),
        ({"rope_parameters": ABSENT, "rope_scaling": {"rope_type": "default", "rope_theta": 30.0}}, None),
        ({"max_position_embeddings": ABSENT, "rms_norm_eps": ABSENT, "hidden_act": "swish"}, None),
        ({"model_type": "mistral", "num_key_value_heads": ABSENT, "max_position_embeddings": 4096}, None),
        ({"num_hidden_layers": 1}, "does not use: model.layers.1"),
    ],
)
def test_a_llamas_keys(llama, changes, warning):
    edit_config(llama, **changes)
    assert_same_logits(llama, warning)


@pytest.mark.parametrize("left_out", ["model.embed_tokens.weight", "lm_head.weight", None])
def test_a_tied_pair_under_either_name_or_both(llama, left_out):
    edit_config(llama, tie_word_embeddings=True)
    edit_tensors(llama, lambda tensors: {name: x for name, x in tensors.items() if name != left_out})
    assert_same_logits(llama)


def test_float64_weights_and_a_value_head_in_a_file_that_the_config_names(llama):
    extras = {"v_head.summary.weight": np.ones((1, 96), np.float32)}
    edit_tensors(llama, lambda tensors: {name: x.astype(np.float64) for name, x in tensors.items()} | extras)
    (llama / "model.safetensors").rename(llama / "other.safetensors")
    edit_config(llama, transformers_weights="other.safetensors")
    assert_same_logits(llama, "does not use: v_head.summary.weight")


def in_two_shards(folder, first, second):
    """The index names the second shard for all that it holds."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    second = {name: tensors[name] for name in second}
    save_file(tensors | first, folder / "b.safetensors")
    save_file(second, folder / "c.safetensors")
    homes = dict.fromkeys(tensors, "b.safetensors") | dict.fromkeys(second, "c.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


@pytest.mark.parametrize(
    "old",
    [
        {"lm_head.weight": np.ones((256, 96), np.float32)},
        {"lm_head.weight": np.ones((7, 96), np.float16)},
        {"lm_head.weight": np.ones((256, 96), np.uint8), "lm_head.weight_scale": np.ones((256, 3), np.uint8)},
    ],
)
def test_the_index_decides_between_two_copies(llama, original, old):
    in_two_shards(llama, old, ["lm_head.weight"])
    assert_same_logits(llama)
    # The old copy is now in the last shard.
    (llama / "c.safetensors").rename(llama / "a.safetensors")
    index = llama / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("c.safetensors", "a.safetensors"))
    np.testing.assert_array_equal(load_model(llama).head.weight[...], load_model(original).head.weight[...])


def test_two_names_for_one_weight_are_refused_only_if_they_differ_and_no_index_decides(llama):
    norm = load_file(llama / "model.safetensors")["model.norm.weight"]
    edit_tensors(llama, lambda tensors: tensors | {"norm.weight": norm})
    load_model(llama)
    edit_tensors(llama, lambda tensors: tensors | {"norm.weight": norm + 1})
    with pytest.raises(ValueError, match=r"norm\.weight in .* are one weight with different values"):
        load_model(llama)
    edit_tensors(llama, lambda tensors: {name: x for name, x in tensors.items() if name != "norm.weight"})
    in_two_shards(llama, {"norm.weight": norm + 1}, ["lm_head.weight"])
    np.testing.assert_array_equal(load_model(llama).norm.weight[...], norm)


def test_an_unused_scale_is_refused_only_beside_a_weight_that_is_loaded(llama):
    one = np.ones(1, np.float32)
    edit_tensors(llama, lambda tensors: tensors | {"v_head.weight_scale": one, "model.layers.0.reward_scale": one})
    assert_same_logits(llama, "does not use: .*reward_scale")
    edit_tensors(llama, lambda tensors: tensors | {"model.layers.0.mlp.up_proj.quantizer.pre_quant_scale": one})
    with pytest.raises(ValueError, match="pre_quant_scale is unexpected"):
        load_model(llama)


def test_an_m3_with_keys_outside_its_text_config_and_the_default_rotary_dim(tmp_path):
    write_m3(tmp_path, sparse=[0], moe=[0], rotary_dim=64, partial_rotary_factor=None)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del text["swiglu_limit"]
    edit_config(tmp_path, text_config=text, swiglu_limit=0.5)
    assert_same_logits(tmp_path)
