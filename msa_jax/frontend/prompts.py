"""From a prompt in any form to what a model reads: token ids, and the vectors of its images. No engine is needed."""

import contextlib
import functools
from array import array
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msa_jax.checks import naming
from msa_jax.engine.host.request import Embedded
from msa_jax.frontend.chat.reply import PLAIN, ReplyFormat
from msa_jax.frontend.chat.template import Chat
from msa_jax.frontend.codec import Codec, Prompt, is_chat
from msa_jax.vision.tower import VisionTower

if TYPE_CHECKING:
    from msa_jax.vision.splicing import BeforeImage, Splicer


class EncodedPrompt(NamedTuple):
    tokens: array
    form: ReplyFormat
    """How a reply to it is to be read."""
    embedded: list[Embedded]
    """Its images."""


class PromptEncoder:
    def __init__(self, codec: Codec, max_len: int, limit: str, tower: VisionTower | None) -> None:
        """`limit` names the setting that `max_len` comes from."""
        self._codec, self._max_len, self._limit, self._tower = codec, max_len, limit, tower

    def encode(
        self,
        prompt: Prompt | Chat,
        *,
        score_only: bool,
        image_folder: Path | None = None,
        before_image: "BeforeImage | None" = None,
    ) -> EncodedPrompt:
        """Unless it is `score_only`, the prompt must leave room for a new token.

        The paths of images start from `image_folder`. Without one, no file is read.
        """
        if score_only:
            limit, why = self._max_len, f"set by {self._limit}"
        else:
            limit, why = self._max_len - 1, f"as {self._limit} must hold a new token too"
        if not (isinstance(prompt, Chat) or is_chat(prompt)):
            return EncodedPrompt(self._codec.encode(prompt, limit, why), PLAIN, [])
        chat = prompt if isinstance(prompt, Chat) else Chat(prompt)
        ids, form, images = self._codec.encode_chat(chat, limit, why, takes_images=self._tower is not None)
        ids, placed = self._splicer.splice(ids, images, image_folder, limit, why, before_image) if images else (ids, [])
        return EncodedPrompt(ids, form, [Embedded(start, vectors, vectors.key) for start, vectors in placed])

    @functools.cached_property
    def _splicer(self) -> "Splicer":
        from msa_jax.vision.splicing import Splicer  # Text does without Pillow.

        assert self._tower is not None
        return Splicer(self._tower, self._codec.tokenizer)


def naming_prompt(index: int) -> contextlib.AbstractContextManager[None]:
    return naming(f"prompt {index}")
