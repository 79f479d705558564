"""Capture and replay in the engine, against the uncached model, whose own are held to Transformers'."""

import dataclasses
import operator
from unittest import mock

import jax
import numpy as np
import pytest

from msa_jax import Choices, NGramDraft, SamplingParams, Transformer
from msa_jax.engine.host.plan import Needs
from msa_jax.model.choices import filled
from tests.engine.device.test_runner import compilations
from tests.helpers import engines
from tests.helpers.engines import (
    CONFIG,
    MAX_LEN,
    assert_all_returned,
    assert_greedy,
    assert_same_choices,
    preemptions,
    prompt,
    randomized,
    small_model,
    window,
)
from tests.speculative.test_drafts import steer

FREE = [Choices(), Choices(np.full((MAX_LEN, 2, 3), -1), np.full((MAX_LEN, 2), -1))]
EXPERTS = (np.arange(MAX_LEN)[:, None] + [0, 1]) % 4
FORCED = [Choices(), Choices(window(MAX_LEN, 3), EXPERTS)]
_capture = jax.jit(lambda model, tokens, lengths, forced: model.capture(tokens, lengths, forced=[forced]))


def small_llm(*model, **changes):
    return engines.fewer_programs(engines.small_llm(*model, **changes))


def uncached(tokens, forced=None):
    """Log-probabilities and choices, from one pass over the whole sequence."""
    padded = np.pad(tokens, (0, MAX_LEN - len(tokens)))[None]
    logits, choices = _capture(small_model(), padded, np.array([len(tokens)]), forced or FREE)
    return jax.tree.map(lambda x: np.asarray(x)[0, : len(tokens)], (jax.nn.log_softmax(logits), choices))


def assert_as_uncached(tokens, completion, forced=None):
    logprobs, choices = uncached(tokens + completion.token_ids[:-1], forced)
    rows = logprobs[len(tokens) - 1 :]
    np.testing.assert_allclose(completion.logprobs, rows[np.arange(len(rows)), completion.token_ids], atol=1e-4)
    if completion.choices is not None:
        assert_same_choices(completion.choices, choices)


def params(count, **changes):
    return SamplingParams(max_tokens=count, logprobs=0, **changes)


def test_capture_and_forcing_hold_across_chunks_mixed_batches_and_preemption():
    llm, prompts, forced = small_llm(), [prompt(n, n) for n in (45, 3, 41, 30, 52)], [FORCED, None, None, FORCED, None]
    completions = llm.generate(prompts, params(45), capture=True, forced=forced)
    assert preemptions(llm) and {bucket.steps for bucket in llm.engine.runner.calls if not bucket.chunk} == {1, 3}
    for tokens, completion, choices in zip(prompts, completions, forced, strict=True):
        assert len(completion.choices[1].blocks) == len(tokens) + 44
        assert_as_uncached(tokens, completion, choices)
    assert_all_returned(llm)

    replayed = llm.generate(prompts, params(45), forced=[c.choices for c in completions[:4]] + [None])
    assert [(c.token_ids, c.choices) for c in replayed] == [(c.token_ids, None) for c in completions]
    assert llm.generate(prompts[0], params(45))[0].token_ids != completions[0].token_ids


def test_captures_pass_between_the_engine_and_the_model():
    llm, tokens = small_llm(), prompt(50)
    (completion,) = llm.generate([tokens], params(6), capture=True, forced=[FORCED])
    whole = tokens + completion.token_ids
    batch = np.pad(whole, (0, MAX_LEN - 56))[None], np.array([56])
    logits, choices = _capture(small_model(), *batch, jax.tree.map(lambda x: filled(x, MAX_LEN, 0), completion.choices))
    assert np.asarray(logits)[0, 49:55].argmax(-1).tolist() == completion.token_ids
    assert llm.generate([tokens], params(6), forced=choices)[0].token_ids == completion.token_ids


@pytest.mark.slow
def test_scores_follow_forced_choices():
    tokens = prompt(90)
    for scores, forced in zip(small_llm().score([tokens] * 2, forced=[FORCED, None]), (FORCED, None), strict=True):
        np.testing.assert_allclose(scores, uncached(tokens, forced)[0][np.arange(89), tokens[1:]], atol=1e-4)


def test_tokens_and_parts_that_are_not_forced_are_chosen():
    tokens, partly = prompt(50), jax.tree.map(np.copy, FREE)
    partly[1].blocks[:44, :, :2] = window(44, 2)
    (completion,) = small_llm().generate(
        [tokens], params(4), capture=True, forced=[[Choices(), Choices(window(44, 2))]]
    )
    assert_as_uncached(tokens, completion, partly)


