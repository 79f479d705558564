"""From a user's prompt to token ids, and from token ids back to text."""

import functools
import reprlib
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from msa_jax.checks import PromptTooLong, invalid
from msa_jax.frontend import detokenize
from msa_jax.frontend.chat.template import Chat, Encoded, Template

type Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Any
"""Text, chat messages, or token ids in a list or an array."""

_SLICE = 2**15


def as_prompts(prompts: Any) -> list[Prompt]:
    """A list of prompts, from such a list or from one prompt."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, Mapping | bytes) or not np.iterable(prompts):
        raise ValueError(f"prompts is {reprlib.repr(prompts)}; it must be a prompt or a list of prompts")
    items = list(np.asarray(prompts) if hasattr(prompts, "__array__") else prompts)
    return [items] if items and isinstance(items[0], Mapping | int | np.integer) else items


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


class Codec:
    """A checkpoint's tokenizer, if it has one, with the checks on what goes in."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        if tokenizer is not None and not (callable(tokenizer) and hasattr(tokenizer, "added_tokens_decoder")):
            raise invalid("tokenizer", tokenizer, "a loaded Transformers tokenizer")
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self._vocabulary = detokenize.Vocabulary(tokenizer)
        self._template: Template | None = None

    def eos_token_ids(self, configured: Sequence[int]) -> tuple[int, ...]:
        """The config's and the tokenizer's. A chat model often names the end of its turn in only one of them."""
        spelling = getattr(self.tokenizer, "eos_token", None)
        if spelling is None:
            return tuple(configured)
        token = self.tokenizer.eos_token_id
        # For a spelling that the vocabulary lacks, Transformers answers with the unknown token.
        exists = token is not None and self.tokenizer.convert_ids_to_tokens(token) == spelling
        return (*configured, token) if exists and token not in configured else tuple(configured)

    def stream(self, prompt: Sequence[int], stop: Sequence[str] = (), **options: Any) -> detokenize.TextStream:
        """Follows the text of one completion of `prompt`. Without a tokenizer, that is empty."""
        return detokenize.TextStream(self._vocabulary, prompt, stop, **options)

    def encode(self, prompt: Any, limit: int, why: str) -> array:
        """The prompt's ids, of which there may be up to `limit`, for the reason `why`."""
        if isinstance(prompt, str):
            prompt = self._tokenize(prompt, limit, why, add_special_tokens=True)
        elif is_chat(prompt):
            return self.encode_chat(Chat(prompt), limit, why).ids
        elif not isinstance(prompt, list | tuple | range) and getattr(prompt, "ndim", None) != 1:
            raise ValueError(f"it is {reprlib.repr(prompt)}; a prompt is a string, chat messages or token ids")
        if len(prompt) == 0:
            raise ValueError("it is empty; a prompt needs at least 1 token")
        if len(prompt) > limit:
            raise PromptTooLong(f"it has {len(prompt)} tokens; the limit is {limit}, {why}")
        ids = np.asarray(prompt) if hasattr(prompt, "ndim") or set(map(type, prompt)) == {int} else None
        if ids is None or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= self.vocab_size:
            for index, token in enumerate(prompt if ids is None else ids.tolist()):
                if np.ndim(token) or np.asarray(token).dtype.kind not in "iu" or not 0 <= token < self.vocab_size:
                    last = self.vocab_size - 1
                    raise ValueError(f"token {index} is {reprlib.repr(token)}; ids are integers from 0 to {last}")
        return array("i", np.asarray(prompt if ids is None else ids, np.int32).tobytes())

    def encode_chat(self, chat: Chat, limit: int, why: str, takes_images: bool = False) -> Encoded:
        """Its ids are as those of `encode`, with one placeholder for each image."""
        self.require_tokenizer("a chat")
        # A user may give the tokenizer another template at any time.
        if self._template is None or self._template.source != str(self.tokenizer.chat_template):
            self._template = Template(self.tokenizer)
        encoded = self._template.encode(
            chat,
            tokenize=lambda text: self._tokenize(text, limit, why, add_special_tokens=False),
            check_size=lambda characters, tokens: self._check_size(characters, limit, why, tokens),
            takes_images=takes_images,
        )
        return encoded._replace(ids=self.encode(encoded.ids, limit, why))

    def token_starts(self, text: str) -> list[int]:
        """Where in `text` each of its tokens begins. It needs a fast tokenizer."""
        starts, reached = [], 0
        for start, end in self.tokenizer(text, return_offsets_mapping=True, verbose=False)["offset_mapping"]:
            # Some spans leave out a token's leading space, and an added token such as BOS has none.
            starts.append(min(start, reached) if end else reached)
            reached = max(reached, end)
        return starts

    def require_tokenizer(self, what: str) -> None:
        if self.tokenizer is None:
            raise ValueError(f"{what} needs a tokenizer, and this model has none; use token ids")

    def _tokenize(self, text: str, limit: int, why: str, add_special_tokens: bool) -> list[int]:
        self.require_tokenizer("text")
        self._check_size(len(text), limit, why)
        text.encode()  # names a lone surrogate, which the tokenizer would only call a wrong type
        if len(text) > max(4 * limit, _SLICE):
            self._check_slices(text, limit, why)
        return self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def _check_size(self, characters: int, limit: int, why: str, at_least: int = 0) -> None:
        """Refuses text that is far too long before any time is spent on it. It has `at_least` so many tokens."""
        if at_least > limit:
            raise PromptTooLong(f"it has {at_least} tokens or more; the limit is {limit}, {why}")
        if characters > limit and characters > limit * self._longest_token:
            raise PromptTooLong(f"it has {characters} characters; the limit is {limit} tokens, {why}")

    def _check_slices(self, text: str, limit: int, why: str) -> None:
        """A tokenizer takes hundreds of bytes for each token, so text that may be too long is counted in slices."""
        at_least = 0
        for start in range(0, len(text), _SLICE):
            ids = self.tokenizer(text[start : start + _SLICE], add_special_tokens=False, verbose=False)["input_ids"]
            at_least += len(ids) - self._longest_token  # A cut may break a token into its characters.
            self._check_size(0, limit, why, at_least)

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))
