"""MiniMax-M3's keys in a `config.json`."""

import warnings
from collections.abc import Callable
from typing import Any

from msa_jax.checks import checked_float
from msa_jax.config.keys import Keys, agreed
from msa_jax.config.rope import read_rope, rope_spellings


def read_m3(keys: Keys) -> dict[str, Any]:
    """Fields of a `ModelConfig`. One whose key is absent may be left out, since the defaults there are M3's."""
    keys.allow("hidden_act", "swigluoai", "silu")  # Transformers saves "silu" here, yet computes the clamped form.
    keys.allow("use_gemma_norm", True)
    keys.allow("use_qk_norm", True)
    keys.allow("qk_norm_type", "per_head")
    keys.allow("attention_output_gate", False)
    keys.allow("attention_bias", False)
    keys.allow("sliding_window")
    keys.allow("scoring_func", "sigmoid")
    keys.allow("use_routing_bias", True)
    keys.allow("n_shared_experts", 1)
    keys.allow("swiglu_beta", 1)
    keys.allow("norm_topk_prob", True)
    keys.allow("rope_interleaved", False)
    for name in _sparse("sparse_score_type"):
        keys.allow(name, "max")
    for switch in ("enable_kv_share", "enable_vo_rope", "enable_estimate_lse", "kvshare_value_drop_rope_dim"):
        for name in _sparse(f"sparse_{switch}"):
            keys.allow(name, False)

    sparse_layers, moe_layers = _read_layer_kinds(keys)
    num_kv_heads = keys.size("num_key_value_heads")
    if any(sparse_layers):
        for name in (*_sparse("sparse_num_index_heads"), "index_n_heads"):
            keys.allow(name, num_kv_heads)  # One index head selects for each KV group.
    head_dim = keys.size("head_dim", default=128)
    optional: dict[str, tuple[Callable[..., float], *tuple[str, ...]]] = {
        "index_dim": (keys.size, *_sparse("sparse_index_dim"), "index_head_dim"),
        "block_size": (keys.size, *_sparse("sparse_block_size"), "index_block_size"),
        "top_k": (keys.size, *_sparse("sparse_topk_blocks"), "index_topk_blocks"),
        "local_blocks": (keys.size, *_sparse("sparse_local_block"), "index_local_blocks"),
        "init_blocks": (keys.count, *_sparse("sparse_init_block")),
        "swiglu_alpha": (keys.number, "swiglu_alpha"),
        "swiglu_limit": (keys.number, "swiglu_limit"),
        "dense_width": (keys.size, "dense_intermediate_size"),
        "expert_width": (keys.size, "intermediate_size"),
        "shared_width": (keys.size, "shared_intermediate_size"),
        "num_experts": (keys.size, "num_local_experts", "num_experts"),
        "experts_per_token": (keys.size, "num_experts_per_tok"),
        "routed_scale": (keys.number, "routed_scaling_factor"),
    }
    return {
        "sparse_layers": sparse_layers,
        "moe_layers": moe_layers,
        "num_heads": keys.size("num_attention_heads"),
        "num_kv_heads": num_kv_heads,
        "head_dim": head_dim,
        "rotary_dim": _read_rotary_dim(keys, head_dim),
        **read_rope(keys, 5e6, scalings=()),
        **{field: read(*names) for field, (read, *names) in optional.items() if keys.get(*names) is not None},
        # The released config gives 7 and 1 for these two, so they are not spellings of one number.
        "num_mtp_modules": keys.count("num_mtp_modules", default=keys.count("num_nextn_predict_layers", default=0)),
    }


def _read_layer_kinds(keys: Keys) -> tuple[tuple[bool, ...], tuple[bool, ...]]:
    num_layers, bits = keys.size("num_hidden_layers"), {0: False, 1: True}
    attention = {name: keys.layer_flags(name, bits) for name in _sparse("sparse_attention_freq")}
    attention["layer_types"] = keys.layer_flags(
        "layer_types", {"full_attention": False, "minimax_m3_sparse": True, "indexed_attention": True}
    )
    sparse_layers = agreed(attention, (False,) * num_layers)
    enabled = keys.get(*_sparse("use_sparse_attention"))
    if enabled is False and any(sparse_layers):
        raise ValueError(f"use_sparse_attention=False conflicts with the {sum(sparse_layers)} sparse layers listed")
    if enabled and all(flags is None for flags in attention.values()):
        raise ValueError("use_sparse_attention=True needs sparse_attention_freq or layer_types to say which layers")
    for name in _sparse("sparse_disable_index_value"):
        disabled = keys.layer_flags(name, bits) or sparse_layers
        if any(sparse and not off for sparse, off in zip(sparse_layers, disabled, strict=True)):
            raise ValueError(f"{name} must be 1 in every sparse layer: index values are not implemented")
    mlp = {
        "moe_layer_freq": keys.layer_flags("moe_layer_freq", bits),
        "mlp_layer_types": keys.layer_flags("mlp_layer_types", {"dense": False, "sparse": True}),
    }
    return sparse_layers, agreed(mlp, (True,) * num_layers)


def _read_rotary_dim(keys: Keys, head_dim: int) -> int:
    rotary_dim = keys.size("rotary_dim", default=head_dim)
    if (factor := keys.get(*rope_spellings("partial_rotary_factor"))) is not None:
        width = int(head_dim * checked_float("partial_rotary_factor", factor, 0, 1, above=True))
        return agreed({"rotary_dim": keys.get("rotary_dim"), f"partial_rotary_factor={factor}": width}, None)
    if rotary_dim < head_dim:
        warnings.warn(
            f"the config has rotary_dim={rotary_dim} and no partial_rotary_factor. msa-jax rotates {rotary_dim} "
            f"channels, but Transformers ignores rotary_dim and rotates all {head_dim}. If the model was made with "
            f"Transformers, set rotary_dim to {head_dim}; if not, set partial_rotary_factor to {rotary_dim / head_dim}",
            stacklevel=1,
        )
    return min(rotary_dim, head_dim)  # Transformers saves its default of 64 even for narrower heads.


def _sparse(name: str) -> tuple[str, str]:
    """An MSA key may sit in its group or beside the other keys."""
    return f"sparse_attention_config.{name}", name
