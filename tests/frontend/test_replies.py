"""A request's guide and its text together, with the test in the place of the model and the engine."""

import copy
import dataclasses
import functools
import json
import os
import pathlib
import random
import re
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from msa_jax import SamplingParams
from msa_jax.frontend.chat.calls import ToolCall
from msa_jax.frontend.chat.template import Chat
from msa_jax.frontend.codec import Codec
from msa_jax.frontend.requests import Frontend
from tests.helpers.chats import CLOSE, END_THINK, NS, THINK, THINKING, m3_tokenizer, tool
from tests.helpers.engines import CONFIG
from tests.helpers.replies import block
from tests.helpers.schemas import RandomSchemas, chain

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [tool("f", a={"type": "integer"}), tool("g")]
CALL = block("^<a>1^</a>").replace("^", NS)
RECORD = {"json": {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}}
THINKS = """{% for m in messages %}{{ m.role }}: {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>
{% endif %}{{ m.content }}[e~[{% endfor %}{{ tools or "" }}{% if add_generation_prompt %}ai: <think>
{% endif %}"""
"""Like some of Qwen's, it opens the reasoning itself."""


@functools.cache
def frontend(template=None):
    tokenizer = copy.deepcopy(m3_tokenizer())
    if template:
        tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
        tokenizer.chat_template = template
    config = dataclasses.replace(CONFIG, vocab_size=288, eos_token_ids=())
    return Frontend(config, Codec(tokenizer, 288), 5000, "max_len", True, {}, 0, None)


def allowed(request):
    mask = request.guide and request.guide.mask()
    return range(288) if mask is None else np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def run(front, request, choose, stream=False):
    """Appends tokens as the scheduler does. `choose` picks one of those allowed, or None to end with "length"."""
    pieces = []
    while not request.finish_reason:
        if (token := choose(allowed(request))) is None:
            request.finish_reason = "length"
        else:
            request.tokens.append(token)
            try:
                if (request.text and request.text.push(token)) or token in request.stop_ids:
                    request.finish_reason = "stop"
                elif request.guide:
                    request.guide.push(token)
            except ValueError as error:
                request.finish_reason, request.error = "error", str(error)
        pieces += [front.piece(request)] if stream else []
    return pieces or [front.completion(request)]


def reply_to(prompt, written, template=None, **params):
    """Whole and streamed, which must agree. Each token of `written`, which is text or ids, must be allowed."""
    front, replies = frontend(template), []
    for stream in (False, True):
        tokens = iter(front.codec.tokenizer.encode(written) if isinstance(written, str) else written)

        def choose(choices, tokens=tokens):
            token = next(tokens, None)
            assert token is None or token in choices, f"the grammar forbids {front.codec.tokenizer.decode(token)!r}"
            return token

        (request,) = front.requests(prompt, SamplingParams(None, **params), stream)
        pieces = run(front, request, choose, stream)
        text, reasoning = ("".join(getattr(piece, name) or "" for piece in pieces) for name in ("text", "reasoning"))
        calls = [call for piece in pieces for call in piece.tool_calls]
        replies.append((text, reasoning, calls, pieces[-1].error or pieces[-1].finish_reason))
    assert replies[0] == replies[1]
    return replies[0]


def test_a_stop_string_counts_in_the_answer_alone():
    written = f"{THINK}Problem: x{END_THINK}Four. Problem: y"
    assert reply_to(Chat(HI), written, stop=["Problem:"]) == ("Four. ", "Problem: x", [], "stop")
    assert reply_to(HI, written, stop=["Problem:"]) == (written.removesuffix("Problem: y"), "", [], "stop")
    expected = ("So", "", [ToolCall("f", {"a": 1})], "stop")
    assert reply_to(Chat(HI, TOOLS), f"So{CALL}\nmore", stop=["\n"]) == expected


