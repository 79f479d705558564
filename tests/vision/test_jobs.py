"""Images in batch files, on one device and on a mesh."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from msa_jax import SamplingParams
from msa_jax.serving.jobs.inputs import survey
from msa_jax.serving.jobs.results import Results
from msa_jax.serving.jobs.run import run_job
from tests.helpers.images import TALL, WIDE, by_url, data_url, encoded, photo, with_images

GREEDY = SamplingParams(max_tokens=1, logprobs=0)


def write_job(folder, line_of):
    """The first image lies beside the input, which is not in the working directory. The third is not there."""
    WIDE.save(folder / "wide.png")
    lines = [line_of(by_url(source)) for source in ("wide.png", data_url(encoded(TALL)), "missing.png")]
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return folder / "in.jsonl", folder / "out.jsonl"


def records(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda record: record["line"])


@pytest.fixture(scope="module")
def expected(llm):
    replies = llm.chat([[with_images(WIDE)], [with_images(TALL)]], GREEDY)
    return [pytest.approx(reply.logprobs[0], abs=1e-4) for reply in replies]


def test_openais_lines_take_paths_and_large_data_urls(llm, expected, tmp_path):
    def line_of(messages):
        return {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": messages, "logprobs": True}}

    source, output = write_job(tmp_path, line_of)
    with source.open("a") as file:
        file.write("\n" + json.dumps(line_of(by_url(data_url(encoded(photo(50, 50)) + bytes(2**22))))))
    _, digest = survey(source)
    with contextlib.closing(Results(output, digest)) as results:
        run_job(llm, source, digest, results, GREEDY, lambda tokens: None, openai_model="m")
    *good, missing, large = records(output)
    assert [r["response"]["body"]["choices"][0]["logprobs"]["content"][0]["logprob"] for r in good] == expected
    assert "missing.png' is not a file" in missing["error"]["message"] and large["error"] is None


def test_an_image_file_is_part_of_the_input(llm, tmp_path, monkeypatch):
    source, output = write_job(tmp_path, lambda messages: {"messages": messages})

    def run():
        _, digest = survey(source)
        with contextlib.closing(Results(output, digest)) as results:
            run_job(llm, source, digest, results, GREEDY, lambda tokens: None)

    run()
    output.write_text(begun := json.dumps(records(output)[1]) + "\n")
    TALL.save(tmp_path / "wide.png")
    with pytest.raises(ValueError, match="holds results from other image files"):
        run()
    WIDE.save(tmp_path / "wide.png")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"'wide\.png' changed while the job ran"):
        patch.setattr(llm.frontend, "reseed", lambda entropy: TALL.save(tmp_path / "wide.png"))
        run()
    assert output.read_text() == begun
    WIDE.save(tmp_path / "wide.png")
    run()
    assert len(records(output)) == 3


def test_the_command_on_a_mesh_gives_the_answers_of_one_device(checkpoint, expected, tmp_path):
    """Each `data` rank gets one of the prompts, and a chunk ends inside each image."""
    source, output = write_job(tmp_path, lambda messages: {"messages": messages, "max_tokens": 1, "logprobs": 0})
    command = [sys.executable, "-c", "from msa_jax.cli import main; main()", "generate", checkpoint, "--vision"]
    command += ["--input", source, "--output", output, "--dtype=float32", "--index-dtype=float32", "--mesh=2x2"]
    command += ["--max-len=256", "--max-batch=1", "--chunk-size=40"]
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(command, env=os.environ | devices, capture_output=True, text=True, timeout=600)
    assert done.returncode == 1, done.stderr
    *good, missing = records(output)
    assert [record["logprobs"][0] for record in good] == expected
    assert "missing.png' is not a file" in missing["error"]
