"""A caller's JSON schema in the one form that the grammar, the validator and the reader of calls all take.

That form is draft 2020-12 without annotations. Each `$ref` names an entry of one flat list of definitions, so nothing
that reads it can be led to another file, and its depth is bounded through the references too.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote, urljoin

from msa_jax.checks import invalid, naming

MAX_DEPTH = 256
"""Of subschemas, where following a reference counts as one level. llguidance overflows its stack at a few thousand."""
MAX_SUBSCHEMAS = 30_000
"""In an answer's schema, or in those of all the tools together."""
MAX_ADDRESS_CHARACTERS = 1024
"""Of an `$id`, or of a `$ref`."""
_SUBSCHEMAS_PER_ADDRESS = 10
"""What resolving one against an `$id` costs."""

type Part = dict[str, Any]
"""A schema or subschema in the normal form."""

NOTHING: Part = {"enum": []}
"""The schema `false`."""
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_PYTHON_TYPES = {"bool": "boolean", "int": "integer", "float": "number", "str": "string", "list": "array"}
_PYTHON_TYPES |= {"tuple": "array", "dict": "object"}

ONE_SUBSCHEMA = (
    *("items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("not", "if", "then", "else"),
)
LIST_OF_SUBSCHEMAS = ("allOf", "anyOf", "oneOf", "prefixItems")
SUBSCHEMAS_BY_KEY = ("properties", "patternProperties", "dependentSchemas")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTS = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")]


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_KEYWORDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(ONE_SUBSCHEMA, ("a schema", lambda value: isinstance(value, dict | bool))),
    **dict.fromkeys((*LIST_OF_SUBSCHEMAS, "enum"), ("a list", lambda value: isinstance(value, list))),
    **dict.fromkeys(SUBSCHEMAS_BY_KEY, ("an object", lambda value: isinstance(value, dict))),
    **dict.fromkeys(BOUNDS, ("a finite number", _is_number)),
    **dict.fromkeys(_COUNTS, ("a count", lambda value: _is_number(value) and value >= 0 and value % 1 == 0)),
    **dict.fromkeys(("$ref", "pattern", "format"), ("a string", lambda value: isinstance(value, str))),
    "type": (f"one or more of {', '.join(TYPES)}", lambda value: _is_names(value) and set(value) <= set(TYPES)),
    "const": ("any value", lambda value: True),
    "multipleOf": ("a number above 0", lambda value: _is_number(value) and value > 0),
    "uniqueItems": ("true or false", lambda value: value is True),
    "required": ("a list of names", _is_names),
    "dependentRequired": (
        "an object of lists of names",
        lambda value: isinstance(value, dict) and all(map(_is_names, value.values())),
    ),
}
"""Each keyword that restricts a value, with the rule for its own value in words and as a test."""


@dataclasses.dataclass(frozen=True)
class Schema:
    definitions: list[Part]
    """What each `$ref` names. The first is the whole schema."""

    @property
    def root(self) -> Part:
        return self.definitions[0]

    def referent(self, reference: str) -> Part:
        return self.definitions[int(reference.removeprefix("#/$defs/"))]


def answer_schema(given: Any) -> Schema:
    """An answer must obey all of its schema, so a keyword that makes no sense is an error."""
    return _Normalizer(given, itertools.count(1), strict=True).schema()


def tool_schemas(given: Sequence[Any]) -> list[Schema]:
    """A tool's schema only tells the types of values, and is often written by hand. What makes no sense is left out."""
    schemas, count = [], itertools.count(1)
    for index, parameters in enumerate(given):
        with naming(f"tool {index}"):
            schemas.append(_Normalizer(parameters, count, strict=False).schema())
    return schemas


