import jax
import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from msa_jax import SamplingParams
from msa_jax.engine.device import sampling

jitted_sample = jax.jit(sampling.sample, static_argnums=3)


def transformers_distribution(logits, temperature, top_k, top_p, min_p=0.0):
    scores = torch.tensor(logits[None], dtype=torch.float64) / temperature
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    return transformers.MinPLogitsWarper(min_p)(None, scores).softmax(-1)[0].numpy()


def draw(logits, *settings):
    """20,000 tokens for each of the requests, whose settings are a temperature, top-k, top-p and min-p."""
    temperature, top_k, top_p, min_p = zip(*settings, strict=True)
    keys = np.tile(np.uint32([1, 2]), (len(settings), 1))
    batch = sampling.Settings(np.float32(temperature), np.int32(top_k), np.float32(top_p), np.float32(min_p), keys)
    rows = np.broadcast_to(logits, (len(settings), 20000, len(logits)))
    return np.asarray(jitted_sample(rows, batch, np.zeros(len(settings), np.int32), jax.default_backend()))


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def kept_tokens(request):
    """Compiled with the search that each kind of device gets."""
    traced = jax.jit(lambda *x: sampling.kept_tokens(*x, request.param)).trace(np.zeros(5003, np.float32), 0, 1.0)
    return traced.lower().compile()


@pytest.mark.parametrize("top_k", [0, 1, 40, 3000, 10**6])
@pytest.mark.parametrize("top_p", [1e-6, 0.5, 0.95, 1.0])
def test_filters_keep_the_tokens_that_transformers_keeps(kept_tokens, top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 3, 5003).astype(np.float32)
    kept = kept_tokens(logits - logits.max(), top_k, top_p)
    np.testing.assert_array_equal(kept, transformers_distribution(logits, 1.0, top_k, top_p) > 0)


def test_top_k_finds_its_edge_at_any_distance(kept_tokens):
    logits = -np.float32([0, *np.geomspace(1e-36, 3e38, 5001), np.inf])
    for top_k in (1, 2, 2500, 5002, 5003):
        np.testing.assert_array_equal(kept_tokens(logits, top_k, 1.0), np.arange(5003) < top_k)


@pytest.mark.gpu
def test_each_filter_stays_behind_a_branch_that_other_steps_skip(kept_tokens):
    assert kept_tokens.as_text().count(" conditional(") == 2


@pytest.mark.parametrize("setting", [(0.7, 0, 1, 0), (1.3, 5, 1, 0), (1, 8, 0.8, 0), (0.6, 0, 0.99, 0.3)])
def test_samples_follow_the_distribution(setting):
    logits = np.random.default_rng(1).normal(0, 1, 12).astype(np.float32)
    counts = np.bincount(draw(logits, setting)[0], minlength=12)
    expected = 20000 * transformers_distribution(logits, *setting)
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_a_row_gets_the_same_token_whatever_its_neighbours_ask_for():
    logits = np.random.default_rng(2).normal(0, 1, 12).astype(np.float32)
    unfiltered, _, greedy, cold = draw(logits, (0.9, 0, 1, 0), (1, 3, 0.5, 0.1), (0, 0, 1, 0), (1e-30, 0, 1, 0))
    np.testing.assert_array_equal(unfiltered, draw(logits, (0.9, 0, 1, 0))[0])
    assert {*greedy, *cold} == {logits.argmax()}


@pytest.mark.parametrize("size", [7, 300, 20003])
def test_top_logprobs_equal_a_full_sort(size):
    logits = np.random.default_rng(3).normal(0, 1, size).astype(np.float32)
    logits[-5:] += 3
    ids, values = jax.jit(sampling.top_logprobs, static_argnums=1)(logits, 20)
    np.testing.assert_array_equal(ids, np.argsort(-logits)[:20])
    np.testing.assert_allclose(values, torch.tensor(logits).double().log_softmax(0).numpy()[ids], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 0),
        ("max_tokens", 2.5),
        ("max_tokens", True),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "1"),
        ("top_k", -2),
        ("top_p", 0),
        ("top_p", 95),
        ("seed", -1),
        ("stop_token_ids", 5),
        ("stop_token_ids", [-1]),
        ("stop", [""]),
        ("n", 10**9),
        ("logprobs", 21),
        ("ignore_eos", "no"),
        ("min_p", 2),
        ("min_tokens", 65),
        ("presence_penalty", 3),
        ("repetition_penalty", 0),
        ("logit_bias", {"the": 1}),
        ("allowed_token_ids", []),
        ("structured_outputs", {"type": "object"}),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name} is .*; it must"):
        SamplingParams(**{name: value})
