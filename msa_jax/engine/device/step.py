"""What one device runs in a call: for each step the model, the choice of tokens, and the draft if there is one.

All that a step hands to the next stays on the device, so several run in one loop with no word from the host.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import pallas_kernels as pk
from msa_jax.engine.device.next_tokens import LastRows, SeatRules, choose, logprobs_of
from msa_jax.engine.device.programs import Program
from msa_jax.engine.host.batch import Batch, Embeddings, Replay, unpack
from msa_jax.engine.host.buckets import Bucket, Sizes
from msa_jax.engine.host.params import MAX_LOGPROBS
from msa_jax.engine.host.plan import NOT_FINITE, Logprobs, Results
from msa_jax.model import Transformer
from msa_jax.model.choices import all_groups, from_table, own_groups, to_table
from msa_jax.model.transformer import Trace
from msa_jax.speculative.drafter import Confirmed
from msa_jax.trees import map_runs

SCORE_ROWS = 256
"""Scoring holds the logits of this many rows at a time."""


class Seats(NamedTuple):
    """Each running request's next input."""

    tokens: jax.Array
    """[seats, W]: the last token, then its drafts, then -1. All are -1 once the request has stopped."""
    position: jax.Array
    """[seats]: that of the last token."""


class State(NamedTuple):
    caches: Any
    draft: Any
    seats: Seats
    rules: SeatRules | None = None


class Inputs(NamedTuple):
    """A call with one of the optional inputs is another compiled program."""

    packed: Any
    replay: Replay | None = None
    embeddings: Embeddings | None = None


class Outputs(NamedTuple):
    results: Results
    hidden: jax.Array | None
    """Every row's, for `score`, in a bucket that takes prompts."""


def call(
    program: Program, bucket: Bucket, weights: list[jax.Array], state: State, outputs: Outputs, inputs: Inputs
) -> tuple[State, Outputs]:
    """Run `bucket.steps` steps. It writes over the `outputs` of an earlier call, so that no buffer moves."""
    batch = unpack(inputs.packed, bucket, program.sizes)

    def step(index: Any, carried: tuple[State, Outputs]) -> tuple[State, Outputs]:
        state, (results, _) = carried
        state, new, hidden = _step(program, bucket, weights, state, batch, inputs)
        by_step = jax.tree.map(lambda all_steps, one: all_steps.at[:, index].set(one), _by_step(results), _by_step(new))
        return state, Outputs(Results(*by_step)._replace(chosen=new.chosen), hidden if bucket.chunk else None)

    if bucket.steps == 1:
        return step(0, (state, outputs))
    # With a constant count the host queues every pass at once. To test a condition, it would wait for each.
    return lax.fori_loop(0, bucket.steps, step, (state, outputs))


def _by_step(results: Results) -> tuple:
    return results.tokens, results.num_tokens, results.drafted, results.logprobs


def blank_outputs(bucket: Bucket, sizes: Sizes, hidden_size: int, dtype: Any, tape_columns: int) -> Outputs:
    steps = bucket.num_requests, bucket.steps
    tokens = *steps, sizes.width
    top = *tokens, min(MAX_LOGPROBS, sizes.vocab_size)
    results = Results(
        jnp.zeros(tokens, jnp.int32),
        jnp.zeros(steps, jnp.int32),
        jnp.zeros(steps, jnp.int32),
        None if bucket.greedy else Logprobs(jnp.zeros(tokens), jnp.zeros(top, jnp.int32), jnp.zeros(top)),
        chosen=jnp.zeros((bucket.num_rows, tape_columns), jnp.int32) if tape_columns else None,
    )
    return Outputs(results, jnp.zeros((bucket.num_rows, hidden_size), dtype) if bucket.chunk else None)


