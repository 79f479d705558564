from tests.helpers.job_lines import jsonl
from tests.helpers.schemas import chain


def test_a_schema_that_cannot_be_served_fails_its_own_line(job):
    schemas = [chain(1200, lambda following: {"allOf": [following]}), {"enum": [1234567890123456789]}, {"enum": [12]}]
    lines = [{"prompt": "a", "max_tokens": 30, "structured_outputs": {"json": schema}} for schema in schemas]
    deep, rounded, sound = job(jsonl([line | {"ignore_eos": False} for line in lines]))
    assert "nested more than 256 deep" in deep["error"]
    assert "the answer does not follow" in rounded["error"]
    assert sound["text"] == "12"
