"""When a module's work may be merged with its neighbour's.

A fused path does not go through a module's `__call__`, so it is taken only for a module that is exactly as this package
wrote it. A subclass, a wrapper or a patched class is called like any module, at the price of a launch or a sum more.
"""

from typing import Any

import jax

from msa_jax.parallel.collectives import Collectives

_ORIGINAL_CALLS: dict[type, Any] = {}


def fusable[T: type](cls: T) -> T:
    _ORIGINAL_CALLS[cls] = cls.__call__
    return cls


def can_fuse(module: object) -> bool:
    return _ORIGINAL_CALLS.get(type(module)) is type(module).__call__


def partial_result(module: Any, collectives: Collectives, *arguments: Any, **options: Any) -> jax.Array:
    """This `model` rank's term of what calling `module` returns. The sum over the ranks is left to the caller."""
    if can_fuse(module):
        return module.partial(*arguments, **options)
    return collectives.as_partial(module(*arguments, **options))