def _step(
    program: Program, bucket: Bucket, weights: list[jax.Array], state: State, batch: Batch, inputs: Inputs
) -> tuple[State, Results, jax.Array]:
    model, drafter = program.modules(weights)
    tokens, spans, drafts = _gather_rows(bucket, batch, state.seats)
    trace, chosen = _forward(model, tokens, state.caches, spans, inputs, program.options, bucket.dealt)

    # A chunk of a prompt yields a token from its last row, and a seat from each of its rows.
    drafted = (drafts >= 0).sum(axis=1, dtype=jnp.int32)
    live = spans.q_lens > 0
    rows = (jnp.cumsum(spans.q_lens) - drafted - 1)[:, None] + jnp.arange(program.sizes.width)
    seat = jnp.where(live, batch.seat, program.sizes.max_batch)
    last_rows = LastRows(trace.hidden.at[rows].get(mode="clip"), drafts, spans.kv_lens - drafted, seat)
    sampled, rules = choose(
        model.output_head, last_rows, batch, state.rules, greedy=bucket.greedy, platform=program.options.platform
    )

    end = last_rows.position + sampled.accepted
    last = jnp.take_along_axis(sampled.tokens, sampled.accepted[:, None], axis=1)
    following, draft_state = last, state.draft
    if drafter is not None:
        features = jnp.concatenate([trace.residuals[layer] for layer in drafter.taps] or [trace.hidden], axis=1)
        ahead = batch.ahead.at[:, 0].set(jnp.where(batch.ahead[:, 0] < 0, last[:, 0], batch.ahead[:, 0]))
        confirmed = Confirmed(spans, tokens, features, jnp.where(live, end, 0), ahead, seat, batch.sealed)
        proposed, draft_state = drafter.propose(model, draft_state, confirmed, program.options)
        following = jnp.concatenate([last, proposed], axis=1)

    kept = jnp.arange(program.sizes.width) <= sampled.accepted[:, None]
    ends = (sampled.tokens == NOT_FINITE) | (sampled.tokens[..., None] == batch.stop_ids[:, None]).any(axis=-1)
    stopped = (kept & ends).any(axis=1) | (end + 1 >= batch.final_len)
    seats = Seats(
        state.seats.tokens.at[seat].set(jnp.where(stopped[:, None], -1, following), mode="drop"),
        state.seats.position.at[seat].set(end, mode="drop"),
    )
    results = Results(
        sampled.tokens, jnp.where(live, sampled.accepted + 1, 0), drafted, sampled.logprobs, chosen=chosen
    )
    return State(trace.caches, draft_state, seats, rules), results, trace.hidden


def _gather_rows(bucket: Bucket, batch: Batch, seats: Seats) -> tuple[jax.Array, pk.Spans, jax.Array]:
    """The step's tokens `[T]`, from prompts and from seats, with their spans and each request's drafts `[B, W - 1]`."""
    from_prompt = batch.from_prompt > 0 if bucket.chunk else jnp.zeros(bucket.num_requests, bool)
    taken = (jnp.arange(seats.tokens.shape[1]) < batch.count[:, None]) & ~from_prompt[:, None]
    seated = jnp.where(taken, seats.tokens[batch.seat], -1)
    q_lens = jnp.where(from_prompt, batch.count, (seated >= 0).sum(axis=1, dtype=jnp.int32))
    start = jnp.where(from_prompt, batch.start, seats.position[batch.seat])
    spans = pk.Spans(batch.page_table, q_lens, jnp.where(q_lens > 0, start + q_lens, 0), bucket.max_q_len)
    request, position = spans.rows(bucket.num_rows)
    own = seated.at[request, position - start[request]].get(mode="clip")
    return jnp.where(position < 0, 0, jnp.where(from_prompt[request], batch.tokens, own)), spans, seated[:, 1:]


def _forward(
    model: Transformer, tokens: jax.Array, caches: Any, spans: pk.Spans, inputs: Inputs, options: pk.Options, deal: bool
) -> tuple[Trace, jax.Array | None]:
    """Run the model. With tapes to obey, also return every row's blocks and experts."""
    config, replay, forced, embeddings = model.config, inputs.replay, None, None
    if replay is not None:
        request, position = spans.rows(len(tokens))
        row = jnp.where(position >= 0, replay.origin[request] + position, len(replay.rows))
        table = replay.rows.at[row].get(mode="fill", fill_value=-1)
        forced = own_groups(from_table(table, config), config, model.collectives)
    if inputs.embeddings is not None:
        embeddings = jnp.where(inputs.embeddings.given[:, None], inputs.embeddings.vectors, model.embed(tokens))
    trace = model.trace(
        tokens, caches, spans, forced=forced, backend=options, embeddings=embeddings, trace_once=True, deal=deal
    )
    if replay is None:
        return trace, None
    return trace, to_table(all_groups(trace.choices, config, model.collectives), config, len(tokens), jnp)


def score(program: Program, bucket: Bucket, weights: list[jax.Array], hidden: jax.Array, packed: jax.Array) -> Logprobs:
    """For each row of the prompts' chunks, the log-probabilities of the prompt's next token and of the likeliest."""
    model, _ = program.modules(weights)
    batch = unpack(packed, bucket, program.sizes)
    last_rows = jnp.where(batch.from_prompt > 0, jnp.cumsum(batch.count) - 1, bucket.num_rows)
    targets = jnp.roll(batch.tokens, -1).at[last_rows].set(batch.ahead[:, 0], mode="drop")

    return map_runs(lambda x, ids: jax.vmap(logprobs_of)(model.logits(x), ids), hidden, targets, most_rows=SCORE_ROWS)
