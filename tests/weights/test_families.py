"""The dense families, past the length that their RoPE was scaled from."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import pallas_kernels as pk
from msa_jax import ModelConfig, load_model, save_model
from msa_jax.model.rope import rope_table
from msa_jax.research.sparsifying.graft import sparse_config
from msa_jax.weights.parameters import abstract_model
from tests.helpers.checkpoints import load_torch, random_tokens, torch_logits, write_llama

TOKENS = random_tokens(100)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
ORIGINAL = "original_max_position_embeddings"
QWEN2_7B = {"model_type": "qwen2", "hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"rope_scaling": LLAMA3 | {ORIGINAL: 32}}),
        ("Qwen2", {"rope_scaling": YARN | {ORIGINAL: 32}}),
        ("Qwen3", {"rope_scaling": YARN | {ORIGINAL: 32}, "head_dim": 32}),
    ],
)
def test_a_family_gives_transformers_logits_and_goes_back_to_it(tmp_path, family, settings):
    folder = write_llama(tmp_path / "original", family=family, max_position_embeddings=128, **settings)
    model, expected = load_model(folder), torch_logits(folder, TOKENS)
    logits = jax.jit(lambda model: model(np.array([TOKENS]), np.array([100])))(model)
    np.testing.assert_allclose(logits[0], expected, rtol=0, atol=1e-4)
    assert ModelConfig(**json.loads(json.dumps(dataclasses.asdict(model.config)))) == model.config

    save_model(model, tmp_path / "exported", format="hf")
    assert type(load_torch(tmp_path / "exported")) is type(load_torch(folder))
    np.testing.assert_allclose(torch_logits(tmp_path / "exported", TOKENS), expected, rtol=0, atol=1e-5)
    assert load_model(tmp_path / "exported").config == model.config


@pytest.mark.parametrize(
    "scaling",
    [
        LLAMA3 | {ORIGINAL: 8192},
        {"type": "yarn", "factor": 4.0, ORIGINAL: 32768},
        YARN | {ORIGINAL: 32768, "beta_fast": 16, "beta_slow": 2, "truncate": False, "attention_factor": 1.5},
        YARN | {ORIGINAL: 32768, "mscale": 0.7, "mscale_all_dim": 1.2},
        YARN,
    ],
)
def test_scaled_angles_are_transformers_at_real_sizes(scaling):
    keys = {"model_type": "llama", "rope_theta": 5e5, "max_position_embeddings": 131072}
    theirs = transformers.LlamaConfig(**keys, rope_scaling=dict(scaling))
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[theirs.rope_parameters["rope_type"]](theirs)
    positions = np.array([1, 1000, 131071])
    angles = np.float32(positions)[:, None] * frequencies.numpy()
    ours = rope_table(positions, ModelConfig.from_hugging_face(keys | {"rope_scaling": scaling}))
    expected = magnitude * np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
    # The position multiplies the last bit of a frequency.
    assert (np.abs(ours - expected).max(axis=1) < 1e-6 + positions * 2.0**-23).all()


def test_qwens_keys_are_read_as_transformers_reads_them():
    read = ModelConfig.from_hugging_face
    assert read(QWEN2_7B | {"rope_scaling": YARN | {ORIGINAL: 32768}}).max_positions == 131072
    assert read({"model_type": "qwen3", "hidden_size": 1024}).head_dim == 128
    assert read(QWEN2_7B | {"use_sliding_window": True, "max_window_layers": 32}).num_layers == 32
    with pytest.raises(ValueError, match="sliding_window=4096"):
        read(QWEN2_7B | {"use_sliding_window": True})
    with pytest.raises(ValueError, match=r"rope_scaling.rope_type='dynamic'"):
        read(QWEN2_7B | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}})


@pytest.mark.parametrize("keys", [QWEN2_7B, {"model_type": "qwen3", "num_key_value_heads": 8}])
def test_a_sparsified_qwen_lowers_to_the_kernels(keys):
    config = sparse_config(ModelConfig.from_hugging_face(keys | {"rope_scaling": YARN, "num_hidden_layers": 1}))
    run = jax.jit(lambda model, tokens, lengths: model(tokens, lengths, backend="mosaic"))
    with pk.explain() as choices:
        traced = run.trace(abstract_model(config, "bfloat16"), np.zeros((1, 16), np.int32), np.array([16]))
    assert {choice.op for choice in choices} >= {"select_blocks", "sparse_attention"}
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
