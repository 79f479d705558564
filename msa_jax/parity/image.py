"""Holds the vision tower against Transformers', each part on Transformers' own input to it."""

import dataclasses
import importlib.util
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from msa_jax.checks import naming
from msa_jax.config.vision import VisionConfig
from msa_jax.parity.dump import Recording
from msa_jax.parity.measures import row_errors, tolerance_for
from msa_jax.parity.report import Check, Report
from msa_jax.vision.encoder import tower_inputs
from msa_jax.vision.tower import VisionTower

_FIRST_WITH_M3S_ROPE = (5, 27)


class Picture(NamedTuple):
    """Both sides get these pixels, already resized, since Pillow and torchvision round differently."""

    pixels: np.ndarray
    config: VisionConfig

    @classmethod
    def read(cls, source: Any, config: VisionConfig) -> "Picture":
        if not all(map(importlib.util.find_spec, ("PIL", "torchvision"))):
            raise ValueError("parity of an image needs Pillow and torchvision: install msa-jax with its `parity` extra")
        from msa_jax.vision.pixels import read_pixels

        with naming("image"):
            return cls(read_pixels(source, config, Path()), config)

    def opening(self, text: np.ndarray) -> np.ndarray:
        """The image's placeholders, and then `text` without any."""
        count = math.prod(self.pixels.shape[:2]) // self.config.token_side**2
        placeholder = self.config.image_token_id
        return np.concatenate([np.full(count, placeholder), text[text != placeholder]])


def with_tower(report: Report, tower: VisionTower, picture: Picture, encoded: np.ndarray, theirs: Recording) -> Report:
    """`report`, with the tower's checks first. Until the merger, their tokens are patches.

    `encoded` is what the whole tower makes of the picture, run as the engine runs it.
    """
    patches, places, count = tower_inputs(picture.pixels, picture.config)
    patches, places = patches[:count], places[:count]
    *streams, vectors = theirs.tower
    if len(streams) - 1 != (num_layers := tower.settings.num_layers):
        raise ValueError(f"the tower has {num_layers} layers, and the reference's {len(streams) - 1}")
    limit = tolerance_for(tower.dtype.name, len(vectors))

    def check(part: str, ours: jax.Array, expected: np.ndarray) -> Check:
        return Check.of_values(None, part, row_errors(ours, expected), limit)

    given = [jnp.asarray(stream, tower.dtype) for stream in streams]
    checks = [check("patch embedding", jax.jit(VisionTower.embed_patches)(tower, patches), streams[0])]
    for i, expected in enumerate(streams[1:]):
        checks.append(check(f"tower layer {i}", _layer(tower, i, given[i], places), expected))
    checks.append(check("merger", jax.jit(VisionTower.to_tokens)(tower, given[-1]), vectors))
    checks.append(Check.of_values(None, "whole tower", row_errors(encoded, vectors), limit * math.sqrt(len(checks))))

    notes = []
    if tuple(map(int, str(report.transformers_version).split(".")[:2])) < _FIRST_WITH_M3S_ROPE:
        notes.append("Transformers 5.17 turns the tower's heads by another RoPE; use 5.27 or later.")
    return dataclasses.replace(report, checks=(*checks, *report.checks), notes=(*notes, *report.notes))


@jax.jit
def _layer(tower: VisionTower, index: int, x: jax.Array, places: jax.Array) -> jax.Array:
    layer = jax.tree.map(lambda stacked: stacked[index], tower.layers)
    return layer(x, *tower.rope(places), jnp.int32(len(x)))