def test_no_page_is_shared_with_a_request_that_captures_or_is_forced():
    llm, tokens = small_llm(), prompt(60)
    llm.generate([tokens], params(3), forced=[FORCED])
    (plain,) = llm.generate([tokens], params(3))
    assert plain.cached_tokens == 0
    assert_greedy(tokens, plain, 3)
    assert llm.generate([tokens], params(3))[0].cached_tokens == 56
    for capture, forced in (True, None), (False, FORCED):
        (completion,) = llm.generate([tokens], params(3), capture=capture, forced=[forced])
        assert completion.cached_tokens == 0
        assert_as_uncached(tokens, completion, forced)


def test_each_sample_has_its_own_choices_and_a_streams_pieces_join_up():
    llm, tokens, sampled = small_llm(), prompt(43), params(5, n=3, temperature=2.0, seed=0)
    completions = llm.generate([tokens], sampled, capture=True, forced=[FREE])
    assert len({tuple(c.token_ids) for c in completions}) == 3
    pieces = list(llm.stream([tokens], sampled, capture=True))
    for completion in completions:
        assert_as_uncached(tokens, completion)
        own = [piece.choices for piece in pieces if piece.sample_index == completion.sample_index]
        assert_same_choices(jax.tree.map(lambda *ids: np.concatenate(ids), *own), completion.choices)


def test_a_preempted_request_replays_its_own_choices():
    """Rounding cannot be made to flip a choice on demand, so the steps that compute it again are watched instead."""
    llm = small_llm()
    runner, launch, restarts = llm.engine.runner, llm.engine.runner.launch, []

    def watched(plan):
        for span in plan.spans:
            request, end = span.request, span.start + span.count
            if span.from_prompt and len(request.tokens) > request.prompt_len:
                restarts.append(request.tape.read(span.start, min(end, len(request.tokens) - 1)).max(axis=1))
        return launch(plan)

    runner.launch = watched
    llm.generate([prompt(41, seed) for seed in range(3)], params(40), capture=True)
    assert restarts and (np.concatenate(restarts) >= 0).all()


def test_other_requests_run_the_same_steps_and_move_no_choices():
    llm, tokens = small_llm(), prompt(50)
    llm.generate([tokens], params(3))
    llm.generate([tokens], params(3), capture=True)
    runner = llm.engine.runner
    runner.launch = mock.Mock(side_effect=runner.launch)
    with compilations() as seen:
        llm.generate([prompt(50, 1)], params(3), forced=[None])
    assert not seen and {call.args[0].needs for call in runner.launch.mock_calls} == {Needs()}


@pytest.mark.slow
def test_drafts_leave_only_the_rows_that_stand():
    prompts, forced = [prompt(45), prompt(9, 1), prompt(30, 2)], [FORCED, None, FORCED]
    expected = small_llm().generate(prompts, params(50), capture=True, forced=forced)
    llm = small_llm(draft=NGramDraft(3))
    truths = {tuple(tokens): tokens + c.token_ids for tokens, c in zip(prompts, expected, strict=True)}
    steer(llm, truths, iter(np.random.default_rng(0).integers(0, 4, 1000)))
    completions = llm.generate(prompts, params(50), capture=True, forced=forced)
    assert preemptions(llm)
    for ours, plain in zip(completions, expected, strict=True):
        assert 0 < ours.accepted_tokens < ours.drafted_tokens
        assert ours.token_ids == plain.token_ids
        assert_same_choices(ours.choices, plain.choices)


@pytest.mark.slow
def test_a_model_with_no_choices_captures_none():
    config = dataclasses.replace(CONFIG, sparse_layers=(False,), moe_layers=(False,))
    llm = small_llm(randomized(lambda rngs: Transformer(config, rngs=rngs)))
    assert llm.generate([[1, 2]], params(2), capture=True, forced=[Choices()])[0].choices == [Choices()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capture": 1}, "capture is 1"),
        ({"forced": [FORCED, None]}, "choices for 2 sequences"),
        ({"forced": FORCED}, "put one sequence's choices in a list"),
        ({"forced": [jax.tree.map(operator.itemgetter(slice(8, None)), FORCED)]}, "sequence 0, layer 1, token 0"),
    ],
)
def test_bad_choices_are_refused_before_anything_runs(options, message):
    llm = small_llm()
    with pytest.raises(ValueError, match=message):
        llm.generate([prompt(9)], **options)
    assert llm.engine.num_prefilled == 0
