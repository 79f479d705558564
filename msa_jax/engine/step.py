"""What the device runs in a step: `forward`, then `choose`, then `propose` if there is a draft.

`forward` serves prefill, decode and verification, and holds all of the model's kernels. The other parts are compiled
apart from it, so the host can pick the cheapest sampler for a step without a branch that would stall the device.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

import pallas_kernels as pk
from msa_jax import sampling
from msa_jax.engine.batch import Replay, unpack
from msa_jax.engine.buckets import Bucket, Sizes
from msa_jax.engine.request import MAX_LOGPROBS
from msa_jax.model import Transformer
from msa_jax.model.choices import all_groups, from_table, own_groups, to_table
from msa_jax.speculative.drafter import Confirmed, Drafter
from msa_jax.speculative.verify import count_accepted

SCORE_ROWS = 256
"""Scoring holds the logits of this many rows at a time."""


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """The static half of a step. The weights travel as a flat list, which costs far less to pass than a module."""

    graph: Any
    tree: Any
    sizes: Sizes
    backend: pk.Backend

    def modules(self, weights: list[jax.Array]) -> tuple[Transformer, Drafter | None]:
        return nnx.merge(self.graph, self.tree.unflatten(weights))


class Seats(NamedTuple):
    """Each running request's next decode input. It stays on the device, so a step need not wait for the one before."""

    tokens: jax.Array
    """[seats, 1 + draft_len]: the last token, then its drafts, then -1."""
    position: jax.Array
    """[seats]: that of the last token."""


class Candidates(NamedTuple):
    """The W rows of each request that yield a token: the last in prefill, and all in decode."""

    logits: jax.Array
    """[B, W, vocab]"""
    drafts: jax.Array
    """[B, W - 1]"""
    position: jax.Array
    """[B]: that of the token that the first row yields."""
    seat: jax.Array
    settings: sampling.Settings


class Choice(NamedTuple):
    tokens: jax.Array
    """[B, W], of which the first `accepted + 1` stand."""
    accepted: jax.Array
    drafted: jax.Array


def forward(
    program: Program,
    bucket: Bucket,
    weights: list[jax.Array],
    caches: Any,
    seats: Seats,
    packed: jax.Array,
    replay: Replay | None = None,
) -> tuple[Any, Candidates, jax.Array, Confirmed | None, jax.Array | None]:
    """Run the model over a batch. Returns the caches, the logits, every row's output, and the drafter's input.

    With a `replay` to obey, it is another compiled step, whose last result is every row's blocks and experts.
    """
    model, drafter = program.modules(weights)
    batch = unpack(packed, bucket, program.sizes)
    if bucket.decode:
        inputs = seats.tokens.at[batch.seat].get(mode="fill", fill_value=-1)
        start = seats.position.at[batch.seat].get(mode="fill", fill_value=0)
        q_lens = (inputs >= 0).sum(axis=1, dtype=jnp.int32)
        spans = pk.Spans(batch.page_table, q_lens, start + q_lens, bucket.max_q_len)
        request, position = spans.rows(bucket.num_rows)
        tokens = jnp.where(position >= 0, inputs[request, position - start[request]], 0)
        drafts, wanted = inputs[:, 1:], q_lens
    else:
        spans, tokens = pk.Spans(batch.page_table, batch.q_lens, batch.kv_lens, bucket.max_q_len), batch.tokens
        drafts, wanted = batch.ahead[:, :0], jnp.minimum(batch.q_lens, 1)

    config, forced, chosen = model.config, None, None
    if replay is not None:
        request, position = spans.rows(bucket.num_rows)
        table = jnp.where(position[:, None] >= 0, replay.rows[replay.origin[request] + position], -1)
        forced = own_groups(from_table(table, config), config, model.mesh)
    trace = model.trace(tokens, caches, spans, forced=forced, backend=program.backend)
    if replay is not None:
        chosen = to_table(all_groups(trace.choices, config, model.mesh), config, bucket.num_rows, jnp)
    hidden, caches = trace.hidden, trace.caches

    rows = (jnp.cumsum(spans.q_lens) - wanted)[:, None] + jnp.arange(drafts.shape[1] + 1)
    logits = model.logits(hidden.at[rows.ravel()].get(mode="clip")).reshape(*rows.shape, -1)
    temperature, top_p = lax.bitcast_convert_type(batch.float_bits, jnp.float32).T
    settings = sampling.Settings(temperature, batch.top_k, top_p, lax.bitcast_convert_type(batch.key, jnp.uint32))
    candidates = Candidates(logits, drafts, spans.kv_lens - wanted + 1, batch.seat, settings)
    if drafter is None:
        return caches, candidates, hidden, None, chosen
    features = jnp.concatenate([trace.residuals[layer] for layer in drafter.taps] or [hidden], axis=1)
    confirmed = Confirmed(spans, tokens, features, spans.kv_lens, batch.ahead, batch.seat, batch.sealed)
    return caches, candidates, hidden, confirmed, chosen


