"""Checked values from a `config.json`, where one setting may have several spellings."""

import math
from collections.abc import Mapping
from typing import Any

from msa_jax.checks import checked_bool, checked_float, checked_int


class Keys:
    """A config's keys, with those of its nested groups spelled `group.key`. A null counts as absent."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.values = dict(config)
        for group in ("sparse_attention_config", "rope_parameters", "rope_scaling", "quantization_config"):
            self.values |= {f"{group}.{key}": value for key, value in key_group(config, group).items()}

    def get(self, *names: str, default: Any = None) -> Any:
        return agreed({name: self.values.get(name) for name in names}, default)

    def size(self, *names: str, default: int | None = None) -> int:
        return checked_int(self._spelled(names), self.get(*names, default=default), 1)

    def count(self, *names: str, default: int | None = None) -> int:
        return checked_int(self._spelled(names), self.get(*names, default=default), 0)

    def number(self, *names: str, default: float | None = None) -> float:
        return checked_number(self._spelled(names), self.get(*names, default=default))

    def _spelled(self, names: tuple[str, ...]) -> str:
        return next((name for name in names if self.values.get(name) is not None), names[0])

    def allow(self, name: str, *implemented: Any) -> None:
        value = self.values.get(name)
        if value is not None and value not in implemented:
            limit = " or ".join(map(repr, implemented)) or "absent"
            raise ValueError(f"{name}={value!r:.80} is not implemented: it must be {limit}")

    def layer_flags(self, name: str, meanings: Mapping[Any, bool]) -> tuple[bool, ...] | None:
        entries, num_layers = self.values.get(name), self.size("num_hidden_layers")
        if entries is None:
            return None
        if not isinstance(entries, list) or len(entries) != num_layers:
            raise ValueError(f"{name}={entries!r:.80} must list num_hidden_layers={num_layers} entries")
        if unknown := [entry for entry in entries if entry not in list(meanings)]:
            raise ValueError(f"{name} holds {unknown[0]!r}, which is not one of {list(meanings)}")
        return tuple(meanings[entry] for entry in entries)


def key_group(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    group = config.get(name) or {}
    if not isinstance(group, Mapping):
        raise ValueError(f"{name}={group!r:.80} must be an object")
    return group


def stored_flag(name: str, value: Any) -> bool:
    """A boolean from a file, which may spell it 0 or 1."""
    return checked_bool(name, bool(value) if type(value) is int and value in (0, 1) else value)


def agreed(spellings: Mapping[str, Any], default: Any) -> Any:
    """The one value that all the spellings present give."""
    given = {name: value for name, value in spellings.items() if value is not None}
    values = list(given.values())
    if any(value != values[0] for value in values[1:]):
        raise ValueError("conflicting settings: " + ", but ".join(f"{k} gives {v}" for k, v in given.items()))
    return values[0] if values else default


def checked_number(name: str, value: Any) -> float:
    if name == "swiglu_limit" and isinstance(value, float) and value == math.inf:
        return math.inf
    number = checked_float(name, value, 0, above=name.endswith("rope_theta"))
    # An int stays an int: stored jobs and conversions hold digests of the config as it was spelled.
    return value if type(value) is int else number
