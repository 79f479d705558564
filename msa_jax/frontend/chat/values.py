"""A tool call's arguments. M3 writes every value as bare text, so only the tool's schema tells their types."""

import dataclasses
import json
from typing import Any

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class Schema:
    """What a JSON schema says of one value's type. A part that makes no sense says nothing."""

    def __init__(self, parts: list[Any], root: Any) -> None:
        """`parts` are the schemas that may apply, and `root` is what their references point into."""
        self._root = root
        self._parts = _flattened(parts, root)
        self._constants = [value for part in self._parts for value in _listed(part.get("enum"))]
        self._constants += [part["const"] for part in self._parts if "const" in part]
        self.types = {name for part in self._parts for name in _type_names(part)}
        self.types |= {_TYPES[type(value)] for value in self._constants}

    def of_key(self, key: str) -> "Schema":
        named = [part["properties"][key] for part in self._parts if key in _mapping(part.get("properties"))]
        return Schema(named or [part.get("additionalProperties") for part in self._parts], self._root)

    def of_item(self, index: int) -> "Schema":
        parts = []
        for part in self._parts:
            prefix = _listed(part.get("prefixItems", part.get("items")))
            parts.append(prefix[index] if index < len(prefix) else part.get("items"))
        return Schema(parts, self._root)

    def read(self, text: str) -> Any:
        """The value that `text` spells. Text that fits none of the types stays a string."""
        if text in self._constants or self.types <= {"string"}:
            return text
        bare = text.strip()
        if not bare and "string" not in self.types:
            empties: dict[str, Any] = {"array": [], "object": {}, "null": None}
            return next((value for name, value in empties.items() if name in self.types), text)
        try:
            value = json.loads(bare.lower() if bare in ("True", "False") else bare)
            json.dumps(value, allow_nan=False)  # Python reads NaN and 1e999, which no JSON may hold.
        except (ValueError, RecursionError):
            return text
        kind = _TYPES[type(value)]
        if kind != "string" and (kind in self.types or (kind == "integer" and "number" in self.types)):
            return value
        return int(value) if kind == "number" and "integer" in self.types and value.is_integer() else text


@dataclasses.dataclass
class Element:
    """What stands between an opening tag and its closing one: text, or further elements."""

    key: str
    schema: Schema
    text: list[str] = dataclasses.field(default_factory=list)
    children: list["Element"] = dataclasses.field(default_factory=list)

    def add_child(self, key: str) -> "Element":
        is_item = key == "item" and "array" in self.schema.types
        self.children.append(
            Element(key, self.schema.of_item(len(self.children)) if is_item else self.schema.of_key(key))
        )
        return self.children[-1]

    def value(self) -> Any:
        if not self.children:
            return self.schema.read("".join(self.text))
        may_be_list = "array" in self.schema.types or "object" not in self.schema.types
        if may_be_list and all(child.key == "item" for child in self.children):
            return [child.value() for child in self.children]
        return self.fields()

    def fields(self) -> dict[str, Any]:
        """The children by key. A key that is repeated gets a list."""
        found: dict[str, list[Any]] = {}
        for child in self.children:
            found.setdefault(child.key, []).append(child.value())
        return {key: values if len(values) > 1 else values[0] for key, values in found.items()}


def _flattened(parts: list[Any], root: Any) -> list[dict[str, Any]]:
    """`parts`, with all that they refer to or combine. Each comes once, as references may go in circles."""
    found: dict[int, dict[str, Any]] = {}
    waiting = list(parts)
    while waiting:
        part = waiting.pop()
        if isinstance(part, dict) and id(part) not in found:
            found[id(part)] = part
            waiting += [other for name in ("anyOf", "oneOf", "allOf") for other in _listed(part.get(name))]
            waiting.append(_referent(part.get("$ref"), root))
    return list(found.values())


def _referent(reference: Any, root: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    for step in reference.split("/")[1:]:
        members = {str(index): item for index, item in enumerate(root)} if isinstance(root, list) else _mapping(root)
        root = members.get(step.replace("~1", "/").replace("~0", "~"))
    return root


def _type_names(part: dict[str, Any]) -> list[str]:
    declared = part.get("type", "object" if "properties" in part else "array" if "items" in part else None)
    return [name for name in _listed(declared) or [declared] if isinstance(name, str)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
