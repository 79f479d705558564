"""One real server process, driven by OpenAI's client."""

import asyncio
import collections
import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time

import numpy as np
import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.shared import ErrorObject
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from msa_jax import SamplingParams, save_model
from tests.helpers.chats import ARGUMENTS, NS, READ, SIZES, THINKING, WORDS, m3_tokenizer, scripted_llm, scripted_model
from tests.helpers.engines import prompt
from tests.helpers.schemas import chain

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of plain completions.

KEY, MAX_BODY, MAX_QUEUE = "a key", 100_000, 256
PATIENCE = 300
"""Seconds. Any wait may include a compilation on a busy machine."""
HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"model": "m", "prompt": "a", "max_tokens": 300, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    save_model(scripted_model(), folder)
    m3_tokenizer(WORDS).save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"temperature": 1.5, "top_p": 0.99, "max_new_tokens": 12}')
    options = SIZES | {"dtype": "float32", "index_dtype": "float32", "port": 0, "served_model_name": "m"}
    options |= {"max_body_bytes": MAX_BODY, "max_queue": MAX_QUEUE}
    command = [sys.executable, "-c", "from msa_jax.cli import main; main()", "serve", str(folder)]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    log = folder / "log"
    with log.open("w") as errors:
        process = subprocess.Popen(command, env=os.environ | {"MSA_API_KEY": KEY}, stderr=errors)
    try:
        while not (address := re.search(r"http://127\.0\.0\.1:\d+/v1", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        with openai.OpenAI(base_url=address[0], api_key=KEY, max_retries=0, timeout=PATIENCE) as client:
            client.log = log
            yield client
        process.terminate()
        process.wait(PATIENCE)
        assert "Traceback" not in log.read_text()
    finally:
        process.kill()


def valid(kind, response):
    """The client does not check what it receives."""
    return kind.model_validate(response.to_dict(warnings=False), strict=True)


def connect(client):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=PATIENCE))


def raw(client, method, path, body=None, key=KEY):
    with connect(client) as connection:
        connection.request(method, path, body, {"Authorization": f"Bearer {key}"})
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def wait_for(client, condition):
    deadline = time.monotonic() + PATIENCE
    while not condition(health := raw(client, "GET", "/health", key="")[1]):
        assert time.monotonic() < deadline, f"the server stays at {health}"
        time.sleep(0.05)


def assert_becomes_idle(client):
    wait_for(
        client, lambda health: health == {"status": "ok", "waiting": 0, "running": 0, "free_pages": SIZES["num_pages"]}
    )


def test_the_one_model_is_listed(client):
    (model,) = client.models.list()
    assert valid(Model, model).id == "m" and client.models.retrieve("m").to_dict() == model.to_dict()
    with pytest.raises(openai.NotFoundError, match="no model 'an/other'"):
        client.models.retrieve("an/other")


def test_reasoning_and_calls_whole_and_streamed(client):
    asked = {"model": "m", "messages": HI, "tools": [READ], "n": 2, "logprobs": True, "top_logprobs": 2}
    asked["extra_body"] = {"chat_template_kwargs": THINKING}
    whole = client.chat.completions.create(**asked)
    valid(ChatCompletion, whole)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        for event in stream:
            if event.type == "chunk":
                valid(ChatCompletionChunk, event.chunk)
        joined = stream.get_final_completion()
    for response in (whole, joined):
        assert (len(response.choices), response.usage.completion_tokens) == (2, 14)
        for choice in response.choices:
            message, (call,) = choice.message, choice.message.tool_calls
            assert (message.content, message.reasoning, message.reasoning_content) == ("On it.", *["Let me look."] * 2)
            assert (call.function.name, json.loads(call.function.arguments)) == ("read", ARGUMENTS)
            assert choice.finish_reason == "tool_calls"
        first = response.choices[0].logprobs.content[0]
        assert (first.token, bytes(first.bytes), len(first.top_logprobs)) == (WORDS[0], WORDS[0].encode(), 2)
    assert joined.usage.prompt_tokens_details.cached_tokens > joined.usage.prompt_tokens - 9

    message = whole.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "text"}
    valid(ChatCompletion, client.chat.completions.create(model="m", messages=[*HI, message, result]))


