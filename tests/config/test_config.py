import copy
import dataclasses
import json

import numpy as np
import pytest

from msa_jax.config import ModelConfig
from msa_jax.weights import load_config, resolve

RELEASED = json.loads((resolve("minimax-m3") / "config.json").read_text())
LLAMA = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 512,
}


def read(sparse=None, generation=None, **text):
    config = copy.deepcopy(RELEASED)
    config["text_config"]["sparse_attention_config"] |= sparse or {}
    config["text_config"] |= text
    return ModelConfig.from_hugging_face(config, generation)


def test_the_released_config_gives_the_defaults_and_is_hashable():
    config = load_config("minimax-m3")
    assert {config} == {ModelConfig(num_mtp_modules=7)}
    assert (config.num_layers, sum(config.sparse_layers), config.rotary_dim, config.top_k) == (60, 57, 64, 16)


def test_every_spelling_of_the_rotary_width_agrees():
    with pytest.warns(UserWarning, match="rotary_dim=32 and no partial_rotary_factor"):
        assert read(rotary_dim=32, partial_rotary_factor=None).rotary_dim == 32
    assert read(rotary_dim=None, partial_rotary_factor=0.25).rotary_dim == 32
    nested = {"partial_rotary_factor": 0.25, "rope_theta": 1e7, "rope_type": "default"}
    config = read(rotary_dim=None, partial_rotary_factor=None, rope_theta=None, rope_parameters=nested)
    assert (config.rotary_dim, config.rope_theta) == (32, 1e7)


@pytest.mark.parametrize("sparse_type", ["minimax_m3_sparse", "indexed_attention"])
def test_nested_flat_and_renamed_sparse_keys_agree(sparse_type):
    keys = {"sparse_index_dim": 96, "sparse_block_size": 32, "sparse_topk_blocks": 5, "sparse_local_block": 2}
    nested = read(sparse=keys)
    assert (nested.index_dim, nested.block_size, nested.top_k, nested.local_blocks) == (96, 32, 5, 2)
    assert nested == read(sparse_attention_config=None, **RELEASED["text_config"]["sparse_attention_config"] | keys)
    assert nested == read(
        sparse_attention_config=None,
        moe_layer_freq=None,
        layer_types=["full_attention"] * 3 + [sparse_type] * 57,
        mlp_layer_types=["dense"] * 3 + ["sparse"] * 57,
        index_head_dim=96,
        index_block_size=32,
        index_topk_blocks=5,
        index_local_blocks=2,
    )


def test_attention_and_mlp_kinds_come_from_separate_lists():
    config = read(sparse={"sparse_attention_freq": [1] * 60, "sparse_disable_index_value": [1] * 60})
    assert (sum(config.sparse_layers), sum(config.moe_layers)) == (60, 57)


