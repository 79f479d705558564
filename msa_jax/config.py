"""The settings of a text model, and how they are read from a Hugging Face `config.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Everything that defines a model apart from its weights. The defaults are MiniMax-M3's.

    `sparse_layers` and `moe_layers` hold one flag a layer: whether it has MSA rather than dense attention, and
    whether it has experts rather than a dense MLP. The two are independent.
    """

    sparse_layers: tuple[bool, ...] = (False,) * 3 + (True,) * 57
    moe_layers: tuple[bool, ...] = (False,) * 3 + (True,) * 57
    vocab_size: int = 200064
    hidden_size: int = 6144
    max_positions: int = 1048576
    tie_embeddings: bool = False
    norm_eps: float = 1e-6
    norm_offset: float = 1.0  # A norm's gain is `norm_offset + weight`: 1 in M3, 0 in Llama.

    num_heads: int = 64
    num_kv_heads: int = 4
    head_dim: int = 128
    qk_norm: bool = True
    rotary_dim: int = 64
    rope_theta: float = 5e6

    index_dim: int = 128
    block_size: int = 128
    top_k: int = 16
    local_blocks: int = 1
    init_blocks: int = 0
    attend_densely: bool = False  # Sparse layers keep their index branch, but read every block.

    activation: str = "swigluoai"  # M3's clamped SwiGLU, or Llama's "silu".
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0
    dense_width: int = 12288
    expert_width: int = 3072
    shared_width: int = 3072
    num_experts: int = 128
    experts_per_token: int = 4
    routed_scale: float = 2.0

    eos_token_ids: tuple[int, ...] = ()
    num_mtp_modules: int = 0

    @property
    def num_layers(self) -> int:
        return len(self.sparse_layers)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                _check_integer(field.name, value, 0 if field.name in ("init_blocks", "num_mtp_modules") else 1)
            elif field.type is float and not (isinstance(value, int | float) and value >= 0):
                raise ValueError(f"{field.name}={value!r} must be a number of at least 0")
            elif field.name == "attend_densely" and not isinstance(value, bool):
                raise ValueError(f"{field.name}={value!r} must be True or False")
            elif isinstance(value, list):  # JSON has no tuples, and a list would make the config unhashable.
                object.__setattr__(self, field.name, tuple(value))
        for token in self.eos_token_ids:
            _check_integer("eos_token_id", token, 0)
        if not 0 < self.num_layers == len(self.moe_layers):
            raise ValueError(
                f"sparse_layers and moe_layers have {self.num_layers} and {len(self.moe_layers)} entries; "
                "they need the same number, at least 1"
            )
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"num_heads={self.num_heads} must be a multiple of num_kv_heads={self.num_kv_heads}")
        if self.rotary_dim % 2 or self.rotary_dim > self.head_dim:
            raise ValueError(f"rotary_dim={self.rotary_dim} must be even and at most head_dim={self.head_dim}")
        if any(self.sparse_layers) and self.rotary_dim > self.index_dim:
            raise ValueError(f"rotary_dim={self.rotary_dim} must be at most index_dim={self.index_dim}")
        if self.local_blocks + self.init_blocks > self.top_k:
            raise ValueError(
                f"local_blocks={self.local_blocks} and init_blocks={self.init_blocks} count within "
                f"top_k={self.top_k}, so their sum must not exceed it"
            )
        if any(self.moe_layers) and self.experts_per_token > self.num_experts:
            raise ValueError(f"experts_per_token={self.experts_per_token} exceeds num_experts={self.num_experts}")
        activations = ("swigluoai",) if any(self.moe_layers) else ("swigluoai", "silu")
        if self.activation not in activations:
            raise ValueError(f"activation={self.activation!r} must be one of {activations} in this model")

    def first_layers(self, num_layers: int) -> "ModelConfig":
        """The same model, cut off after `num_layers` layers."""
        _check_integer("num_layers", num_layers, 1)
        if num_layers > self.num_layers:
            raise ValueError(f"num_layers={num_layers} exceeds the model's {self.num_layers} layers")
        return dataclasses.replace(
            self, sparse_layers=self.sparse_layers[:num_layers], moe_layers=self.moe_layers[:num_layers]
        )

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any], generation: Mapping[str, Any] | None = None) -> "ModelConfig":
        """Reads the contents of `config.json` and, for its stop tokens, `generation_config.json`.

        Raises ValueError, naming the key, where two spellings of a setting disagree or an option is not implemented.
        """
        text = {**config, **_group(config, "text_config")}
        keys = _Keys(text)
        _check_quantization(keys)
        model_type = config.get("model_type")
        if model_type in ("minimax_m3_vl", "minimax_m3_vl_text"):
            family = _read_m3(keys)
        elif model_type in ("llama", "mistral"):
            family = _read_llama(keys)
        else:
            raise ValueError(
                f"model_type={model_type!r} is not one of minimax_m3_vl, minimax_m3_vl_text, llama, mistral"
            )
        stops: list[int] = []
        for source in (text, config, generation or {}):
            ids = source.get("eos_token_id")
            stops += ids if isinstance(ids, list) else [] if ids is None else [ids]
        return cls(
            vocab_size=keys.size("vocab_size"),
            hidden_size=keys.size("hidden_size"),
            max_positions=keys.size("max_position_embeddings"),
            tie_embeddings=bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings")),
            norm_eps=keys.get("rms_norm_eps", default=1e-6),
            eos_token_ids=tuple(dict.fromkeys(stops)),
            **family,
        )


