"""Gradients for the kernels that have no backward kernel of their own."""

from collections.abc import Callable
from typing import Any

import jax


def differentiable(kernel: Callable[..., Any], reference: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """`kernel`, with the gradient of `reference`. Both take the same arrays, and the static `settings` by name."""

    def run(*arrays: Any) -> Any:
        return kernel(*arrays, **settings)

    def backward(arrays: tuple, cotangent: Any) -> tuple:
        return jax.vjp(lambda *arrays: reference(*arrays, **settings), *arrays)[1](cotangent)

    op = jax.custom_vjp(run)
    op.defvjp(lambda *arrays: (run(*arrays), arrays), backward)
    return op
