import itertools
import json
import os
import random

import pytest
from jsonschema import Draft202012Validator

from tests.helpers.chats import CLOSE, m3_tokenizer
from tests.helpers.replies import block, parse, parse_both_ways
from tests.helpers.schemas import RandomSchemas, chain

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def arguments(written, schema):
    (call,) = parse_both_ways(block(written), schemas={"f": schema}).tool_calls
    return call.arguments


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        (None, "5", "5"),
        (STRING, " 5\n", " 5\n"),
        (STRING, "null", "null"),
        (STRING, "<b>x</b></a>", "<b>x</b></a>"),
        (INTEGER, " 5.0\n", 5),
        (INTEGER, "5.5", "5.5"),
        (INTEGER, "9" * 5000, "9" * 5000),
        (INTEGER, "true", "true"),
        (INTEGER, "1,5", "1,5"),
        *(
            (INTEGER, text, 1200)
            for text in ("+1200", "01200", "1,200", "1_200", "1 200", "1.2e3", "0x4B0", "１２００")
        ),
        (INTEGER, "12345678901234567891.0", 12345678901234567891),
        *(({"type": "number"}, text, -0.5) for text in ("-.5", "−0.5", '"-0.5"', "-5E-1")),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": "boolean"}, "FALSE", False),
        ({"type": "int"}, "5", 5),
        ({"type": "INTEGER", "nullable": True}, "null", None),
        ({"minimum": 1}, "5", 5),
        ({"type": ["integer", "null"]}, "", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "", ""),
        ({"anyOf": [STRING, {"type": "null"}]}, "null", None),
        ({"anyOf": [STRING, INTEGER | {"maximum": 9}]}, "10", "10"),
        ({"allOf": [STRING, {"type": ["integer", "string"]}]}, "10", "10"),
        ({"type": ["integer", "string"], "not": INTEGER}, "10", "10"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"enum": ["fast"]}, "\nfast\n", "fast"),
        ({"const": {"x": [1, "2"]}}, "^<x>^<item>1^</item>^<item>2^</item>^</x>", {"x": [1, "2"]}),
        ({"type": "array"}, "[1, 2]", [1, 2]),
        ({"type": "array"}, '["\\ud800"]', '["\\ud800"]'),
        ({"type": "array", "prefixItems": [INTEGER]}, "^<item>1^</item>^<item>2^</item>", [1, "2"]),
        ({"items": [STRING], "additionalItems": INTEGER}, "^<item>1^</item>^<item>2^</item>", ["1", 2]),
        ({"type": "array", "items": INTEGER}, "^<port>80^</port>^<port>443^</port>", [80, 443]),
        ({"items": INTEGER}, "^<port>80^</port>", [80]),
        ({"type": "array", "items": INTEGER}, "80^</a>^<a>443", [80, 443]),
        ({"type": "array", "items": INTEGER}, "80", [80]),
        ({"type": "array", "items": STRING}, "a, b", "a, b"),
        ({"type": "array", "items": INTEGER}, "<item>1</item> <item>2</item>", [1, 2]),
        ({"type": "array", "items": {"type": "object"}}, '^<item>{"done": true}^</item>', [{"done": True}]),
        ({"additionalProperties": {"type": "number"}}, "^<x>1.5^</x>^<x>2^</x>", {"x": [1.5, 2]}),
        ({"patternProperties": {"^n": INTEGER}}, "^<n1>1^</n1>^<s>2^</s>", {"n1": 1, "s": "2"}),
        ({"properties": {"x": {"type": ["string", "null"]}}, "required": ["x"]}, "", {"x": None}),
        ({"$ref": "#/$defs/tree"}, "^<n>1^</n>^<next>^<n>2^</n>^</next>", {"n": 1, "next": {"n": 2}}),
        ({"$ref": "#count"}, "1", 1),
        ({"$ref": "#/$defs/circle"}, "1", "1"),
        ({"$ref": "other.json"}, "1", "1"),
        ({"prefixItems": [INTEGER], "$ref": "#/properties/a/prefixItems/0"}, "1", 1),
        ({"type": {}, "anyOf": 3, "$ref": "#/nowhere/0", "properties": []}, "^<item>1^</item>", ["1"]),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_values_are_typed_by_the_schema(schema, written, expected):
    tree = {"properties": {"n": INTEGER, "next": {"$ref": "#/$defs/tree"}}}
    definitions = {"tree": tree, "circle": {"$ref": "#/$defs/circle"}, "count": INTEGER | {"$anchor": "count"}}
    found = arguments(f"^<a>{written}^</a>", {"properties": {"a": schema}, "$defs": definitions})
    assert repr(found) == repr({"a": expected})


