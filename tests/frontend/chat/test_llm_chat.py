import json
import re

import jsonschema
import numpy as np
import pytest

from msa_jax import LLM, NGramDraft, SamplingParams, save_model
from msa_jax.frontend.chat.calls import ToolCall
from tests.helpers.chats import (
    ARGUMENTS,
    READ,
    SCRIPT,
    SIZES,
    THINKING,
    WORDS,
    m3_tokenizer,
    scripted_llm,
    scripted_model,
)
from tests.helpers.engines import assert_all_returned, fewer_programs, small_llm

HI = [{"role": "user", "content": "Hi"}]
GREEDY = SamplingParams(max_tokens=20)


def parts(completion):
    return completion.text, completion.reasoning, completion.tool_calls


def test_a_reply_is_split_and_can_go_back_into_the_chat():
    llm = scripted_llm()
    (reply,) = llm.chat(HI, GREEDY, [READ], THINKING)
    assert parts(reply) == ("On it.", "Let me look.", [ToolCall("read", ARGUMENTS)])
    assert reply.finish_reason == "stop"

    turn = {"role": "assistant", "content": reply.text, "reasoning": reply.reasoning, "tool_calls": reply.tool_calls}
    chats = [HI, [*HI, turn, {"role": "tool", "content": "text"}]]
    replies = llm.chat(chats, GREEDY, chat_template_kwargs={"thinking_mode": "disabled"})
    untyped = [ToolCall("read", ARGUMENTS | {"lines": ["7"]})]
    column = [np.array(chat) for chat in chats]  # As pandas reads them from Parquet.
    assert llm.chat(column, GREEDY, chat_template_kwargs={"thinking_mode": "disabled"})[1].text == "On it."
    assert [(r.prompt_index, *parts(r)) for r in replies] == [
        (0, "On it.", None, untyped),
        (1, "On it.", None, untyped),
    ]


def test_what_is_cut_off_or_not_to_be_parsed_stays_in_the_text():
    llm = scripted_llm()
    (cut,) = llm.chat(HI, SamplingParams(max_tokens=5), [READ], THINKING)
    assert (*parts(cut), cut.finish_reason) == ("".join(SCRIPT[3:6]), "Let me look.", [], "length")
    (unparsed,) = llm.chat(HI, GREEDY, [READ], THINKING, tool_choice="none")
    assert parts(unparsed) == ("".join(SCRIPT[3:-1]), "Let me look.", [])


def test_a_final_message_is_continued():
    (reply,) = scripted_llm().chat(
        [*HI, {"role": "assistant", "content": "".join(SCRIPT[:2])}], GREEDY, continue_final_message=True
    )
    assert (reply.text, reply.reasoning) == ("On it.", None)


def test_a_call_can_be_required():
    """Left alone, the model would say "On it." and call `read`."""
    other = {"name": "open", "parameters": READ["function"]["parameters"]}
    (reply,) = scripted_llm().chat(HI, SamplingParams(), [other], THINKING, tool_choice="required")
    assert parts(reply) == ("", "Let me look.", [ToolCall("open", ARGUMENTS)])


def test_an_answer_that_breaks_its_schema_fails_alone():
    """llguidance holds a number as a float."""
    params = [SamplingParams(structured_outputs={"json": {"enum": [number]}}) for number in (1234567890123456789, 12)]
    with pytest.warns(RuntimeWarning, match="1 of 2 requests failed; prompt 0: the answer does not follow"):
        replies = scripted_llm().chat([HI] * 2, params, chat_template_kwargs=THINKING)
    assert [reply.finish_reason for reply in replies] == ["error", "stop"]


def test_generate_keeps_special_tokens_only_if_asked():
    params = [GREEDY, SamplingParams(skip_special_tokens=False)]
    skipped, kept = scripted_llm().generate([SCRIPT[0]] * 2, params)
    assert kept.text == "".join(SCRIPT[1:-1])
    assert parts(skipped) == (kept.text.replace("<filename>", ""), None, [])


