"""Deals a decode step's requests out to the `model` ranks, so that each request's index keys are read only once.

Every rank has a copy of the index keys. Left alone, each would read all of them to select for its own group. Dealt, a
rank selects for all groups of a few requests, since a page of keys costs the same for four queries as for one. The
same kernel ranks the same scores, so the blocks are the same, ties included. The price is two small sums a layer.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import pallas_kernels as pk
from msa_jax.parallel.collectives import Collectives
from msa_jax.parallel.mesh import MODEL


class Deal(NamedTuple):
    """Who selects for which of a step's T rows. It is worked out once a step."""

    spans: pk.Spans
    """This rank's requests."""
    source: jax.Array
    """For each of this rank's packed rows, its row in the step."""
    owner: jax.Array
    """[T]: the rank that selects for each row, or -1 in the padding."""
    place: jax.Array
    """[T]: its row among that rank's."""

    @classmethod
    def of(cls, spans: pk.Spans, num_rows: int, collectives: Collectives) -> "Deal":
        """The longest request first, to one rank after another and then back again, which evens out their keys."""
        ranks, q_lens, ids = collectives.size(MODEL), spans.q_lens, jnp.arange(len(spans.q_lens))
        lengths = jnp.where(q_lens > 0, spans.kv_lens, 0)
        before = (lengths > lengths[:, None]) | ((lengths == lengths[:, None]) & (ids < ids[:, None]))
        turn, seat = jnp.divmod(before.sum(axis=1), ranks)
        owner = jnp.where(turn % 2, ranks - 1 - seat, seat)
        first_place = jnp.where(before & (owner == owner[:, None]), q_lens, 0).sum(axis=1)

        turns = -(-len(ids) // ranks)
        is_own = (owner == collectives.rank(MODEL)) & (turn == jnp.arange(turns)[:, None])
        own, dealt = is_own.argmax(axis=1), is_own.any(axis=1)
        own_spans = pk.Spans(spans.page_table[own], q_lens[own] * dealt, lengths[own] * dealt, spans.max_q_len)

        start, first_row = spans.kv_lens - q_lens, jnp.cumsum(q_lens) - q_lens
        own_request, own_position = own_spans.rows(turns * spans.max_q_len)
        source = (first_row - start)[own[own_request]] + own_position
        request, position = spans.rows(num_rows)
        place = (first_place - start)[request] + position
        return cls(own_spans, source, jnp.where(position >= 0, owner[request], -1), place)

    def select(
        self,
        select: Callable[[jax.Array, pk.Spans], jax.Array],
        index_q: jax.Array,
        num_groups: int,
        collectives: Collectives,
    ) -> jax.Array:
        """`select(index_q, spans)` for the whole step and this rank's groups, of the model's `num_groups`."""
        ranks, own_groups = collectives.size(MODEL), index_q.shape[1]
        # Sums of zeros and one value are exact, and unlike other collectives, small sums run in XLA's own kernel.
        wide = index_q.astype(jnp.float32 if index_q.dtype == jnp.float32 else jnp.bfloat16)
        holder = jnp.arange(num_groups) * ranks // num_groups
        queries = collectives.from_owners(jnp.tile(wide, (1, num_groups // own_groups, 1)), holder)

        blocks = select(queries.at[self.source].get(mode="clip"), self.spans)

        blocks = blocks.at[self.place].get(mode="clip").astype(jnp.float32)
        blocks = collectives.from_owners(blocks, self.owner[:, None])
        blocks = lax.dynamic_slice_in_dim(blocks, collectives.rank(MODEL) * num_groups // ranks, own_groups, axis=1)
        return jnp.where(self.owner[:, None, None] >= 0, blocks.astype(jnp.int32), -1)
