import functools

import numpy as np
import pytest
import torch

from msa_jax import LLM, NGramDraft, SamplingParams
from tests.helpers.checkpoints import load_torch, random_tokens, torch_greedy, torch_logits, write_m3
from tests.helpers.engines import preemptions

pytestmark = pytest.mark.usefixtures("optimized")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG = random_tokens(3069, seed=1)
PROMPTS = [random_tokens(40, seed=2), LONG, LONG[:2100] + random_tokens(1000, seed=3), [7]]
EIGHT = SamplingParams(max_tokens=8)


def load(folder, **changes):
    options = {"max_len": 3200, "num_pages": 80, "max_batch": 4, "chunk_size": 250, "decode_steps": 4}
    return LLM(folder, dtype="float32", index_dtype="float32", **options | changes)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda layout: write_m3(tmp_path_factory.mktemp(layout), layout))


@pytest.mark.parametrize("layout", ["released", pytest.param("text", marks=pytest.mark.slow)])
def test_greedy_tokens_alone_and_in_a_mixed_batch(checkpoint, layout):
    expected = [torch_greedy(checkpoint(layout), prompt, 8) for prompt in PROMPTS]
    assert load(checkpoint(layout)).generate([LONG], EIGHT)[0].token_ids == expected[1]
    batch = load(checkpoint(layout)).generate(PROMPTS, EIGHT)
    assert [completion.token_ids for completion in batch] == expected
    assert batch[2].cached_tokens == 2048
    backwards = load(checkpoint(layout), prefix_caching=False).generate(PROMPTS[::-1], EIGHT)
    assert [completion.token_ids for completion in backwards] == expected[::-1]


def test_scores_of_a_long_prompt(checkpoint):
    logprobs = torch.tensor(torch_logits(checkpoint("released"), LONG)).log_softmax(-1).numpy()
    scores = load(checkpoint("released")).score([LONG])[0]
    np.testing.assert_allclose(scores, logprobs[np.arange(len(LONG) - 1), LONG[1:]], atol=1e-3)


@functools.cache
def completion_behind(folder, *neighbours):
    """Of a long prompt, after others of these lengths."""
    llm, prompts = load(folder, prefix_caching=False), [*map(random_tokens, neighbours), LONG[:2600]]
    return llm.generate(prompts, SamplingParams(max_tokens=3, logprobs=0))[-1]


@pytest.mark.parametrize("split", [1, 127, 129, 2047, 2049])
@pytest.mark.usefixtures("no_decode_programs")
def test_a_prompt_may_be_split_anywhere(checkpoint, split):
    whole = completion_behind(checkpoint("released"))
    # A neighbour fills the first chunk up to where the split has to fall.
    parted = completion_behind(checkpoint("released"), -split % 250)
    assert parted.token_ids == whole.token_ids
    np.testing.assert_allclose(parted.logprobs, whole.logprobs, atol=1e-4)


def test_a_long_request_keeps_its_index_keys_through_a_preemption(checkpoint):
    llm, params = load(checkpoint("released")), SamplingParams(max_tokens=140)
    prompts = [random_tokens(length, seed=length) for length in (3000, 2880, 700, 2999)]
    together = llm.generate(prompts, params)
    assert preemptions(llm) > 0
    assert together[3].token_ids == load(checkpoint("released")).generate([prompts[3]], params)[0].token_ids


@pytest.mark.usefixtures("no_decode_programs")
def test_smollm2_gives_transformers_greedy_text():
    llm = LLM(SMOLLM2, dtype="float32", max_len=128, max_batch=1, chunk_size=64, draft=NGramDraft(2))
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    ids = llm.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    expected = load_torch(SMOLLM2).generate(ids, max_new_tokens=24, do_sample=False)[0, ids.shape[1] :].tolist()
    (completion,) = llm.generate([chat], SamplingParams(max_tokens=24))
    assert (completion.token_ids, completion.finish_reason) == (expected, "stop")
    assert completion.text == llm.tokenizer.decode(expected, skip_special_tokens=True)
    assert "Paris" in completion.text
    assert completion.accepted_tokens > 0
