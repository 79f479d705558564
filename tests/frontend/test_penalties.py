from collections import Counter

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

from msa_jax import NGramDraft, SamplingParams
from msa_jax.frontend import penalties
from msa_jax.frontend.penalties import Rules
from tests.helpers.engines import (
    MAX_LEN,
    assert_all_returned,
    fewer_programs,
    preemptions,
    prompt,
    small_llm,
    small_model,
    uncached_logprobs,
)

VOCAB, STOPS = 12, [3, 11]
PROMPT = [0, 1, 1, 5]


def processed(logits, params, prompt, completion, stops=STOPS):
    """Transformers' processors, and a plain loop for the two penalties that it lacks."""
    ids, scores = torch.tensor([prompt + completion]), torch.tensor(logits[None], dtype=torch.float64)
    if params.logit_bias:
        scores = transformers.SequenceBiasLogitsProcessor({(t,): b for t, b in params.logit_bias.items()})(ids, scores)
    if params.allowed_token_ids:
        allowed = transformers.PrefixConstrainedLogitsProcessor(lambda *_: list(params.allowed_token_ids), 1)
        scores = allowed(ids, scores)
    scores = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(ids, scores)
    scores = transformers.MinNewTokensLengthLogitsProcessor(len(prompt), params.min_tokens, stops)(ids, scores)
    for token, count in Counter(completion).items():
        scores[0, token] -= params.presence_penalty + count * params.frequency_penalty
    return scores[0].numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7},
        {"presence_penalty": 1.5, "frequency_penalty": -0.4},
        {"min_tokens": 5, "allowed_token_ids": [1, 2, 3, 7]},
        {"logit_bias": {1: -4.0, "7": 9}, "repetition_penalty": 0.6, "frequency_penalty": 2},
    ],
)
@pytest.mark.parametrize("usual_entries", [3, 8], ids=["many entries", "few"])
def test_every_drafted_row_gets_what_it_would_alone(settings, usual_entries, monkeypatch):
    monkeypatch.setattr(penalties, "_USUAL_ENTRIES", usual_entries)
    params = SamplingParams(**settings)
    rules, logits = Rules(params, STOPS, VOCAB), np.random.default_rng(0).normal(0, 3, (4, VOCAB)).astype(np.float32)
    # One token is known to the host, as after a preemption. Two more come from a step whose other two were rejected.
    state = jax.jit(Rules.unpack, static_argnums=1)(rules.state([*PROMPT, 2], len(PROMPT)), VOCAB)
    state = jax.jit(Rules.count)(state, np.array([2, 1, 9, -1]), 2)
    completion, drafts = [2, 2, 1], [7, 7, 0]
    ours = jax.jit(Rules.apply)(state, logits, np.array(drafts), len(PROMPT + completion))
    for index in range(4):
        expected = processed(logits[index], params, PROMPT, completion + drafts[:index])
        np.testing.assert_allclose(ours[index], expected, atol=1e-5)


EOS = 258
_logits = nnx.jit(lambda model, tokens, lengths: model(tokens, lengths))


@pytest.mark.parametrize(
    "draft", [pytest.param(None, marks=pytest.mark.slow), NGramDraft(3, min_match=1)], ids=["no draft", "draft"]
)
def test_each_request_follows_its_own_rules_through_drafts_and_preemption(draft):
    """Few allowed tokens make for repeats, which the penalties count and the draft guesses."""
    few = {"allowed_token_ids": range(100, 104), "max_tokens": 40}
    params = [
        SamplingParams(**few, presence_penalty=0.3, frequency_penalty=0.2),
        SamplingParams(**few, repetition_penalty=1.8, logit_bias={101: 1.5}),
        SamplingParams(40, ignore_eos=True),
        SamplingParams(40, logit_bias={EOS: 100}, min_tokens=25),
        SamplingParams(**few, frequency_penalty=-0.1),
    ]
    llm, prompts = small_llm(draft=draft), [[*prompt(30, seed), 100, 101] for seed in range(5)]
    completions = fewer_programs(llm, greedy_twins=False).generate(prompts, params)
    for tokens, settings, completion in zip(prompts, params, completions, strict=True):
        new = completion.token_ids
        padded = np.pad(tokens + new, (0, MAX_LEN - len(tokens + new)))[None]
        rows = np.asarray(_logits(small_model(), padded, np.array([len(tokens + new)])))[0, len(tokens) - 1 :]
        assert new == [processed(rows[i], settings, tokens, new[:i], [EOS]).argmax() for i in range(len(new))]
    assert [len(completion.token_ids) for completion in completions] == [40, 40, 40, 26, 40]
    assert preemptions(llm) > 0 and (draft is None or completions[0].accepted_tokens + completions[1].accepted_tokens)
    assert_all_returned(llm)


def test_a_stop_string_counts_only_after_min_tokens():
    (a,) = small_llm().tokenizer.encode("a")
    params = SamplingParams(stop="aa", min_tokens=4, allowed_token_ids=[a])
    (whole,) = small_llm().generate("x", params)
    assert (whole.text, len(whole.token_ids)) == ("aaa", 5)
    assert "".join(piece.text for piece in small_llm().stream("x", params)) == "aaa"


def test_new_values_compile_nothing(caplog):
    llm = small_llm()
    llm.generate(prompt(9), SamplingParams(4, 1.0, presence_penalty=1))
    with jax.log_compiles():
        llm.generate(prompt(9, 1), SamplingParams(4, 0.5, min_p=0.1, logit_bias={1: 2, 3: 4}, min_tokens=2))
        llm.generate(prompt(9, 2), SamplingParams(4, repetition_penalty=2, allowed_token_ids=[5, 6, 7]))
    assert not caplog.records


def test_the_values_that_vllms_users_pass():
    params = SamplingParams(max_tokens=None, temperature=1, top_k=-1, seed=None, stop=None, ignore_eos=True)
    first, second = small_llm().generate([prompt(MAX_LEN - 12)] * 2, params)
    assert len(first.token_ids) == 12 and first.token_ids != second.token_ids
    cold = SamplingParams(8, temperature=5, min_p=1)
    assert len({tuple(c.token_ids) for c in small_llm().generate([prompt(9)] * 2, [cold, SamplingParams(8)])}) == 1


def test_prompt_logprobs_say_which_tokens_were_the_likeliest():
    llm = small_llm()
    tokens = prompt(45) + llm.generate(prompt(45), SamplingParams(5, ignore_eos=True))[0].token_ids
    rows = uncached_logprobs(tokens)[:-1]
    two, none = llm.generate([tokens] * 2, [SamplingParams(2, prompt_logprobs=count) for count in (2, 0)])
    np.testing.assert_allclose(two.prompt_logprobs, rows[range(49), tokens[1:]], atol=1e-4)
    assert [list(top) for top in two.prompt_top_logprobs] == np.argsort(-rows)[:, :2].tolist()
    assert none.prompt_is_greedy == (rows.argmax(axis=1) == tokens[1:]).tolist() and all(none.prompt_is_greedy[-5:])
    assert none.prompt_top_logprobs == [{}] * 49
    pieces = list(llm.stream(tokens, SamplingParams(3, prompt_logprobs=0, ignore_eos=True)))
    assert [piece.prompt_is_greedy for piece in pieces] == [none.prompt_is_greedy, *[None] * (len(pieces) - 1)]
