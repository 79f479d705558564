"""Everything besides an operation's arguments that decides which program it becomes."""

import dataclasses
import functools
import importlib.util
from typing import Literal, get_args

import jax

from pallas_kernels import tuning
from pallas_kernels.tuning import Ladder

Backend = Literal["auto", "reference", "mosaic", "triton", "interpret"]


@dataclasses.dataclass(frozen=True)
class Device:
    """What the kernels need to know of the device that they are traced for."""

    platform: str
    kind: str
    compute_capability: tuple[int, ...] = ()
    """Empty for any but an NVIDIA GPU, so that it compares as lower than all."""
    multiprocessors: int | None = None

    @classmethod
    def default(cls) -> "Device":
        """JAX's default device."""
        device = jax.config.jax_default_device or jax.devices()[0]
        device = jax.devices(device)[0] if isinstance(device, str) else device
        capability = getattr(device, "compute_capability", "")
        numbers = tuple(map(int, capability.split("."))) if capability[:1].isdigit() else ()
        return cls(device.platform, device.device_kind, numbers, getattr(device, "core_count", None))

    @property
    def is_hopper(self) -> bool:
        return self.compute_capability[:1] == (9,)

    @property
    def has_e4m3(self) -> bool:
        return self.compute_capability >= (8, 9)


H100_MULTIPROCESSORS = 132
H100 = Device("gpu", "NVIDIA H100 80GB HBM3", (9, 0), H100_MULTIPROCESSORS)


@dataclasses.dataclass(frozen=True)
class Options:
    """A back end, with all that it would otherwise read from the process, the environment, a file or the device.

    Every operation takes one as its `backend`, and then reads nothing else. So equal options and equal shapes give the
    same program: options can be a static argument of `jax.jit`, and their `repr` a part of a stored key.
    """

    backend: Backend
    device: Device
    has_triton: bool = False
    """Whether jax-triton is installed."""
    prefill_threshold: int | None = None
    """In query-head rows, or None for the defaults in `attention/policy.py`."""
    ladders: tuple[tuple[str, Ladder], ...] = ()
    """This device's part of the dispatch table, by head geometry."""
    invariant: bool = False
    """Whether each row is summed in one order, whatever the other rows and their number. Only Mosaic's kernels can."""
    weights_at_rest: bool = False
    """A promise that no kernel of the program writes a weight, so each can be read while the kernel before runs."""
    branches_on_device: bool = False
    """A promise that the program is a CUDA graph, where a `lax.cond` does not make the host wait."""
    forward_only: bool = False
    """A promise that nothing is differentiated, so one operation may hand its tokens to another in FP8."""

    def __post_init__(self) -> None:
        if self.backend not in get_args(Backend):
            raise ValueError(f"backend is {self.backend!r:.80}; it must be one of {', '.join(get_args(Backend))}")
        if self.invariant and not self.runs_mosaic:
            raise ValueError(
                f"invariant=True needs the Mosaic kernels on a Hopper GPU; backend is {self.backend!r} and the device "
                f"is {self.device.kind!r}"
            )

    @classmethod
    def of(cls, backend: "BackendLike") -> "Options":
        """A back end's name with today's settings, for the default device. Options are returned as they are."""
        return backend if isinstance(backend, Options) else cls.for_device(Device.default(), backend)

    @classmethod
    def for_device(cls, device: Device, backend: Backend = "auto") -> "Options":
        """Today's settings for a device that need not be here, as in `Options.for_device(H100)`."""
        options = cls(backend, device, has_triton=_has_triton())
        if not device.is_hopper and backend not in ("mosaic", "interpret"):
            return options  # The rest steers only the Mosaic kernels.
        ladders = tuple(sorted(tuning.measured().get(device.kind, {}).items()))
        return dataclasses.replace(options, prefill_threshold=tuning.prefill_threshold(), ladders=ladders)

    def with_backend(self, backend: Backend) -> "Options":
        return dataclasses.replace(self, backend=backend)

    @property
    def runs_mosaic(self) -> bool:
        """For the calls that those kernels support."""
        return self.backend in ("mosaic", "interpret") or (self.backend == "auto" and self.device.is_hopper)

    @property
    def interpret(self) -> bool:
        return self.backend == "interpret"

    @property
    def platform(self) -> str:
        return self.device.platform

    @property
    def multiprocessors(self) -> int:
        """How many a grid should fill. A few keep the interpreter's grids short, and a CPU lowers for an H100."""
        return 2 if self.interpret else self.device.multiprocessors or H100_MULTIPROCESSORS


BackendLike = Backend | Options


def is_invariant(backend: BackendLike) -> bool:
    return isinstance(backend, Options) and backend.invariant


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("jax_triton") is not None
