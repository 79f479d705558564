"""Which back end runs an operation, and why."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

import jax

Backend = Literal["auto", "reference", "mosaic", "triton", "interpret"]


class Choice(NamedTuple):
    op: str
    backend: Backend
    reason: str

    def __str__(self) -> str:
        return f"{self.op}: {self.backend} ({self.reason})"


_choices: contextvars.ContextVar[list[Choice] | None] = contextvars.ContextVar("choices", default=None)


@contextlib.contextmanager
def explain() -> Iterator[list[Choice]]:
    """Collect the choices made inside the block. Under `jax.jit` they are made while tracing, so only once."""
    choices: list[Choice] = []
    token = _choices.set(choices)
    try:
        yield choices
    finally:
        _choices.reset(token)


def compute_capability() -> tuple[int, ...] | None:
    """Of the default device, or None if it is no NVIDIA GPU."""
    device = jax.config.jax_default_device or jax.devices()[0]
    device = jax.devices(device)[0] if isinstance(device, str) else device
    name = getattr(device, "compute_capability", "")
    return tuple(map(int, name.split("."))) if name[:1].isdigit() else None


def needs(**pairs: tuple[object, tuple[object, ...]]) -> str | None:
    """What a kernel objects to, given each setting's value and the values that it accepts."""
    for name, (value, accepted) in pairs.items():
        if not any(value == option for option in accepted):
            return f"{name} is {value}, and the kernel needs {' or '.join(map(str, accepted))}"
    return None


def choose(op: str, backend: Backend, objection: str | None, plan: str = "") -> Backend:
    """Resolve "auto", or check that the back end named can run. `objection` says why the kernels cannot."""
    if backend not in get_args(Backend):
        raise ValueError(f"{op}: backend is {backend!r}; it must be one of {', '.join(get_args(Backend))}")
    hopper = (compute_capability() or (0,))[0] == 9
    reason = "asked for by name"
    if backend == "auto":
        backend = "mosaic" if hopper and not objection else "reference"
        reason = (objection or "Hopper GPU") if hopper else "no Hopper GPU"
    elif backend == "triton":
        raise ValueError(f"{op}: backend 'triton' has no kernel for this operation")
    elif backend != "reference" and objection:
        raise ValueError(f"{op}: backend {backend!r} cannot run this: {objection}")
    if (choices := _choices.get()) is not None:
        choices.append(Choice(op, backend, f"{reason}; {plan}" if plan and backend != "reference" else reason))
    return backend
