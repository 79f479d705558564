"""From logits to tokens, on the device, without sorting the vocabulary."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

Mode = Literal["greedy", "unfiltered", "filtered"]
"""The most that any row of a step needs. A row's token is the same in every mode that can serve it."""

_GROUP = 128


class Settings(NamedTuple):
    """One request's sampling settings, or with a leading axis, a batch's."""

    temperature: jax.Array
    top_k: jax.Array
    top_p: jax.Array
    key: jax.Array
    """Two uint32."""


def sample(logits: jax.Array, settings: Settings, position: jax.Array, mode: Mode) -> jax.Array:
    """The token at `position`, from one row of logits.

    The noise depends on the request's key and the position alone. So a token does not change with the batch, with a
    preemption, or with whether it was drafted.
    """
    greedy = jnp.argmax(logits)
    if mode == "greedy":
        return greedy
    scaled = (logits - logits.max()) / jnp.maximum(settings.temperature, 1e-6)
    if mode == "filtered":
        scaled = jnp.where(kept_tokens(scaled, settings.top_k, settings.top_p), scaled, -jnp.inf)
    key = jax.random.fold_in(jax.random.wrap_key_data(settings.key, impl="threefry2x32"), position)
    return jnp.where(settings.temperature > 0, jnp.argmax(scaled + jax.random.gumbel(key, logits.shape)), greedy)


def kept_tokens(scaled: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    """Which tokens top-k and then top-p keep, given logits whose maximum is 0. Ties at the edge are all kept."""
    # The bits of floats that are not negative rise as the floats do.
    gap = lax.bitcast_convert_type(jnp.abs(scaled), jnp.uint32)
    kept = (top_k == 0) | (gap <= _least_gap(gap, jnp.ones_like(gap, jnp.int32), top_k))
    mass = jnp.where(kept, jnp.exp(scaled), 0)
    return kept & ((top_p >= 1) | (gap <= _least_gap(gap, mass, top_p * mass.sum())))


def _least_gap(gap: jax.Array, weight: jax.Array, target: jax.Array) -> jax.Array:
    """The least g for which the tokens with `gap <= g` weigh `target` or more, found two bits a pass."""

    def refine(i: jax.Array, found: jax.Array) -> jax.Array:
        unit = jnp.uint32(1) << (30 - 2 * i).astype(jnp.uint32)
        short = [jnp.where(gap < found + digit * unit, weight, 0).sum() < target for digit in (1, 2, 3)]
        return found + unit * sum(below.astype(jnp.uint32) for below in short)

    return lax.fori_loop(0, 16, refine, jnp.uint32(0))


def token_logprob(logits: jax.Array, token: jax.Array) -> jax.Array:
    return logits[token] - jax.nn.logsumexp(logits)


def top_logprobs(logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The likeliest tokens and their log-probabilities. They lie in the `count` groups with the largest maxima."""
    groups = jnp.pad(logits, (0, -len(logits) % _GROUP), constant_values=-jnp.inf).reshape(-1, _GROUP)
    best_groups = lax.top_k(groups.max(axis=1), min(count, len(groups)))[1]
    values, index = lax.top_k(groups[best_groups].ravel(), min(count, len(logits)))
    return best_groups[index // _GROUP] * _GROUP + index % _GROUP, values - jax.nn.logsumexp(logits)
