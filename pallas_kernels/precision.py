"""How the references multiply."""

import jax
import jax.numpy as jnp
from jax import lax


def product(subscripts: str, a: jax.Array, b: jax.Array, platform: str) -> jax.Array:
    """An einsum that keeps every bit of its operands and accumulates in float32.

    A GPU would otherwise round float32 operands to TF32. Narrower ones, E4M3 included, are exact in bfloat16.
    """
    narrow = max(a.dtype.itemsize, b.dtype.itemsize) <= 2 and jnp.float16 not in (a.dtype, b.dtype)
    # XLA's CPU back end lacks several of the mixed-precision products.
    dtype = jnp.bfloat16 if narrow and platform != "cpu" else jnp.float32
    return jnp.einsum(
        subscripts,
        a.astype(dtype),
        b.astype(dtype),
        precision=lax.Precision.HIGHEST,
        preferred_element_type=jnp.float32,
    )
