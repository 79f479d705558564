"""Key-value recall over bytes: the task that `tiny-m3` is trained and tested on.

A text is filler sentences with facts among them, and a question repeats a fact's words up to its code:

    The code of KXQMB is 48213577. A baker paints the gate. Quiz: the code of KXQMB is 48213577.

Every draw is a call of `random.Random.random`, the one method whose sequence Python promises never to change.
"""

import functools
import itertools
import random
import string
from collections.abc import Callable, Sequence

from msa_jax.checks import SEED_MAX, checked_float, checked_int

CODE_DIGITS = 8
_FACT = "The code of {} is {}. "
_QUESTION = "Quiz: the code of {} is "
_NAME_LETTERS = 5
_FACT_BYTES = len(_FACT.format("N" * _NAME_LETTERS, "0" * CODE_DIGITS))
_QUESTION_BYTES = len(_QUESTION.format("N" * _NAME_LETTERS))
_ANSWERED_BYTES = _QUESTION_BYTES + CODE_DIGITS + len(". ")
_BYTES_PER_FACT = 320
_WINDOW = 16 * 128
"""What M3's 16 blocks would cover if they were the last ones."""

_SUBJECTS = ("A fox", "A baker", "The cat", "The sailor", "My aunt", "Our neighbour", "An old owl", "Someone")
_VERBS = ("sees", "finds", "paints", "passes", "watches", "draws", "guards", "remembers")
_OBJECTS = ("a hat", "a boat", "the gate", "the river", "a red kite", "the garden", "an empty barn", "the long road")
_ENDINGS = ("", " again", " at dawn", " today", " in the rain", " after lunch", " once a week", " without a word")

type _Draw = Callable[[], float]


def recall_prompt(length: int, seed: int) -> tuple[str, str]:
    """A prompt of exactly `length` ASCII bytes that ends in a question, and the digits that answer it.

    About one fact in every 320 bytes gives the code of some name, and one of them is asked for. Where `length` leaves
    room, that one lies before the last 2,048 bytes, out of reach of a window of 16 blocks. The same arguments always
    give the same strings.
    """
    length = checked_int("length", length, _FACT_BYTES + _QUESTION_BYTES)
    seed = checked_int("seed", seed, 0, SEED_MAX)
    draw = random.Random(f"prompt {length} {seed}").random
    (name, code), *others = _facts(draw, max(length // _BYTES_PER_FACT, 1))
    sentences = [_FACT.format(*fact) for fact in others]
    sentences += _filler(draw, length - _QUESTION_BYTES - (len(others) + 1) * _FACT_BYTES)
    sentences.sort(key=lambda _: draw())
    starts = list(itertools.accumulate(map(len, sentences), initial=0))
    far = sum(start + _FACT_BYTES <= length - _WINDOW for start in starts)
    sentences.insert(int(draw() * (far or len(starts))), _FACT.format(name, code))
    return "".join(sentences) + _QUESTION.format(name), code


def recall_document(length: int, seed: int, density: float) -> tuple[str, list[int]]:
    """A training text of exactly `length` bytes, and the offset of each answer in it.

    Each fact is asked for once, somewhere after it. Facts and answered questions take up the share `density` of the
    bytes. The random stream is not that of any `recall_prompt`, whatever the seeds.
    """
    pair = _FACT_BYTES + _ANSWERED_BYTES
    length = checked_int("length", length, pair)
    seed = checked_int("seed", seed, 0, SEED_MAX)
    density = checked_float("density", density, 0, 1, above=True)
    draw = random.Random(f"document {length} {seed}").random
    facts = _facts(draw, max(int(length * density) // pair, 1))
    placed = [(draw(), sentence, False) for sentence in _filler(draw, length - len(facts) * pair)]
    # Holding the questions back makes some of them span the whole text.
    quiz_start = draw()
    for name, code in facts:
        stated = draw()
        earliest = max(stated, quiz_start)
        placed.append((stated, _FACT.format(name, code), False))
        placed.append((earliest + draw() * (1 - earliest), f"{_QUESTION.format(name)}{code}. ", True))
    _, sentences, asks = zip(*sorted(placed, key=lambda item: item[0]), strict=True)
    starts = itertools.accumulate(map(len, sentences), initial=0)
    return "".join(sentences), [start + _QUESTION_BYTES for start in itertools.compress(starts, asks)]


def _pick(draw: _Draw, options: Sequence[str]) -> str:
    return options[int(draw() * len(options))]


def _facts(draw: _Draw, count: int) -> list[tuple[str, str]]:
    """Names, all different, with their codes."""
    codes: dict[str, str] = {}
    while len(codes) < count:
        name = "".join([_pick(draw, string.ascii_uppercase) for _ in range(_NAME_LETTERS)])
        codes[name] = f"{int(draw() * 10**CODE_DIGITS):0{CODE_DIGITS}}"
    return list(codes.items())


def _filler(draw: _Draw, size: int) -> list[str]:
    """Sentences of `size` bytes in all. Spaces stand in where not even the shortest fits."""
    every, by_length = _sentences()
    shortest, longest = min(by_length), max(by_length)
    sentences = []
    while size > longest or (size >= shortest and size not in by_length):
        sentence = _pick(draw, every)
        if size - len(sentence) >= shortest:
            sentences.append(sentence)
            size -= len(sentence)
    return [*sentences, _pick(draw, by_length[size]) if size >= shortest else " " * size]


@functools.cache
def _sentences() -> tuple[list[str], dict[int, list[str]]]:
    """Every filler sentence, and the same by length."""
    every = ["{} {} {}{}. ".format(*words) for words in itertools.product(_SUBJECTS, _VERBS, _OBJECTS, _ENDINGS)]
    return every, {size: list(group) for size, group in itertools.groupby(sorted(every, key=len), len)}
