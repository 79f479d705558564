"""A tool call's arguments. M3 writes every value as bare text, so only the tool's schema tells their types.

An element has several readings: `7` is a number or a string, and a run of children is an object or a list. The
likeliest one goes by all the types that the schema mentions for each place, and nearly always fits. Where it does not,
because one argument's type depends on another's value, say, the others are searched for one that fits the whole schema.
"""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msa_jax.frontend.chat.spellings import json_type, loose_readings, plain_readings
from msa_jax.frontend.schemas.normal import BOUNDS, Part, Schema
from msa_jax.frontend.schemas.validation import Budget, TooMuchWork, Validator

_TYPE_HINTS = {
    **dict.fromkeys(("properties", "patternProperties", "additionalProperties", "required"), "object"),
    **dict.fromkeys(("items", "prefixItems", "contains", "minItems", "maxItems"), "array"),
    **dict.fromkeys((*BOUNDS, "multipleOf"), "number"),
}
"""What a subschema without a `type` is most likely about."""
_CHILD_WITHOUT_NS = re.compile(r"\s*<([^<>]+)>(.*?)</\1>\s*", re.DOTALL)
_MISSING: Any = object()


@dataclasses.dataclass(eq=False)
class Element:
    """What stands between an opening tag and its closing one: text, or further elements."""

    key: str
    text: str = ""
    children: list["Element"] = dataclasses.field(default_factory=list)
    is_parameter: bool = False
    """Whether it was opened as `<parameter name="KEY">`."""
    is_repeated: bool = False
    """Whether it stands for several elements with one key, which are its children."""
    is_lone_item: bool = False
    """Whether it is read as the only entry of a list, whose `<item>` tags the model left out."""

    @functools.cached_property
    def shapes(self) -> list["_Shape"]:
        """Its readings as a list or an object, the likeliest first."""
        children = self.children or _children_without_ns(self.text)
        shapes = []
        if children or not self.text.strip():
            by_key: dict[str, list[Element]] = {}
            for child in children:
                by_key.setdefault(child.key, []).append(child)
            # A key that is repeated gets a list.
            members = [same[0] if len(same) == 1 else _list_of(key, same) for key, same in by_key.items()]
            shapes = [_Shape("object", members)]
            if len(by_key) <= 1:
                shapes.insert(0 if set(by_key) <= {"item"} else 1, _Shape("array", children))
        # Text with a separator is more likely several entries than one.
        if not self.is_lone_item and (children or (self.text.strip() and not re.search(r"[,\n\[]", self.text.strip()))):
            shapes.append(_Shape("array", [dataclasses.replace(self, is_lone_item=True)]))
        return shapes


class _Shape(NamedTuple):
    type: str
    members: list[Element]

    @property
    def is_as_written(self) -> bool:
        """Whether the template writes such a list or object like this."""
        return self.type == "object" or all(member.key == "item" and not member.is_lone_item for member in self.members)

    def of(self, values: Sequence[Any]) -> Any:
        """The list or the object, from a value for each member."""
        if self.type == "array":
            return list(values)
        return {member.key: value for member, value in zip(self.members, values, strict=True)}


def read_arguments(invoke: Element, schema: Schema, budget: Budget) -> tuple[dict[str, Any], bool]:
    """The arguments, and whether they fit the schema. If no reading does, they are the likeliest one."""
    validator = Validator(schema, budget)
    strict, loose = _Reader(validator, is_loose=False), _Reader(validator, is_loose=True)
    (shape,) = [shape for shape in invoke.shapes if shape.type == "object"]
    invoke.shapes = [shape]  # Even where all the keys are `item`.
    arguments = _MISSING
    with contextlib.suppress(TooMuchWork, RecursionError):
        possible = validator.in_place([schema.root])
        arguments = strict.likeliest_of_shape(shape, possible)
        if strict.fits(arguments, [schema.root]):
            return arguments, True
        arguments = loose.likeliest_of_shape(shape, possible)
        for reader in (strict, loose):
            for reading in reader.readings(invoke, [schema.root]):
                return reading, True
    return (_untyped(shape) if arguments is _MISSING else arguments), False


