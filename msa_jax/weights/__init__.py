"""Reading and writing checkpoints."""

from msa_jax.weights.load import load_config, load_model
from msa_jax.weights.save import save_model
from msa_jax.weights.sources import resolve
from msa_jax.weights.tokenizer import load_tokenizer

__all__ = ["load_config", "load_model", "load_tokenizer", "resolve", "save_model"]
