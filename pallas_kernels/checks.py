"""Argument checks shared by the operations. They run while tracing, before anything compiles."""

from typing import Any

import jax
import jax.numpy as jnp


def check_array(op: str, name: str, x: Any, shape: tuple[int | str, ...], kind: Any = jnp.floating) -> None:
    """Raise unless `x` has this kind of dtype and this shape, in which a string stands for any size."""
    if not hasattr(x, "shape"):
        raise ValueError(f"{op}: {name} is a {type(x).__name__}; it must be an array")
    if x.ndim != len(shape) or any(n != want for n, want in zip(x.shape, shape, strict=True) if isinstance(want, int)):
        raise ValueError(f"{op}: {name} has shape {list(x.shape)}; it must be [{', '.join(map(str, shape))}]")
    if 0 in x.shape:
        raise ValueError(f"{op}: {name} has shape {list(x.shape)}; no axis may be empty")
    if not jnp.issubdtype(x.dtype, kind):
        raise ValueError(f"{op}: {name} has dtype {x.dtype}; it must be {kind.__name__}")


def check_at_least(op: str, least: int, **values: int) -> None:
    for name, value in values.items():
        if not hasattr(value, "__index__") or isinstance(value, jax.core.Tracer) or value < least:
            raise ValueError(f"{op}: {name} is {value!r}; it must be a static integer of at least {least}")
