"""Structured output: llguidance says which tokens may come next, from the end of the reasoning on."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import llguidance
import numpy as np

from msa_jax.frontend.chat.reply import END_THINK, THINK, Start

_JSON_OPTIONS = {"whitespace_pattern": r"[ \t\n]{1,20}"}
"""With no bound, a model that would rather say something else writes blanks until its tokens run out."""
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)"
_REAL_DAY = f"^({_LEAP_YEAR}-|{_YEAR}-(0[013-9]|1[0-2]|02-([01]|2[0-8])))"
_REAL_SECOND = "[0-9]:[0-9]{2}:[0-5]"
_FORMAT_PATTERNS = {"date": [_REAL_DAY], "time": [_REAL_SECOND], "date-time": [_REAL_DAY, _REAL_SECOND]}
"""By itself, llguidance allows the year 0, 29 February in any year, and a leap second in any minute."""
_WORD_CLASSES = {r"\w": r"[\p{L}\p{N}_]", r"\W": r"[^\p{L}\p{N}_]"}
"""As in Python. Rust's words also hold combining marks, so an answer could fail the caller's own check."""
_ABOUT_THE_WRAPPER = re.compile(r"\Aat \d+\(\d+\): |\n *1 \| %llguidance.*|<non-verbose/>", re.DOTALL)
"""The parts of an error that point into the Lark grammar, which the caller never sees."""


class Grammars:
    """One tokenizer's vocabulary as llguidance wants it, which takes about a second to build."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._eos_token_ids = list(eos_token_ids)
        self._vocab_size = vocab_size
        self._tokenizer = tokenizer
        size = max(vocab_size, len(tokenizer))
        description = tokenizer.backend_tokenizer.to_str()
        self.tokens = llguidance.LLTokenizer(description, size, self._eos_token_ids or None)
        added = tokenizer.get_added_vocab()
        self.tags: dict[int, str] = {added[tag]: tag for tag in (THINK, END_THINK) if tag in added}
        self.any_tag = self._mask_of(self.tags)
        self.all_but_eos = self._mask_of(range(vocab_size)) & ~self._mask_of(self._eos_token_ids)

    def guides(self, structure: Mapping[str, Any], start: Start, count: int) -> list["Guide"]:
        """One for each of `count` samples. `structure` is a checked `structured_outputs`."""
        if not self._eos_token_ids:
            raise ValueError("structured_outputs needs an end-of-sequence token, and this model has none")
        matcher = self._matcher(_rule(structure))
        return [Guide(self, matcher.deep_copy(), start) for _ in range(count)]

    def opening_guides(self, openings: Iterable[str], start: Start, count: int) -> list["Guide"]:
        """These make the answer begin with one of `openings`, and leave the rest of it free."""
        each = [self._tokenizer.encode(text, add_special_tokens=False) for text in openings]
        matcher = self._matcher(" | ".join(" ".join(f"<[{token}]>" for token in tokens) for tokens in each))
        return [Guide(self, matcher.deep_copy(), start, only_opening=True) for _ in range(count)]

    def token_bytes(self, token: int) -> bytes:
        return self.tokens.decode_bytes([token])

    def _mask_of(self, tokens: Iterable[int]) -> np.ndarray:
        bits = np.isin(np.arange(-(-self._vocab_size // 32) * 32), list(tokens))
        return np.packbits(bits, bitorder="little").view(np.uint32)

    def _matcher(self, rule: str) -> llguidance.LLMatcher:
        # With forcing, fixed text is spelled as the tokenizer would, which turns "<filename>" into a special token.
        grammar = llguidance.LLMatcher.grammar_from_lark(f'%llguidance {{"no_forcing": true}}\nstart: {rule}')
        matcher = llguidance.LLMatcher(self.tokens, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Shows a grammar that nothing matches.
        if matcher.is_error():
            raise _error(matcher)
        return matcher


class Guide:
    """Follows one sample. A mask has a bit for each token, which is set if the token may come next."""

    def __init__(
        self, grammars: Grammars, matcher: llguidance.LLMatcher, start: Start, only_opening: bool = False
    ) -> None:
        self._grammars = grammars
        self._matcher = matcher
        self._state: Start | Literal["free"] = start
        self._only_opening = only_opening
        self._tail = b""
        """The end of the reasoning so far, as the closing tag may come in several tokens."""

    def mask(self) -> np.ndarray | None:
        grammars = self._grammars
        if self._state == "free":
            return None
        if self._state == "reasoning":
            return grammars.all_but_eos  # Or there would be no answer.
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(grammars.any_tag)]
        if self._matcher.is_error():
            raise _error(self._matcher)
        return mask | grammars.any_tag if self._state == "undecided" else mask

    def push(self, token: int) -> None:
        if self._state == "reasoning":
            self._reason(token)
        elif self._state == "undecided" and token in self._grammars.tags:
            self._state = "reasoning" if self._grammars.tags[token] == THINK else "answer"
        elif self._state != "free":
            self._answer([token])

    def _reason(self, token: int) -> None:
        text = self._tail + self._grammars.token_bytes(token)
        _, closed, rest = text.partition(END_THINK.encode())
        self._tail = text[-len(END_THINK) :]
        if closed:
            self._answer(self._grammars.tokens.tokenize_bytes(rest) if rest else [])

    def _answer(self, tokens: list[int]) -> None:
        if tokens and not self._matcher.consume_tokens(tokens):
            raise _error(self._matcher)
        self._state = "free" if self._only_opening and self._matcher.is_accepting() else "answer"


def _rule(structure: Mapping[str, Any]) -> str:
    """In llguidance's dialect of Lark."""
    ((kind, value),) = structure.items()
    if kind == "json":
        try:
            return "%json " + json.dumps(_with_real_dates(value) | {"x-guidance": _JSON_OPTIONS})
        except RecursionError:
            raise ValueError("structured_outputs is nested too deeply") from None
    if kind == "regex":
        pattern = re.sub(r"\\.", lambda escape: _WORD_CLASSES.get(escape[0], escape[0]), value)
        return f"/{llguidance.regex_to_lark(pattern, 'd')}/"  # With "d", a digit is an ASCII one.
    # As one terminal, since the parser follows at most 2,000 rules at once.
    return "CHOICE\nCHOICE: " + " | ".join(map(json.dumps, value))


def _with_real_dates(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_with_real_dates(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    changed = dict(schema)
    for key, value in schema.items():
        if key in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
            changed[key] = {name: _with_real_dates(member) for name, member in value.items()}
        elif key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            changed[key] = _with_real_dates(value)
    patterns = _FORMAT_PATTERNS.get(str(schema.get("format")))
    if patterns and isinstance(others := changed.get("allOf", []), list):
        changed["allOf"] = [*others, *({"pattern": pattern} for pattern in patterns)]
    return changed


def _error(matcher: llguidance.LLMatcher) -> ValueError:
    cause = " ".join(_ABOUT_THE_WRAPPER.sub("", matcher.get_error()).split())
    cause = "no text can match it" if cause.startswith("NoExtension") else cause
    return ValueError(f"structured_outputs cannot be followed: {cause:.300}")
