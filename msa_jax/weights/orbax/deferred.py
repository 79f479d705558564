"""Lets a save name all its arrays at once, as Orbax wants, without holding them all."""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Deferred:
    """An array to write, which is made only when its turn comes."""

    nbytes: int
    make: Callable[[], Any]
