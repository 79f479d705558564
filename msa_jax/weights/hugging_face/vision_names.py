"""Which Hugging Face tensors make up each of the vision tower's parameters."""

type Shape = tuple[int, ...]

PREFIXES = ("vision_tower.", "multi_modal_projector.", "patch_merge_mlp.")

# The released name, and the one that Transformers uses in memory.
_OUTSIDE_LAYERS = {
    "embed": ("vision_tower.vision_model.embeddings.patch_embedding", "vision_tower.embeddings.proj"),
    "embed_norm": ("vision_tower.vision_model.pre_layrnorm", "vision_tower.pre_layrnorm"),
    "projector.first": ("multi_modal_projector.linear_1",),
    "projector.second": ("multi_modal_projector.linear_2",),
    "merger.first": ("patch_merge_mlp.linear_1", "multi_modal_projector.merge_linear_1"),
    "merger.second": ("patch_merge_mlp.linear_2", "multi_modal_projector.merge_linear_2"),
}
_LAYERS = ("vision_tower.vision_model.encoder.layers", "vision_tower.layers")
_IN_A_LAYER = {
    "attention_norm": "layer_norm1",
    "mlp_norm": "layer_norm2",
    "mlp.first": "mlp.fc1",
    "mlp.second": "mlp.fc2",
} | {f"attention.{x}_proj": f"self_attn.{x}_proj" for x in ("q", "k", "v", "out")}


def spellings(parameter: str, shape: Shape) -> list[dict[str, Shape]]:
    """As `names.spellings`. A parameter of the layers has a piece for each."""
    module, kind = parameter.removeprefix("vision.").rsplit(".", 1)
    if module in _OUTSIDE_LAYERS:
        return [{f"{name}.{kind}": shape} for name in _OUTSIDE_LAYERS[module]]
    local = _IN_A_LAYER[module.removeprefix("layers.")]
    return [{f"{layers}.{index}.{local}.{kind}": shape[1:] for index in range(shape[0])} for layers in _LAYERS]
