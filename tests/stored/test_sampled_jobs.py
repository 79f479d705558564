"""Jobs whose equal lines have no seed, in both input formats. The model's manifest spells some flags as 0 and 1."""

import json
import shutil
from pathlib import Path

import pytest

from msa_jax.weights import resolve
from msa_jax.weights.tokenizer import read_tokenizer_files

STORED = Path(__file__).with_name("sampled-jobs")
OPTIONS = "--dtype float32 --index-dtype float32 --max-len 160 --max-batch 4 --chunk-size 40 --max-tokens 6"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = shutil.copytree(STORED.with_name("model"), tmp_path_factory.mktemp("stored") / "model")
    shutil.copy(STORED / "msa_jax.json", folder)
    for name, content in read_tokenizer_files(resolve("tiny-m3")).items():
        (folder / name).write_bytes(content)
    return folder


def samples(lines):
    records = sorted(map(json.loads, lines), key=lambda record: record["line"])
    return [(r["job"], r["response"]["body"]["choices"][0]["text"] if "response" in r else r["text"]) for r in records]


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize("job", ["prompts", "batch"])
def test_a_job_resumes_to_the_results_that_it_would_have_had(msa, model, tmp_path, job, version):
    whole, output = (STORED / f"{job}-{version}.jsonl").read_bytes().splitlines(keepends=True), tmp_path / "out"
    output.write_bytes(whole[0])
    command = ["generate", model, *OPTIONS.split(), "--input", STORED / f"{job}.jsonl", "--output", output]
    assert "other options" in msa(*command, "--seed", 1)[2]
    status, _, errors = msa(*command)
    assert status == 0, errors
    resumed = samples(output.read_bytes().splitlines())
    if (job, version) == ("batch", "v2"):  # Its seeds were not kept.
        assert resumed[0] == samples(whole)[0] and len(set(resumed)) == 3
    else:
        assert resumed == samples(whole)