def test_stop_tokens_are_merged_with_the_generation_config():
    assert read(eos_token_id=7, generation={"eos_token_id": [9, 7]}).eos_token_ids == (7, 9)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rotary_dim": 32}, "rotary_dim gives 32, but partial_rotary_factor=0.5 gives 64"),
        ({"index_topk_blocks": 8}, "sparse_topk_blocks gives 16, but index_topk_blocks gives 8"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters.rope_theta"),
        ({"layer_types": ["full_attention"] * 60}, "layer_types"),
        ({"layer_types": ["sliding_attention"] * 60}, "layer_types holds 'sliding_attention'"),
        ({"moe_layer_freq": [1] * 59}, "moe_layer_freq"),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0}}, "rope_scaling.type='yarn'"),
        ({"rope_scaling": "yarn"}, "rope_scaling='yarn'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "rope_parameters.rope_type='linear'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1.0}}}, "rope_parameters with settings for each"),
        ({"rope_parameters": {"rope_theta": 5e6}, "rope_scaling": {"type": "default"}}, "but rope_scaling gives"),
        ({"rope_theta": 0}, "rope_theta is 0; it must be a finite number above 0"),
        ({"rope_theta": float("inf")}, "rope_theta is inf"),
        ({"partial_rotary_factor": "0.5"}, "partial_rotary_factor is '0.5'"),
        ({"rms_norm_eps": "1e-6"}, "rms_norm_eps is '1e-6'"),
        ({"routed_scaling_factor": True}, "routed_scaling_factor is True"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'"),
        ({"eos_token_id": [[2]]}, r"eos_token_id is \[2\]"),
        ({"swiglu_beta": 0.5}, "swiglu_beta=0.5"),
        ({"is_causal": False}, "is_causal=False"),
        ({"per_layer_config": {"3": {"swiglu_limit": 2.0}}}, "per_layer_config"),
        ({"attention_output_gate": True}, "attention_output_gate=True"),
        ({"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ({"use_gemma_norm": False}, "use_gemma_norm=False"),
        ({"n_shared_experts": 2}, "n_shared_experts=2"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config.quant_method=.awq"),
        ({"hidden_size": None}, "hidden_size is None"),
        ({"num_attention_heads": 6}, "num_heads=6 must be a multiple of num_kv_heads=4"),
        ({"num_experts_per_tok": 129}, "experts_per_token=129 exceeds num_experts=128"),
        ({"sparse": {"sparse_score_type": "mean"}}, "sparse_score_type='mean'"),
        ({"sparse": {"sparse_num_index_heads": 1}}, "sparse_num_index_heads=1"),
        ({"sparse": {"sparse_enable_kv_share": True}}, "sparse_enable_kv_share=True"),
        ({"sparse": {"sparse_disable_index_value": [0] * 60}}, "sparse_disable_index_value"),
        ({"sparse": {"use_sparse_attention": False}}, "use_sparse_attention=False"),
        ({"sparse": {"sparse_init_block": 16}}, "init_blocks=16 count within top_k=16"),
    ],
)
def test_a_conflict_or_an_unimplemented_option_names_its_key(changes, named):
    with pytest.raises(ValueError, match=named):
        read(**changes)


def test_llama_is_all_dense_with_plain_norms():
    config = ModelConfig.from_hugging_face(LLAMA)
    assert not any(config.sparse_layers + config.moe_layers)
    assert (config.head_dim, config.rotary_dim, config.num_kv_heads, config.norm_offset) == (16, 16, 6, 0)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "gpt2"},
        {"attention_bias": True},
        {"sliding_window": 64},
        {"attention_chunk_size": 64},
        {"rope_scaling": {"rope_type": "llama3"}},
    ],
)
def test_llama_options_that_are_not_implemented_are_refused(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        ModelConfig.from_hugging_face(LLAMA | changes)


def test_a_mistral_without_the_key_has_a_window_of_4096():
    mistral = LLAMA | {"model_type": "mistral", "num_key_value_heads": 2, "max_position_embeddings": 4097}
    with pytest.raises(ValueError, match="sliding_window=4096"):
        ModelConfig.from_hugging_face(mistral)
    for harmless in ({"sliding_window": None}, {"sliding_window": 4097}, {"layer_types": ["full_attention"] * 2}):
        assert ModelConfig.from_hugging_face(mistral | harmless).max_positions == 4097


def test_numpy_values_become_plain_and_an_int_keeps_its_spelling():
    flags = np.arange(2) > 0
    config = ModelConfig(
        sparse_layers=flags, moe_layers=flags, top_k=np.int64(4), norm_eps=np.float32(0.5), eos_token_ids=np.arange(2)
    )
    assert ModelConfig(**json.loads(json.dumps(dataclasses.asdict(config)))) == config
    assert config.first_layers(np.int64(1)).sparse_layers == (False,)
    assert repr(read(rope_theta=100000).rope_theta) == "100000"
    with pytest.raises(ValueError, match="qk_norm is 'no'"):
        ModelConfig(qk_norm="no")


def test_0_and_1_are_flags_in_a_file_but_not_in_an_argument():
    assert ModelConfig.from_hugging_face(LLAMA | {"tie_word_embeddings": 1}).tie_embeddings is True
    assert ModelConfig.from_hugging_face(LLAMA | {"tie_word_embeddings": 0}).tie_embeddings is False
    with pytest.raises(ValueError, match="tie_word_embeddings is 2"):
        ModelConfig.from_hugging_face(LLAMA | {"tie_word_embeddings": 2})
    with pytest.raises(ValueError, match="qk_norm is 1; it must be True or False"):
        ModelConfig(qk_norm=1)
    with pytest.raises(ValueError, match="an entry of sparse_layers is 0; it must be True or False"):
        ModelConfig(sparse_layers=(0,), moe_layers=(False,))


def test_first_layers():
    assert ModelConfig().first_layers(4).sparse_layers == (False, False, False, True)
    for count in (0, 61):
        with pytest.raises(ValueError, match=f"num_layers(=| is ){count}"):
            ModelConfig().first_layers(count)


def test_a_config_survives_json():
    config = ModelConfig(eos_token_ids=(1, 2), num_mtp_modules=7)
    assert {ModelConfig(**json.loads(json.dumps(dataclasses.asdict(config))))} == {config}


def test_a_rope_scaling_in_transformers_spelling_is_named():
    with pytest.raises(ValueError, match="a RopeScaling's fields"):
        ModelConfig(rope_scaling={"rope_type": "yarn", "factor": 4.0})
