"""Bodies as clients send them, up to the engine's requests."""

import dataclasses
import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msa_jax import SamplingParams
from msa_jax.frontend.codec import Codec
from msa_jax.frontend.requests import Frontend
from msa_jax.serving.openai import objects
from msa_jax.serving.openai.bodies import CHAT_URL, TEXT_URL, read_body
from msa_jax.serving.openai.exchange import Exchange, error_body
from tests.helpers.chats import END_THINK, READ, SCRIPT, THINK, WORDS, m3_tokenizer, tool
from tests.helpers.engines import CONFIG

TOKENIZER = m3_tokenizer(WORDS)
HI = {"messages": [{"role": "user", "content": "Hi"}]}


def frontend_for(tokenizer=TOKENIZER, max_len=1000):
    config = dataclasses.replace(CONFIG, vocab_size=len(tokenizer))
    return Frontend(config, Codec(tokenizer, len(tokenizer)), max_len, f"max_len {max_len}", True, {}, 0, None)


FRONTEND = frontend_for()


def exchange(fields, frontend=FRONTEND):
    url = TEXT_URL if "prompt" in fields else CHAT_URL
    return Exchange(frontend, read_body(url, fields, SamplingParams(seed=0)), "m")


def shown(fields, frontend=FRONTEND):
    return TOKENIZER.decode(exchange(HI | fields, frontend).requests[0].tokens.tolist())


def scripted(fields):
    """The exchange, as if the model had written `SCRIPT`."""
    made = exchange(HI | fields)
    (request,) = made.requests
    for token in TOKENIZER.convert_tokens_to_ids(SCRIPT):
        request.tokens.append(token)
        if request.text:
            request.text.push(token)
    request.finish_reason = "stop"
    return made


def response(fields):
    made = scripted(fields)
    return made.response([FRONTEND.completion(made.requests[0])])


@pytest.mark.parametrize(
    "hint",
    [
        {"reasoning_split": True, "reasoning_effort": "high", "verbosity": "low", "modalities": ["text"]},
        {"prediction": {"type": "content", "content": "Hello"}, "reasoning": {"effort": "low"}, "store": False},
        {"thinking": {"type": "adaptive"}, "echo": False, "best_of": 1, "stop": "", "tools": [], "functions": []},
        {"add_special_tokens": False, "use_beam_search": False, "length_penalty": 1.0, "priority": 3},
    ],
)
def test_a_hint_changes_nothing(hint):
    assert shown(hint) == shown({})
    assert exchange(HI | hint).body.params == exchange(HI).body.params


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"thinking": {"type": "disabled"}}, END_THINK),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, THINK),
        ({"enable_thinking": False}, END_THINK),
        ({"reasoning": {"enabled": True}}, THINK),
        ({"reasoning_effort": "none"}, END_THINK),
        ({"reasoning_effort": "none", "thinking": {"type": "enabled"}}, THINK),
        ({"thinking": {"type": "disabled"}, "chat_template_kwargs": {"thinking_mode": "enabled"}}, THINK),
    ],
)
def test_every_spelling_of_thinking_reaches_the_template(fields, ending):
    assert shown(fields) == shown({}) + ending


def test_another_template_gets_the_hints_that_it_reads(monkeypatch):
    template = "{{ enable_thinking }} {{ reasoning_effort }} {% for m in messages %}{{ m.content }}{% endfor %}"
    monkeypatch.setattr(TOKENIZER, "chat_template", template)
    fields = {"thinking": {"type": "disabled"}, "reasoning_effort": "low", "verbosity": "high"}
    assert shown(fields, frontend_for()) == "False low Hi"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"modalities": ["text", "audio"]}, r'it must be \["text"\], or left out'),
        ({"use_beam_search": True}, "it must be false"),
        ({"thinking": {"type": "sometimes"}}, "one of adaptive, enabled, disabled"),
        ({"thinking": True}, "a JSON object"),
        ({"reasoning_effort": ["high"]}, "a string"),
        ({"echo": True}, "it must be false"),
        ({"stop_token_ids": [1] * 1025}, "1025 entries; the limit is 1024"),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [READ]}}}, "not among"),
    ],
)
def test_what_would_change_the_result_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        exchange(HI | fields)


