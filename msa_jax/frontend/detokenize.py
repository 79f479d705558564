"""A completion's text, token by token: what its tokens add to the prompt's text, up to a stop string.

Whole completions and streams both go through `TextStream`, so they agree wherever they are cut.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

_BROKEN = "\ufffd"
"""What a tokenizer gives for bytes that are not a character, or not yet."""
_CHARACTER_TOKENS = 4
"""The most tokens that one character takes, as UTF-8 has up to four bytes."""
_WINDOW = 12


class Vocabulary:
    """What all the streams of one Transformers tokenizer share. With None for the tokenizer, no token has text."""

    def __init__(self, tokenizer: Any) -> None:
        self.special: dict[int, str] = {}
        self.ordinary: frozenset[int] = frozenset()
        """A model's vocabulary is often padded with ids that are neither special nor ordinary."""
        self.decode: Callable[[list[int]], str] = lambda tokens: ""
        if tokenizer is None:
            return
        added = tokenizer.added_tokens_decoder
        self.special = {token: entry.content for token, entry in added.items() if entry.special}
        if tokenizer.is_fast:
            self.decode = functools.partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
        else:
            self.special.update(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True))
            self.decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self.ordinary = frozenset(tokenizer.get_vocab().values()).difference(self.special)

    @functools.cached_property
    def any_word(self) -> list[int]:
        """A token that can stand for the text before a completion."""
        return next(([token] for token in sorted(self.ordinary) if self.decode([token]).isalnum()), [])


