"""Writes `checkpoints/tiny-m3`: M3's architecture at a small width, with seeded random weights and a byte tokenizer.

Run it as `python scripts/make_tiny_m3.py`.
"""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from msa_jax.config import ModelConfig
from msa_jax.weights.names import spellings
from msa_jax.weights.parameters import abstract_model, parameters

FOLDER = Path(__file__).resolve().parents[1] / "checkpoints" / "tiny-m3"
PAD, TURN, END = "<|pad|>", "<|turn|>", "<|end|>"  # Ids 256 to 258, after the bytes.
CHAT_TEMPLATE = """\
{% for message in messages %}<|turn|>{{ message.role }}
{{ message.content }}<|end|>
{% endfor %}{% if add_generation_prompt %}<|turn|>assistant
{% endif %}
"""
CONFIG = {
    "architectures": ["MiniMaxM3VLForCausalLM"],
    "model_type": "minimax_m3_vl_text",
    "description": "Seeded random weights: the output is noise.",
    "dtype": "bfloat16",
    "vocab_size": 259,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "max_position_embeddings": 1048576,
    "rope_theta": 5000000,
    "rotary_dim": 64,
    "partial_rotary_factor": 0.5,
    "dense_intermediate_size": 256,
    "intermediate_size": 128,
    "shared_intermediate_size": 128,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "moe_layer_freq": [0, 1],
    "sparse_attention_config": {
        "sparse_attention_freq": [0, 1],
        "sparse_num_index_heads": 1,
        "sparse_index_dim": 128,
        "sparse_block_size": 128,
        "sparse_topk_blocks": 16,
        "sparse_local_block": 1,
    },
    "bos_token_id": None,
    "pad_token_id": 256,
    "eos_token_id": 258,
}


def random_tensors(config: ModelConfig) -> dict[str, np.ndarray]:
    """The tensors under the names that Transformers' text model gives them."""
    rng = np.random.default_rng(0)
    tensors = {}
    for parameter, like in sorted(parameters(abstract_model(config, "bfloat16")).items()):
        for name, shape in spellings(parameter, like.shape, config)[-1].items():
            deviation = 1.0 if "embed" in name else 0.1 if len(shape) == 1 else shape[-1] ** -0.5
            name = name.replace(".index_", ".indexer.").replace(".e_score", ".gate.e_score")
            prefix = "" if name.startswith("lm_head") else "model."
            tensors[prefix + name] = rng.normal(0, deviation, shape).astype(ml_dtypes.bfloat16)
    return tensors


def byte_tokenizer() -> Tokenizer:
    """A tokenizer whose ids are the bytes of the text in UTF-8."""
    tokenizer = Tokenizer(models.BPE({symbol: byte for byte, symbol in bytes_to_unicode().items()}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([PAD, TURN, END])
    return tokenizer


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": PAD, "eos_token": END}
    for name, content in {"config.json": CONFIG, "tokenizer_config.json": tokenizer_config}.items():
        (FOLDER / name).write_text(json.dumps(content, indent=2) + "\n")
    (FOLDER / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    byte_tokenizer().save(str(FOLDER / "tokenizer.json"))
    save_file(random_tensors(ModelConfig.from_hugging_face(CONFIG)), FOLDER / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()
