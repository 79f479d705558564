"""From a step's last hidden states to its tokens: the head, a request's rules and guide, sampling and verification."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from msa_jax.engine.device import sampling
from msa_jax.engine.host.batch import Batch
from msa_jax.engine.host.params import MAX_LOGPROBS
from msa_jax.engine.host.plan import NOT_FINITE, Logprobs
from msa_jax.model.softmax import token_logprob
from msa_jax.model.vocabulary import Vocabulary
from msa_jax.parallel.mesh import MODEL
from msa_jax.speculative.verify import count_accepted


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SeatRules:
    """The state of each seat's `request.Rules`, and their two functions."""

    rows: Any
    apply: Callable[..., Any] = dataclasses.field(metadata={"static": True})
    count: Callable[..., Any] = dataclasses.field(metadata={"static": True})


class LastRows(NamedTuple):
    """The W rows of each request that may yield a token."""

    hidden: jax.Array
    """[B, W, hidden]"""
    drafts: jax.Array
    """[B, W - 1]"""
    position: jax.Array
    """[B]: that of the token that the first row yields."""
    seat: jax.Array
    """[B]. Padding has `max_batch`, which is no seat."""
    forbidden: jax.Array | None
    """uint32 [B, W, ceil(vocab / 32)]: a bit for each token. It counts only for the requests that are guided."""


class NextTokens(NamedTuple):
    tokens: jax.Array
    """[B, W], of which the first `accepted + 1` count."""
    accepted: jax.Array
    logprobs: Logprobs | None


def choose(
    head: Vocabulary, last_rows: LastRows, batch: Batch, rules: SeatRules | None, *, greedy: bool, platform: str
) -> tuple[NextTokens, SeatRules | None]:
    """Choose a token at each of the last rows, and accept the drafts that agree.

    On a mesh, each `model` rank gets the whole logits of only its run of the requests, and samples those. That divides
    both the traffic and the sampler's work by the number of ranks.
    """
    if greedy:
        tokens = head.likeliest(last_rows.hidden)
        return NextTokens(tokens, count_accepted(last_rows.drafts, tokens), None), rules

    logits, num_requests = head.dealt_logits(last_rows.hidden), len(last_rows.seat)
    own = last_rows, batch
    if len(logits) < num_requests:
        run = head.collectives.rank(MODEL) * len(logits) + jnp.arange(len(logits))
        own = jax.tree.map(lambda x: _take(x, run), own)
    tokens, logprobs = _sample(logits, *own, rules, platform)
    gathered = head.collectives.gather_ids(tokens, logprobs, MODEL, head.size)
    tokens, logprobs = jax.tree.map(lambda x: x[:num_requests], gathered)
    accepted = count_accepted(last_rows.drafts, tokens)
    if rules is not None:
        counted = jax.vmap(rules.count)(_rows_at(rules, last_rows.seat), tokens, accepted + 1)
        rules = _put_rules(rules, last_rows.seat, counted)
    return NextTokens(tokens, accepted, logprobs), rules


def _sample(
    raw: jax.Array, last_rows: LastRows, batch: Batch, rules: SeatRules | None, platform: str
) -> tuple[jax.Array, Logprobs]:
    logits = raw
    if rules is not None:
        ruled = jax.vmap(rules.apply)(_rows_at(rules, last_rows.seat), raw, last_rows.drafts, last_rows.position)
        logits = jnp.where(batch.has_rules[:, None, None], ruled, raw)
    if last_rows.forbidden is not None:
        words = jnp.where(batch.guided[:, None, None], last_rows.forbidden, 0)
        bits = (words[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
        logits = jnp.where(bits.reshape(*raw.shape[:2], -1)[..., : raw.shape[-1]], -jnp.inf, logits)
    tokens = sampling.sample(logits, _settings(batch), last_rows.position, platform)
    logprobs = sampling.only_if(batch.wants_logprobs.any(), jax.vmap(jax.vmap(logprobs_of)), raw, tokens)
    return jnp.where(jnp.isfinite(raw).all(axis=-1), tokens, NOT_FINITE), logprobs


def _rows_at(rules: SeatRules, seat: jax.Array) -> Any:
    return jax.tree.map(lambda rows: _take(rows, seat), rules.rows)


def _take(rows: jax.Array, index: jax.Array) -> jax.Array:
    """Padding, whose index is past the end, gets the last row."""
    return rows.at[index].get(mode="clip")


def seat_rules(
    unpack: Callable[..., Any], vocab_size: int, rules: SeatRules, seat: jax.Array, packed: jax.Array
) -> SeatRules:
    """With the state of a new request at `seat` `[1]`."""
    return _put_rules(rules, seat[0], unpack(packed, vocab_size))


def _put_rules(rules: SeatRules, seat: jax.Array, rows: Any) -> SeatRules:
    put = functools.partial(jax.tree.map, lambda old, new: old.at[seat].set(new, mode="drop"))
    return dataclasses.replace(rules, rows=put(rules.rows, rows))


def logprobs_of(logits: jax.Array, token: jax.Array) -> Logprobs:
    """From one row of logits, before rules and temperature."""
    return Logprobs(token_logprob(logits, token), *sampling.top_logprobs(logits, MAX_LOGPROBS))


def _settings(batch: Batch) -> sampling.Settings:
    temperature, top_p, min_p = lax.bitcast_convert_type(batch.floats, jnp.float32).T
    key = lax.bitcast_convert_type(batch.key, jnp.uint32)
    return sampling.Settings(temperature, batch.top_k, top_p, min_p, key)