def test_a_stop_token_counts_in_the_answer_alone_unless_it_is_a_marker():
    written = f"{THINK}a.b{END_THINK}c.d"
    assert reply_to(Chat(HI), written, stop_token_ids=m3_tokenizer().encode(".")) == ("c.", "a.b", [], "stop")
    for stops in ({"stop_token_ids": m3_tokenizer().encode(END_THINK)}, {"stop": END_THINK}):
        assert reply_to(Chat(HI), written, **stops) == ("", "a.b", [], "stop")


@pytest.mark.parametrize(("template", "closing"), [(None, END_THINK), (THINKS, "</think>")], ids=["M3", "other"])
def test_a_thought_that_was_cut_off_goes_on(template, closing):
    chat = Chat([*HI, {"role": "assistant", "content": "", "reasoning": "So x"}], continue_final_message=True)
    assert reply_to(chat, f" is 4{closing}4{CLOSE}", template) == ("4", " is 4", [], "stop")


def test_stops_and_grammars_wait_for_the_end_of_reasoning_that_another_template_opened():
    written = f"No idea</think>yes{CLOSE}"
    assert reply_to(Chat(HI), written, THINKS, structured_outputs={"choice": ["yes"]}) == ("yes", "No idea", [], "stop")
    assert reply_to(Chat(HI), "a\nb</think>\n\nc\nd", THINKS, stop="\n") == ("c", "a\nb", [], "stop")


@pytest.mark.parametrize("variables", [None, THINKING])
def test_a_schema_leaves_room_for_a_call(variables):
    def reply(written, **options):
        written = ("" if variables else THINK) + f"Hm{END_THINK}{written}"
        return reply_to(Chat(HI, TOOLS, variables, **options), written, structured_outputs=RECORD)

    called = ("", "Hm", [ToolCall("f", {"a": 1})], "stop")
    assert reply(CALL + CLOSE) == reply(CALL + CLOSE, tool_choice="required") == called
    assert reply('{"ok":true}' + CLOSE) == ('{"ok":true}', "Hm", [], "stop")
    assert "it is not JSON" in reply(CALL[:60] + CLOSE)[3]
    for written, options in [(CALL + "x", {}), (CALL, {"tool_choice": "none"}), ("{", {"tool_choice": "required"})]:
        with pytest.raises(AssertionError, match="the grammar forbids"):
            reply(written, **options)


def test_a_schema_is_refused_where_it_would_silence_another_models_tools():
    params = SamplingParams(structured_outputs=RECORD)
    frontend(THINKS).requests(Chat(HI, TOOLS, tool_choice="none"), params)
    with pytest.raises(ValueError, match="would keep this model from calling its tools"):
        frontend(THINKS).requests(Chat(HI, TOOLS), params)


def test_a_named_tool_is_the_only_one_called():
    written = CALL.replace(f"{NS}</tool_call>", f'{NS}<invoke name="g">{NS}</invoke>{NS}</tool_call>{CLOSE}')
    assert reply_to(Chat(HI, TOOLS, tool_choice=TOOLS[0]), written) == ("", "", [ToolCall("f", {"a": 1})], "stop")


def spelled_out(text):
    return [token for character in text for token in m3_tokenizer().encode(character)] + [m3_tokenizer().eos_token_id]


@pytest.mark.parametrize("choice", [CALL, f"{THINK}a", f"{END_THINK}a"])
def test_a_choice_that_spells_markup_is_text(choice):
    reply = reply_to(Chat(HI, TOOLS), spelled_out(choice), structured_outputs={"choice": [choice]})
    assert reply == (choice, "", [], "stop")


def test_a_required_tools_name_is_text():
    opening = m3_tokenizer().encode(f"{NS}<tool_call>\n{NS}")
    chat = Chat(HI, [tool(CLOSE)], tool_choice="required")
    written = opening + spelled_out(f'<invoke name="{CLOSE}">{NS}</invoke>')
    assert reply_to(chat, written) == ("", "", [ToolCall(CLOSE, {})], "stop")


