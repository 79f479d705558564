"""Counts the ways in which a JSON answer may go on at one place, all of which llguidance's parser follows at once.

The parser meets its own limit only when the answer has come that far. This count refuses such a schema beforehand.
"""

import itertools

from msa_jax.frontend.schemas.normal import Part, Schema, check_nesting

MAX_WIDTH = 5000
"""One mask takes time in the square of the width, and holds up the engine meanwhile."""
_PER_OPTIONAL_PROPERTY = 4


class Widths:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._known: dict[int, int | None] = {}
        """By subschema: its width at the start of its value, or None while that is being counted."""

    def check(self, part: Part) -> None:
        """Of `part` itself, not of the values within it."""
        width = max(self._at_start(part, 1), _PER_OPTIONAL_PROPERTY * sum(_are_optional(part)))
        if width > MAX_WIDTH:
            raise ValueError(
                f"the schema has {width} alternatives at one place, where an optional property counts as "
                f"{_PER_OPTIONAL_PROPERTY}; the limit is {MAX_WIDTH}"
            )

    def _at_start(self, part: Part, depth: int) -> int:
        check_nesting(depth)
        if id(part) not in self._known:
            self._known[id(part)] = None
            branches = [branch for keyword in ("allOf", "anyOf", "oneOf") for branch in part.get(keyword, ())]
            branches += [self._schema.referent(part["$ref"])] if "$ref" in part else []
            # Any property up to the first required one may come first. An enum's other members become one terminal.
            own = _PER_OPTIONAL_PROPERTY * sum(itertools.takewhile(bool, _are_optional(part)))
            own += sum(isinstance(member, dict | list) for member in part.get("enum", ()))
            self._known[id(part)] = max(own + sum(self._at_start(branch, depth + 1) for branch in branches), 1)
        if (width := self._known[id(part)]) is None:
            raise ValueError("the schema refers to itself without end, with no object or array in between")
        return width


def _are_optional(part: Part) -> list[bool]:
    required = set(part.get("required", ()))
    return [name not in required for name in part.get("properties", ())]
