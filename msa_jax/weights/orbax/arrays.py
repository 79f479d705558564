"""Named arrays to and from an Orbax checkpoint, with one plain error if that fails."""

import asyncio
import contextlib
import functools
import logging
import os
import re
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any

import jax


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """If this fails, what it has written stays, in a folder whose name starts with `path`'s."""
    import orbax.checkpoint as ocp

    try:
        with _failing_quietly(), ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, arrays)
            checkpointer.wait_until_finished()
    except jax.errors.JaxRuntimeError:
        raise
    except Exception as error:  # Orbax reports a full disk as a ValueError or a bare Exception, in many lines.
        code = re.search(r"os_error_code='(\d+)'", str(error))
        cause = os.strerror(int(code[1])) if code else _one_line(error)
        raise OSError(f"cannot write to {path.parent}: {cause}") from error


def read_arrays(path: Path, targets: dict[str, jax.ShapeDtypeStruct]) -> list[jax.Array]:
    """The arrays that `targets` names, and no others, each in its target's dtype and sharding."""
    import orbax.checkpoint as ocp

    layouts = {
        name: ocp.ArrayRestoreArgs(dtype=x.dtype, sharding=x.sharding, global_shape=x.shape)
        for name, x in targets.items()
    }
    try:
        with _failing_quietly(), ocp.PyTreeCheckpointer() as checkpointer:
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
def _failing_quietly() -> Iterator[None]:
    """Lets an error of Orbax's through once its other transfers have ended, and without its log of that error."""

    def is_no_error(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    _make_orbax_wait()
    logging.getLogger("absl").addFilter(is_no_error)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_no_error)


@functools.cache
def _make_orbax_wait() -> None:
    """At its first error Orbax closes its event loop, and it has no setting to wait for the transfers under way.

    They would go on writing into a folder that is being removed, and each would print a traceback at some later time.
    """
    from orbax.checkpoint._src import asyncio_utils

    run_sync = asyncio_utils.run_sync
    asyncio_utils.run_sync = lambda coroutine: run_sync(_leaving_no_task(coroutine))


async def _leaving_no_task(coroutine: Coroutine[Any, Any, Any]) -> Any:
    earlier = asyncio.all_tasks()
    try:
        return await coroutine
    except Exception:
        # The tasks that have just ended hand on their errors in this turn of the loop.
        await asyncio.sleep(0)
        while tasks := asyncio.all_tasks() - earlier:
            await asyncio.gather(*tasks, return_exceptions=True)
        raise
