"""What a caller asks of an answer, as a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import llguidance

from msa_jax.frontend.grammar.width import Widths
from msa_jax.frontend.schemas.normal import LIST_OF_SUBSCHEMAS, NOTHING, ONE_SUBSCHEMA, SUBSCHEMAS_BY_KEY, Part, Schema

MAX_PATTERN_OPERATORS = 2000
"""Of groups and quantifiers. One mask takes time in the square of their number, which compiling does not show."""

_JSON_OPTIONS = {
    # With no bound, a model that would rather say something else writes blanks until its tokens run out.
    "whitespace_pattern": r"[ \t\n]{1,20}",
    # It cannot tell that the branches of Pydantic's tagged unions exclude each other. The finished answer is checked.
    "coerce_one_of": True,
}
_OUTWARDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_WIDEST_BOUND = 2**63 - 1
"""llguidance fails on a bound from here outwards, with which schemas spell int64 or double. The answer is checked."""
_KNOWN_FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
"""llguidance refuses any other, though JSON Schema makes it a mere annotation."""
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)"
_REAL_DAY = f"^({_LEAP_YEAR}-|{_YEAR}-(0[013-9]|1[0-2]|02-([01]|2[0-8])))"
_REAL_SECOND = "[0-9]:[0-9]{2}:[0-5]"
_UUID = "^H{8}-H{4}-VH{3}-[89abAB]H{3}-H{12}$".replace("H", "[0-9a-fA-F]")
_FORMAT_PATTERNS = {
    # By itself, llguidance allows the year 0, 29 February in any year, and a leap second in any minute.
    "date": [_REAL_DAY],
    "time": [_REAL_SECOND],
    "date-time": [_REAL_DAY, _REAL_SECOND],
    **{f"uuid{version}": [_UUID.replace("V", version)] for version in "1345678"},  # Pydantic's
}

_WIDEST_CLASSES = {"d": r"\p{Nd}", "s": r"\s\x1c-\x1f\x{feff}", "w": r"\p{L}\p{N}_"}
_SCHEMA_CLASSES = {"d": "0-9", "s": r"\x20\t\n\r\f", "w": "0-9A-Za-z_"}
_REGEX_CLASSES = {"d": "0-9", "s": r"\s", "w": _WIDEST_CLASSES["w"]}


def json_grammar(schema: Schema) -> str:
    widths = Widths(schema)
    definitions = {str(index): _for_llguidance(part, widths) for index, part in enumerate(schema.definitions)}
    return _grammar("%json " + json.dumps({"$ref": "#/$defs/0", "$defs": definitions, "x-guidance": _JSON_OPTIONS}))


def regex_grammar(pattern: str) -> str:
    _check_pattern(pattern)
    return _grammar(f"/{llguidance.regex_to_lark(_with_portable_classes(pattern, _REGEX_CLASSES), '')}/")


def choice_grammar(choices: Iterable[str], after: Sequence[int] = ()) -> str:
    """One of `choices`, as text, `after` these tokens."""
    # As one terminal, since the parser follows at most 2,000 rules at once.
    tokens = "".join(f"<[{token}]> " for token in after)
    return _grammar(f"{tokens}CHOICE\nCHOICE: {' | '.join(map(json.dumps, choices))}")


def _grammar(rule: str) -> str:
    # With forcing, fixed text is spelled as the tokenizer would, which turns "<filename>" into a special token.
    return llguidance.LLMatcher.grammar_from_lark(f'%llguidance {{"no_forcing": true}}\nstart: {rule}')


def _for_llguidance(part: Part, widths: Widths) -> Any:
    if part == NOTHING:
        return False
    widths.check(part)
    changed = dict(part)
    for keyword, value in part.items():
        if keyword in ONE_SUBSCHEMA:
            changed[keyword] = _for_llguidance(value, widths)
        elif keyword in LIST_OF_SUBSCHEMAS:
            changed[keyword] = [_for_llguidance(member, widths) for member in value]
        elif keyword in SUBSCHEMAS_BY_KEY:
            changed[keyword] = {key: _for_llguidance(member, widths) for key, member in value.items()}
        elif keyword in _OUTWARDS and _OUTWARDS[keyword] * value >= _WIDEST_BOUND:
            del changed[keyword]
    if part.get("propertyNames") in ({}, {"type": ["string"]}):  # Zod's records have it, and it rules nothing out.
        del changed["propertyNames"]
    for pattern in part.get("patternProperties", ()):
        _check_pattern(pattern)
    if "pattern" in part:
        _check_pattern(part["pattern"])
        changed["pattern"] = _with_portable_classes(part["pattern"], _SCHEMA_CLASSES)
    if "format" in part and part["format"] not in _KNOWN_FORMATS:
        del changed["format"]
    if patterns := _FORMAT_PATTERNS.get(part.get("format", "")):
        changed["allOf"] = [*changed.get("allOf", []), *({"pattern": pattern} for pattern in patterns)]
    return changed


def _check_pattern(pattern: str) -> None:
    unescaped = re.sub(r"(?s)\\.", "", pattern)
    if unescaped.endswith("\\"):
        raise ValueError("a pattern ends in a lone backslash")
    if (count := len(re.findall(r"\(\??|[?*{]", unescaped))) > MAX_PATTERN_OPERATORS:
        raise ValueError(f"a pattern has {count} groups and quantifiers; the limit is {MAX_PATTERN_OPERATORS}")


def _with_portable_classes(pattern: str, narrowest: dict[str, str]) -> str:
    r"""Dialects disagree on what \d, \s and \w hold beyond ASCII, and an answer must pass the caller's own check.

    So where a class admits characters it is given its narrowest meaning, and where it excludes them its widest.
    """
    negated = False

    def rewrite(found: re.Match[str]) -> str:
        nonlocal negated
        letter = found[1]
        if letter is None:
            negated = {"[^": True, "]": False}.get(found[0], negated)
            return found[0]
        members = (_WIDEST_CLASSES if letter.isupper() != negated else narrowest)[letter.lower()]
        return f"[^{members}]" if letter.isupper() else f"[{members}]"

    return re.sub(r"\\([dswDSW])|\\.|\[\^|\]", rewrite, pattern)
