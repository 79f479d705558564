"""Reads the JSON object in a request's body or in a line of a batch file, and writes a large one in pieces."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

_MAX_DEPTH = 100
MAX_VALUES = 2**18
MAX_VALUES_WITH_IDS = 2**21
"""Where prompts may be token ids. Strings, lists and objects cost far more, and keep the lower limit."""
_ITEMS_AT_ONCE = 128


def parse_object(what: str, data: bytes) -> dict[str, Any]:
    """Its fields that are not null. Errors call the data `what`."""
    try:
        fields = json.loads(data.decode("utf-8-sig"), object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8; write {what} in UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} is not JSON: {error.msg} (column {error.colno})") from None
    except RecursionError:
        raise ValueError(f"{what} is nested too deeply") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{what} holds {data[:200].decode(errors='ignore'):.40}; it must be a JSON object")
    return {key: value for key, value in fields.items() if value is not None}


def check_count(what: str, data: bytes, max_values: int) -> None:
    """Refuses JSON that holds too many values, without parsing it: three bytes can become sixty in Python."""
    if len(data) <= MAX_VALUES:
        return
    text = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quotes = text == ord('"')
    outside = ~np.logical_xor.accumulate(quotes)
    commas, lists, objects = (np.count_nonzero((text == ord(mark)) & outside) for mark in ",[{")
    if (count := np.count_nonzero(quotes) // 2 + lists + objects) > MAX_VALUES:
        raise ValueError(f"{what} holds {count} strings, lists and objects; the limit is {MAX_VALUES}")
    if commas >= max_values:
        raise ValueError(f"{what} holds more than {max_values} values, which is the limit")


def json_pieces(value: Any) -> Iterator[str]:
    """`json.dumps(value)` bit by bit, since one call on all of it would keep every other thread waiting.

    An iterator stands for a list, whose items are then made only as they are needed.
    """
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(key)}: "
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from json_pieces(item)
        yield "]"
    elif isinstance(value, list):
        yield "["
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield (", " if start else "") + json.dumps(value[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    else:
        yield json.dumps(value)


def check_depth(fields: dict[str, Any]) -> None:
    """Templates, `repr` and `json` all recurse, and would exhaust Python's stack."""
    for key, value in fields.items():
        level = [value]
        for _ in range(_MAX_DEPTH + 1):
            if not any(issubclass(kind, list | dict) for kind in set(map(type, level))):
                break
            nested = [x for x in level if isinstance(x, list | dict)]
            level = [item for x in nested for item in (x.values() if isinstance(x, dict) else x)]
        else:
            raise ValueError(f"{key!r:.40} is nested too deeply; the limit is {_MAX_DEPTH} levels")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key!r:.40} is given twice")
        fields[key] = value
    return fields
