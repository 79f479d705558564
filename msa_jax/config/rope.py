"""RoPE's settings, and the two scalings that stretch it over more positions than a model was trained on."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from msa_jax.checks import checked_bool, checked_choice, checked_float, checked_int
from msa_jax.config.keys import Keys, agreed, key_group

SCALINGS = ("llama3", "yarn")
_TURN_KEYS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Slows a pair of channels down by `factor` if it turns fewer than `few_turns` times in `original_positions`.

    A pair that turns more than `many_turns` times is left alone. The two kinds differ in how they blend in between:
    "llama3" evenly in the number of turns, and "yarn" evenly in the pair's index.
    """

    kind: str
    factor: float
    original_positions: int
    few_turns: float
    many_turns: float
    magnitude: float = 1.0  # YaRN multiplies the cosines and sines by this.
    whole_pairs: bool = True  # YaRN's blend starts and ends at a whole index.

    def __post_init__(self) -> None:
        checked = {
            "kind": checked_choice("kind", self.kind, SCALINGS),
            "factor": checked_float("factor", self.factor, 1),
            "original_positions": checked_int("original_positions", self.original_positions, 1),
            "few_turns": checked_float("few_turns", self.few_turns, 0, above=True),
            "magnitude": checked_float("magnitude", self.magnitude, 0, above=True),
            "whole_pairs": checked_bool("whole_pairs", self.whole_pairs),
        }
        checked["many_turns"] = checked_float("many_turns", self.many_turns, self.few_turns)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def slowdown(self, rotary_dim: int, theta: float) -> np.ndarray:
        """What each pair's frequency is divided by, from 1 to `factor`."""
        pair = np.arange(rotary_dim // 2)
        if self.kind == "llama3":
            turns = self.original_positions * float(theta) ** (-2 * pair / rotary_dim) / (2 * math.pi)
            slowed = np.interp(turns, [self.few_turns, self.many_turns], [1, 0])
        else:
            turns = np.array([self.many_turns, self.few_turns])
            ends = rotary_dim / 2 * np.log(self.original_positions / (2 * math.pi * turns)) / math.log(theta)
            first, last = ends.tolist()
            if self.whole_pairs:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, rotary_dim - 1)
            slowed = np.clip((pair - first) / (last - first or 0.001), 0, 1)
        return 1 / (1 - slowed + slowed / self.factor)

    def to_hugging_face(self) -> dict[str, Any]:
        few, many = _TURN_KEYS[self.kind]
        keys = {
            "rope_type": self.kind,
            "factor": self.factor,
            "original_max_position_embeddings": self.original_positions,
            few: self.few_turns,
            many: self.many_turns,
        }
        return keys | (
            {"attention_factor": self.magnitude, "truncate": self.whole_pairs} if self.kind == "yarn" else {}
        )


def rope_spellings(name: str) -> tuple[str, ...]:
    """A RoPE key may sit beside the other keys, or in its group, which has an older name too."""
    return name, *_in_group(name)


def read_rope(keys: Keys, default_theta: float, scalings: tuple[str, ...]) -> dict[str, Any]:
    """`rope_theta` and `rope_scaling`. A scaling that is not among `scalings` is refused."""
    groups = {name: group for name in ("rope_parameters", "rope_scaling") if (group := key_group(keys.values, name))}
    kind_spellings = (*_in_group("rope_type"), *_in_group("type"))
    for name in kind_spellings:
        keys.allow(name, "default", *scalings)
    for name, group in groups.items():
        if any(isinstance(value, Mapping) for value in group.values()):
            raise ValueError(f"{name} with settings for each kind of layer is not implemented")
    agreed(groups, None)  # Of two groups, Transformers reads one and drops the other whole.
    theta = keys.number(*rope_spellings("rope_theta"), default=default_theta)
    if (kind := keys.get(*kind_spellings, default="default")) == "default":
        for name in _in_group("factor"):
            keys.allow(name, 1)
        return {"rope_theta": theta}
    for name in rope_spellings("partial_rotary_factor"):
        keys.allow(name, 1)
    checked_float("rope_theta", theta, 1, above=True)
    return {"rope_theta": theta, "rope_scaling": _read_scaling(keys, kind, next(iter(groups)))}


def _read_scaling(keys: Keys, kind: str, group: str) -> RopeScaling:
    def number(key: str, low: float, default: float | None = None) -> float:
        return checked_float(f"{group}.{key}", keys.get(f"{group}.{key}", default=default), low, above=low == 0)

    positions = keys.size("max_position_embeddings")
    original = keys.size(*rope_spellings("original_max_position_embeddings"), default=positions)
    few, many = _TURN_KEYS[kind]
    if kind == "llama3":
        factor, few_turns = number("factor", 1), number(few, 0)
        return RopeScaling(
            kind=kind,
            factor=factor,
            original_positions=original,
            few_turns=few_turns,
            many_turns=number(many, few_turns),
        )
    factor, few_turns = number("factor", 1, positions / original), number(few, 0, 1)
    growth = 0.1 * math.log(factor)
    magnitude = 1 + growth
    if keys.get(f"{group}.mscale") and keys.get(f"{group}.mscale_all_dim"):
        magnitude = (1 + growth * number("mscale", 0)) / (1 + growth * number("mscale_all_dim", 0))
    return RopeScaling(
        kind=kind,
        factor=factor,
        original_positions=original,
        few_turns=few_turns,
        many_turns=number(many, few_turns, 32),
        magnitude=number("attention_factor", 0, magnitude),
        whole_pairs=checked_bool(f"{group}.truncate", keys.get(f"{group}.truncate", default=True)),
    )


def _in_group(name: str) -> tuple[str, str]:
    return f"rope_parameters.{name}", f"rope_scaling.{name}"
