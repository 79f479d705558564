"""The name under which a compiled program is kept.

No list of settings makes it. A program's value and its arguments' shapes are pickled, and the key is a digest of those
bytes and of the `surroundings`. A new process can compile the program from them alone, so they leave nothing out.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import inspect
import io
import os
import pickle
import platform
import re
import weakref
from collections.abc import MutableMapping, Sequence
from pathlib import Path
from typing import Any

import jax

from msa_jax.engine.device.own_code import is_own, source_digest

_LIBRARIES = (
    *("jax", "jaxlib", "flax", "numpy", "ml-dtypes", "triton", "jax-triton"),
    *("jax-cuda13-plugin", "nvidia-cuda-nvcc", "nvidia-cublas", "nvidia-nccl-cu13"),
)
_VARIABLES = re.compile(r"XLA_FLAGS|MOSAIC_GPU_|TRITON_|NVIDIA_TF32_OVERRIDE")
_INCIDENTAL = re.compile(r"cache|_log_|logging|dump|platform|_device|topology")
_SETTINGS = [name for name in jax.config.values if not _INCIDENTAL.search(name)]
"""JAX's, but for those that say where it runs and what it writes down. A later import may add more, of its own."""


class Common:
    """A large, hashable value that many programs hold. It is written once, for as long as it lives."""


_COMMON: MutableMapping[Common, bytes | None] = weakref.WeakKeyDictionary()


class _Pickler(pickle.Pickler):
    """Gives equal values equal bytes in every process, and refuses a user's code."""

    def __init__(self, file: io.BytesIO, root: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._root, self._shapes = root, dict[jax.ShapeDtypeStruct, bytes | None]()
        self.fast = True  # Otherwise the bytes would tell which equal objects are the same one.

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is jax.Device:
            return "device", value.id
        if value is not self._root and isinstance(value, (Common, jax.ShapeDtypeStruct)):
            known: Any = _COMMON if isinstance(value, Common) else self._shapes
            if (part := known.get(value) or known.setdefault(value, written(value))) is None:
                raise pickle.PicklingError("a part cannot be written")
            return "part", part
        return (kind.__name__, sorted(value, key=repr)) if kind is set or kind is frozenset else None

    def reducer_override(self, value: Any) -> Any:
        if (inspect.isclass(value) or callable(value)) and not is_own(value):
            raise pickle.PicklingError(f"{value!r} is the user's")
        return NotImplemented


def written(value: Any) -> bytes | None:
    """None if it holds a user's function or class, or anything else that cannot be written down."""
    with io.BytesIO() as file, contextlib.suppress(pickle.PicklingError, AttributeError, TypeError, ValueError):
        _Pickler(file, value).dump(value)
        return file.getvalue()
    return None


def read(content: bytes, devices: Sequence[Any]) -> Any:
    """The inverse of `written`, with `devices` in place of those that have their ids."""
    makers: dict[str, Any] = {"device": {x.id: x for x in devices}.__getitem__, "set": set, "frozenset": frozenset}
    makers["part"] = functools.cache(functools.partial(read, devices=devices))

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            return makers[reference[0]](reference[1])

    return Unpickler(io.BytesIO(content)).load()


def settings() -> dict[str, Any]:
    values = jax.config.values
    return {name: values[name] for name in _SETTINGS}


def surroundings(devices: Sequence[Any]) -> dict[str, Any]:
    """All that shapes a program beside its own value."""
    return {
        "source": source_digest(),
        "versions": _versions(),
        "driver": devices[0].client.platform_version,
        "devices": [(device.platform, device.device_kind, device.id) for device in devices],
        "processor": _processor(),
        "settings": settings(),
        "variables": sorted(item for item in os.environ.items() if _VARIABLES.match(item[0])),
    }


def key(parts: Sequence[bytes | None], devices: Sequence[Any]) -> str | None:
    """Of what was `written`, to run on `devices`. It is None where a user's code has a part in it."""
    around = surroundings(devices)
    digest = hashlib.sha256()
    for part in (*parts, around["source"], written(around)):
        if part is None:
            return None
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


@functools.cache
def _processor() -> tuple[str, list[str]]:
    """Even a GPU's program holds code for the host, and a home folder may be shared by hosts of several kinds."""
    listing = Path("/proc/cpuinfo")
    features = re.findall(r"^(?:flags|Features)\s*:(.*)", listing.read_text() if listing.exists() else "", re.MULTILINE)
    return platform.machine(), features[:1]
