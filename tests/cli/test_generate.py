import json
import os
import re
import signal
import subprocess
import sys

import pytest

from msa_jax import LLM, SamplingParams
from msa_jax.research import recall_prompt

MSA = [sys.executable, "-c", "from msa_jax.cli import main; main()"]
KILLED_AFTER_3_RECORDS = """
import signal
from msa_jax.cli import main
from msa_jax.serving.jobs.results import Results

def write(self, record, write=Results.write):
    write(self, record)
    if self.num_done == 3:
        signal.raise_signal(signal.SIGKILL)

Results.write = write
main()
"""
SMALL = ["--max-len", "128", "--max-batch", "1", "--chunk-size", "32", "--max-tokens", "12"]


def test_help_imports_no_jax():
    code = "import sys, msa_jax.cli; assert not {'jax', 'transformers'} & set(sys.modules); msa_jax.cli.main()"
    result = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in ("generate", "parity", "convert"))


def test_text_goes_to_standard_output_and_the_rest_to_standard_error(msa):
    (expected,) = LLM(max_len=128, max_batch=1, chunk_size=32).generate("[/b]", SamplingParams(max_tokens=12))
    status, out, err = msa("generate", "-p", "[/b]", *SMALL)
    assert (status, out) == (0, expected.text + "\n")
    assert f"{len(expected.token_ids)} tokens in" in err
    assert json.loads(msa("generate", "-p", "[/b]", "--json", *SMALL)[1])["token_ids"] == expected.token_ids


def test_a_json_record_is_ascii(msa, monkeypatch):
    monkeypatch.setattr("msa_jax.serving.jobs.lines.as_record", lambda samples: {"text": "é"})
    assert msa("generate", "-p", "[/b]", "--json", *SMALL)[1] == '{"id": 1, "text": "\\u00e9"}\n'


@pytest.mark.slow  # .ci/run checks the same answer, from the wheel.
def test_with_no_arguments_it_hides_a_fact_and_asks_for_it():
    optimising = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}  # this one runs for longer than it compiles
    out = subprocess.run([*MSA, "generate"], env=optimising, capture_output=True, text=True, check=True).stdout
    shown = dict(re.findall(r"^([\w ]+): +(.*)$", out, re.MULTILINE))
    prompt, code = recall_prompt(8192, 0)
    fact, start = re.fullmatch(r'"(.*)" at token ([\d,]+) of 8,192', shown["Hidden"]).groups()
    assert code in fact and prompt.startswith(fact, int(start.replace(",", "")))
    assert prompt.endswith(shown["Question"].strip('"'))
    assert shown["Answer"] == f"{code!r}, which is right"
    assert shown["Blocks read"].startswith("25%: 16 of 6")
    assert shown["Back end"] in ("reference", "mosaic", "mosaic, triton", "reference, triton")
    assert "tokens/s" in shown["Speed"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tempo", "1"], "No such option"),
        (["--top-p", "high"], "--top-p"),
        (["--top-p", "2"], "top_p is 2.0"),
        (["Tell me a story"], "--prompt"),
        (["./nowhere", "-p", "Hi"], "nowhere"),
        (["--input", "a.jsonl"], "go together"),
        (["--input", "nowhere.jsonl", "--output", "b.jsonl"], "nowhere.jsonl is not a file"),
        (["--input", __file__, "--output", __file__], "is the input file"),
        (["--shard", "0/2"], "need --input"),
        (["--input", "a", "--output", "b", "--shard", "2/2"], "I from 0 to N - 1"),
        (["--input", "a", "--output", "b", "--process", "0/2"], "needs --coordinator"),
        (["--draft-tokens", "2"], "needs --draft"),
        (["--draft", "mtp", "--draft-revision", "v1"], "an EAGLE3 draft's Hub id"),
        (["--draft", os.path.dirname(__file__), "--draft-revision", "v1"], "revision is 'v1'"),
        (["--draft", "ngram", "--draft-tokens", "99"], "num_tokens is 99"),
        (["--max-len", "0"], "max_len is 0"),
        (["--json"], "need --prompt"),
        (["--max-len", "128"], "needs over 8192"),
    ],
)
def test_a_mistake_gets_one_line(msa, arguments, message):
    status, out, err = msa("generate", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_killed_job_resumes_and_a_bad_line_sets_the_status(msa, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(f'{{"prompt": "Line {i}"}}\n' for i in range(20)) + "oops\n")
    command = ["generate", "--input", source, *SMALL, "--max-tokens", "4", "--output"]
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER_3_RECORDS, *command, output])
    assert killed.returncode == -signal.SIGKILL
    status, _, err = msa(*command, output)
    assert status == 1
    assert all(part in err for part in ("Resuming: 3 of 21", "tokens/s", "1 of 21 lines failed"))
    msa(*command, tmp_path / "undisturbed.jsonl")
    assert sorted(output.read_text().split("\n")) == sorted((tmp_path / "undisturbed.jsonl").read_text().split("\n"))