class _Reader:
    def __init__(self, validator: Validator, is_loose: bool) -> None:
        """Unless it `is_loose`, it keeps to values that the template would have written in just this way."""
        self.validator = validator
        self._is_loose = is_loose
        self._found: dict[tuple[Element, tuple[int, ...]], _Readings] = {}
        self._possible: dict[tuple[int, ...], tuple[list[Part], set[str]]] = {}
        self._unions: dict[int, list[Part]] = {}
        """The choices that each subschema leaves open, each as an `anyOf`."""
        self._wishes: dict[int, Part] = {}
        """For each subschema with `contains`, what that says of one entry: it fits, or else another entry does."""

    def fits(self, value: Any, parts: list[Part]) -> bool:
        return not any(self.validator.error(value, part) for part in parts)

    def likeliest(self, element: Element, parts: list[Part]) -> Any:
        """By the types that any of `parts`, or of their branches, mentions."""
        possible, types = self._possibilities(parts)
        self.validator.budget.spend(1 + len(possible) // 8)
        if element.is_repeated and "array" not in types:
            return [self.likeliest(child, parts) for child in element.children]
        if not element.children:
            text = element.text
            if not types or any(text in _constants(part) for part in possible):
                return text
            for value in self._scalars(text):
                if _is_among(value, types):
                    return value
        shapes = element.shapes if element.children else self._shapes(element)
        shapes = [shape for shape in shapes if not any(member.is_lone_item for member in shape.members)]
        if shapes := [shape for shape in shapes if shape.type in types] or (shapes if element.children else []):
            return self.likeliest_of_shape(shapes[0], possible)
        return element.text

    def likeliest_of_shape(self, shape: _Shape, possible: list[Part]) -> Any:
        places = enumerate(shape.members)
        return shape.of([self.likeliest(member, self._parts_of(shape, at, possible)) for at, member in places])

    def readings(self, element: Element, parts: list[Part]) -> Iterator[Any]:
        """Those that fit all of `parts`, the likeliest first."""
        scalars = [] if element.children else _distinct(list(self._scalars(element.text)))
        possible, types = self._possibilities(parts)
        if not types or any(element.text in _constants(part) for part in possible):
            scalars.sort(key=lambda value: value != element.text)
        yield from (value for value in scalars if _is_among(value, types) and self.fits(value, parts))
        if element.shapes and types:
            yield from self._containers(element, parts)
        yield from (value for value in scalars if not _is_among(value, types) and self.fits(value, parts))
        if element.shapes and not types:
            yield from self._containers(element, parts)

    def _scalars(self, text: str) -> Iterator[Any]:
        return itertools.chain(plain_readings(text), loose_readings(text) if self._is_loose else ())

    def _shapes(self, element: Element) -> list[_Shape]:
        if self._is_loose:
            return element.shapes
        return [] if element.text else [shape for shape in element.shapes if shape.is_as_written]

    def _possibilities(self, parts: list[Part]) -> tuple[list[Part], set[str]]:
        """`parts` with all their branches, and the types that these mention."""
        key = tuple(map(id, parts))
        if key not in self._possible:
            possible = self.validator.in_place(parts)
            self._possible[key] = possible, self._types(possible)
        return self._possible[key]

    def _types(self, parts: list[Part]) -> set[str]:
        names = [name for part in parts for name in _mentioned_types(part)]
        self.validator.budget.spend(len(names) // 64)
        return set(names)

    def _containers(self, element: Element, parts: list[Part]) -> Iterator[Any]:
        plans = []
        shapes = self._shapes(element)
        for branch in self._branches(parts, []):
            # Without a `type`, a schema for lists lets any object pass, and the reverse. That is no sign of a fit.
            types = self._types(branch)
            for shape in [shape for shape in shapes if shape.type in types] if types else shapes[:1]:
                if (choices := self._choices(shape, branch)) is not None:
                    plans.append((shape, branch, choices))
                    yield from self._assembled(shape, branch, [each[0] for each in choices], parts)
        # Each member has had its first reading. Keywords such as `not` and `contains` may ask for another one.
        plans_with_doubts = [(*plan, [at for at, each in enumerate(plan[2]) if each.has(1)]) for plan in plans]
        for count in range(1, 1 + max((len(doubts) for *_, doubts in plans_with_doubts), default=0)):
            for shape, branch, choices, doubts in plans_with_doubts:
                for values in _with_changes(choices, doubts, count):
                    yield from self._assembled(shape, branch, values, parts)

    def _choices(self, shape: _Shape, branch: list[Part]) -> "list[_Readings] | None":
        """The readings of each member under `branch`, or None if the shape or one of them cannot fit."""
        self.validator.budget.spend(1 + len(branch) // 8)
        if any(shape.type not in part.get("type", [shape.type]) for part in branch):
            return None
        choices = []
        for at, member in enumerate(shape.members):
            parts = self._parts_of(shape, at, branch)
            key = member, tuple(map(id, parts))
            if key not in self._found:
                self._found[key] = _Readings(self.readings(member, parts), parts)
            if not self._found[key].has(0):
                return None
            choices.append(self._found[key])
        return choices

    def _assembled(self, shape: _Shape, branch: list[Part], values: list[Any], parts: list[Part]) -> Iterator[Any]:
        """The list or the object, if it fits."""
        self.validator.budget.spend(1 + len(values) // 8)
        value = shape.of(values)
        if shape.type == "object":
            # M3's template leaves out a key whose value is null, and so does the model.
            required = [key for part in branch for key in part.get("required", ())]
            for part in branch:
                required += [
                    key for held, keys in part.get("dependentRequired", {}).items() if held in value for key in keys
                ]
            self.validator.budget.spend(len(required) // 16)
            value |= {key: None for key in required if key not in value}
        if self.fits(value, parts):
            yield value

    def _parts_of(self, shape: _Shape, at: int, parts: list[Part]) -> list[Part]:
        """What `parts` say of the member at one place."""
        self.validator.budget.spend(1 + len(parts) // 8)
        found: list[Part] = []
        for part in parts:
            if shape.type == "object":
                named = self.validator.parts_for_key(part, shape.members[at].key)
                found += named or _listed(part, "additionalProperties")
            else:
                found += part.get("prefixItems", [])[at : at + 1] or _listed(part, "items")
        rest = "unevaluatedProperties" if shape.type == "object" else "unevaluatedItems"
        found = found or [each for part in parts for each in _listed(part, rest)]
        for part in parts if shape.type == "array" else ():
            if "contains" in part:
                found.append(self._wishes.setdefault(id(part), {"anyOf": [part["contains"], {}]}))
        return found

    def _branches(self, waiting: list[Part], chosen: list[Part]) -> Iterator[list[Part]]:
        """Each way of picking one branch at every union in `waiting`, as all the subschemas that then apply."""
        waiting, chosen = list(waiting), list(chosen)
        seen = set(map(id, chosen))
        self.validator.budget.spend(1 + (len(waiting) + len(chosen)) // 16)
        while waiting:
            self.validator.budget.spend(1)
            if id(part := waiting.pop()) in seen:
                continue
            seen.add(id(part))
            chosen.append(part)
            if set(part) == {"anyOf"}:
                for branch in part["anyOf"]:
                    yield from self._branches([*waiting, branch], chosen)
                return
            if id(part) not in self._unions:
                self._unions[id(part)] = [{"anyOf": branches} for branches in _unions(part)]
            waiting += [*part.get("allOf", ()), *self._unions[id(part)]]
            waiting += [self.validator.schema.referent(part["$ref"])] if "$ref" in part else []
        yield chosen


class _Readings:
    """Finds readings as they are asked for, and keeps them."""

    def __init__(self, source: Iterator[Any], parts: list[Part]) -> None:
        self._source = source
        self._found: list[Any] = []
        self._parts = parts
        """They are known by their ids, which must stay in use."""

    def has(self, index: int) -> bool:
        while len(self._found) <= index:
            if (value := next(self._source, _MISSING)) is _MISSING:
                return False
            self._found = _distinct([*self._found, value])
        return True

    def __getitem__(self, index: int) -> Any:
        return self._found[index]

    def others(self) -> list[Any]:
        """A few after the first."""
        self.has(7)
        return self._found[1:]


def _with_changes(choices: list[_Readings], doubts: list[int], count: int) -> Iterator[list[Any]]:
    """The members' values, of which `count` at the places `doubts` are not the first reading."""
    for places in itertools.combinations(doubts, count):
        for others in itertools.product(*(choices[at].others() for at in places)):
            changes = dict(zip(places, others, strict=True))
            yield [changes.get(at, each[0]) for at, each in enumerate(choices)]


def _unions(part: Part) -> Iterator[list[Part]]:
    """Each choice that `part` leaves open, as its branches."""
    yield from (part[keyword] for keyword in ("anyOf", "oneOf") if keyword in part)
    if "if" in part:
        yield [{"allOf": [part["if"], *_listed(part, "then")]}, part.get("else", {})]
    yield from ([dependent, {}] for dependent in part.get("dependentSchemas", {}).values())
    if containers := [value for value in _constants(part) if isinstance(value, list | dict)]:
        yield list(map(_only, containers))


def _only(container: list[Any] | dict[str, Any]) -> Part:
    """Tells the members of a constant list or object their values."""
    if isinstance(container, list):
        return {"type": ["array"], "prefixItems": [{"const": item} for item in container]}
    properties = {key: {"const": value} for key, value in container.items()}
    return {"type": ["object"], "properties": properties, "required": list(container)}


def _mentioned_types(part: Part) -> list[str]:
    if constants := _constants(part):
        return list(map(json_type, constants))
    return part.get("type") or [name for keyword, name in _TYPE_HINTS.items() if keyword in part]


def _constants(part: Part) -> list[Any]:
    return _listed(part, "const") or part.get("enum", [])


def _listed(part: Part, keyword: str) -> list[Any]:
    return [part[keyword]] if keyword in part else []


def _is_among(value: Any, types: set[str]) -> bool:
    return json_type(value) in types or (json_type(value) == "integer" and "number" in types)


def _distinct(values: list[Any]) -> list[Any]:
    """To Python, True is 1."""
    return list({repr(value): value for value in values}.values())


def _list_of(key: str, elements: list[Element]) -> Element:
    return Element(key, children=[dataclasses.replace(element, key="item") for element in elements], is_repeated=True)


def _children_without_ns(text: str) -> list[Element]:
    children, at = [], 0
    while found := _CHILD_WITHOUT_NS.match(text, at):
        children.append(Element(found[1], found[2]))
        at = found.end()
    return children if at == len(text) else []


def _untyped(shape: _Shape) -> Any:
    return shape.of([_untyped(member.shapes[0]) if member.children else member.text for member in shape.members])
