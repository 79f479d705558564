"""Everything that defines a model apart from its weights."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from msa_jax.checks import checked_bool, checked_int, checked_items, invalid
from msa_jax.config.families import read_fields
from msa_jax.config.keys import checked_number, stored_flag
from msa_jax.config.rope import RopeScaling

FLAGS = ("sparse_layers", "moe_layers", "tie_embeddings", "qk_norm", "qkv_bias")
"""The fields that stored data may spell with 0 and 1."""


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
    qkv_bias: bool = False
    rotary_dim: int = 64
    rope_theta: float = 5e6
    rope_scaling: RopeScaling | None = None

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
            object.__setattr__(self, field.name, _checked_field(field, getattr(self, field.name)))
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
        num_layers = checked_int("num_layers", num_layers, 1)
        if num_layers > self.num_layers:
            raise ValueError(f"num_layers={num_layers} exceeds the model's {self.num_layers} layers")
        return dataclasses.replace(
            self, sparse_layers=self.sparse_layers[:num_layers], moe_layers=self.moe_layers[:num_layers]
        )

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any], generation: Mapping[str, Any] | None = None) -> "ModelConfig":
        """Reads the contents of `config.json` and, for its stop tokens, `generation_config.json`.

        Raises ValueError, naming the key, where two spellings of a setting disagree or an option is not implemented.
        A key that is left out has the value that Transformers gives it.
        """
        return cls(**read_fields(config, generation))


def with_boolean_flags(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A saved model's config, in which release 0.1 kept any flag that it was given as 0 or 1."""
    fields = dict(stored)
    for name in fields.keys() & FLAGS:
        value = fields[name]
        fields[name] = [stored_flag(name, x) for x in value] if isinstance(value, list) else stored_flag(name, value)
    return fields


def _checked_field(field: dataclasses.Field, value: Any) -> Any:
    """A field's value in plain Python, so that a config can be hashed and written as JSON."""
    name = field.name
    if field.type is int:
        return checked_int(name, value, 0 if name in ("init_blocks", "num_mtp_modules") else 1)
    if field.type is float:
        return checked_number(name, value)
    if field.type is bool:
        return checked_bool(name, value)
    if name == "eos_token_ids":
        return tuple(checked_int("an id in eos_token_ids", x, 0) for x in checked_items(name, value, "token ids"))
    if name in ("sparse_layers", "moe_layers"):
        return tuple(checked_bool(f"an entry of {name}", x) for x in checked_items(name, value, "flags"))
    if name == "rope_scaling" and isinstance(value, Mapping):  # As `dataclasses.asdict` leaves it.
        with contextlib.suppress(TypeError):  # Other keys, such as Transformers', are refused below.
            return RopeScaling(**value)
    if name == "rope_scaling" and not isinstance(value, RopeScaling | None):
        raise invalid(name, value, "None, or a dictionary of a RopeScaling's fields")
    return value
