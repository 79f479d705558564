"""What one device runs in a call: for each step the model, the choice of tokens, and the draft if there is one.

All that a step hands to the next stays on the device, so `call` runs several in one loop with no word from the host.
A call of one step is two programs, `layers` and `next_tokens`. Only the first takes long to run or to compile, so the
host can work out a grammar's masks while it runs, and a way of sampling costs no compilation of the model.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_kernels as pk
from msa_jax.engine.device.next_tokens import LastRows, SeatRules, choose, logprobs_of
from msa_jax.engine.device.programs import Program
from msa_jax.engine.host.batch import Batch, Embeddings, unpack, window_start
from msa_jax.engine.host.buckets import Bucket, Sizes
from msa_jax.engine.host.params import MAX_LOGPROBS
from msa_jax.engine.host.plan import NOT_FINITE, Logprobs, Results
from msa_jax.model import Transformer
from msa_jax.model.choices import all_groups, from_table, own_groups, to_table
from msa_jax.speculative.drafter import Confirmed, Drafter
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
    """With one of the optional inputs, `layers` is another compiled program."""

    packed: Any
    tapes: Any = None
    """From `pack_tapes`."""
    embeddings: Embeddings | None = None


class Activations(NamedTuple):
    """What a step's layers hand on to the choice of its tokens."""

    hidden: Any
    """[T, hidden], after the final norm."""
    features: Any
    """[T, taps * hidden], for a drafter that has taps."""


class LayerOutputs(NamedTuple):
    activations: Activations
    chosen: jax.Array | None
    """[1, T, columns]: every row's blocks and experts, in a step that records them."""


def call(
    program: Program, bucket: Bucket, weights: list[jax.Array], state: State, results: Results, inputs: Inputs
) -> tuple[State, Results]:
    """Run `bucket.steps` steps. Each program here writes over an earlier call's outputs, so no buffer moves."""

    def step(index: Any, carried: tuple[State, Results]) -> tuple[State, Results]:
        state, results = carried
        recorded, results = results.chosen, results._replace(chosen=None)
        outputs = LayerOutputs(Activations(None, None), recorded)
        caches, (activations, chosen) = layers(program, bucket, weights, state.caches, outputs, state.seats, inputs)
        state, results = next_tokens(program, bucket, weights, state, results, activations, inputs.packed, None, index)
        if chosen is not None:
            results = results._replace(chosen=recorded.at[index].set(chosen[0]))
        return state._replace(caches=caches), results

    # With a constant count the host queues every pass at once. To test a condition, it would wait for each.
    return lax.fori_loop(0, bucket.steps, step, (state, results))


def layers(
    program: Program,
    bucket: Bucket,
    weights: list[jax.Array],
    caches: Any,
    overwritten: LayerOutputs,
    seats: Seats,
    inputs: Inputs,
) -> tuple[Any, LayerOutputs]:
    """The first half of a step: from its tokens to its hidden states, and its choices if there is room for them."""
    model, drafter = program.modules(weights)
    config, batch = model.config, unpack(inputs.packed, bucket, program.sizes)
    tokens, spans, _ = _gather_rows(bucket, batch, seats)
    forced = embeddings = chosen = None
    if inputs.tapes is not None:
        table = _taped_rows(inputs.tapes, bucket, program.sizes, batch, spans)
        forced = own_groups(from_table(table, config), config, model.collectives)
    if inputs.embeddings is not None:
        embeddings = jnp.where(inputs.embeddings.given[:, None], inputs.embeddings.vectors, model.embed(tokens))
    options, deal = program.options_for_layers(weights), bucket.dealt
    trace = model.trace(
        tokens, caches, spans, forced=forced, backend=options, embeddings=embeddings, trace_once=True, deal=deal
    )
    if overwritten.chosen is not None:
        chosen = to_table(all_groups(trace.choices, config, model.collectives), config, len(tokens), jnp)[None]
    tapped = [trace.residuals[layer] for layer in _taps(drafter)]
    return trace.caches, LayerOutputs(Activations(trace.hidden, jnp.hstack(tapped) if tapped else None), chosen)


