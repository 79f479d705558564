"""A batch job on real meshes: a process for each rank, all on one GPU, with NCCL between them over loopback.

A collective takes milliseconds that way, so this shows only correctness. XLA's own kernels for sums need several GPUs.
"""

import contextlib
import json
import math
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.helpers.checkpoints import write_m3
from tests.helpers.engines import prompt
from tests.helpers.job_lines import jsonl
from tests.helpers.mxfp8 import round_to_mxfp8

pytestmark = pytest.mark.gpu

MODEL = {"sparse": (0, 1), "moe": (0, 1), "vocab_size": 512, "hidden_size": 512, "num_local_experts": 16}
MODEL |= {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "index_dim": 128}
MODEL |= dict.fromkeys(("dense_intermediate_size", "intermediate_size", "shared_intermediate_size"), 512)
LINES = [{"token_ids": prompt(2200 + 150 * i, i), "max_tokens": 4 if i < 2 else 24} for i in range(14)]
OPTIONS = "--backend mosaic --max-batch 6 --chunk-size 2048 --max-len 8192 --num-pages 256 --logprobs 0"
ONE_CARD = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "JAX_CUDA_VISIBLE_DEVICES": "0",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NVLS_ENABLE": "0",
    **dict.fromkeys(("NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"), "1"),
}
SECONDS = 500


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    model = round_to_mxfp8(write_m3(folder / "plain", dtype="bfloat16", shard_size="20MB", **MODEL), folder / "mxfp8")
    (folder / "in").write_text(jsonl(LINES))
    command = [sys.executable, "-m", "tests.helpers.msa_in_two_programs", "generate", model, *OPTIONS.split()]
    return [*command, "--input", folder / "in"]


@pytest.fixture(scope="module")
def alone(job, tmp_path_factory):
    return on_one_device(job, tmp_path_factory.mktemp("alone") / "out")


def on_one_device(job, output):
    subprocess.run([*job, "--output", output], env=os.environ | ONE_CARD, check=True, timeout=SECONDS)
    return records(output)


def records(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda record: record["line"])


@contextlib.contextmanager
def ranks_of(job, mesh, address, output):
    """NCCL refuses two ranks on one card unless each claims a host of its own. Leaving the block kills them."""
    command = [*job, "--output", output, "--mesh", mesh, "--coordinator", address]
    shared = os.environ | ONE_CARD | {"JAX_COORDINATOR_BIND_ADDRESS": address}
    count = math.prod(map(int, mesh.split("x")))
    ranks = [
        subprocess.Popen([*command, "--process", f"{rank}/{count}"], env=shared | {"NCCL_HOSTID": f"rank{rank}"})
        for rank in range(count)
    ]
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def assert_within_rounding(ours, expected):
    """A near tie may choose another token, and then two answers part. Until then their log-probabilities agree."""
    errors = []
    for record, wanted in zip(ours, expected, strict=True):
        agree = np.logical_and.accumulate(np.equal(record["token_ids"], wanted["token_ids"]))
        errors += np.abs(np.subtract(record["logprobs"], wanted["logprobs"]))[agree].tolist()
    total = sum(line["max_tokens"] for line in LINES)
    print(f"{len(errors)} of {total} tokens agree. Errors: median, 90% {np.percentile(errors, [50, 90])}")
    assert len(errors) > total / 3
    assert np.median(errors) < 0.02 and np.percentile(errors, 90) < 0.1


@pytest.mark.parametrize("mesh", ["1x8", "8x1"])
def test_a_job_gives_one_devices_answers(job, alone, mesh, address, tmp_path):
    with ranks_of(job, mesh, address, tmp_path / "out") as ranks:
        assert [rank.wait(SECONDS) for rank in ranks] == [0] * 8
    assert_within_rounding(records(tmp_path / "out"), alone)


def test_so_it_does_when_the_rows_travel_in_fp8(job, address, tmp_path):
    job = [*job, "--activation-dtype", "float8_e4m3fn"]
    with ranks_of(job, "2x1", address, tmp_path / "out") as ranks:
        expected = on_one_device(job, tmp_path / "alone")
        assert [rank.wait(SECONDS) for rank in ranks] == [0] * 2
    assert_within_rounding(records(tmp_path / "out"), expected)


def test_a_job_resumes_after_a_kill(job, alone, address, tmp_path):
    output, deadline = tmp_path / "out", time.monotonic() + SECONDS
    with ranks_of(job, "2x4", address, output) as ranks:
        while not (output.exists() and "\n" in output.read_text()):
            assert time.monotonic() < deadline and all(rank.poll() is None for rank in ranks)
            time.sleep(0.02)
    assert output.read_text().count("\n") < len(LINES)
    with ranks_of(job, "2x4", address, output) as ranks:
        assert [rank.wait(SECONDS) for rank in ranks] == [0] * 8
    assert_within_rounding(records(output), alone)