class _Normalizer:
    def __init__(self, root: Any, count: Iterator[int], strict: bool) -> None:
        self._strict, self._count = strict, count
        self._targets = _Targets(root, self._charge)
        self._sources = [root]
        """Each definition as the caller wrote it. Following a new reference adds one."""
        self._indices = {id(root): 0}
        self._reaches: list[list[tuple[int, int | None]]] = []
        """For each definition, the level of each of its subschemas and the definition that this refers to, if any."""

    def schema(self) -> Schema:
        definitions = []
        for source in self._sources:
            self._reaches.append([])
            definitions.append(self._part(source, 1))
        self._depth(0, 0, {})
        return Schema(definitions)

    def _charge(self, subschemas: int) -> None:
        if max(itertools.islice(self._count, subschemas)) > MAX_SUBSCHEMAS:
            raise ValueError(f"there are more than {MAX_SUBSCHEMAS} subschemas in all")

    def _part(self, given: Any, level: int) -> Part:
        self._charge(1)
        check_nesting(level)
        self._reaches[-1].append((level, None))
        if not isinstance(given, dict):
            if self._strict and not isinstance(given, bool):
                raise invalid("a subschema", given, "an object, true or false")
            return NOTHING if given is False else {}
        part: Part = {}
        for keyword, value in self._keywords(given).items():
            if keyword in ONE_SUBSCHEMA:
                part[keyword] = self._part(value, level + 1)
            elif keyword in LIST_OF_SUBSCHEMAS:
                part[keyword] = [self._part(member, level + 1) for member in value]
            elif keyword in SUBSCHEMAS_BY_KEY:
                part[keyword] = {key: self._part(member, level + 1) for key, member in value.items()}
            elif keyword != "$ref":
                part[keyword] = int(value) if keyword in _COUNTS else value
            elif (index := self._definition(value, given)) is not None:
                self._reaches[-1].append((level, index))
                part[keyword] = f"#/$defs/{index}"
        return part

    def _keywords(self, given: dict[str, Any]) -> dict[str, Any]:
        """Those that restrict a value, in today's spelling."""
        keywords = _upgraded(given)
        if not self._strict and "type" in keywords:
            keywords["type"] = _loose_types(keywords["type"], nullable=given.get("nullable") is True)
        sound = {}
        for keyword, value in keywords.items():
            if keyword in _KEYWORDS:
                rule, holds = _KEYWORDS[keyword]
                if holds(value):
                    sound[keyword] = value
                elif self._strict:
                    raise invalid(f"the schema's {keyword}", given.get(keyword, value), rule)
            elif self._strict and keyword in ("$dynamicRef", "$recursiveRef"):
                raise ValueError(f"the schema has {keyword}, which is not supported; use $ref")
        return sound

    def _definition(self, reference: str, holder: dict[str, Any]) -> int | None:
        target = self._targets.find(reference, holder)
        if target is None:
            if self._strict:
                raise invalid("the schema's $ref", reference, "a place in the schema itself")
            return None
        if id(target) not in self._indices:
            self._indices[id(target)] = len(self._sources)
            self._sources.append(target)
        return self._indices[id(target)]

    def _depth(self, index: int, above: int, known: dict[int, int]) -> int:
        """Of a definition that is reached at the level `above`. A reference back into the path adds nothing."""
        check_nesting(above)
        if index not in known:
            known[index] = deepest = 0
            for level, target in self._reaches[index]:
                deepest = max(deepest, level + (0 if target is None else self._depth(target, above + level, known)))
            known[index] = deepest
        check_nesting(above + known[index])
        return known[index]


def check_nesting(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"the schema is nested more than {MAX_DEPTH} deep, counting through its references")


def _upgraded(given: dict[str, Any]) -> dict[str, Any]:
    """With what earlier drafts spell in another way rewritten, and `type` as a list."""
    keywords = {keyword: value for keyword, value in given.items() if value is not None or keyword == "const"}
    if isinstance(keywords.get("type"), str):
        keywords["type"] = [keywords["type"]]
    if keywords.get("uniqueItems") is False:
        del keywords["uniqueItems"]
    if isinstance(keywords.get("items"), list):
        keywords |= {"prefixItems": keywords["items"], "items": keywords.get("additionalItems", True)}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(keywords.get(exclusive), bool) and keywords.pop(exclusive) and bound in keywords:
            keywords[exclusive] = keywords.pop(bound)
    if isinstance(dependencies := keywords.get("dependencies"), dict):
        keywords["dependentSchemas"] = {
            key: {"required": needs} if isinstance(needs, list) else needs for key, needs in dependencies.items()
        }
    return keywords


def _loose_types(names: Any, nullable: bool) -> list[str] | None:
    """Takes Python's names, capitals and OpenAPI's `nullable`."""
    if not names or not _is_names(names):
        return None
    if joined := [name for name in names if "|" in name]:
        raise invalid("the schema's type", joined[0], 'one name, or a list such as ["string", "null"]')
    return [_PYTHON_TYPES.get(name.lower(), name.lower()) for name in names] + (["null"] if nullable else [])


class _Targets:
    """Finds what a `$ref` points to within one document, by a JSON pointer, an `$id` or an `$anchor`."""

    def __init__(self, root: Any, charge: Callable[[int], None]) -> None:
        self._charge = charge
        self._bases: dict[int, str] = {}
        """The address from which each object's reference starts."""
        self._named = {"": root}
        waiting = [(root, "")]
        while waiting:
            node, base = waiting.pop()
            if isinstance(node, dict):
                if isinstance(node.get("$id"), str):
                    address = self._joined(base, node["$id"])
                    self._named[address.removesuffix("#")] = node
                    base = address.partition("#")[0]
                if isinstance(node.get("$anchor"), str):
                    self._named[f"{base}#{node['$anchor']}"] = node
                self._bases[id(node)] = base
                node = list(node.values())
            if isinstance(node, list):
                waiting += [(member, base) for member in node if isinstance(member, dict | list)]

    def find(self, reference: str, holder: dict[str, Any]) -> Any:
        """None if the document has no such place."""
        address = self._joined(self._bases.get(id(holder), ""), reference)
        document, _, pointer = address.partition("#")
        if pointer and not pointer.startswith("/"):
            return self._named.get(address)
        node = self._named.get(document)
        for step in unquote(pointer).split("/")[1:]:
            if isinstance(node, list):
                node = node[int(step)] if step.isdecimal() and len(step) < 10 and int(step) < len(node) else None
            else:
                node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node

    def _joined(self, base: str, reference: str) -> str:
        if max(len(base), len(reference)) > MAX_ADDRESS_CHARACTERS:
            raise ValueError(f"the schema has an $id or a $ref of more than {MAX_ADDRESS_CHARACTERS} characters")
        if reference.startswith("#"):
            return base + reference  # urljoin would drop a base such as "urn:a".
        self._charge(_SUBSCHEMAS_PER_ADDRESS)
        return urljoin(base, reference)
