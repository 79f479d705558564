"""From the draft that a user asks for to a drafter with its weights."""

from msa_jax.config import ModelConfig
from msa_jax.model import Transformer
from msa_jax.speculative.drafter import Drafter
from msa_jax.speculative.drafts import Draft, NGramDraft
from msa_jax.speculative.ngram import NGramDrafter


def check_draft(draft: Draft | None, config: ModelConfig) -> None:
    """Refuses a draft that cannot serve a target with this config, before any weights are read."""
    if draft is not None and not isinstance(draft, NGramDraft):
        raise ValueError(f"draft is {draft!r}; it must be an NGramDraft")


def load_drafter(draft: Draft | None, model: Transformer) -> Drafter | None:
    return NGramDrafter(draft) if isinstance(draft, NGramDraft) else None