class TextStream:
    """Takes tokens with `push` and gives text with `take`. Neither gets slower as the completion grows.

    Args:
        prompt: Its last tokens decide how the first new one is spelled.
        stop: Strings that end the text. They may hold special tokens, even those that are skipped.
        stop_ids: The tokens that end the completion. A special one among them is never shown.
        min_tokens: A stop string that ends within this many tokens is ordinary text.
        always_shown: Special tokens, as text, that are not skipped.
        answer_in: Takes each new piece of text and whether it is the last, and gives the part that belongs to a chat's
            answer. Only that part is searched for stop strings and given out.
        keep_first_space: SentencePiece drops the space that opens a text, as one that it has added itself. Where a
            grammar has asked for each byte, that space is part of the answer.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        stop: Sequence[str] = (),
        *,
        skip_special_tokens: bool = True,
        stop_ids: Collection[int] = (),
        min_tokens: int = 0,
        always_shown: Collection[str] = (),
        answer_in: Callable[[str, bool], str] | None = None,
        keep_first_space: bool = False,
    ) -> None:
        self._vocabulary = vocabulary
        self._answer_in = answer_in
        self._hidden = vocabulary.special if skip_special_tokens else vocabulary.special.keys() & stop_ids
        if always_shown:
            self._hidden = {token for token in self._hidden if vocabulary.special[token] not in always_shown}
        last = list(itertools.islice(filter(self._is_shown, reversed(prompt)), 2 * _CHARACTER_TOKENS))
        self._decoder = _Decoder(vocabulary.decode, last[::-1] or (vocabulary.any_word if keep_first_space else []))
        self._marks = _marks_for({token: vocabulary.special[token] for token in self._hidden}, stop) if stop else {}
        self._unmark = dict.fromkeys(map(ord, self._marks.values()))
        self._stop = [*stop, *map(self._marked, stop)] if self._marks else stop
        self._ready: list[str] = []
        self._held = ""
        """An ending that may yet become a stop string."""
        self._stopped = False
        self._tokens_to_wait = min_tokens + 1

    def push(self, token: int) -> bool:
        """Take a token, and say whether the text has reached a stop string."""
        self._tokens_to_wait -= 1
        if self._is_shown(token):
            self._add(self._decoder.step(token))
        elif token in self._marks:
            self._add(self._decoder.flush() + self._marks[token])
        return self._stopped

    def take(self, final: bool = False) -> str:
        """The text since the last call. Until `final`, it keeps back half a character or half a stop string."""
        if final:
            self._add(self._decoder.flush(), last=True)
            self._ready.append(self._held)
            self._held = ""
        text = "".join(self._ready)
        self._ready.clear()
        return self.unmarked(text)

    def unmarked(self, text: str) -> str:
        """Without the stand-ins for skipped tokens, which `answer_in` may be given."""
        return text.translate(self._unmark) if self._marks else text

    def finish(self, tokens: Iterable[int]) -> str:
        """Push the last tokens, and take all the text that is left."""
        for token in tokens:
            self.push(token)
        return self.take(final=True)

    def _is_shown(self, token: int) -> bool:
        return token in self._vocabulary.ordinary or (token in self._vocabulary.special and token not in self._hidden)

    def _marked(self, string: str) -> str:
        for token, mark in self._marks.items():
            string = string.replace(self._vocabulary.special[token], mark)
        return string

    def _add(self, new: str, last: bool = False) -> None:
        if self._answer_in and not self._stopped:
            new = self._answer_in(new, last)
        if not self._stop:
            self._ready.append(new)
        elif not self._stopped:
            text = self._held + new
            # Only a string that ends in the new text counts. Any other came too early.
            places = [text.find(string, max(len(self._held) - len(string) + 1, 0)) for string in self._stop]
            found = [place for place in places if place >= 0] if self._tokens_to_wait <= 0 else []
            self._stopped = bool(found)
            end = min(found) if found else _start_of_partial_match(text, self._stop)
            self._ready.append(text[:end])
            self._held = "" if found else text[end:]


def _marks_for(hidden: dict[int, str], stop: Sequence[str]) -> dict[int, str]:
    """A stand-in for each hidden token that a stop string spells out, the longest first.

    Each is a surrogate code point, which decoded text never holds, so it is found in the text and removed from it.
    """
    named = [token for token, spelling in hidden.items() if any(spelling in string for string in stop)]
    named.sort(key=lambda token: -len(hidden[token]))
    return {token: chr(0xD800 + index) for index, token in enumerate(named)}


def _start_of_partial_match(text: str, stop: Sequence[str]) -> int:
    for start in range(len(text)):
        ending = text[start:]
        for string in stop:
            if string.startswith(ending):
                return start
    return len(text)


class _Decoder:
    """Decodes each token together with the one before, on which its leading space depends.

    `tokenizers.decoders.DecodeStream` works alike. But it raises where a stray byte follows a byte-fallback character,
    takes quadratic time over a run of stray bytes, and cannot give up the bytes that it holds at the end.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int]) -> None:
        self._decode = decode
        start, end = self._last_character(prompt)
        self._pending = prompt[end:]
        """The tokens since the text last ended in a whole character."""
        self._context = [] if self._pending else prompt[start:end]
        self._read = decode(self._context + self._pending)
        """As much of the text of both as is the prompt's, or has been given out."""

    def step(self, token: int) -> str:
        """The whole characters that the token adds."""
        self._pending.append(token)
        text, start = self._look()
        if not text.endswith(_BROKEN):
            self._context = self._pending
            self._pending = []
            self._read = self._decode(self._context)
            return text[start:]
        end = max(start, len(text.rstrip(_BROKEN)))
        if len(self._pending) < 2 * _WINDOW:
            self._read = text[:end]
            return text[start:end]
        # After this many tokens, only the last few bytes can still become a character.
        end = max(end, len(text) - 1)
        self._context = []
        self._pending = self._pending[-_WINDOW:]
        self._read = self._decode(self._pending).removesuffix(text[end:])
        return text[start:end]

    def flush(self) -> str:
        """The bytes that are still waiting, as U+FFFD."""
        if not self._pending:
            return ""
        self._read, start = self._look()
        return self._read[start:]

    def _look(self) -> tuple[str, int]:
        """The text of the window, and where its unread part starts."""
        text = self._decode(self._context + self._pending)
        if text.startswith(self._read):
            return text, len(self._read)
        whole = self._read.rstrip(_BROKEN)
        if text.startswith(whole):  # The prompt ended within a character, which is now complete.
            return text, len(text) - len(text.removeprefix(whole).lstrip(_BROKEN))
        # Byte fallback spoils a whole run of bytes for one that does not fit. What was given out stands.
        self._context = []
        self._read = ""
        return self._decode(self._pending), 0

    def _last_character(self, tokens: list[int]) -> tuple[int, int]:
        """The last span of tokens whose text ends in a whole character."""
        for end in range(len(tokens), 0, -1):
            for start in reversed(range(max(end - _CHARACTER_TOKENS, 0), end)):
                if not self._decode(tokens[start:end]).endswith(_BROKEN):
                    return start, end
        return 0, 0
