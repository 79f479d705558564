"""The gradient of a product's input on Hopper, for frozen weights. Each is widened once, and cuBLAS multiplies."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.gradients import Frozen
from pallas_kernels.products import linear_mgpu
from pallas_kernels.products.packed import pack
from pallas_kernels.products.quantized import Quantized, Weight


def frozen(kernel: Callable[..., list[jax.Array]], *, interpret: bool) -> Frozen:
    return Frozen((1,), lambda *arrays: (kernel(*arrays), None), functools.partial(_backward, interpret=interpret))


@functools.partial(jax.jit, static_argnames="interpret")
def _backward(_: None, d_outs: list[jax.Array], x: jax.Array, weights: Sequence[Weight], *, interpret: bool) -> tuple:
    def plain(weight: Weight) -> jax.Array:
        if not isinstance(weight, Quantized):
            return weight
        weight = pack(weight)
        values = linear_mgpu.widened(dataclasses.replace(weight, row_scales=None), interpret=interpret)
        return values if weight.row_scales is None else (values * weight.row_scales[:, None]).astype(x.dtype)

    # As one product, so that the sum over the weights is neither rounded twice nor written twice.
    return jnp.concatenate(d_outs, axis=1) @ jnp.concatenate([*map(plain, weights)]), None
