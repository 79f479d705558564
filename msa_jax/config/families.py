"""The families of model that a `config.json` may describe, and the keys that all of them share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from msa_jax.checks import checked_choice, checked_int
from msa_jax.config.dense import read_dense
from msa_jax.config.keys import Keys, key_group, stored_flag
from msa_jax.config.m3 import read_m3
from msa_jax.config.quantization import check_quantization

# What Transformers takes a key to be where config.json leaves it out. M3's other defaults are `ModelConfig`'s.
_M3_DEFAULTS = {
    "vocab_size": 200064,
    "hidden_size": 6144,
    "num_hidden_layers": 60,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "max_position_embeddings": 524288,
}
_LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
_MISTRAL_DEFAULTS = _LLAMA_DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN_DEFAULTS = _LLAMA_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


class Family(NamedTuple):
    architecture: str
    """Transformers' class."""
    defaults: Mapping[str, Any]
    read: Callable[[Keys], dict[str, Any]] = read_dense
    qk_norm: bool = False
    qkv_bias: bool = False


_M3 = Family("MiniMaxM3VLForCausalLM", _M3_DEFAULTS, read_m3, qk_norm=True)
FAMILIES = {
    "minimax_m3_vl": _M3._replace(architecture="MiniMaxM3SparseForConditionalGeneration"),
    "minimax_m3_vl_text": _M3,
    "llama": Family("LlamaForCausalLM", _LLAMA_DEFAULTS),
    "mistral": Family("MistralForCausalLM", _MISTRAL_DEFAULTS),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN_DEFAULTS, qkv_bias=True),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN_DEFAULTS | {"head_dim": 128}, qk_norm=True),
}
"""By `model_type`."""


def read_fields(config: Mapping[str, Any], generation: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The fields of the `ModelConfig` that `config.json` and `generation_config.json` describe."""
    family = FAMILIES[checked_choice("model_type", config.get("model_type"), FAMILIES)]
    text = _text_keys(config)
    keys = Keys({**family.defaults, **text})
    check_quantization(keys)
    keys.allow("is_causal", True)
    keys.allow("attention_chunk_size")
    keys.allow("per_layer_config", {})
    own = family.read(keys)
    tied = [source.get("tie_word_embeddings") for source in (text, config)]
    stops: list[int] = []
    for source in (text, config, generation or {}):
        ids = source.get("eos_token_id")
        stops += ids if isinstance(ids, list) else [] if ids is None else [ids]
    shared: dict[str, Any] = {
        "vocab_size": keys.size("vocab_size"),
        "hidden_size": keys.size("hidden_size"),
        "max_positions": keys.size("max_position_embeddings"),
        "tie_embeddings": any(stored_flag("tie_word_embeddings", flag) for flag in tied if flag is not None),
        "norm_eps": keys.number("rms_norm_eps", default=1e-6),
        "qk_norm": family.qk_norm,
        "qkv_bias": family.qkv_bias,
        "eos_token_ids": tuple(dict.fromkeys(checked_int("eos_token_id", token, 0) for token in stops)),
    }
    return shared | own


def _text_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """The text model's keys. Beside a `text_config`, Transformers ignores any that would change the logits."""
    if config["model_type"] != "minimax_m3_vl" or not (text := key_group(config, "text_config")):
        return dict(config)
    shared = ("quantization_config", "num_mtp_modules", "num_nextn_predict_layers")
    return {name: config[name] for name in shared if name in config} | dict(text)
