"""Keeps a message's text from being read as control tokens: those with which the template opens and closes turns.

Wherever a caller's string could form such a token, one character is swapped for a secret number before the template
runs. So the control tokens that show in the rendered text are the template's own. The characters are then swapped
back, and tokenized as ordinary text.
"""

import functools
import json
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from tokenizers import Tokenizer

_FIELDS = frozenset({"role", "content", "type", "function", "name", "arguments", "description", "parameters"})
"""Templates look these up, so they stay as they are."""
_CORE = re.compile(r"[^\W_](?:.*[^\W_])?", re.DOTALL)
"""From the first letter or digit to the last."""


class ControlTokens:
    def __init__(self, tokenizer: Any, template: str, is_m3: bool) -> None:
        """They are the special tokens, M3's markers, and the other added tokens that `template` holds."""
        self._tokenizer = tokenizer
        self._ids = {
            token.content: index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip() and (token.special or token.content in template or token.content[:3] == "]<]")
        }
        self._secret = f"{secrets.randbits(96):030d}"
        """Digits pass unchanged through whatever a template does to a string."""
        self._hidden = re.compile(self._secret + r"(\d{7})")
        tokens = sorted(self._ids, key=len, reverse=True)
        either = "|".join(map(re.escape, tokens)) or "(?!)"
        self._token = re.compile(f"({either})")
        self._beginnings = _by_character({token[:cut] for token in tokens for cut in range(1, len(token))}, -1)
        self._endings = _by_character({token[cut:] for token in tokens for cut in range(1, len(token))}, 0)
        # M3 itself writes the special token <filename> to open an argument of that name. It must read back the same.
        named = tokenizer.special_tokens_map.values()
        tags = [t for t in tokens if is_m3 and re.fullmatch(r"<\w+>", t) and t not in template and t not in named]
        self._middles = {middle for token in set(tokens).difference(tags) for middle in _middles(token)} - _FIELDS

    def hide(self, value: Any) -> Any:
        """`value`, which is JSON, with no control token left in its strings."""
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        if not isinstance(value, str):
            return value
        places = set()
        at = 0
        while found := self._token.search(value, at):
            places.add(found.start())
            at = found.start() + 1  # Tokens may overlap.
        # What the template puts beside the string could complete a token, also after trimming the string.
        for end in {len(value), len(value.rstrip())}:
            if value.endswith(self._beginnings.get(value[end - 1 : end], ()), 0, end):
                places.add(end - 1)
        for start in {0, len(value) - len(value.lstrip())}:
            if value.startswith(self._endings.get(value[start : start + 1], ()), start):
                places.add(start)
        # So could what it puts on both sides, as M3's does with an argument's key.
        if value.strip() in self._middles:
            places.add(len(value) - len(value.lstrip()))
        return self._without(value, sorted(places))

    def tokenize(self, rendered: str, tokenize: Callable[[str], Sequence[int]]) -> Sequence[int]:
        """The ids of what a template made of hidden strings. `tokenize` is the usual way, which mostly serves."""
        pieces = self._token.split(rendered)
        pieces[::2] = [self._hidden.sub(lambda found: chr(int(found[1])), text) for text in pieces[::2]]
        text = "".join(pieces)
        ids = tokenize(text)
        control_ids = set(self._ids.values())
        # The ids are counted too, since a tokenizer's normalizer can make a control token of other characters.
        if self._token.split(text) == pieces and sum(token in control_ids for token in ids) <= len(pieces) // 2:
            return ids
        twin, original_ids = self._twin
        pieces[1::2] = map(self._alias, pieces[1::2])
        return [original_ids.get(token, token) for token in twin.encode("".join(pieces), add_special_tokens=False).ids]

    def _without(self, text: str, places: list[int]) -> str:
        parts = []
        start = 0
        for place in places:
            parts += [text[start:place], f"{self._secret}{ord(text[place]):07d}"]
            start = place + 1
        return "".join(parts) + text[start:]

    def _alias(self, token: str) -> str:
        return f"<{self._secret}:{self._ids[token]}>"

    @functools.cached_property
    def _twin(self) -> tuple[Tokenizer, dict[Any, int]]:
        """The tokenizer with its control tokens under secret names, and the original id of each of its added tokens."""
        description = json.loads(self._tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        added = description["added_tokens"]
        for token in added:
            if token["content"] in self._ids:
                token["content"] = self._alias(token["content"])
        twin = Tokenizer.from_str(json.dumps(description))
        return twin, {twin.token_to_id(token["content"]): token["id"] for token in added}


def _by_character(strings: set[str], place: int) -> dict[str, tuple[str, ...]]:
    characters = {string[place] for string in strings}
    return {character: tuple(string for string in strings if string[place] == character) for character in characters}


def _middles(token: str) -> list[str]:
    """What is left of a token without some of its brackets: "/a" and "a" of "</a>"."""
    if not (core := _CORE.search(token)):
        return []
    return [token[start:end] for start in range(1, core.start() + 1) for end in range(core.end(), len(token))]
