"""Named arrays to and from an Orbax checkpoint, with one plain error if that fails."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from msa_jax.weights.orbax.deferred import Deferred


def by_name(weights: dict[str, Any]) -> dict[str, Any]:
    """The arrays of these weights. Those of a quantized one are `name.codes`, `name.scales` and so on."""
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(weights)}


def write_arrays(path: Path, arrays: dict[str, Deferred]) -> None:
    """If this fails, what it has written stays, in a folder whose name starts with `path`'s."""
    from msa_jax.weights.orbax import handler  # Orbax takes a second to import.

    try:
        with _without_error_log(), handler.checkpointer() as checkpointer:
            checkpointer.save(path, arrays)
    except jax.errors.JaxRuntimeError:
        raise
    except Exception as error:  # Orbax reports a full disk as a ValueError or a bare Exception, in many lines.
        code = re.search(r"(?:os_error_code='|\[Errno )(\d+)", str(error))
        cause = os.strerror(int(code[1])) if code else _one_line(error)
        raise OSError(f"cannot write to {path.parent}: {cause}") from error


def read_arrays(path: Path, targets: dict[str, jax.ShapeDtypeStruct]) -> list[jax.Array]:
    """The arrays that `targets` names, and no others, each in its target's dtype and sharding."""
    import orbax.checkpoint as ocp

    from msa_jax.weights.orbax import handler

    layouts = {
        name: ocp.ArrayRestoreArgs(dtype=x.dtype, sharding=x.sharding, global_shape=x.shape)
        for name, x in targets.items()
    }
    try:
        with _without_error_log(), handler.checkpointer() as checkpointer:
            arrays = checkpointer.restore(path, ocp.args.PyTreeRestore(targets, layouts, partial_restore=True))
    except jax.errors.JaxRuntimeError:
        raise
    except Exception as error:  # Orbax reports a damaged file as a bare Exception.
        raise ValueError(f"{path} is incomplete or damaged: {_one_line(error)}") from error
    if missing := [name for name in targets if not isinstance(arrays.get(name), jax.Array)]:
        raise ValueError(f"{path} does not match its manifest: {missing[0]} is missing")
    return [arrays[name] for name in targets]


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


@contextlib.contextmanager
def _without_error_log() -> Iterator[None]:
    """Orbax logs an error, in many lines, before it raises it."""

    def is_no_error(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    logging.getLogger("absl").addFilter(is_no_error)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_no_error)
