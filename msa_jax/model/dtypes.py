"""The number formats that a model and its caches may use."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

MODEL_DTYPES = ("float32", "bfloat16")
CACHE_DTYPES = (*MODEL_DTYPES, "float8_e4m3fn")


def parse_dtype(argument: str, value: DTypeLike, allowed: tuple[str, ...]) -> np.dtype:
    """The dtype that `value` names, which must be among `allowed`."""
    for name in allowed:
        if value in (name, getattr(jnp, name)):
            return jnp.dtype(name)
    raise ValueError(f"{argument}={value!r} must be one of {', '.join(allowed)}")


def cache_dtype(argument: str, value: DTypeLike | None, default: np.dtype) -> np.dtype:
    return default if value is None else parse_dtype(argument, value, CACHE_DTYPES)
