"""Chats, OpenAI's lines and Parquet."""

import datetime
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet
import pytest
from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion
from openai.types.shared import ErrorObject

import msa_jax
from msa_jax import SamplingParams
from msa_jax.serving.jobs import earlier, files
from tests.helpers.chats import ARGUMENTS, READ, SCRIPT, THINK, THINKING, scripted_llm, tool
from tests.helpers.engines import prompt
from tests.helpers.job_lines import DEFAULTS, jsonl

HI = [{"role": "user", "content": "Hi"}]
CHAT = {"messages": HI, "tools": [READ], "chat_template_kwargs": THINKING, "max_tokens": 20}


def test_a_chat_line_takes_options_and_its_reply_is_split(job):
    llm = scripted_llm()
    called, scored = job(jsonl([CHAT, {"token_ids": prompt(9), "prompt_logprobs": 0}]), llm)
    assert (called["text"], called["reasoning"]) == ("On it.", "Let me look.")
    assert called["tool_calls"] == [{"name": "read", "arguments": ARGUMENTS}]
    assert scored["prompt_logprobs"] == pytest.approx(llm.score(prompt(9))[0], abs=1e-4)
    assert len(scored["prompt_is_greedy"]) == 8 and "tool_calls" not in scored


def test_text_is_the_answer_but_a_job_of_an_earlier_format_goes_on_as_it_began(job):
    llm = scripted_llm()
    line = {"messages": HI, "max_tokens": 1, "allowed_token_ids": [llm.tokenizer.convert_tokens_to_ids(THINK)]}
    lines = jsonl([{"prompt": "a"}, line, line | {"tool_choice": "auto"}])
    first, *chats = job(lines, llm)
    assert [(record["text"], record["answer"], record["tool_calls"]) for record in chats] == [("", "", [])] * 2

    digests = earlier.digests(llm, earlier.defaults(DEFAULTS, is_openai=False), None, first["job"])
    stamp = "-".join(["v1", first["job"].split("-")[1], digests["model"][:10], digests["settings"][:10]])
    job.output.write_text(jsonl([first | {"job": stamp}]))
    _, whole, split = job(lines, llm)
    assert (whole["text"], whole["answer"], split["text"], whole["job"]) == (THINK, "", "", stamp)