def test_another_model_replies_in_plain_text():
    llm = small_llm()
    assert parts(llm.chat(HI, GREEDY)[0]) == (llm.generate(HI, GREEDY)[0].text, None, [])
    with pytest.raises(ValueError, match="prompt 1: message 0 is 'Hi'"):
        llm.chat([HI, ["Hi"]])


def test_the_checkpoint_gives_the_default_settings(tmp_path):
    save_model(scripted_model(), tmp_path)
    m3_tokenizer(WORDS).save_pretrained(tmp_path)

    def replies(**config):
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
        llm = LLM(tmp_path, "float32", "float32", **SIZES)
        return [tuple(reply.token_ids) for reply in llm.chat([HI] * 4) + llm.chat([HI] * 4)]

    greedy = tuple(scripted_llm().chat(HI, SamplingParams(max_tokens=6))[0].token_ids)
    assert set(replies(max_new_tokens=6, temperature=0.9, top_k=1)) == {greedy}
    assert set(replies(max_new_tokens=6, temperature=0.9, do_sample=False)) == {greedy}
    assert len(set(replies(max_new_tokens=6, temperature=50, top_k=None))) >= 7
    with pytest.raises(ValueError, match=r"generation_config\.json: top_p is 95"):
        replies(top_p=95)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


DIGIT = {"type": "integer", "minimum": -3, "maximum": 40}
STRUCTURES = [
    {"json": record(name={"type": "string", "maxLength": 6}, age=DIGIT)},
    {"json": {"type": "array", "items": {"enum": ["é", 1, None, "<filename>"]}, "minItems": 1, "maxItems": 3}},
    {"json": {"anyOf": [record(ok={"type": "boolean"}), {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"}]}},
    {"json": record(at={"$ref": "#/$defs/point"}) | {"$defs": {"point": record(x=DIGIT, y={"type": "null"})}}},
    {"json": {"type": "array", "prefixItems": [DIGIT, {"const": {"a": [1]}}], "items": False}},
    {"json": {"type": "string", "format": "date"}},
    {"json": {"oneOf": [record(kind={"const": "a"}), record(kind={"const": "b"}, n={**DIGIT, "multipleOf": 7})]}},
    {"regex": r"(ab){1,6}\d{2}(cd){3}"},
    {"regex": r"[α-ω]{1,3}|世界"},
    {"choice": ["yes", "no", "not\nsure"]},
]


def assert_follows(structure, text):
    ((kind, value),) = structure.items()
    if kind == "json":
        jsonschema.validate(json.loads(text), value, format_checker=jsonschema.FormatChecker())
    else:
        assert re.fullmatch(value, text) if kind == "regex" else text in value


@pytest.mark.parametrize("draft", [None, NGramDraft(2, min_match=1)], ids=["no draft", "draft"])
@pytest.mark.parametrize("samples", [3, pytest.param(100, marks=pytest.mark.slow)])
def test_structured_answers_validate_and_leave_other_requests_alone(draft, samples):
    llm = fewer_programs(scripted_llm(draft=draft))
    free = SamplingParams(30, 1.0, seed=0, ignore_eos=True)
    params = [SamplingParams(None, 1.5, seed=0, n=samples, structured_outputs=rule) for rule in STRUCTURES]
    alone, *replies = llm.chat([HI] * 11, [free, *params], chat_template_kwargs=THINKING)
    assert len(replies) == 10 * samples and len({reply.text for reply in replies}) > 4 * samples
    for reply in replies:
        assert (reply.reasoning, reply.finish_reason) == ("Let me look.", "stop")
        assert_follows(STRUCTURES[reply.prompt_index - 1], reply.text)
    assert alone.token_ids == llm.chat(HI, free, chat_template_kwargs=THINKING)[0].token_ids
    assert_all_returned(llm)
