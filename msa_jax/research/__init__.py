"""Training the indexer, and measuring what it selects."""

from msa_jax.research.conversion import sparsify
from msa_jax.research.prompts import recall_prompt
from msa_jax.research.training import Losses, Recall, losses, recall

__all__ = ["Losses", "Recall", "losses", "recall", "recall_prompt", "sparsify"]