def test_a_schema_that_cannot_be_served_fails_its_own_request(client):
    def ask(schema, **options):
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        options |= {"max_tokens": 40, "extra_body": {"chat_template_kwargs": THINKING}}
        return client.chat.completions.create(model="m", messages=HI, response_format=form, **options)

    with pytest.raises(openai.BadRequestError, match="nested more than 256 deep"):
        ask(chain(1200, lambda following: {"items": following}))
    for stream in (False, True):
        with pytest.raises(openai.APIError, match="the answer does not follow"):
            list(ask({"enum": [1234567890123456789]}, stream=stream))
    assert ask({"enum": [12]}).choices[0].message.content == "12"


def test_a_response_format(client):
    class Answer(BaseModel):
        sure: bool

    options = {"max_completion_tokens": 200, "extra_body": {"chat_template_kwargs": THINKING}}
    (choice,) = client.chat.completions.parse(model="m", messages=HI, response_format=Answer, **options).choices
    assert isinstance(choice.message.parsed, Answer) and choice.message.reasoning == "Let me look."


def test_an_agents_request_with_tools_a_schema_and_two_system_messages(client):
    instructions = [{"role": "system", "content": text} for text in ("Be brief.", "Be kind.")]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "read"}}]}
    (choice,) = client.chat.completions.create(
        model="m",
        messages=[*instructions, *HI],
        tools=[READ],
        tool_choice={"type": "allowed_tools", "allowed_tools": allowed},
        response_format={"type": "json_object"},
        max_tokens=40,
        temperature=0,
        reasoning_effort="high",
        extra_body={"thinking": {"type": "enabled"}, "reasoning_split": True, "return_token_ids": True},
    ).choices
    assert choice.message.reasoning == "Let me look."
    assert f'{NS}<invoke name="read">' in m3_tokenizer(WORDS).decode(choice.token_ids)


def test_defaults_are_the_checkpoints_with_a_fresh_seed(client):
    def sample(**options):
        return client.completions.create(model="m", prompt="a", extra_body={"ignore_eos": True}, **options)

    (expected,) = scripted_llm().generate("a", SamplingParams(12, 1.5, top_p=0.99, seed=3, ignore_eos=True))
    assert valid(Completion, sample(seed=3)).choices[0].text == expected.text
    assert "".join(chunk.choices[0].text for chunk in sample(seed=3, stream=True)) == expected.text
    assert len({sample().choices[0].text for _ in range(3)}) == 3


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompts(client, max_tokens):
    prompts = ["x" * 30 + "<mm:think>Let me look.", "é"]
    ids = m3_tokenizer(WORDS)(prompts)["input_ids"]
    response = client.completions.create(
        model="m", prompt=ids, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    )
    assert response.usage.prompt_tokens == sum(map(len, ids))
    for choice, text, expected in zip(response.choices, prompts, scripted_llm().score(ids), strict=True):
        table = choice.logprobs
        assert choice.text.startswith(text) and len(table.tokens) == len(expected) + 1 + max_tokens
        # As at OpenAI, the first token has nulls, which the client's own types do not allow.
        assert table.token_logprobs.pop(0) is table.top_logprobs.pop(0) is None
        np.testing.assert_allclose(table.token_logprobs[: len(expected)], expected, atol=1e-4)
    first, second = (choice.logprobs for choice in valid(Completion, response).choices)
    greedy = [value == max(top.values()) for value, top in zip(first.token_logprobs, first.top_logprobs, strict=True)]
    assert greedy[29:] == [False, True, *[True] * max_tokens]
    assert first.text_offset[30:32] == [30, 40]
    assert second.tokens[:2] == ["bytes:\\xc3", "bytes:\\xa9"]


