"""Writes things to look up into training text.

Prose seldom makes a model fetch an exact detail from far back, so an indexer that sees only prose hardly learns to.
Here short records, such as `mirror = 4f09c2`, are scattered over a sequence, each of them twice. They share a few
forms, so that finding the earlier one takes its name and not only its look.
"""

import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_FORMS = (
    " {name} = {value}\n",
    ' "{name}": "{value}",\n',
    " | {name} | {value} |\n",
    " {name} ({value})\n",
    " {name} {phrase} {value}.\n",
    " {phrase} {name}: {value}\n",
    " {phrase} {name} {word} {value}.\n",
)
_FORMS_IN_A_SEQUENCE = 2
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
_CODES = (string.digits, string.digits, string.digits + "-./", string.digits + "abcdef", string.ascii_uppercase)
"""The alphabets of values. Plain numbers are the commonest, and the hardest to tell apart."""


def with_records(sequence: np.ndarray, tokenizer: Any, share: float, rng: np.random.Generator) -> np.ndarray:
    """A sequence of the same length, of which up to `share` is records. Its first token stays, and its last ones go."""
    words = tokenizer.decode(sequence, skip_special_tokens=True).split() or _SYLLABLES
    writers = [_writer(words, rng) for _ in range(_FORMS_IN_A_SEQUENCE)]
    records: list[list[int]] = []
    room = int(share * (len(sequence) - 1))
    while True:
        write = writers[rng.integers(len(writers))]
        record = tokenizer(write(), add_special_tokens=False)["input_ids"]
        if not 0 < 2 * len(record) <= room:
            break
        records += [record, record]
        room -= 2 * len(record)

    inserted = [token for record in records for token in record]
    prose = sequence[: len(sequence) - len(inserted)]
    places = rng.integers(1, len(prose) + 1, len(records))
    return np.insert(prose, np.repeat(places, [len(record) for record in records]), inserted)


def _writer(words: Sequence[str], rng: np.random.Generator) -> Callable[[], str]:
    """Writes records that are alike but for their names and values. It takes its words from the text."""

    def draw(items: Sequence[str], fewest: int = 1, most: int = 1) -> list[str]:
        return [items[i] for i in rng.integers(len(items), size=rng.integers(fewest, most + 1))]

    (form,), (word,) = draw(_FORMS), draw(words)
    start = int(rng.integers(len(words)))
    phrase = " ".join(words[start : start + int(rng.integers(2, 6))])
    (alphabet,) = draw([*_CODES, ""])

    def write() -> str:
        name = "".join(draw(words) if rng.random() < 0.5 else draw(_SYLLABLES, 2, 3))
        name = name.capitalize() if rng.random() < 0.5 else name
        value = "".join(draw(alphabet, 3, 8)) if alphabet else " ".join(draw(words, 1, 3))
        return form.format(name=name, value=value, phrase=phrase, word=word)

    return write
