"""Writes a `ModelConfig` as a Hugging Face `config.json`."""

import dataclasses
from typing import Any

from msa_jax.config.families import FAMILIES
from msa_jax.config.model import ModelConfig


def write_config(config: ModelConfig) -> dict[str, Any]:
    """The `config.json` from which Transformers builds this model. A setting that it cannot hold is refused."""
    model_type = _nearest_family(config)
    family = FAMILIES[model_type]
    own_keys = _m3_keys if model_type == "minimax_m3_vl_text" else _dense_keys
    keys = {
        "architectures": [family.architecture],
        "model_type": model_type,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.max_positions,
        "rms_norm_eps": float(config.norm_eps),
        "rope_theta": config.rope_theta,
        "rope_scaling": config.rope_scaling and config.rope_scaling.to_hugging_face(),
        "tie_word_embeddings": config.tie_embeddings,
        "bos_token_id": None,
        "eos_token_id": list(config.eos_token_ids) or None,
        **own_keys(config),
    }
    # Only keys that Transformers acts on are written. So what does not survive reading them back would be lost there.
    kept = ModelConfig.from_hugging_face(keys)
    for name in _fields_in_use(config):
        if getattr(kept, name) != getattr(config, name):
            raise ValueError(
                f"Transformers cannot express this model's {name}={getattr(config, name)!r:.80}: "
                f"its {family.architecture} has {getattr(kept, name)!r:.80}"
            )
    return keys


def _nearest_family(config: ModelConfig) -> str:
    if config.activation == "swigluoai":
        return "minimax_m3_vl_text"
    if config.qk_norm:
        return "qwen3"
    return "qwen2" if config.qkv_bias else "llama"


def _fields_in_use(config: ModelConfig) -> list[str]:
    """Those that bear on the logits."""
    unused = {"max_positions", "eos_token_ids", "num_mtp_modules"}
    if not any(config.sparse_layers):
        unused |= {"index_dim", "block_size", "top_k", "local_blocks", "init_blocks", "attend_densely"}
    if not any(config.moe_layers):
        unused |= {"expert_width", "shared_width", "num_experts", "experts_per_token", "routed_scale"}
    if config.activation != "swigluoai":
        unused |= {"swiglu_alpha", "swiglu_limit"}
    return [field.name for field in dataclasses.fields(config) if field.name not in unused]


def _m3_keys(config: ModelConfig) -> dict[str, Any]:
    """In the released spelling, which every version of Transformers reads."""
    return {
        "hidden_act": "swigluoai",
        "rotary_dim": config.rotary_dim,
        "partial_rotary_factor": config.rotary_dim / config.head_dim,
        "sparse_attention_config": {
            "sparse_attention_freq": [int(flag) for flag in config.sparse_layers],
            "sparse_num_index_heads": config.num_kv_heads,
            "sparse_index_dim": config.index_dim,
            "sparse_block_size": config.block_size,
            "sparse_topk_blocks": config.top_k,
            "sparse_local_block": config.local_blocks,
        },
        "moe_layer_freq": [int(flag) for flag in config.moe_layers],
        "swiglu_alpha": float(config.swiglu_alpha),
        "swiglu_limit": float(config.swiglu_limit),
        "dense_intermediate_size": config.dense_width,
        "intermediate_size": config.expert_width,
        "shared_intermediate_size": config.shared_width,
        "num_local_experts": config.num_experts,
        "num_experts_per_tok": config.experts_per_token,
        "routed_scaling_factor": float(config.routed_scale),
        "num_mtp_modules": config.num_mtp_modules,
    }


def _dense_keys(config: ModelConfig) -> dict[str, Any]:
    return {"hidden_act": "silu", "intermediate_size": config.dense_width}
