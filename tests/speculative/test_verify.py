"""Speculation under sampling. With a vocabulary of 3, even a random drafter is often right."""

import dataclasses
import functools
import itertools
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from msa_jax import MTPDraft, NGramDraft, SamplingParams, Transformer
from msa_jax.engine.device import programs, sampling, step
from msa_jax.engine.host.request import Request
from tests.helpers.engines import (
    CONFIG,
    assert_all_returned,
    fewer_programs,
    preemptions,
    randomized,
    small_llm,
    uncached_logprobs,
)

PROMPT, SAMPLES = [0, 1, 2, 2, 1, 0, 0], 700


@functools.cache
def model():
    config = dataclasses.replace(CONFIG, vocab_size=3, num_mtp_modules=1)
    built = randomized(lambda rngs: Transformer(config, mtp_modules=1, rngs=rngs))
    built.head.weight.set_value(built.head.weight[...] / 4)
    return built


def llm_with(draft, batch=8):
    llm = small_llm(model(), draft=draft, max_batch=batch, num_pages=16, max_len=96, tokenizer=None)
    return fewer_programs(llm, greedy_twins=False)


def p_values():
    """Of a chi-squared test on whole three-token completions, with three temperatures side by side in a bucket."""
    temperatures, outcomes = (0.0, 0.7, 1.3), list(itertools.product(range(3), repeat=3))
    params = [SamplingParams(3, temperature, seed=seed) for seed in range(SAMPLES) for temperature in temperatures]
    completions = llm_with(NGramDraft(2, min_match=1)).generate([PROMPT] * len(params), params)
    assert 0.1 < sum(c.accepted_tokens for c in completions) / sum(c.drafted_tokens for c in completions) < 0.9
    rows = {outcome: uncached_logprobs([*PROMPT, *outcome], model())[-4:-1] for outcome in outcomes}
    (greedy,) = {tuple(completion.token_ids) for completion in completions[::3]}
    assert greedy == tuple(rows[greedy].argmax(axis=1))
    for first in (1, 2):
        drawn = [tuple(completion.token_ids) for completion in completions[first::3]]
        shares = np.array(
            [special.softmax(np.float64(rows[o]) / temperatures[first], axis=1)[range(3), o].prod() for o in outcomes]
        )
        yield stats.chisquare([drawn.count(outcome) for outcome in outcomes], SAMPLES * shares / shares.sum()).pvalue


def test_sampled_output_follows_the_targets_distribution():
    assert min(p_values()) > 1e-3


@pytest.mark.slow
def test_a_wrong_acceptance_rule_fails_that_test():
    choose, sample = step.choose, sampling.sample

    def redraw_from_everything(head, candidates, batch, rules, **options):
        """Keeps a draft with the right probability, but on rejection forgets to leave it out of the second draw."""

        def wrong(logits, settings, position, platform):
            trial = sample(logits, settings._replace(key=settings.key + 1), position, platform)
            kept = trial == jnp.pad(candidates.drafts, ((0, 0), (0, 1)), constant_values=-1)
            return jnp.where(kept, trial, sample(logits, settings, position, platform))

        with mock.patch.object(sampling, "sample", wrong):
            return choose(head, candidates, batch, rules, **options)

    # The faulty step is neither found among the compiled ones nor left there.
    with mock.patch.object(step, "choose", redraw_from_everything), mock.patch.object(programs, "_IN_USE", {}):
        assert max(p_values()) < 1e-6


@pytest.mark.parametrize(
    "draft",
    [
        pytest.param(None, id="plain", marks=pytest.mark.slow),
        pytest.param(NGramDraft(2, min_match=1), id="ngram"),
        pytest.param(MTPDraft(2), id="mtp", marks=pytest.mark.slow),
    ],
)
def test_under_random_load_every_request_equals_its_solo_run(draft):
    llm, solo = llm_with(draft), llm_with(None)
    totals = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        stem, waiting, runs = rng.integers(0, 3, 50).tolist(), [], []
        for _ in range(8):
            tokens = stem[: rng.integers(50)] + rng.integers(0, 3, rng.integers(1, 12)).tolist()
            params = SamplingParams(int(rng.integers(1, 35)), rng.choice([0, 0.7, 1.3]), seed=int(rng.integers(9)))
            waiting.append(Request(tokens, dataclasses.replace(params, logprobs=0), max_len=llm.max_len))
        requests = list(waiting)
        while waiting or runs:
            if waiting and rng.random() < 0.4:
                runs.append(llm.engine.run([waiting.pop()]))
            elif runs and next(run := runs[rng.integers(len(runs))], None) is None:
                runs.remove(run)
        assert_all_returned(llm)
        for request in requests:
            solo.frontend.forget_prefixes()
            (alone,) = solo.generate([request.tokens[: request.prompt_len].tolist()], request.params)
            assert request.tokens[request.prompt_len :].tolist() == alone.token_ids
            np.testing.assert_allclose(request.logprobs, alone.logprobs, atol=1e-4)
        totals.append([(request.cached, request.accepted, request.drafted - request.accepted) for request in requests])
    cached, accepted, rejected = np.sum(totals, axis=(0, 1))
    assert preemptions(llm) and cached and (draft is None or (accepted and rejected))
