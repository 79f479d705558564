"""An adapter in `LLM`, in a job's stamp and in the commands."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

from msa_jax import LLM, SamplingParams, add_lora, load_model, save_adapter
from msa_jax.serving.jobs.digests import model_digest
from msa_jax.serving.jobs.inputs import survey
from msa_jax.serving.jobs.results import Results
from msa_jax.serving.jobs.run import run_job
from msa_jax.weights.adapters.lora import factors_of, loras_of
from tests.helpers.engines import small_llm, small_model

STORED = Path(__file__).parents[2] / "stored"


def trained(model, **settings):
    tuned, rng = add_lora(model, targets=["v_proj"], rngs=nnx.Rngs(0), **settings), np.random.default_rng(0)
    for lora in loras_of(tuned).values():
        lora.b[...] += rng.normal(size=lora.b.shape)
    return tuned


def test_a_jobs_stamp_covers_the_adapter(tmp_path):
    save_adapter(tuned := trained(small_model()), tmp_path)
    stepped, swapped = nnx.clone(tuned), nnx.clone(tuned)
    stepped.layers[0].attention.qkv.adapter.v_proj.b[0, 0] += 1e-6
    first, second = (layer.attention.qkv for layer in swapped.layers)
    first.adapter, second.adapter = second.adapter, first.adapter
    models = tuned, small_model(), trained(small_model(), alpha=3), stepped, swapped
    digests = [model_digest(small_llm(model)) for model in models]
    assert len(set(digests)) == len(models)
    assert model_digest(small_llm(adapter=tmp_path)) == digests[0]
    assert not loras_of(small_model())


@pytest.mark.parametrize("stored", ["results.jsonl", "results-v2.jsonl", None])
def test_a_job_does_not_resume_with_an_adapter(tmp_path, stored):
    """Without one, the stored jobs do resume: see `tests/stored`."""
    model, params, prompts = load_model(STORED / "model"), SamplingParams(max_tokens=3), STORED / "prompts.jsonl"
    output, (_, digest) = tmp_path / "results.jsonl", survey(prompts)

    def run(llm):
        with contextlib.closing(Results(output, digest)) as results:
            run_job(llm, prompts, digest, results, params, lambda tokens: None)

    if stored:
        shutil.copy(STORED / stored, output)
    else:
        run(small_llm(model))
    before, llm = output.read_bytes(), small_llm(trained(model))
    with pytest.raises(ValueError, match="holds results from another model, adapter, invariance or dtype"):
        run(llm)
    assert output.read_bytes() == before


def test_the_commands_take_an_adapter_or_refuse_it(msa, tmp_path, monkeypatch):
    save_adapter(tuned := trained(load_model("tiny-m3")), tmp_path)
    seen = []
    monkeypatch.setattr(LLM, "stream", lambda llm, *_, **__: seen.append(factors_of(llm.model)) or [])
    assert msa("generate", "--prompt", "a", "--adapter", tmp_path, "--max-len", 256)[0] == 0
    np.testing.assert_equal(seen, [factors_of(tuned)])
    status, _, errors = msa("score", "--prompt", "a", "--adapter", tmp_path)
    assert status and "--adapter does not apply" in errors


def test_another_models_adapter_is_refused(tmp_path):
    save_adapter(trained(small_model()), tmp_path)
    with pytest.raises(ValueError, match=r"adapter: .*lora_A has shape \[8, 32\]; this model and r=8 need \[8, 128\]"):
        LLM("tiny-m3", adapter=tmp_path)
