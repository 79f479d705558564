"""The JSON values that a piece of bare text may spell."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

_MAX_CHARACTERS = 400
"""Of a number that is not plain JSON."""
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,4})?")
_IN_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,_ '])\d{3}(\1\d{3})*(\.\d+)?")
_IN_ANOTHER_BASE = re.compile(r"[+-]?0(x[0-9a-f]+|o[0-7]+|b[01]+)", re.IGNORECASE)
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def json_type(value: Any) -> str:
    return _TYPES[type(value)]


def plain_readings(text: str) -> Iterator[Any]:
    """What the template would have written as `text`: the value that it spells in JSON, the string, or an empty one."""
    bare = text.strip()
    for value in _in_json(bare.lower() if bare in ("True", "False") else bare):
        if not isinstance(value, str):
            yield value
        if isinstance(value, float):
            yield from _numbers(bare)  # To a schema, 5.0 is an integer too.
    yield text
    if not text:
        yield from ([], {}, None)


def loose_readings(text: str) -> Iterator[Any]:
    """What a person might mean by `text`, where the string itself will not do."""
    bare = text.strip()
    if not bare:
        yield from ([], {}, None)
    if bare.lower() in _WORDS:
        yield _WORDS[bare.lower()]
    yield from _numbers(bare)
    yield bare
    for value in _in_json(bare):
        if isinstance(value, str):
            yield from (value, *_numbers(value))


def _in_json(text: str) -> list[Any]:
    try:
        value = json.loads(text)
        # Python also reads NaN, 1e999 and half a character, which could not be sent on.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return []
    return [value]


def _numbers(text: str) -> Iterator[int | float]:
    """The number as an integer if it is whole, and as a float."""
    if len(text) > _MAX_CHARACTERS:
        return
    text = "".join(map(_in_ascii, text))
    if _IN_ANOTHER_BASE.fullmatch(text):
        yield int(text, 0)
        return
    if grouped := _IN_THOUSANDS.fullmatch(text):
        text = text.replace(grouped[1], "")
    if _DECIMAL.fullmatch(text) and math.isfinite(float(text)):
        if (number := Decimal(text)) == number.to_integral_value():
            yield int(number)
        yield float(text)


def _in_ascii(character: str) -> str:
    return "-" if character == "−" else " " if character.isspace() else str(unicodedata.decimal(character, character))
