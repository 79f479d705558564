"""`LLM(activation_dtype="float8_e4m3fn")`. The products themselves are in `tests/pallas_kernels/products`."""

import contextlib

import numpy as np
import pytest
from scipy import special

from msa_jax import LLM, SamplingParams, load_model, save_model
from msa_jax.engine.device.budget import Budget
from msa_jax.model.offload import host_arrays
from msa_jax.serving.jobs.digests import additions
from msa_jax.serving.jobs.inputs import survey
from msa_jax.serving.jobs.results import Results
from msa_jax.serving.jobs.run import run_job
from msa_jax.trees import num_bytes
from msa_jax.weights.folding import activation_dtype_of
from msa_jax.weights.parameters import parameters
from pallas_kernels.products.folded import Folded
from tests.engine.device.test_rehearsal import assert_rehearsed
from tests.helpers.checkpoints import torch_logits, write_m3
from tests.helpers.job_lines import jsonl
from tests.helpers.meshes import PROMPTS, engine
from tests.helpers.quantized import quantize
from tests.parallel.test_meshes import results, start

FP8, PROMPT = "float8_e4m3fn", PROMPTS[2]
WIDTHS = {"hidden_size": 128, "intermediate_size": 256, "shared_intermediate_size": 64, "head_dim": 64}
"""Two `model` ranks leave 128 columns of each weight but the shared expert's last, which cannot be folded."""


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    source = write_m3(tmp_path_factory.mktemp("m3"), sparse=(1,), moe=(1,), block_size=8, num_local_experts=4, **WIDTHS)
    return quantize(source, tmp_path_factory.mktemp("twins"), "nvfp4")


@pytest.fixture(scope="module")
def llm(twins):
    return engine(twins[0], None, activation_dtype=FP8)


def scores(llm):
    return np.array(llm.score([PROMPT])[0])


def test_scores_move_a_little_from_transformers(llm, twins):
    folded = {name for name, weight in parameters(llm.model).items() if isinstance(weight, Folded)}
    assert {"layers.0.mlp.gate_up", "layers.0.mlp.down", "layers.0.attention.out.weight"} <= folded
    assert "layers.0.mlp.shared.down.weight" not in folded
    want = special.log_softmax(torch_logits(twins[1], PROMPT), axis=-1)[np.arange(len(PROMPT) - 1), PROMPT[1:]]
    assert 0.005 < np.median(np.abs(scores(llm) - want)) < 0.1


def test_a_loaded_model_is_left_as_it_is_and_still_followed(llm, twins):
    model = load_model(twins[0], "float32")
    other = engine(model, None, activation_dtype=FP8)
    assert activation_dtype_of(model) is None
    np.testing.assert_array_equal(scores(other), scores(llm))
    model.layers[0].mlp.router_bias[...] += np.array([9, 0, 0, 9], np.float32)
    assert np.abs(scores(other) - scores(llm)).max() > 0.1


def test_a_job_does_not_resume_in_fp8(llm, twins, tmp_path):
    prompts, output = tmp_path / "prompts.jsonl", tmp_path / "results.jsonl"
    prompts.write_text(jsonl([{"token_ids": PROMPT}]))
    _, digest = survey(prompts)

    def run(llm):
        with contextlib.closing(Results(output, digest)) as results:
            run_job(llm, prompts, digest, results, SamplingParams(max_tokens=1), lambda tokens: None)

    run(engine(twins[0], None))
    before = output.read_bytes()
    with pytest.raises(ValueError, match="holds results from another model, adapter, invariance or dtype"):
        run(llm)
    assert output.read_bytes() == before and additions(llm) == [FP8]


def test_a_save_keeps_the_values(llm, twins, tmp_path):
    save_model(llm.model, tmp_path / "saved")
    saved, loaded = (parameters(load_model(folder))["layers.0.mlp.down"] for folder in (tmp_path / "saved", twins[0]))
    np.testing.assert_allclose(saved.dequantize(), loaded.dequantize(), rtol=1e-6)


def test_the_programs_that_compile_during_the_load_are_the_right_ones(twins):
    assert_rehearsed(twins[0], num_pages=7, activation_dtype=FP8)


@pytest.mark.parametrize("kind", ["mxfp8", "ct-mxfp4"])
def test_the_pool_is_planned_beside_the_folded_weights(tmp_path, monkeypatch, kind):
    """MXFP8 loses its groups' scales, and MXFP4 gains as many again. A pool of another size means other programs."""
    source = write_m3(tmp_path / "source", sparse=(0,), moe=(1,), num_local_experts=4, **WIDTHS)
    folder, planned = quantize(source, tmp_path, kind)[0], []
    monkeypatch.setattr(Budget, "check", lambda needs, *_: planned.append(needs))
    llm = engine(folder, None, activation_dtype=FP8)
    assert planned[0].weights == num_bytes(parameters(llm.model)) != planned[0].footprint.whole

    offloaded = parameters(engine(folder, None, activation_dtype=FP8, offload=1).model)
    on_host, row_scales = num_bytes(host_arrays(offloaded)), 4 * 4 * (2 * 256 + 128)
    assert planned[1].footprint.on_host(1) == on_host
    assert 0 <= planned[1].weights - (num_bytes(offloaded) - on_host) <= row_scales


def test_a_mesh_folds_as_one_device_does(twins):
    (result,) = results(start("in_fp8", twins[0]))
    assert not result["differ"]
    assert np.median(np.abs(np.subtract(*result["scores"]))) < 0.1  # Each rank rounds its own columns of a token.


def test_other_dtypes_and_triton_are_refused():
    with pytest.raises(ValueError, match="activation_dtype='int8' must be"):
        LLM(activation_dtype="int8")
    with pytest.raises(ValueError, match="Triton's kernels have no products in FP8"):
        LLM(activation_dtype=FP8, backend="triton")
