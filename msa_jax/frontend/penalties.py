"""Penalties, biases and banned tokens: what a request does to its logits before they are sampled.

A request's `Penalties` sit on the device beside its seat and count its tokens there, so the host has no part in a step.
All settings are values in that state, and so a new one compiles nothing.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from msa_jax.engine.host.params import SamplingParams

_USUAL_ENTRIES = 4096
"""A state with no more travels in 80 kB. Any other has room for the whole vocabulary, so there are two shapes."""


class Penalties(NamedTuple):
    """The first four have an entry for each token of the vocabulary. The rest are scalars."""

    bias: Any
    """Minus infinity for a token that is not allowed."""
    counts: Any
    """How often the completion holds each token."""
    in_prompt: Any
    stops: Any
    first_stop: Any
    """The first position at which a stop token may come."""
    presence_penalty: Any
    frequency_penalty: Any
    repetition_penalty: Any


class _Entry(NamedTuple):
    """One token's part of `Penalties`, in int32. The bias is a float's bits."""

    token: Any
    bias: Any
    written: Any
    in_prompt: Any
    stops: Any


def needs_rules(params: SamplingParams) -> bool:
    penalties = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    return bool(penalties or params.logit_bias or params.min_tokens or params.allowed_token_ids)


class Rules:
    def __init__(self, params: SamplingParams, stop_ids: Collection[int], vocab_size: int) -> None:
        if params.min_tokens and params.allowed_token_ids and set(params.allowed_token_ids) <= set(stop_ids):
            raise ValueError("allowed_token_ids holds only stop tokens, all of which min_tokens forbids")
        self._params = params
        self._stop_ids = [token for token in stop_ids if 0 <= token < vocab_size]
        self._vocab_size = vocab_size

    def state(self, tokens: Sequence[int], prompt_len: int) -> np.ndarray:
        """The state after `tokens`. After a preemption they include some of the completion.

        It is a column of settings and then an `_Entry` for each token that differs from the rest of the vocabulary.
        """
        params, known = self._params, np.asarray(tokens, np.int32)
        allowed, biases = list(params.allowed_token_ids or ()), params.logit_bias or {}
        in_prompt, named = np.zeros((2, self._vocab_size), bool)  # Sorting a long prompt would take far longer.
        in_prompt[known[:prompt_len]] = named[known[prompt_len:]] = named[[*self._stop_ids, *allowed, *biases]] = True
        ids = np.flatnonzero(in_prompt | named)
        size = min(_USUAL_ENTRIES, self._vocab_size) if len(ids) <= _USUAL_ENTRIES else self._vocab_size
        packed, place = np.zeros((len(_Entry._fields), 1 + size), np.int32), functools.partial(np.searchsorted, ids)
        usual_bias = -np.inf if allowed else 0
        penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty
        packed[0, 0] = min(prompt_len + params.min_tokens, np.iinfo(np.int32).max)
        packed[1:, 0] = np.array([usual_bias, *penalties], np.float32).view(np.int32)

        entries = _Entry(*packed[:, 1:])
        entries.token[: len(ids)], entries.token[len(ids) :] = ids, self._vocab_size
        np.add.at(entries.written, place(known[prompt_len:]), 1)
        entries.in_prompt[: len(ids)], entries.stops[place(self._stop_ids)] = in_prompt[ids], 1
        bias = entries.bias.view(np.float32)
        bias[:] = usual_bias
        bias[place(allowed)] = 0
        bias[place(list(biases))] += np.array(list(biases.values()), np.float32)
        return packed

    @staticmethod
    def unpack(packed: jax.Array, vocab_size: int) -> Penalties:
        usual_bias, *penalties = lax.bitcast_convert_type(packed[1:, 0], jnp.float32)
        entries = _Entry(*packed[:, 1:])

        def spread(values: jax.Array, usual: Any = 0) -> jax.Array:
            return jnp.full(vocab_size, usual, values.dtype).at[entries.token].set(values, mode="drop")

        bias = spread(lax.bitcast_convert_type(entries.bias, jnp.float32), usual_bias)
        counts, in_prompt, stops = map(spread, (entries.written, entries.in_prompt > 0, entries.stops > 0))
        return Penalties(bias, counts, in_prompt, stops, packed[0, 0], *penalties)

    @staticmethod
    def apply(state: Penalties, logits: jax.Array, drafts: jax.Array, position: jax.Array) -> jax.Array:
        """`logits[W, V]` yield the tokens from `position` on. Each counts the `drafts[W - 1]` before it as written."""
        width, size = logits.shape
        drafted = jnp.cumsum(drafts[:, None] == jnp.arange(size), axis=0, dtype=jnp.int32)
        counts = state.counts + jnp.pad(drafted, ((1, 0), (0, 0)))
        logits = logits + state.bias
        penalized = jnp.where(logits > 0, logits / state.repetition_penalty, logits * state.repetition_penalty)
        logits = jnp.where(state.in_prompt | (counts > 0), penalized, logits)
        logits = logits - state.frequency_penalty * counts - jnp.where(counts > 0, state.presence_penalty, 0)
        too_early = position + jnp.arange(width) < state.first_stop
        return jnp.where(too_early[:, None] & state.stops, -jnp.inf, logits)

    @staticmethod
    def count(state: Penalties, tokens: jax.Array, num_tokens: jax.Array) -> Penalties:
        """The state after the first `num_tokens` of `tokens[W]`."""
        kept = jnp.arange(len(tokens)) < num_tokens
        return state._replace(counts=state.counts.at[tokens].add(kept.astype(jnp.int32), mode="drop"))