def next_tokens(
    program: Program,
    bucket: Bucket,
    weights: list[jax.Array],
    state: State,
    results: Results,
    activations: Activations,
    packed: jax.Array,
    forbidden: jax.Array | None,
    index: Any = 0,
) -> tuple[State, Results]:
    """The second half of the call's step `index`: sample, verify and draft. It reads neither layers nor caches."""
    model, drafter = program.modules(weights)
    batch = unpack(packed, bucket, program.sizes)
    tokens, spans, drafts = _gather_rows(bucket, batch, state.seats)

    # A chunk of a prompt yields a token from its last row, and a seat from each of its rows.
    drafted = (drafts >= 0).sum(axis=1, dtype=jnp.int32)
    live = spans.q_lens > 0
    rows = (jnp.cumsum(spans.q_lens) - drafted - 1)[:, None] + jnp.arange(program.sizes.width)
    seat = jnp.where(live, batch.seat, program.sizes.max_batch)
    hidden = activations.hidden.at[rows].get(mode="clip")
    last_rows = LastRows(hidden, drafts, spans.kv_lens - drafted, seat, forbidden)
    sampled, rules = choose(
        model.output_head, last_rows, batch, state.rules, greedy=bucket.greedy, platform=program.options.platform
    )

    end = last_rows.position + sampled.accepted
    last = jnp.take_along_axis(sampled.tokens, sampled.accepted[:, None], axis=1)
    following, proposed, draft_state = last, None, state.draft
    if drafter is not None:
        features = activations.hidden if activations.features is None else activations.features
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
    new = Results(sampled.tokens, jnp.where(live, sampled.accepted + 1, 0), drafted, sampled.logprobs, proposed)
    results = jax.tree.map(lambda all_steps, one: all_steps.at[:, index].set(one), results, new)
    return State(state.caches, draft_state, seats, rules), results


def blank_results(bucket: Bucket, sizes: Sizes) -> Results:
    steps = bucket.num_requests, bucket.steps
    tokens = *steps, sizes.width
    top = *tokens, min(MAX_LOGPROBS, sizes.vocab_size)
    ints, floats = (functools.partial(np.zeros, dtype=dtype) for dtype in (np.int32, np.float32))
    return Results(
        ints(tokens),
        ints(steps),
        ints(steps),
        None if bucket.greedy else Logprobs(floats(tokens), ints(top), floats(top)),
        ints((*steps, sizes.draft_len)) if sizes.draft_len else None,
    )


def blank_activations(bucket: Bucket, model: Transformer, drafter: Drafter | None) -> Activations:
    rows, width, taps = bucket.num_rows, model.config.hidden_size, len(_taps(drafter))
    features = np.zeros((rows, taps * width), model.dtype) if taps else None
    return Activations(np.zeros((rows, width), model.dtype), features)


def _taps(drafter: Drafter | None) -> tuple[int, ...]:
    return () if drafter is None else drafter.taps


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


def _taped_rows(tapes: jax.Array, bucket: Bucket, sizes: Sizes, batch: Batch, spans: pk.Spans) -> jax.Array:
    """The choices that are forced on each of the step's rows, and -1 where there are none."""
    request, position = spans.rows(bucket.num_rows)
    of_seat = window_start(request, bucket, sizes) + position - batch.start[request]
    row = jnp.where(batch.from_prompt[request], jnp.arange(bucket.num_rows), of_seat)
    forced = (position >= 0) & (batch.forced[request] > 0)
    return jnp.where(forced[:, None], tapes.at[row].get(mode="clip"), -1)


def score(program: Program, bucket: Bucket, weights: list[jax.Array], hidden: jax.Array, packed: jax.Array) -> Logprobs:
    """For each row of the prompts' chunks, the log-probabilities of the prompt's next token and of the likeliest."""
    model, _ = program.modules(weights)
    batch = unpack(packed, bucket, program.sizes)
    last_rows = jnp.where(batch.from_prompt > 0, jnp.cumsum(batch.count) - 1, bucket.num_rows)
    targets = jnp.roll(batch.tokens, -1).at[last_rows].set(batch.ahead[:, 0], mode="drop")

    return map_runs(lambda x, ids: jax.vmap(logprobs_of)(model.logits(x), ids), hidden, targets, most_rows=SCORE_ROWS)
