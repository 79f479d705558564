"""`msa generate` as two `jax.distributed` processes on this machine."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest

from msa_jax import Transformer, save_model
from tests.helpers.engines import CONFIG, prompt, randomized
from tests.helpers.job_lines import jsonl

LINES = [{"token_ids": prompt(5 + 7 * seed, seed), "temperature": seed % 2} for seed in range(5)]
OPTIONS = "--dtype float32 --index-dtype float32 --max-len 64 --max-batch 1 --chunk-size 32 --max-tokens 3 --logprobs 0"


@pytest.fixture
def run_both(tmp_path, address):
    """One layer of experts makes the hosts meet. test_sharding.py gives two processes a whole model."""
    config = dataclasses.replace(CONFIG, sparse_layers=(False,), moe_layers=(True,))
    save_model(randomized(lambda rngs: Transformer(config, rngs=rngs)), tmp_path / "model")
    (tmp_path / "in").write_text("oops\n" + jsonl(LINES))

    def run(inputs=("in", "in")):
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
        command = [sys.executable, "-c", "from msa_jax.cli import main; main()", "generate", tmp_path / "model"]
        command += [*OPTIONS.split(), "--mesh", "2x1", "--coordinator", address]
        processes = []
        for index, name in enumerate(inputs):
            own = ["--process", f"{index}/2", "--input", tmp_path / name, "--output", tmp_path / f"out-{index}"]
            processes.append(subprocess.Popen(command + own, env=environment, stderr=subprocess.PIPE, text=True))
        try:
            return [(process.communicate(timeout=600)[1], process.returncode) for process in processes]
        finally:
            for process in processes:
                process.kill()

    return run


@pytest.mark.usefixtures("no_decode_programs")
def test_two_processes_resume_one_job_and_the_first_writes_it(run_both, msa, tmp_path):
    """It is begun in one process, so its records are also the ones to expect."""
    output = tmp_path / "out-0"
    msa("generate", tmp_path / "model", *OPTIONS.split(), "--input", tmp_path / "in", "--output", output)
    expected = output.read_text().splitlines(keepends=True)
    output.write_text("".join(expected[:3])[:-5])
    (log, status), (other_log, other_status) = run_both()
    assert (status, other_status) == (1, 1), log + other_log
    assert "Resuming: 2 of 6" in log and not (tmp_path / "out-1").exists()
    records = sorted(map(json.loads, output.read_text().splitlines()), key=lambda record: record["line"])
    for record, alone in zip(records, map(json.loads, expected), strict=True):
        assert record.pop("logprobs", []) == pytest.approx(alone.pop("logprobs", []), abs=1e-4)
        assert record == alone


@pytest.mark.slow
def test_a_mistake_on_one_host_stops_both(run_both, tmp_path):
    (log, status), (other_log, other_status) = run_both(("in", "nowhere"))
    assert (status, other_status) == (2, 2) and "process 1 cannot run" in log and "not a file" in other_log
    (tmp_path / "other").write_text(jsonl(LINES))
    assert all(status == 2 and "--input differs" in log for log, status in run_both(("in", "other")))
    assert not (tmp_path / "out-0").exists()
