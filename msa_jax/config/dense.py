"""The keys of Llama and of the dense families that follow it."""

import warnings
from typing import Any

from msa_jax.config.keys import Keys
from msa_jax.config.rope import SCALINGS, read_rope, rope_spellings


def read_dense(keys: Keys) -> dict[str, Any]:
    keys.allow("hidden_act", "silu", "swish")
    keys.allow("attention_bias", False)
    keys.allow("mlp_bias", False)
    keys.allow("rope_interleaved", False)
    rope = read_rope(keys, 1e4, SCALINGS)
    max_positions = keys.size("max_position_embeddings")
    if (scaling := rope.get("rope_scaling")) and scaling.kind == "yarn":
        # Qwen's instructions add YaRN to a config, and leave its max_position_embeddings as it was.
        max_positions = max(max_positions, int(scaling.original_positions * scaling.factor))
    _check_window(keys, max_positions)
    num_heads = keys.size("num_attention_heads")
    head_dim = keys.size("head_dim", default=keys.size("hidden_size") // num_heads)
    _warn_of_partial_rotation(keys, head_dim)
    dense = (False,) * keys.size("num_hidden_layers")
    return {
        "sparse_layers": dense,
        "moe_layers": dense,
        "num_heads": num_heads,
        "num_kv_heads": keys.size("num_key_value_heads", default=num_heads),
        "max_positions": max_positions,
        "norm_offset": 0.0,
        "activation": "silu",
        "dense_width": keys.size("intermediate_size"),
        "head_dim": head_dim,
        "rotary_dim": head_dim,
        **rope,
    }


def _warn_of_partial_rotation(keys: Keys, head_dim: int) -> None:
    for names, whole in ((rope_spellings("partial_rotary_factor"), 1), (("rotary_dim",), head_dim)):
        if (value := keys.number(*names, default=whole)) != whole:
            warnings.warn(
                f"the config's {names[0]}={value} is ignored, as in Transformers: this family rotates every channel",
                stacklevel=1,
            )


def _check_window(keys: Keys, max_positions: int) -> None:
    """A sliding window is harmless if no layer uses it, or if it spans the longest sequence."""
    windowed = keys.layer_flags("layer_types", {"full_attention": False, "sliding_attention": True})
    if keys.get("sliding_window") is None or (windowed is not None and not any(windowed)):
        return
    if windowed is None and keys.get("model_type") in ("qwen2", "qwen3"):
        unused = keys.count("max_window_layers", default=28) >= keys.size("num_hidden_layers")
        if unused or not keys.get("use_sliding_window"):
            return
    if (window := keys.size("sliding_window")) < max_positions:
        raise ValueError(
            f"sliding_window={window} is not implemented (in a Mistral, no such key means 4096). The model is exact "
            f"up to that length: set max_position_embeddings to {window} to run it so"
        )