@pytest.mark.parametrize(
    ("structure", "written", "cause"),
    [
        ({"json": {"enum": [1234567890123456789]}}, "1234567890123456768", "is not one of"),
        ({"json": {"type": "object", "minProperties": 2}}, '{"a":1,"a":1}', "does not have enough properties"),
        (RECORD, '{"ok":true,"\\u006fk":3}', r"at \$\.ok, 3 is not of type 'boolean'"),
        ({"json": {"oneOf": [{"type": "integer"}, {"minimum": 0}]}}, "3", "fits 2 branches of oneOf"),
        ({"json": {"type": "integer", "maximum": 2**63 - 1}}, str(2**63), "greater than the maximum"),
        ({"json": {"type": "string"}}, '"a!', "it is not JSON"),
        ({"regex": "a!b"}, "a!", "it is no whole match"),
        ({"choice": ["a!b"]}, "a!", "it is none of the choices"),
    ],
)
def test_an_answer_that_breaks_its_grammar_fails(structure, written, cause):
    *_, error = reply_to("Hi", written + CLOSE, structured_outputs=structure, stop="!")
    assert re.match(f"the answer does not follow structured_outputs: .*{cause}", error)


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, str(-(2**63))),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, str(2**64 - 1)),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1.7e308}, "0.5"),
        ({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"const": 1}}, '{"a":1}'),
    ],
    ids=["int64", "uint64", "double", "record"],
)
def test_schemas_as_they_are_made_from_types(schema, written):
    assert reply_to("Hi", written + CLOSE, structured_outputs={"json": schema}) == (written, "", [], "stop")


def steered(schema, seed):
    """Takes the tokens that end a string, a list or an object more often than chance would."""
    rng, front = random.Random(seed), frontend()
    endings = front.codec.tokenizer.encode('"]}' + CLOSE)

    def choose(choices):
        ending = [token for token in endings if token in choices]
        return int(rng.choice(ending if ending and rng.random() < 0.4 else choices))

    (request,) = front.requests("Hi", SamplingParams(None, structured_outputs={"json": schema}))
    return run(front, request, choose)[0]


def test_answers_steered_at_random_validate_or_fail():
    reasons = []
    for seed in range(int(os.environ.get("EXAMPLES", 150))):
        schema, _ = RandomSchemas(random.Random(seed), for_grammar=True).whole()
        try:
            answer = steered(schema, seed)
        except ValueError as error:
            assert "the grammar cannot be followed" in str(error)
            continue
        reasons.append(answer.finish_reason)
        if answer.finish_reason == "stop":
            assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(answer.text)), seed
        else:
            assert "does not follow structured_outputs: at $" in answer.error
    assert reasons.count("stop") > 100 and "error" in reasons


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    chip: pydantic.UUID4


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    photo: pathlib.Path
    key: pydantic.SecretStr


@pytest.mark.parametrize("seed", range(6))
def test_pydantics_formats_and_tagged_unions(seed):
    pets = pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")])
    assert pets.validate_json(steered(pets.json_schema(), seed).text).kind in ("cat", "dog")


def test_a_schema_that_would_overflow_the_stack_is_refused():
    deep = chain(1200, lambda following: {"items": following})
    with pytest.raises(ValueError, match="structured_outputs: the schema is nested more than 256 deep"):
        frontend().requests("Hi", SamplingParams(structured_outputs={"json": deep}))
    with pytest.raises(ValueError, match="tool 0: the schema is nested more than 256 deep"):
        frontend().requests(Chat(HI, [{"name": "f", "parameters": deep}]), SamplingParams())


def test_the_deepest_schema_allowed_is_served():
    answer = steered(chain(127, lambda following: {"allOf": [following], "type": "null"}), 0)
    assert (answer.text, answer.finish_reason) == ("null", "stop")
