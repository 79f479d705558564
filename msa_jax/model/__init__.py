"""The text model, as Flax NNX modules."""

from msa_jax.model.attention import SparseAttention
from msa_jax.model.transformer import Transformer

__all__ = ["SparseAttention", "Transformer"]
