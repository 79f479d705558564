"""Which Hugging Face tensors make up each of the model's parameters.

Two layouts exist: the released one, and the one that Transformers' text model saves. They differ in names, which
`canonical` removes, and in which tensors are already joined, which `spellings` lists.
The dense families use the same names.
"""

import functools
import re
from collections.abc import Iterable

from msa_jax.config import ModelConfig
from msa_jax.weights.hugging_face import vision_names

type Shape = tuple[int, ...]
type Pieces = dict[str, Shape]

_RENAMES = (
    (r"^(language_model\.|model\.)+", ""),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.gate\.e_score_correction_bias", ".mlp.e_score_correction_bias"),
    (r"\.indexer\.", ".index_"),
    (r"(\.experts\.\d+)\.gate_proj\.", r"\1.w1."),
    (r"(\.experts\.\d+)\.down_proj\.", r"\1.w2."),
    (r"(\.experts\.\d+)\.up_proj\.", r"\1.w3."),
)
# Besides RoPE's table, these are scales for quantizing activations, which stay in the model's dtype here, and for an
# FP8 cache, which is not scaled here. None changes what a weight means.
_UNUSED = re.compile(r"(rotary_emb\.inv_freq|\.(input|input_global|output|q|k|v|kv|prob)_(scale|zero_point))$")

_OUTSIDE_LAYERS = {"embed.weight": "embed_tokens.weight", "norm.weight": "norm.weight", "head.weight": "lm_head.weight"}
_IN_A_LAYER = {
    "attention_norm.weight": "input_layernorm.weight",
    "attention.out.weight": "self_attn.o_proj.weight",
    "attention.q_norm.weight": "self_attn.q_norm.weight",
    "attention.k_norm.weight": "self_attn.k_norm.weight",
    "attention.index_q_norm.weight": "self_attn.index_q_norm.weight",
    "attention.index_k_norm.weight": "self_attn.index_k_norm.weight",
    "mlp_norm.weight": "post_attention_layernorm.weight",
    "mlp.down.weight": "mlp.down_proj.weight",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.router_bias": "mlp.e_score_correction_bias",
    "mlp.shared.down.weight": "mlp.shared_experts.down_proj.weight",
}
_IN_AN_MTP_MODULE = {
    "embed_norm.weight": "enorm.weight",
    "hidden_norm.weight": "hnorm.weight",
    "merge.weight": "eh_proj.weight",
    "norm.weight": "final_layernorm.weight",
}


@functools.lru_cache(maxsize=2**17)  # A load asks several times, for up to 100,000 names.
def canonical(name: str) -> str:
    """A tensor's name in the released layout, without its prefix and with `mlp` for `block_sparse_moe`."""
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def count_mtp(names: Iterable[str]) -> int:
    """How many MTP modules these tensors belong to."""
    return len({module[1] for name in names if (module := re.match(r"mtp\.layers\.(\d+)\.", canonical(name)))})


def is_skipped(name: str, kept_layers: int | None, mtp: bool = False, vision: bool = False) -> bool:
    """Whether a canonical name is outside the text model, or beyond the first `kept_layers` layers.

    MTP modules count as outside unless `mtp`, and the vision tower unless `vision`.
    """
    if _UNUSED.search(name):
        return True
    if name.startswith("mtp."):
        return not (mtp and name.startswith("mtp.layers."))
    if name.startswith(vision_names.PREFIXES):
        return not vision
    layer = re.match(r"layers\.(\d+)\.", name)
    return bool(layer and kept_layers is not None and int(layer[1]) >= kept_layers)


def spellings(parameter: str, shape: Shape, config: ModelConfig) -> list[Pieces]:
    """The ways a checkpoint may hold a parameter, the released one first.

    Each maps canonical names to shapes. Laid end to end, the rows of those tensors are the parameter's rows.
    """
    if parameter in _OUTSIDE_LAYERS:
        return [{_OUTSIDE_LAYERS[parameter]: shape}]
    if parameter.startswith("vision."):
        return vision_names.spellings(parameter, shape)
    group, index, local = parameter.split(".", 2)
    prefix = f"layers.{index}"
    if group == "mtp":
        if local in _IN_AN_MTP_MODULE:
            return [{f"mtp.{prefix}.{_IN_AN_MTP_MODULE[local]}": shape}]
        prefix, local = f"mtp.{prefix}.transformer_layer", local.removeprefix("layer.")
    return [{f"{prefix}.{name}": size for name, size in pieces.items()} for pieces in _in_layer(local, shape, config)]


def exported(parameter: str, shape: Shape, config: ModelConfig, has_tower: bool) -> Pieces:
    """A parameter's pieces under the names that Transformers' models give them. Only its M3 joins gate and up."""
    if parameter.startswith("vision."):
        return vision_names.spellings(parameter, shape)[0]
    prefix = "model.language_model." if has_tower else "model."
    pieces = spellings(parameter, shape, config)[-1 if config.activation == "swigluoai" else 0]

    def full(name: str) -> str:
        name = name.replace(".mlp.e_score", ".mlp.gate.e_score").replace(".index_", ".indexer.")
        return name if name.startswith("lm_head.") else prefix + name

    return {full(name): size for name, size in pieces.items()}


def _in_layer(parameter: str, shape: Shape, config: ModelConfig) -> list[Pieces]:
    hidden, experts = shape[-1], range(config.num_experts)
    match parameter:
        case "attention.qkv.weight" | "attention.qkv.bias":
            heads = {"q": config.num_heads, "k": config.num_kv_heads, "v": config.num_kv_heads}
            kind = parameter.removeprefix("attention.qkv.")
            return [{f"self_attn.{x}_proj.{kind}": (n * config.head_dim, *shape[1:]) for x, n in heads.items()}]
        case "attention.index_qk.weight":
            heads = {"q": config.num_kv_heads, "k": 1}
            return [{f"self_attn.index_{x}_proj.weight": (n * config.index_dim, hidden) for x, n in heads.items()}]
        case "mlp.gate_up.weight" | "mlp.shared.gate_up.weight":
            mlp = "mlp.shared_experts" if "shared" in parameter else "mlp"
            apart: Pieces = {f"{mlp}.{x}_proj.weight": (shape[0] // 2, hidden) for x in ("gate", "up")}
            return [apart, {f"{mlp}.gate_up_proj.weight": shape}]
        case "mlp.gate_up":
            apart = {f"mlp.experts.{e}.{w}.weight": (shape[1] // 2, hidden) for e in experts for w in ("w1", "w3")}
            return [apart, {"mlp.experts.gate_up_proj": shape}]
        case "mlp.down":
            return [{f"mlp.experts.{e}.w2.weight": shape[1:] for e in experts}, {"mlp.experts.down_proj": shape}]
    return [{_IN_A_LAYER[parameter]: shape}]
