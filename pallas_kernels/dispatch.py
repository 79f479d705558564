"""Which back end runs an operation."""

from typing import Literal, get_args

Backend = Literal["auto", "reference", "mosaic", "triton", "interpret"]


def choose(op: str, backend: Backend) -> Backend:
    if backend not in get_args(Backend):
        raise ValueError(f"{op}: backend is {backend!r}; it must be one of {', '.join(get_args(Backend))}")
    return "reference"
