"""Drafts by prompt lookup."""

from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from msa_jax.model import Transformer
from msa_jax.speculative.drafter import Confirmed, Drafter, DraftLoader
from msa_jax.speculative.drafts import NGramDraft


class NGramDrafter(Drafter):
    """Its cache holds the tokens themselves, `[pages, page_size]`, so a shared prefix brings its text with it."""

    def __init__(self, draft: NGramDraft) -> None:
        self.num_tokens, self.min_match, self.max_match = draft.num_tokens, draft.min_match, draft.max_match

    def init_state(self, model: Transformer, num_pages: int, num_seats: int, kv_dtype: Any, index_dtype: Any) -> Any:
        return jnp.zeros((num_pages, model.config.block_size), jnp.int32)

    def propose(
        self, model: Transformer, state: Any, confirmed: Confirmed, backend: pk.BackendLike
    ) -> tuple[jax.Array, Any]:
        (num_pages, page_size), table = state.shape, confirmed.spans.page_table
        request, position = confirmed.spans.rows(len(confirmed.tokens))
        page = jnp.where(position >= 0, table[request, position // page_size], num_pages)
        state = state.at[page, position % page_size].set(confirmed.tokens, mode="drop")
        history = state[table].reshape(len(table), -1)
        return jax.vmap(self._look_up)(history, confirmed.end, confirmed.ahead[:, 0]), state

    def _look_up(self, history: jax.Array, end: jax.Array, last: jax.Array) -> jax.Array:
        """The draft to follow the sequence `history[:end]`, `last`."""
        position = jnp.arange(len(history))
        matching = (position < end) & (history == last)
        length = matching.astype(jnp.int32)
        for back in range(1, self.max_match):
            matching &= jnp.pad(history, (back, 0), constant_values=-1)[:-back] == history[end - back]
            length += matching
        length, found = jnp.divmod((length * len(history) + position).max(), len(history))
        # A match near the end runs out of text, and then goes on through its own draft: a repeat with this period.
        source = found + 1 + jnp.arange(self.num_tokens) % jnp.maximum(end - found, 1)
        return jnp.where(length >= self.min_match, jnp.where(source == end, last, history[source]), -1)


class NGramLoader(DraftLoader[NGramDraft]):
    def load(self, model: Transformer) -> NGramDrafter:
        return NGramDrafter(self.draft)
