import contextlib
import json

import pytest

from msa_jax.serving.jobs.inputs import survey
from msa_jax.serving.jobs.results import Results
from msa_jax.serving.jobs.run import run_job
from tests.helpers.engines import small_llm
from tests.helpers.job_lines import CLEAN, DEFAULTS


@pytest.fixture
def job(tmp_path):
    def run(content=CLEAN, llm=None, defaults=DEFAULTS, on_step=lambda tokens: None, **options):
        run.input.write_bytes(content.encode() if isinstance(content, str) else content)
        _, digest = survey(run.input)
        with contextlib.closing(Results(run.output, digest)) as results:
            run.tokens = run_job(llm or small_llm(), run.input, digest, results, defaults, on_step, **options)
        records = [json.loads(line) for line in run.output.read_text().splitlines()]
        assert (results.num_done, results.num_failed) == (len(records), sum(bool(r.get("error")) for r in records))
        return sorted(records, key=lambda record: record["line"])

    run.input, run.output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    return run
