"""The text model, as Flax NNX modules."""

from msa_jax.model.attention import SparseAttention
from msa_jax.model.choices import Choices
from msa_jax.model.transformer import Transformer

__all__ = ["Choices", "SparseAttention", "Transformer"]