@pytest.mark.parametrize("stream", [False, True])
def test_offsets_point_into_a_prompt_that_is_echoed_as_given(client, stream):
    """Its tokens spell less: the first is special, and the accent is joined to its letter."""
    text = "<filename>e\u0301 <mm:think>"
    response = client.completions.create(model="m", prompt=text, echo=True, logprobs=0, max_tokens=2, stream=stream)
    pieces = [part.choices[0] for part in (response if stream else [response])]
    assert "".join(piece.text for piece in pieces) == text + WORDS[0] + "</mm:think>"
    assert [at for piece in pieces for at in piece.logprobs.text_offset] == [0, 10, 10, 11, 13, 23, 35]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("completions", b"{", 400, "not JSON"),
        ("completions", b"\xff", 400, "not UTF-8"),
        ("completions", b"[" * 50_000, 400, "nested too deeply"),
        ("completions", {"prompt": "\ud800"}, 400, "surrogate"),
        ("completions", {"prompt": "a", "temprature": 1}, 400, "did you mean 'temperature'"),
        ("completions", {"prompt": [[1], [9999]]}, 400, "prompt 1: token 0 is 9999"),
        ("completions", {"prompt": "a" * 320}, 400, "the limit is 319"),
        ("completions", {"prompt": "a", "max_tokens": 0}, 400, "max_tokens is 0"),
        ("completions", {"prompt": "a", "logit_bias": {"9999": 1}}, 400, "logit_bias holds 9999"),
        ("completions", {"prompt": ["a"] * 200, "n": 2}, 400, "--max-queue"),
        ("completions", {"prompt": "a" * 300, "n": 256, "echo": True, "logprobs": 20}, 400, "--request-memory"),
        ("completions", {"prompt": "a" * MAX_BODY}, 413, "--max-body-bytes"),
        ("completions", [b" " * 1000] * 101, 413, "--max-body-bytes"),
        ("chat/completions", {"prompt": "a"}, 400, "'prompt' is not a known key"),
        ("chat/completions", {"messages": HI, "structured_outputs": {"regex": "("}}, 400, "unclosed group"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}, 400, "is a video"),
        ("chat/completions", {"messages": HI, "add_generation_prompt": "false"}, 400, "True or False"),
        ("embeddings", {}, 404, "Not Found"),
    ],
    ids=lambda value: ascii(value)[:25],
)
def test_refusals_have_openais_shape(client, path, body, status, message):
    found, answer = raw(client, "POST", f"/v1/{path}", json.dumps(body) if isinstance(body, dict) else body)
    assert found == status
    assert message in ErrorObject.model_validate(answer["error"]).message


def test_the_key_is_needed(client):
    stranger = client.with_options(api_key="another")
    for call in (stranger.models.list, lambda: stranger.completions.create(model="m", prompt="a")):
        with pytest.raises(openai.AuthenticationError):
            call()


@pytest.mark.parametrize("header", [{"authorization": f"bearer  {KEY}"}, {"api-key": KEY}, {"X-Api-Key": KEY}])
def test_the_key_may_be_sent_in_other_ways(client, header):
    with connect(client) as connection:
        connection.request("GET", "/v1/models", headers=header)
        assert connection.getresponse().status == 200


def test_an_overflow_has_its_code(client):
    with pytest.raises(openai.BadRequestError, match="model's maximum context length is 320") as raised:
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": "a" * 400}])
    assert raised.value.code == "context_length_exceeded"


