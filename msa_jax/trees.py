"""The size of a pytree."""

from typing import Any

import jax


def num_bytes(tree: Any) -> int:
    """Of arrays, or of their shapes and dtypes alone."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