TYPES_TEXT = {"properties": {"kind": {"const": "type_text"}, "value": STRING}}
WAITS = {"properties": {"kind": {"const": "wait"}, "value": INTEGER}}


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [TYPES_TEXT, WAITS]},
        {"anyOf": [WAITS, TYPES_TEXT]},
        {"if": {"properties": {"kind": {"const": "wait"}}}, "then": WAITS, "else": TYPES_TEXT},
    ],
)
def test_a_type_may_depend_on_another_argument(schema):
    assert arguments("^<value>4711^</value>^<kind>type_text^</kind>", schema)["value"] == "4711"
    assert arguments("^<value>4711^</value>^<kind>wait^</kind>", schema)["value"] == 4711


def test_each_of_many_entries_gets_the_type_of_its_own_branch():
    steps = [{"kind": "wait", "value": n} if n % 2 else {"kind": "type_text", "value": str(n)} for n in range(300)]
    schema = {"properties": {"steps": {"items": {"oneOf": [TYPES_TEXT, WAITS]}}}}
    assert parse(written_by_template({"steps": steps}), schemas={"f": schema}).tool_calls[0].arguments["steps"] == steps


def test_a_call_that_fits_no_reading_keeps_the_likeliest():
    schema = {"properties": {"a": INTEGER, "b": INTEGER}, "required": ["a", "b"]}
    assert arguments("^<a>1^</a>", schema) == {"a": 1}


@pytest.mark.parametrize(
    "schema",
    [
        chain(60, lambda following: {"anyOf": [following, following], "allOf": [following], "maxProperties": 0}),
        {"additionalProperties": {"type": ["string", "integer"]}, "not": {}},
        {"propertyNames": {"pattern": "^(k*)*x$"}, "patternProperties": {"^(k*)*y$": {}}},
    ],
    ids=["branches", "readings", "patterns"],
)
def test_a_search_that_would_never_end_is_given_up(schema):
    written = "".join(f"^<{'k' * size}>1^</{'k' * size}>" for size in range(1, 50))
    assert len(arguments(written, schema)) == 49


def written_by_template(value):
    message = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": value}}]}
    return m3_tokenizer().apply_chat_template([message], tokenize=False).split("ai\n", 1)[1].removesuffix(CLOSE + "\n")


def written_alike(value):
    """The values that differ from `value` only in what the text does not show."""
    if value and isinstance(value, dict):
        each = [[None] if member is None else written_alike(member) for member in value.values()]
        found = [dict(zip(value, members, strict=True)) for members in itertools.product(*each)]
        shown = [key for key in value if value[key] is not None]
        lists = [[member] for member in written_alike(value["item"])] if shown == ["item"] else []
        return found + lists + ([] if shown else written_alike(""))
    if value and isinstance(value, list):
        found = [list(members) for members in itertools.product(*map(written_alike, value))]
        return found + [{"item": members if len(members) > 1 else members[0]} for members in found]
    if value in ("", None, [], {}):
        return ["", None, [], {}]
    text = value if isinstance(value, str) else json.dumps(value)
    try:
        return [text, json.loads(text)]
    except ValueError:
        return [text]


def test_a_valid_call_comes_back_valid_and_is_equal_if_it_has_one_reading():
    num_equal = 0
    for seed in range(int(os.environ.get("EXAMPLES", 400))):
        schema, value = RandomSchemas(random.Random(seed)).whole()
        fits = Draft202012Validator(schema).is_valid
        if not fits(value):
            continue
        (call,) = parse(written_by_template(value), schemas={"f": schema}).tool_calls
        assert fits(call.arguments), seed
        readings = [reading for reading in written_alike(value) if isinstance(reading, dict)]
        if len(readings) < 50 and sum(map(fits, readings)) == 1:
            assert json.dumps(call.arguments, sort_keys=True) == json.dumps(value, sort_keys=True), seed
            num_equal += 1
    assert num_equal > 100