def parquet(table):
    pyarrow.parquet.write_table(table, file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


def test_parquet_gives_what_the_same_lines_give(job):
    """The two tools have other fields, which Parquet fills in with nulls."""
    lines = [
        CHAT | {"id": 7},
        {"messages": HI, "tools": [tool("f", x={"type": "string"})], "structured_outputs": {"choice": ["é", "b"]}},
        {"token_ids": prompt(9), "logit_bias": {"5": 100}, "metadata": "2020-01-02"},
        {"prompt": "Grüße"},
    ]
    columns = {name: [line.get(name) for line in lines] for line in lines for name in line}
    columns |= {
        "id": [7.0, None, None, None],
        "prompt": [None, None, None, "Grüße".encode()],
        "structured_outputs": [None, '{"choice": ["é", "b"]}', None, None],
        "logit_bias": pa.array([None, None, [(5, 100.0)], None], pa.map_(pa.int64(), pa.float64())),
        "metadata": [None, None, datetime.date(2020, 1, 2), None],
        "__index_level_0__": [3, 1, 2, 0],
    }
    expected = job(jsonl(lines), scripted_llm())
    job.output.unlink()
    records = job(parquet(pa.table(columns)), scripted_llm())
    assert [record | {"job": ""} for record in records] == [record | {"job": ""} for record in expected]
    assert not any("error" in record for record in records)


@pytest.mark.parametrize(
    ("column", "values", "place"),
    [
        ("structured_outputs", [{"json": {"const": None}}], "row 1: structured_outputs.json.const"),
        ("structured_outputs", [{"json": {"anyOf": [{"const": x}]}} for x in ("a", None)], "row 2: .*anyOf.const"),
        ("structured_outputs", [{"json": {"enum": [{"a": None}]}}], "json.enum.a"),
        ("tools", [[tool("f", x={"default": None})]], "properties.x.default"),
        ("tools", [[tool("f", properties={"default": None})]], "properties.properties.default"),
        ("body", [{"response_format": {"json_schema": {"schema": {"const": None}}}}], "schema.const"),
    ],
)
def test_a_null_that_parquet_cannot_tell_from_a_gap_is_refused(msa, job, column, values, place):
    job.input.write_bytes(parquet(pa.table({column: values})))
    for command in ("generate", "score"):
        status, _, errors = msa(command, "--input", job.input, "--output", job.output)
        assert status == 2 and re.search(f"{place} is null or absent.*{column} as JSON text", errors)
    job.input.write_bytes(parquet(pa.table({column: list(map(json.dumps, values))})))
    files.check_nulls(job.input)
    assert [json.loads(line)[column] for _, line in files.read_lines(job.input)] == values


def test_a_null_with_one_meaning_passes(job):
    schemas = [{"properties": x} for x in ({"const": {"enum": ["a", None], "default": None}}, {"b": {"type": "null"}})]
    job.input.write_bytes(parquet(pa.table({"structured_outputs": [{"json": schema} for schema in schemas]})))
    files.check_nulls(job.input)
    first, second = (json.loads(line)["structured_outputs"]["json"] for _, line in files.read_lines(job.input))
    assert (first, second) == ({"properties": {"const": {"enum": ["a", None]}}}, schemas[1])


def test_shards_cover_the_input_once_and_the_summary_counts_tokens(msa, job, monkeypatch):
    monkeypatch.setattr(msa_jax, "LLM", lambda *_, **__: scripted_llm())
    lines = [{"token_ids": [*prompt(16), index], "ignore_eos": True, "n": 2} for index in range(7)]
    expected = job("\n" + jsonl(lines), scripted_llm())
    found = []
    for index in range(3):
        output = job.output.with_name(f"part-{index}")
        status, _, log = msa(
            "generate", "--input", job.input, "--output", output, "--shard", f"{index}/3", "--max-tokens", 3
        )
        assert status == 0
        found.append(sorted(map(json.loads, output.read_text().splitlines()), key=lambda record: record["line"]))
    assert [[record["line"] for record in part] for part in found] == [[2, 3], [4, 5], [6, 7, 8]]
    assert [r["samples"] for part in found for r in part] == [record["samples"] for record in expected]
    assert all(part in log for part in ("prompt 51 (", "cached 32 (", "generated 18 ("))


def test_a_shard_with_no_lines_leaves_an_empty_output(msa, job, monkeypatch):
    monkeypatch.setattr(msa_jax, "LLM", lambda *_, **__: scripted_llm())
    job.input.write_text(jsonl([{"prompt": "a"}]))
    assert msa("generate", "--input", job.input, "--output", job.output, "--shard", "0/2")[0] == 0
    assert job.output.read_bytes() == b""


def openai_line(custom_id, url="/v1/chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "any", **body}}


def test_each_run_of_an_openai_batch_has_its_own_samples_and_resumes_to_them(job):
    def texts():
        lines = jsonl([openai_line("a", "/v1/completions", prompt=["a", "a"])] * 2)
        records = job(lines, scripted_llm(), SamplingParams(8, 2.0, ignore_eos=True), openai_model="m")
        return [choice["text"] for record in records for choice in record["response"]["body"]["choices"]]

    first = texts()
    job.output.write_text(job.output.read_text().splitlines(keepends=True)[1])
    assert texts() == first
    job.output.unlink()
    assert len({*first, *texts()}) == 8


def test_openais_lines_get_openais_records_and_resume(msa, job, monkeypatch):
    monkeypatch.setattr(msa_jax, "LLM", lambda *_, **__: scripted_llm())
    text = {"url": "/v1/completions", "prompt": "a", "ignore_eos": True}
    good = [
        openai_line("call", **CHAT, logprobs=True, prompt_cache_retention="24h", verbosity="low"),
        openai_line("seeded", **text, seed=3),
        *(openai_line(name, **text) for name in ("fresh", "fresh too")),
        openai_line("two", **text | {"prompt": [SCRIPT[0], "b"]}, echo=True, max_tokens=1),
    ]
    bad = {
        "cannot stream": openai_line("a", messages=HI, stream=True),
        "url is '/v1/embeddings'": openai_line("b", "/v1/embeddings"),
        "method is 'GET'": openai_line("c", messages=HI) | {"method": "GET"},
        "the limit is 1024": openai_line("d", **text | {"prompt": ["a", "b"]}, n=1000),
        "unclosed group": openai_line("e", messages=HI, structured_outputs={"regex": "("}),
        "maximum context length": openai_line("f", messages=[{"role": "user", "content": "a" * 400}]),
        "custom_id is missing": {"prompt": "a"},
    }
    job.input.write_text("{broken\n" + jsonl([*good, *bad.values()]))

    def run():
        assert msa("generate", "m3", "--input", job.input, "--output", job.output, "--temperature", 1.5)[0] == 1
        return sorted(map(json.loads, job.output.read_text().splitlines()), key=lambda record: record["line"])

    run()
    job.output.write_bytes(job.output.read_bytes()[:-900])
    broken, *records = run()
    assert [record["custom_id"] for record in records] == [line.get("custom_id") for line in [*good, *bad.values()]]
    assert all((record["response"]["status_code"], record["error"]) == (200, None) for record in records[:5])
    chat = ChatCompletion.model_validate(records[0]["response"]["body"], strict=True)
    assert (chat.model, chat.choices[0].finish_reason) == ("m3", "tool_calls")
    assert json.loads(chat.choices[0].message.tool_calls[0].function.arguments) == ARGUMENTS
    seeded, fresh, other, two = (Completion.model_validate(r["response"]["body"], strict=True) for r in records[1:5])
    (expected,) = scripted_llm().generate("a", SamplingParams(16, 1.5, seed=3, ignore_eos=True))
    assert seeded.choices[0].text == expected.text and fresh.choices[0].text != other.choices[0].text
    assert (len(two.choices), two.choices[0].text) == (2, SCRIPT[0] + SCRIPT[1])
    for record, message in zip([broken, *records[5:]], ["not JSON", *bad], strict=True):
        assert record["response"]["status_code"] == 400
        assert message in BatchError.model_validate(record["error"]).message
        assert message in ErrorObject.model_validate(record["response"]["body"]["error"]).message
        assert (record["error"]["code"] == "context_length_exceeded") == ("context" in message)
