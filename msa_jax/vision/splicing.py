"""Puts images into a prompt: each placeholder grows to a token for each of its image's vectors."""

import functools
import hashlib
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from msa_jax.checks import PromptTooLong, naming
from msa_jax.config.vision import VisionConfig
from msa_jax.vision.encoder import encode
from msa_jax.vision.pixels import Header, read_header, read_pixels
from msa_jax.vision.tower import VisionTower

MARKERS = ("]<]start of image[>[", "]<]image[>[", "]<]end of image[>[")
_RECENT_IMAGES = 16
"""Their vectors are kept, for a chunk that ended inside one and for the other samples of its prompt."""

type BeforeImage = Callable[[Header], None]
"""Is called before each image is decoded. It may wait, or give up on the prompt by raising."""


class Vectors:
    """Stands for an image's `[tokens, hidden]`, which are computed only when a step takes a slice of them.

    So a prompt that waits holds only pixels, and an image whose pages are cached never goes through the tower.
    """

    def __init__(self, pixels: np.ndarray, config: VisionConfig, compute: Callable[["Vectors"], np.ndarray]) -> None:
        self.pixels = pixels
        self.key = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()
        self._count = pixels.shape[0] * pixels.shape[1] // config.token_side**2
        self._compute = compute

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._compute(self)[rows]


class Splicer:
    def __init__(self, tower: VisionTower, tokenizer: Any) -> None:
        self._config = tower.settings
        self._compute = functools.lru_cache(_RECENT_IMAGES)(lambda image: encode(tower, image.pixels))
        known = tokenizer.get_added_vocab()
        if missing := [marker for marker in MARKERS if marker not in known]:
            raise ValueError(f"it has an image, and the tokenizer lacks the token {missing[0]}")
        self._start, self._placeholder, self._end = (known[marker] for marker in MARKERS)

    def splice(
        self,
        ids: array,
        images: Sequence[tuple[str, Any]],
        folder: Path | None,
        limit: int,
        why: str,
        before_image: BeforeImage | None,
    ) -> tuple[array, list[tuple[int, Vectors]]]:
        """The longer ids, of which there may be `limit`, and the position and vectors of each image.

        Each of `images` is a name for errors, and a source that `read_pixels` takes with `folder`.
        """
        places = np.flatnonzero(np.asarray(ids) == self._placeholder).tolist()
        if len(places) != len(images):
            raise ValueError(f"it has {len(images)} images, but the chat template gives {len(places)} of {MARKERS[1]}")
        # All headers come first, so that nothing is decoded for a prompt that is too long.
        length, headers = len(ids), []
        for name, source in images:
            with naming(name):
                headers.append(read_header(source, self._config, folder))
            length += headers[-1].num_tokens + 1
            _check_length(length, limit, why)

        # The costliest comes first, so that nothing is decoded either if there is no memory for that one.
        decoded = {}
        for index in sorted(range(len(images)), key=lambda index: -headers[index].decoding_bytes):
            name, source = images[index]
            if before_image:
                before_image(headers[index])
            with naming(name):
                decoded[index] = Vectors(read_pixels(source, self._config, folder), self._config, self._compute)

        spliced, placed, done = array("i"), [], 0
        for index, place in enumerate(places):
            vectors = decoded[index]
            spliced.extend([*ids[done:place], self._start])
            placed.append((len(spliced), vectors))
            spliced.extend([self._placeholder] * len(vectors) + [self._end])
            done = place + 1
        spliced.extend(ids[done:])
        _check_length(len(spliced), limit, why)  # A header may be wrong.
        return spliced, placed


def _check_length(length: int, limit: int, why: str) -> None:
    if length > limit:
        raise PromptTooLong(f"with its images it has {length} tokens or more; the limit is {limit}, {why}")