def choose(mode: sampling.Mode, candidates: Candidates, seats: Seats) -> tuple[Choice, Seats]:
    """Sample every candidate row, accept the drafts that agree, and seat each request's last token."""
    logits, drafts, position, seat, settings = candidates
    sample = jax.vmap(jax.vmap(functools.partial(sampling.sample, mode=mode), (0, None, 0)))
    tokens = sample(logits, settings, position[:, None] + jnp.arange(logits.shape[1])).astype(jnp.int32)
    accepted = count_accepted(drafts, tokens)
    seats = Seats(
        seats.tokens.at[seat, 0].set(tokens[jnp.arange(len(tokens)), accepted], mode="drop"),
        seats.position.at[seat].set(position + accepted, mode="drop"),
    )
    return Choice(tokens, accepted, (drafts >= 0).sum(axis=1)), seats


def propose(program: Program, weights: list[jax.Array], state: Any, seats: Seats, rows: Confirmed) -> tuple[Any, Seats]:
    """Tell the drafter what `choose` left in the seats, and seat its drafts."""
    model, drafter = program.modules(weights)
    assert drafter is not None
    last = seats.tokens.at[rows.seat, 0].get(mode="fill", fill_value=0)
    end = seats.position.at[rows.seat].get(mode="fill", fill_value=0)
    ahead = rows.ahead.at[:, 0].set(jnp.where(rows.ahead[:, 0] < 0, last, rows.ahead[:, 0]))
    drafts, state = drafter.propose(model, state, rows._replace(end=end, ahead=ahead), program.backend)
    return state, seats._replace(tokens=seats.tokens.at[rows.seat, 1:].set(drafts, mode="drop"))


def logprobs(logits: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For `[B, W]` tokens: their log-probabilities, the likeliest tokens, and theirs. Before temperature."""

    def one_row(logits: jax.Array, token: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        return sampling.token_logprob(logits, token), *sampling.top_logprobs(logits, MAX_LOGPROBS)

    return jax.vmap(jax.vmap(one_row))(logits, tokens)


def score(
    program: Program, bucket: Bucket, weights: list[jax.Array], hidden: jax.Array, packed: jax.Array
) -> jax.Array:
    """For each row of a prefill step, the log-probability of the prompt's next token."""
    model, _ = program.modules(weights)
    batch = unpack(packed, bucket, program.sizes)
    last_rows = jnp.where(batch.q_lens > 0, jnp.cumsum(batch.q_lens) - 1, bucket.num_rows)
    targets = jnp.roll(batch.tokens, -1).at[last_rows].set(batch.ahead[:, 0], mode="drop")

    def one_row(row: tuple[jax.Array, jax.Array]) -> jax.Array:
        return sampling.token_logprob(model.logits(row[0][None])[0], row[1])

    return lax.map(one_row, (hidden, targets), batch_size=min(SCORE_ROWS, bucket.num_rows))
