"""Small checkpoints written by Transformers, and Transformers' answers on them."""

import numpy as np
import torch
import transformers

LAYOUTS = ("released", "text")
FULL_WIDTH = {
    "sparse": (0, 1, 1, 1),
    "moe": (0, 1, 1, 1),
    "vocab_size": 4096,
    "hidden_size": 6144,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "index_dim": 128,
    "dense_intermediate_size": 12288,
    "intermediate_size": 3072,
    "shared_intermediate_size": 3072,
    "num_local_experts": 8,
    "num_experts_per_tok": 4,
}
"""For `write_m3`: four layers at M3's widths, with 8 experts. They take 4.5 GB."""


def m3_settings(*, sparse=(0, 1, 1), moe=(0, 1, 1), block_size=128, top_k=16, local_blocks=1, index_dim=32, **changes):
    """A narrow M3 text config in the released spelling. `changes` are keys of that config."""
    settings = {
        "vocab_size": 256,
        "hidden_size": 64,
        "num_hidden_layers": len(sparse),
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 1048576,
        "rope_theta": 5e6,
        "intermediate_size": 32,
        "shared_intermediate_size": 48,
        "dense_intermediate_size": 96,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "moe_layer_freq": list(moe),
        "bos_token_id": None,
        "eos_token_id": None,
    } | changes
    settings["sparse_attention_config"] = {
        "sparse_attention_freq": list(sparse),
        "sparse_num_index_heads": settings["num_key_value_heads"],
        "sparse_index_dim": index_dim,
        "sparse_block_size": block_size,
        "sparse_topk_blocks": top_k,
        "sparse_local_block": local_blocks,
    }
    return {"rotary_dim": settings["head_dim"] // 2, "partial_rotary_factor": 0.5} | settings


def write_m3(
    folder, layout="released", *, seed=0, dtype="float32", device="cpu", shard_size="50GB", vision=None, **changes
):
    """Saves a random M3 in `folder` and returns the folder. Both layouts get the same text weights from one seed.

    `vision` holds keys for the top of a released config, and makes the tower's weights matter too.
    """
    settings = m3_settings(**changes)
    if layout == "released":
        tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        top = {"vision_config": tower, "projector_hidden_size": 32} | (vision or {})
        config = transformers.MiniMaxM3VLConfig(text_config=settings, **top)
        kind = transformers.MiniMaxM3SparseForConditionalGeneration
    else:
        config, kind = transformers.MiniMaxM3VLTextConfig(**settings), transformers.MiniMaxM3VLForCausalLM
    with torch.device(device):
        model = kind._from_config(config, dtype=getattr(torch, dtype))
    _randomize(model, seed, norm_centre=0.0)
    if vision:
        _randomize_tower(model, seed)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def write_llama(folder, *, seed=0, family="Llama", **changes):
    """Saves a random Llama, Qwen2 or Qwen3 in `folder` and returns the folder. `changes` are keys of its config."""
    settings = {
        "vocab_size": 256,
        "hidden_size": 96,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    model = getattr(transformers, f"{family}ForCausalLM")(
        getattr(transformers, f"{family}Config")(**settings | changes)
    )
    _randomize(model, seed, norm_centre=1.0)
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def _randomize(model, seed, norm_centre):
    """Transformers' own initial weights hide mistakes: norms are all alike, the router has no bias, and nothing is
    large enough to reach a clamp. With these, every part moves the logits."""
    generator = torch.Generator(model.device).manual_seed(seed)
    for name, tensor in [*model.get_decoder().state_dict().items(), ("lm_head", model.lm_head.weight)]:
        if "norm" in name:
            mean, deviation = norm_centre, 0.3
        elif "bias" in name:
            mean, deviation = 0.0, 0.1
        elif "embed" in name:
            mean, deviation = 0.0, 1.0
        else:
            gain = 3.0 if "gate_up" in name else 0.2 if "down" in name else 2.0 if "o_proj" in name else 1.0
            mean, deviation = 0.0, gain * tensor.shape[-1] ** -0.5
        tensor.normal_(mean, deviation, generator=generator)


@torch.no_grad()
def _randomize_tower(model, seed):
    """Its attention is sharp, so that a patch's place matters."""
    generator = torch.Generator(model.device).manual_seed(seed)
    for part in model.model.vision_tower, model.model.multi_modal_projector:
        for name, tensor in part.named_parameters():
            if tensor.ndim == 1:
                tensor.normal_(1.0 if name.endswith("weight") else 0.0, 0.3, generator=generator)
            else:
                tensor.normal_(0.0, (2.0 if "q_proj" in name else 1.0) * tensor[0].numel() ** -0.5, generator=generator)


def random_tokens(length, seed=0, vocab_size=256):
    return np.random.default_rng(seed).integers(0, vocab_size, length).tolist()


def load_torch(folder):
    """The checkpoint as a float32 Transformers model."""
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = {
        "minimax_m3_vl": transformers.MiniMaxM3SparseForConditionalGeneration,
        "minimax_m3_vl_text": transformers.MiniMaxM3VLForCausalLM,
    }.get(config.model_type, transformers.AutoModelForCausalLM)
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def torch_logits(folder, tokens):
    """Transformers' logits `[T, vocab]` for one prompt."""
    return load_torch(folder)(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()


@torch.no_grad()
def torch_greedy(folder, tokens, count):
    """The next `count` tokens, or fewer if a stop token comes, from Transformers' `generate`."""
    ids = torch.tensor([tokens])
    out = load_torch(folder).generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return out[0, len(tokens) :].tolist()