def _check_integer(name: str, value: Any, minimum: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < minimum:
        raise ValueError(f"{name}={value!r} must be an integer of at least {minimum}")


def _group(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    group = config.get(name) or {}
    if not isinstance(group, Mapping):
        raise ValueError(f"{name}={group!r:.80} must be an object")
    return group


def _agreed(spellings: Mapping[str, Any], default: Any) -> Any:
    """The one value that all the spellings present give."""
    given = {name: value for name, value in spellings.items() if value is not None}
    values = list(given.values())
    if any(value != values[0] for value in values):
        raise ValueError("conflicting settings: " + ", but ".join(f"{k} gives {v}" for k, v in given.items()))
    return values[0] if values else default


class _Keys:
    """A config's keys, with those of its nested groups spelled `group.key`. A null counts as absent."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.values = dict(config)
        for group in ("sparse_attention_config", "rope_parameters", "rope_scaling", "quantization_config"):
            self.values |= {f"{group}.{key}": value for key, value in _group(config, group).items()}

    def get(self, *names: str, default: Any = None) -> Any:
        return _agreed({name: self.values.get(name) for name in names}, default)

    def size(self, *names: str, default: int | None = None) -> int:
        value = self.get(*names, default=default)
        _check_integer(names[0], value, 1)
        return value

    def allow(self, name: str, *implemented: Any) -> None:
        value = self.values.get(name)
        if value is not None and value not in implemented:
            limit = " or ".join(map(repr, implemented)) or "absent"
            raise ValueError(f"{name}={value!r:.80} is not implemented: it must be {limit}")

    def layer_flags(self, name: str, meanings: Mapping[Any, bool]) -> tuple[bool, ...] | None:
        entries, num_layers = self.values.get(name), self.size("num_hidden_layers")
        if entries is None:
            return None
        if not isinstance(entries, list) or len(entries) != num_layers:
            raise ValueError(f"{name}={entries!r:.80} must list num_hidden_layers={num_layers} entries")
        if unknown := [entry for entry in entries if entry not in list(meanings)]:
            raise ValueError(f"{name} holds {unknown[0]!r}, which is not one of {list(meanings)}")
        return tuple(meanings[entry] for entry in entries)


def _sparse(name: str) -> tuple[str, str]:
    """An MSA key may sit in its group or beside the other keys."""
    return f"sparse_attention_config.{name}", name


def _check_quantization(keys: _Keys) -> None:
    """The weights' formats are no part of the config: the loader reads them from the tensors."""
    implemented = {
        "quant_method": ("mxfp8", "modelopt"),
        "quant_algo": ("MIXED_PRECISION", "NVFP4"),
        "moe_quant_algo": ("NVFP4",),
        "moe_quant_format": ("nvfp4-pack-quantized",),
        "weight_block_size": ([1, 32],),
        "kv_cache_quant_algo": (),
    }
    for name, values in implemented.items():
        keys.allow(f"quantization_config.{name}", *values)


def _read_rope(keys: _Keys, head_dim: int, default_theta: float) -> dict[str, Any]:
    for group in ("rope_parameters", "rope_scaling"):
        keys.allow(f"{group}.rope_type", "default")
        keys.allow(f"{group}.type", "default")
        keys.allow(f"{group}.factor", 1)
    factor = keys.get("partial_rotary_factor", "rope_parameters.partial_rotary_factor")
    widths = {
        "rotary_dim": keys.get("rotary_dim"),
        f"partial_rotary_factor={factor}": None if factor is None else int(head_dim * factor),
    }
    theta = keys.get("rope_theta", "rope_parameters.rope_theta", default=default_theta)
    return {"head_dim": head_dim, "rotary_dim": _agreed(widths, head_dim), "rope_theta": theta}


def _read_llama(keys: _Keys) -> dict[str, Any]:
    keys.allow("hidden_act", "silu")
    keys.allow("attention_bias", False)
    keys.allow("mlp_bias", False)
    keys.allow("rope_interleaved", False)
    keys.allow("sliding_window")
    num_heads = keys.size("num_attention_heads")
    dense = (False,) * keys.size("num_hidden_layers")
    return {
        "sparse_layers": dense,
        "moe_layers": dense,
        "num_heads": num_heads,
        "num_kv_heads": keys.size("num_key_value_heads", default=num_heads),
        "qk_norm": False,
        "norm_offset": 0.0,
        "activation": "silu",
        "dense_width": keys.size("intermediate_size"),
        **_read_rope(keys, keys.size("head_dim", default=keys.size("hidden_size") // num_heads), 1e4),
    }


def _read_m3(keys: _Keys) -> dict[str, Any]:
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
    m3 = ModelConfig()
    return {
        "sparse_layers": sparse_layers,
        "moe_layers": moe_layers,
        "num_heads": keys.size("num_attention_heads"),
        "num_kv_heads": num_kv_heads,
        **_read_rope(keys, keys.size("head_dim", default=m3.head_dim), m3.rope_theta),
        "index_dim": keys.size(*_sparse("sparse_index_dim"), "index_head_dim", default=m3.index_dim),
        "block_size": keys.size(*_sparse("sparse_block_size"), "index_block_size", default=m3.block_size),
        "top_k": keys.size(*_sparse("sparse_topk_blocks"), "index_topk_blocks", default=m3.top_k),
        "local_blocks": keys.size(*_sparse("sparse_local_block"), "index_local_blocks", default=m3.local_blocks),
        "init_blocks": keys.get(*_sparse("sparse_init_block"), default=m3.init_blocks),
        "swiglu_alpha": keys.get("swiglu_alpha", default=m3.swiglu_alpha),
        "swiglu_limit": keys.get("swiglu_limit", default=m3.swiglu_limit),
        "dense_width": keys.size("dense_intermediate_size", default=m3.dense_width),
        "expert_width": keys.size("intermediate_size", default=m3.expert_width),
        "shared_width": keys.size("shared_intermediate_size", default=m3.shared_width),
        "num_experts": keys.size("num_local_experts", "num_experts", default=m3.num_experts),
        "experts_per_token": keys.size("num_experts_per_tok", default=m3.experts_per_token),
        "routed_scale": keys.get("routed_scaling_factor", default=m3.routed_scale),
        # The released config gives 7 and 1 for these two, so they are not spellings of one number.
        "num_mtp_modules": keys.get("num_mtp_modules", default=keys.get("num_nextn_predict_layers", default=0)),
    }


def _read_layer_kinds(keys: _Keys) -> tuple[tuple[bool, ...], tuple[bool, ...]]:
    num_layers, bits = keys.size("num_hidden_layers"), {0: False, 1: True}
    attention = {name: keys.layer_flags(name, bits) for name in _sparse("sparse_attention_freq")}
    attention["layer_types"] = keys.layer_flags(
        "layer_types", {"full_attention": False, "minimax_m3_sparse": True, "indexed_attention": True}
    )
    sparse_layers = _agreed(attention, (False,) * num_layers)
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
    return sparse_layers, _agreed(mlp, (True,) * num_layers)
