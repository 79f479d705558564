"""Reads the JSON object in a request's body or in a line of a batch file."""

import json
from typing import Any

_MAX_DEPTH = 100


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
        raise ValueError(f"{what} holds {data.decode():.40}; it must be a JSON object")
    return {key: value for key, value in fields.items() if value is not None}


def check_depth(fields: dict[str, Any]) -> None:
    """Templates, `repr` and `json` all recurse, and would exhaust Python's stack."""
    for key, value in fields.items():
        level = [value]
        for _ in range(_MAX_DEPTH + 1):
            nested = [x for x in level if isinstance(x, list | dict)]
            if not nested:
                break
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
