"""Files that release 0.1 wrote. They are never written again: a later release must open them as they are."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np

from msa_jax import SamplingParams, load_model
from msa_jax.jobs.inputs import survey
from msa_jax.jobs.results import Results
from msa_jax.jobs.run import run_job
from tests.engines import small_llm

HERE = Path(__file__).parent


def test_a_saved_model_resumes_a_job(tmp_path):
    """The job's stamp holds a digest of the config and of every weight, so it also shows that the model is whole."""
    llm, params = small_llm(load_model(HERE / "model")), SamplingParams(max_tokens=3)
    output, (_, digest) = shutil.copy(HERE / "results.jsonl", tmp_path), survey(HERE / "prompts.jsonl")
    with contextlib.closing(Results(Path(output), digest)) as results:
        assert results.num_done == 1
        run_job(llm, HERE / "prompts.jsonl", digest, results, params, lambda tokens: None)
    old, new = map(json.loads, Path(output).read_text().splitlines())
    assert (old["line"], new["line"]) == (1, 2)
    assert new["token_ids"] == old["token_ids"]  # both lines hold the same prompt
    np.testing.assert_allclose(new["logprobs"], old["logprobs"], atol=1e-4)