def test_each_request_is_logged_once_without_its_text_and_counted(client):
    def metrics():
        with connect(client) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        return collections.Counter({(s.name, *s.labels.values()): s.value for f in families for s in f.samples})

    assert_becomes_idle(client)
    before, asked = metrics(), {"model": "m", "prompt": "a secret", "extra_body": {"ignore_eos": True}}
    answered = client.completions.with_raw_response.create(**asked, max_tokens=3)
    with pytest.raises(openai.BadRequestError, match="secret") as refused:
        client.completions.create(**asked, max_tokens="secret")
    wait_for(client, lambda _: refused.value.request_id in client.log.read_text())
    lines = client.log.read_text().splitlines()
    (good,), (bad,) = ([line for line in lines if each.request_id in line] for each in (answered, refused.value))
    assert "path=/v1/completions status=200" in good and "prompt_tokens=8 cached_tokens=0 completion_tokens=3" in good
    assert "status=400" in bad and not any("secret" in line or KEY in line for line in lines)
    after = metrics()
    gained = after - before
    assert [gained["msa_requests_total", status] for status in ("200", "400")] == [1, 1]
    assert [gained[f"msa_{kind}_tokens_total",] for kind in ("prompt", "generated")] == [8, 3]
    assert gained["msa_time_to_first_token_seconds_count",] == gained["msa_request_duration_seconds_count",] == 1
    assert after["msa_cache_free_pages",] == after["msa_cache_pages",] == SIZES["num_pages"]


@pytest.mark.slow
def test_an_idle_connection_is_open_for_longer_than_the_client_would_use_it(client):
    with connect(client) as connection:
        for pause in (0, openai.DEFAULT_CONNECTION_LIMITS.keepalive_expiry + 2):
            time.sleep(pause)
            connection.request("GET", "/health")
            assert json.load(connection.getresponse())["status"] == "ok"


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_refuses_until_its_client_leaves(client, stream):
    body = {"prompt": "a", "max_tokens": 300, "ignore_eos": True, "n": MAX_QUEUE, "stream": stream}
    with connect(client) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Authorization": f"Bearer {KEY}"})
        wait_for(client, lambda health: health["running"])
        with pytest.raises(openai.RateLimitError):
            client.completions.create(**ENDLESS, n=200)
    # Had they run on, the number waiting would fall by a few at a time.
    seen = []
    wait_for(client, lambda health: seen.append(health["waiting"]) or not health["waiting"])
    assert not [count for count in seen if 0 < count < MAX_QUEUE // 2]
    assert_becomes_idle(client)


def test_200_clients_at_once_get_their_solo_results(client):
    def settings(index):
        return {
            "max_tokens": 2 + index % 9,
            "temperature": index % 5 / 4,
            "seed": index,
            "frequency_penalty": index % 2,
        }

    prompts = [prompt(24, index % 3) + prompt(1 + index % 70, index) for index in range(200)]

    async def one(client, index):
        asked = {"model": "m", "prompt": prompts[index], "top_p": 1, **settings(index)}
        if index % 9 == 0:
            with pytest.raises(openai.BadRequestError):
                await client.completions.create(**asked, presence_penalty=9)
        elif index % 9 == 3:
            async with await client.completions.create(**ENDLESS, stream=True) as stream:
                await anext(stream)
        elif index % 9 == 6:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(client.completions.create(**ENDLESS), index / 100)
        elif index % 2:
            return "".join(
                [chunk.choices[0].text async for chunk in await client.completions.create(**asked, stream=True)]
            )
        else:
            return valid(Completion, await client.completions.create(**asked)).choices[0].text

    async def everyone():
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key=KEY, max_retries=0, timeout=PATIENCE) as shared:
            return await asyncio.gather(*(one(shared, index) for index in range(200)))

    texts, llm = asyncio.run(everyone()), scripted_llm(prefix_caching=False)
    for index in (index for index in range(200) if index % 3):
        assert texts[index] == llm.generate(prompts[index], SamplingParams(**settings(index)))[0].text
    assert_becomes_idle(client)


def test_a_port_in_use_is_refused_before_the_model_loads(msa):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = msa("serve", "no-such-model", "--port", taken.getsockname()[1])
    assert status == 2 and "cannot listen" in errors