@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize(("allowed", "called"), [("read", ["read"]), ("write", [])])
def test_only_allowed_tools_are_called(mode, allowed, called):
    listed = [{"type": "function", "function": {"name": allowed}}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}}
    fields = {"tools": [READ, tool("write")], "tool_choice": choice}
    message = response(fields)["choices"][0]["message"]
    assert [call["function"]["name"] for call in message.get("tool_calls", [])] == called
    assert (exchange(HI | fields).requests[0].guide is not None) == (mode == "required")
    assert shown(fields) == shown({"tools": fields["tools"]})


def test_token_ids_are_returned_and_reasoning_withheld_on_request():
    answer = response({"return_token_ids": True, "include_reasoning": False})
    assert TOKENIZER.decode(answer["prompt_token_ids"]) == shown({})
    assert TOKENIZER.convert_ids_to_tokens(answer["choices"][0]["token_ids"]) == SCRIPT
    assert "reasoning" not in answer["choices"][0]["message"] and "reasoning" in response({})["choices"][0]["message"]


def test_no_chunk_holds_both_reasoning_and_answer():
    made = scripted({"stream": True, "return_token_ids": True})
    thought, answer = (chunk["choices"][0] for chunk in made.chunks(0, FRONTEND.piece(made.requests[0])))
    assert (thought["delta"]["reasoning"], thought["delta"]["content"], thought["finish_reason"]) == (
        WORDS[0],
        "",
        None,
    )
    assert (answer["delta"]["content"], answer["finish_reason"]) == ("On it.", "tool_calls")
    assert "reasoning" not in answer["delta"] and len(thought["token_ids"] + answer["token_ids"]) == len(SCRIPT)


def test_only_requests_with_one_salt_share_pages():
    spaces = [exchange(HI | {"cache_salt": salt}).requests[0].namespace for salt in (None, "a", "a", "b")]
    assert spaces[1] == spaces[2] and len(set(spaces)) == 3


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "a" * 1000},
        {"prompt": [[1], [1] * 1000]},
        {"prompt": "a" * 50_000},
        {"prompt": "a" * 10**6},
        {"messages": [{"role": "user", "content": "a" * 999}]},
        {"messages": [{"role": "user", "content": "a" * 10**6}]},
        HI | {"tools": [tool(f"tool_{index}") for index in range(30)]},
    ],
    ids=lambda fields: str(len(str(fields))),
)
def test_every_overflow_has_openais_code_and_words(fields):
    with pytest.raises(ValueError, match="This model's maximum context length is 1000 tokens") as raised:
        exchange(fields)
    assert error_body(raised.value, 400)["error"]["code"] == "context_length_exceeded"


def test_long_text_is_refused_from_its_first_slices_unless_it_fits():
    frontend = frontend_for(max_len=40_000)
    with pytest.raises(ValueError, match=r"it has 65\d\d\d tokens or more"):
        exchange({"prompt": "a" * 10**6}, frontend)
    assert exchange({"prompt": WORDS[0] * 39_999}, frontend).requests[0].prompt_len == 39_999


JSON = st.recursive(
    st.none() | st.integers() | st.text('a"\\,[{é'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('a"\\,[{'), inner),
)


def strings_and_containers(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(strings_and_containers, value.values()))
    return 1 + sum(map(strings_and_containers, value)) if isinstance(value, list) else int(isinstance(value, str))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(JSON)
def test_json_is_counted_without_parsing_and_written_in_pieces(value):
    count = strings_and_containers(value)
    with mock.patch.multiple(objects, MAX_VALUES=count, _ITEMS_AT_ONCE=2):
        objects.check_count("it", json.dumps(value).encode(), 10**6)
        with pytest.raises(ValueError, match=f"it holds {count + 1} strings, lists and objects"):
            objects.check_count("it", json.dumps([value]).encode(), 10**6)
        assert "".join(objects.json_pieces(iter([value, {"a": value}]))) == json.dumps([value, {"a": value}])


def test_values_within_the_calls_arguments_count_too():
    call = {"id": "a", "function": {"name": "a", "arguments": json.dumps({"a": [0] * 100_000})}}
    with pytest.raises(ValueError, match="arguments holds more than 262144 values"):
        exchange({"messages": [{"role": "assistant", "tool_calls": [call] * 3}]})
