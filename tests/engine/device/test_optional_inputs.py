"""Rules, guides, embeddings and a scored prompt on the real step, against plain loops over the uncached model."""

import jax.numpy as jnp
import numpy as np

from msa_jax import NGramDraft, SamplingParams
from msa_jax.engine.host.request import Embedded, Request
from tests.helpers.engines import (
    CONFIG,
    assert_all_returned,
    fewer_programs,
    preemptions,
    prompt,
    small_llm,
    small_model,
    uncached_logprobs,
)

VOCAB = CONFIG.vocab_size


class NoThirdTime:
    """Rules under which no token comes more than twice, and only the first 40 come at all."""

    def state(self, tokens, prompt_len):
        return np.bincount(tokens[prompt_len:], minlength=VOCAB).astype(np.int32)

    @staticmethod
    def unpack(packed, vocab_size):
        return packed

    @staticmethod
    def apply(state, logits, drafts, position):
        drafted = jnp.cumsum(jnp.pad(drafts, (1, 0), constant_values=-1)[:, None] == jnp.arange(VOCAB), axis=0)
        return jnp.where((state + drafted < 2) & (jnp.arange(VOCAB) < 40), logits, -jnp.inf)

    @staticmethod
    def count(state, tokens, num_tokens):
        return state.at[tokens].add(jnp.arange(len(tokens)) < num_tokens)


class Rising:
    """A guide that allows only 12 tokens, and of those the 3 that follow the last one in a circle."""

    def __init__(self):
        self.last = 0

    def masks(self, drafts):
        ids, last = np.arange(-(-VOCAB // 32) * 32), np.array([self.last, *drafts])[:, None]
        return np.packbits((ids < 12) & ((ids - last - 1) % 12 < 3), axis=1, bitorder="little").view(np.uint32)

    def push(self, token):
        self.last = token


def plain(tokens, count, allowed):
    new = []
    for _ in range(count):
        new.append(max(allowed(new), key=uncached_logprobs(tokens + new)[-1].__getitem__))
    return new


def run(llm, *requests):
    list(llm.engine.run(requests))
    assert_all_returned(llm)
    return [request.tokens[request.prompt_len :].tolist() for request in requests]


def test_rules_and_guides_hold_under_drafts_and_preemption_and_leave_others_alone():
    llm, prompts = small_llm(draft=NGramDraft(2, min_match=1)), [prompt(41, seed) for seed in range(3)]
    fewer_programs(llm, greedy_twins=False)
    free = Request(prompts[0], SamplingParams(50))
    guided = Request(prompts[1], SamplingParams(40), guide=Rising())
    ruled = [Request(tokens, SamplingParams(60), rules=NoThirdTime()) for tokens in prompts[1:]]
    assert run(llm, ruled[0], guided, free, ruled[1]) == [
        plain(prompts[1], 60, lambda new: [token for token in range(40) if new.count(token) < 2]),
        plain(prompts[1], 40, lambda new: [([0, *new][-1] + ahead) % 12 for ahead in (1, 2, 3)]),
        plain(prompts[0], 50, lambda new: range(VOCAB)),
        plain(prompts[2], 60, lambda new: [token for token in range(40) if new.count(token) < 2]),
    ]
    assert preemptions(llm) and 0 < guided.accepted < guided.drafted and all(request.drafted for request in ruled)
    assert {bucket.steps for bucket in llm.engine.runner.calls if not bucket.chunk} == {1, 3}


def test_embeddings_replace_tokens_across_chunks_and_have_their_own_cached_pages():
    llm, tokens, table = small_llm(), prompt(60), np.asarray(small_model().embed.weight[...])

    def request(seed):
        return Request(tokens, SamplingParams(5), embedded=[Embedded(20, table[prompt(30, seed)], bytes([seed]))])

    requests = [request(1), request(2), request(1), Request(tokens, SamplingParams(5))]
    spelled = [tokens[:20] + prompt(30, seed) + tokens[50:] for seed in (1, 2, 1)] + [tokens]
    assert run(llm, *requests) == [plain(tokens, 5, lambda new: range(VOCAB)) for tokens in spelled]
    assert [request.cached for request in requests] == [0, 16, 56, 16]


def test_a_request_scores_its_prompt_and_goes_on():
    request = Request(tokens := prompt(50), SamplingParams(4), prompt_logprobs=2)
    assert run(small_llm(), request) == [plain(tokens, 4, lambda new: range(VOCAB))]
    rows = uncached_logprobs(tokens)[:-1]
    np.testing.assert_allclose(request.prompt_logprobs, rows[np.arange(49), tokens[1:]], atol=1e-4)
    assert [list(top) for top in request.prompt_top_logprobs] == np.argsort(-rows)[:, :2].tolist()
