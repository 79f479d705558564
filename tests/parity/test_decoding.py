"""Faults that exist only in the engine's steps. A callback switches them, so that all share one compilation."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from msa_jax import LLM, Transformer
from msa_jax.parity import compare
from tests.helpers.engines import CONFIG, randomized

planted = set()


def when(fault, wrong, right):
    is_planted = jax.pure_callback(lambda: np.bool_(fault in planted), jax.ShapeDtypeStruct((), bool))
    return jnp.where(is_planted, wrong, right)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    sparse_attention, dense_attention, select_blocks = pk.sparse_attention, pk.dense_attention, pk.select_blocks

    def is_decode(spans):
        return spans.max_q_len <= 4

    def faulty_sparse(q, cache, blocks, spans, **options):
        out = sparse_attention(q, cache, blocks, spans, **options)
        if not is_decode(spans):
            return out
        request, position = spans.rows(len(q))
        is_draft = (position > (spans.kv_lens - spans.q_lens)[request])[:, None, None]
        out = when("drafted rows repeat the row before", jnp.where(is_draft, jnp.roll(out, 1, axis=0), out), out)
        return when("sparse attention is zero", 0, when("sparse attention is NaN", jnp.nan, out))

    def faulty_dense(q, cache, spans, **options):
        if is_decode(spans):
            spans = dataclasses.replace(spans, kv_lens=when("own key is missed", spans.kv_lens - 1, spans.kv_lens))
        return dense_attention(q, cache, spans, **options)

    def faulty_select(index_q, cache, spans, **options):
        if is_decode(spans):
            index_q = when("groups share a selection", index_q[:, :1], index_q)
        return select_blocks(index_q, cache, spans, **options)

    # No other test has this config, so none gets what is compiled here.
    model = randomized(lambda rngs: Transformer(dataclasses.replace(CONFIG, max_positions=99), rngs=rngs))
    dump = tmp_path_factory.mktemp("parity") / "dump.safetensors"

    def run(*faults):
        planted.clear()
        planted.update(faults)
        return compare(model, reference=dump, decode=16)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pk, "sparse_attention", faulty_sparse)
        patch.setattr(pk, "dense_attention", faulty_dense)
        patch.setattr(pk, "select_blocks", faulty_select)
        compare(model, 64, record=dump)
        yield run


def test_sound_decoding_passes(run):
    report = run()
    assert report.passed, report
    assert 8 <= int(re.search(r"(\d+) were drafts", str(report))[1]) < 12  # 12 would mean that none was rejected
    for phase in "decode", "verification":
        assert [check.part for check in report.checks if check.phase == phase] == ["blocks", "experts", "logprobs"]


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        ("sparse attention is zero", "decode, layer 1, attention"),
        ("own key is missed", "decode, layer 0, attention"),
        ("groups share a selection", "decode, layer 1, blocks"),
        ("drafted rows repeat the row before", "verification, layer 1, attention"),
    ],
)
def test_a_fault_in_decoding_alone_is_found_in_its_place(run, fault, place):
    report = run(fault)
    assert f"First fault: {place}, token " in str(report)


def test_a_request_that_fails_is_a_fault(run):
    with pytest.warns(RuntimeWarning, match="requests failed"):
        report = run("sparse attention is NaN")
    assert "First fault: decode, engine, token " in str(report) and "are not finite" in str(report)


def test_a_token_that_is_not_the_likeliest_is_a_fault(run, monkeypatch):
    def generate(*arguments, generate=LLM.generate, **options):
        completions = generate(*arguments, **options)
        completions[1].token_ids[-1] ^= 1
        return completions

    monkeypatch.setattr(LLM, "generate", generate)
    assert run().first_fault.phase == "decode"


def test_more_tokens_than_the_prompt_has_are_refused():
    with pytest.raises(ValueError, match=r"decode is 20; .* below the prompt's 20 tokens"):
        compare("tiny-m3", 20, decode=20)
