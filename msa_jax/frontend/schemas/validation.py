"""Checks values against a schema with jsonschema, within a budget of work.

This runs between the engine's steps, and the schema is a caller's. Left to itself, jsonschema takes exponential time
over nested unions, and Python's `re` over some patterns. So unions stop at a branch's first error, each reference is
followed once for a value, patterns go to RE2, which never backtracks, and every keyword is paid for.
"""

import contextvars
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

import jsonschema
import re2
from jsonschema import Draft202012Validator, ValidationError

from msa_jax.frontend.schemas.normal import Part, Schema

FIRST_STEPS = 10_000
STEPS_PER_CHARACTER = 20

_FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
"""Those that jsonschema checks whatever else is installed."""
_CODE_POINT = re.compile(r"\\u([0-9a-fA-F]{4})|\\.")

type _Errors = Iterable[ValidationError]


class TooMuchWork(Exception):
    pass


class Budget:
    """The work that checking one reply may take. A step is about the time of one keyword on one value."""

    def __init__(self) -> None:
        self._steps = FIRST_STEPS

    def earn(self, characters: int) -> None:
        """For text that the model has written."""
        self._steps = max(self._steps, 0) + STEPS_PER_CHARACTER * characters

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise TooMuchWork


class Validator:
    """Its methods raise `TooMuchWork`. It remembers the values that it has seen, which must not change."""

    def __init__(self, schema: Schema, budget: Budget) -> None:
        self.schema, self.budget = schema, budget
        self._patterns: dict[str, Any] = {}
        self._verdicts: dict[tuple[str, int], tuple[Any, str | None, tuple[Any, ...]]] = {}
        """By reference and value: the value, which keeps its id in use, and the message and path of its first error."""

    def error(self, value: Any, part: Part) -> str | None:
        """Why `value` does not fit `part` of the schema, or None if it does."""
        self.budget.spend(1)
        previous = _current.set(self)
        try:
            error = next(_ROOT.descend(value, part), None)
        except RecursionError:
            raise TooMuchWork from None
        finally:
            _current.reset(previous)
        return error and f"at {error.json_path:.100}, {error.message:.200}"

    def matches(self, pattern: str, text: str) -> bool:
        """A pattern that RE2 cannot compile, such as one with look-around, is taken to match."""
        if pattern not in self._patterns:
            self.budget.spend(20 + len(pattern) // 4)
            self._patterns[pattern] = compiled = _compiled(pattern)
            self.budget.spend(500 if compiled is None else compiled.programsize // 20)
        if (compiled := self._patterns[pattern]) is None:
            return True
        self.budget.spend(1 + len(text) * compiled.programsize // 4000)
        return compiled.search(text.encode(errors="replace")) is not None

    def parts_for_key(self, part: Part, key: str) -> list[Part]:
        """What `properties` and `patternProperties` say of one key."""
        named = [part["properties"][key]] if key in part.get("properties", ()) else []
        return named + [
            each for pattern, each in part.get("patternProperties", {}).items() if self.matches(pattern, key)
        ]

    def in_place(self, parts: Iterable[Part]) -> list[Part]:
        """`parts`, with all that they refer to or combine: whatever may apply to the same value. Each comes once."""
        found: dict[int, Part] = {}
        waiting = list(parts)
        while waiting:
            self.budget.spend(1)
            if id(part := waiting.pop()) not in found:
                found[id(part)] = part
                waiting += [other for keyword in ("allOf", "anyOf", "oneOf") for other in part.get(keyword, ())]
                waiting += [part[keyword] for keyword in ("then", "else") if keyword in part]
                waiting += part.get("dependentSchemas", {}).values()
                waiting += [self.schema.referent(part["$ref"])] if "$ref" in part else []
        return list(found.values())

    def follow(self, check: Any, reference: str, value: Any) -> _Errors:
        key = reference, id(value)
        if key not in self._verdicts:
            self._verdicts[key] = value, "the schema refers to itself without end", ()
            try:
                error = next(check.descend(value, self.schema.referent(reference)), None)
            finally:
                del self._verdicts[key]
            self._verdicts[key] = (value, error.message, tuple(error.path)) if error else (value, None, ())
        _, message, path = self._verdicts[key]
        if message is not None:
            yield ValidationError(message, path=path)


_current: contextvars.ContextVar[Validator] = contextvars.ContextVar("validator")
"""jsonschema gives a keyword's function no state of its own."""


@functools.lru_cache(maxsize=128)
def _compiled(pattern: str) -> Any:
    options = re2.Options()
    options.max_mem, options.log_errors, options.never_capture = 2**19, False, True
    spelled = _CODE_POINT.sub(lambda escape: f"\\x{{{escape[1]}}}" if escape[1] else escape[0], pattern)
    try:
        return re2.compile(spelled.encode(errors="replace"), options)
    except re2.error:
        return None


def _ref(check: Any, reference: str, value: Any, _: Part) -> _Errors:
    return _current.get().follow(check, reference, value)


def _any_of(check: Any, branches: list[Part], value: Any, _: Part) -> _Errors:
    for branch in branches:
        if next(check.descend(value, branch), None) is None:
            return []
    return [ValidationError("the value fits no branch of anyOf")]


def _one_of(check: Any, branches: list[Part], value: Any, _: Part) -> _Errors:
    _current.get().budget.spend(len(branches))
    count = [next(check.descend(value, branch), None) for branch in branches].count(None)
    return [] if count == 1 else [ValidationError(f"the value fits {count} branches of oneOf")]


def _pattern(_: Any, pattern: str, value: Any, __: Part) -> _Errors:
    if isinstance(value, str) and not _current.get().matches(pattern, value):
        yield ValidationError(f"{value!r:.80} does not match {pattern!r:.80}")


def _pattern_properties(check: Any, patterns: dict[str, Part], value: Any, _: Part) -> _Errors:
    for key in value if isinstance(value, dict) else ():
        for part in _current.get().parts_for_key({"patternProperties": patterns}, key):
            yield from check.descend(value[key], part, path=key)


def _other_properties(check: Any, rule: Part, value: Any, parts: list[Part]) -> _Errors:
    """Applies `rule` to the keys that none of `parts` names."""
    validator = _current.get()
    for key in value if isinstance(value, dict) else ():
        validator.budget.spend(len(parts))
        if not any(validator.parts_for_key(part, key) for part in parts):
            yield from check.descend(value[key], rule, path=key)


def _additional_properties(check: Any, rule: Part, value: Any, part: Part) -> _Errors:
    return _other_properties(check, rule, value, [part])


def _unevaluated_properties(check: Any, rule: Part, value: Any, part: Part) -> _Errors:
    """Here and for items, a branch counts as evaluated even if the value does not fit it. Only tools have them."""
    parts = _current.get().in_place([part])
    return [] if any("additionalProperties" in each for each in parts) else _other_properties(check, rule, value, parts)


def _unevaluated_items(check: Any, rule: Part, value: Any, part: Part) -> _Errors:
    parts = _current.get().in_place([part])
    if isinstance(value, list) and not any("items" in each or "contains" in each for each in parts):
        for index in range(max(len(each.get("prefixItems", ())) for each in parts), len(value)):
            yield from check.descend(value[index], rule, path=index)


def _multiple_of(_: Any, factor: float, value: Any, __: Part) -> _Errors:
    """In decimal, as both were written. In binary, 19.99 is no multiple of 0.01."""
    if type(value) in (int, float) and (abs(value) == float("inf") or Fraction(str(value)) % Fraction(str(factor))):
        yield ValidationError(f"{value} is not a multiple of {factor}")


def _paid(keyword: str, function: Callable[..., _Errors | None]) -> Callable[..., _Errors]:
    def paid(check: Any, rule: Any, value: Any, part: Part) -> Iterator[ValidationError]:
        budget = _current.get().budget
        budget.spend(1 + _further_steps(keyword, rule, value))
        for error in function(check, rule, value, part) or ():
            # Some messages hold the whole value, or the whole rule.
            budget.spend(0 if error.path else len(error.message) // 200)
            yield error

    return paid


def _further_steps(keyword: str, rule: Any, value: Any) -> int:
    """For the loops that call no other keyword."""
    if keyword in ("items", "contains", "propertyNames", "unevaluatedItems", "prefixItems"):
        return len(value) if isinstance(value, list | dict) else 0
    if keyword == "uniqueItems":
        return len(value) ** 2 // 20 if isinstance(value, list) else 0
    if keyword == "dependentRequired":
        return (len(rule) + sum(map(len, rule.values()))) // 16
    if keyword in ("allOf", "dependentSchemas"):
        return len(rule)
    if keyword == "properties":
        return len(rule) // 64 + (min(len(rule), len(value)) if isinstance(value, dict) else 0)
    return len(rule) // 16 if isinstance(rule, list | dict) else 0


_KEYWORDS = Draft202012Validator.VALIDATORS | {
    "$ref": _ref,
    "anyOf": _any_of,
    "oneOf": _one_of,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "unevaluatedProperties": _unevaluated_properties,
    "unevaluatedItems": _unevaluated_items,
    "multipleOf": _multiple_of,
}
_ROOT = jsonschema.validators.extend(
    Draft202012Validator, {keyword: _paid(keyword, function) for keyword, function in _KEYWORDS.items()}
)({}, format_checker=_FORMATS)
