"""MTP drafts from MXFP8 weights."""

import itertools

import numpy as np
import pytest

import pallas_kernels as pk
from msa_jax import LLM, MTPDraft, SamplingParams
from tests.helpers.checkpoints import random_tokens, torch_logits
from tests.helpers.mxfp8 import round_to_mxfp8
from tests.helpers.plain_drafts import Target
from tests.helpers.steering import steer


def drafted(llm, prompt, truth, accepts):
    """The completion, and what was drafted on the way."""
    seen = steer(llm, {prompt: truth}, itertools.cycle(accepts))
    (completion,) = llm.generate([prompt], SamplingParams(max_tokens=len(truth) - len(prompt) - 4))
    return completion, [drafts for _, drafts in seen]


@pytest.mark.usefixtures("no_decode_programs")
def test_quantized_modules_draft_what_their_plain_twins_do(tmp_path):
    plain = Target(tmp_path, modules=1, shared_intermediate_size=32).folder
    folders, prompt = (plain, round_to_mxfp8(plain, tmp_path / "mxfp8")), tuple(random_tokens(20))
    options = {"dtype": "float32", "index_dtype": "float32", "max_len": 64, "max_batch": 1, "chunk_size": 32}
    llms = [LLM(folder, draft=MTPDraft(2), **options) for folder in folders]
    module = llms[1].model.mtp[0]
    assert all(isinstance(w.get_value(), pk.Quantized) for w in (module.merge.weight, module.layer.mlp.down))

    truth = [*prompt, *llms[0].generate([prompt], SamplingParams(max_tokens=16))[0].token_ids]
    (want, want_drafts), (got, got_drafts) = (drafted(llm, prompt, truth, [2, 0, 1]) for llm in llms)
    assert got.token_ids == want.token_ids == truth[len(prompt) : -4]
    assert got_drafts == want_drafts and got.accepted_tokens > 0


@pytest.mark.gpu
def test_drafts_are_made_and_verified_on_the_kernels(tmp_path):
    """In bfloat16 a near tie can flip, so tokens are held to Transformers' logits and drafts to a majority."""
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128, "index_dim": 128}
    sizes |= {"intermediate_size": 64, "shared_intermediate_size": 64, "dense_intermediate_size": 128}
    plain = Target(tmp_path, modules=1, block_size=128, top_k=4, num_local_experts=64, **sizes).folder
    folders, prompt = (plain, round_to_mxfp8(plain, tmp_path / "mxfp8")), tuple(random_tokens(700))
    options = {"backend": "mosaic", "max_len": 1024, "max_batch": 1, "chunk_size": 128, "decode_steps": 1}
    llms = [LLM(folder, draft=MTPDraft(3), num_pages=16, **options) for folder in folders]

    truth = [*prompt, *llms[1].generate([prompt], SamplingParams(max_tokens=28))[0].token_ids]
    (_, want_drafts), (got, got_drafts) = (drafted(llm, prompt, truth, [3, 0, 1, 2]) for llm in llms)
    logits = torch_logits(plain, [*prompt, *got.token_ids[:-1]])[len(prompt) - 1 :]
    assert np.median(logits.max(axis=-1) - logits[np.arange(len(logits)), got.token_ids]) < 0.05
    assert got.accepted_tokens >= 3
    assert np.mean(np.equal(got_drafts[:3], want_drafts[:3])) > 0.5
