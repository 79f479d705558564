"""Files as this project has stored them. They are never written again: a later release must open them as they are."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from msa_jax import SamplingParams, load_model, research
from msa_jax.serving.jobs.inputs import survey
from msa_jax.serving.jobs.results import Results
from msa_jax.serving.jobs.run import run_job
from msa_jax.weights.parameters import parameters
from pallas_kernels import tuning
from tests.helpers.engines import small_llm

HERE = Path(__file__).parent
SETTINGS = {"length": 32, "sequences": 2, "steps": 4, "queries": 8, "top_k": 3, "block_size": 4, "index_dim": 8}


@pytest.mark.parametrize("stored", ["results.jsonl", "results-v2.jsonl"])
def test_a_saved_model_resumes_a_job(tmp_path, stored):
    """The job's stamp holds a digest of the config and of every weight, so it also shows that the model is whole."""
    llm, params = small_llm(load_model(HERE / "model")), SamplingParams(max_tokens=3)
    output, (_, digest) = shutil.copy(HERE / stored, tmp_path), survey(HERE / "prompts.jsonl")
    with contextlib.closing(Results(Path(output), digest)) as results:
        assert results.num_done == 1
        run_job(llm, HERE / "prompts.jsonl", digest, results, params, lambda tokens: None)
    old, new = map(json.loads, Path(output).read_text().splitlines())
    assert (old["line"], new["line"]) == (1, 2)
    assert new["token_ids"] == old["token_ids"]  # both lines hold the same prompt
    np.testing.assert_allclose(new["logprobs"], old["logprobs"], atol=1e-4)


def test_a_conversion_resumes_after_its_first_layer(tmp_path):
    folder, lines = shutil.copytree(HERE / "conversion", tmp_path / "conversion"), []
    research.sparsify(HERE / "dense", folder, HERE / "text.txt", **SETTINGS, report=lines.append)
    assert [line.split(":")[0] for line in lines] == ["Resuming on 2 sequences of 32 tokens", "Layer 2 of 2"]
    trained = safetensors.numpy.load_file(HERE / "conversion/sparsify-work/indexer-0")
    saved = parameters(load_model(folder))["layers.0.attention.index_qk.weight"]
    np.testing.assert_array_equal(saved, trained["index_qk"])


def test_a_conversion_resumes_with_the_tokens_that_the_tokenizers_class_gave_it(tmp_path):
    """GPT-2's class ignores the file's prefix space, so the stored conversion is also what this source began."""
    folder, source = (shutil.copytree(HERE / name, tmp_path / name) for name in ("conversion", "dense"))

    def replace(file, old, new):
        (source / file).write_text((source / file).read_text().replace(old, new))

    replace("tokenizer.json", '"add_prefix_space": false', '"add_prefix_space": true')
    with pytest.raises(ValueError, match="another tokenizer"):
        research.sparsify(source, folder, HERE / "text.txt", **SETTINGS)
    replace("tokenizer_config.json", "TokenizersBackend", "GPT2Tokenizer")
    research.sparsify(source, folder, HERE / "text.txt", **SETTINGS)
    assert load_model(folder).config.sparse_layers == (True, True)


def test_a_dispatch_table_is_read():
    assert tuning.read_table(HERE / "dispatch.json") == {"NVIDIA H200": {"64/4": ((0, 16), (129, 8), (3585, 1))}}
