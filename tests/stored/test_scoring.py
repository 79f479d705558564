"""`scoring` is the folder of a `score_by_layers` that was stopped after its first layer."""

import shutil
from pathlib import Path

import jax
import numpy as np

from msa_jax.research import score_by_layers
from msa_jax.research.scoring import passes

HERE = Path(__file__).parent


def test_it_goes_on_without_the_embedding(tmp_path, monkeypatch):
    def score(folder):
        prompts = [list(range(40)), [7, 8, 9]]
        return score_by_layers(
            HERE / "model", prompts, "float32", "float32", True, folder=folder, chunk_size=32, max_batch=2
        )

    expected = score(None)
    monkeypatch.delattr(passes.Passes, "embed")
    for ours, theirs in zip(score(shutil.copytree(HERE / "scoring", tmp_path / "copy")), expected, strict=True):
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)
        jax.tree.map(np.testing.assert_array_equal, ours.choices, theirs.choices)
