"""One job in several `jax.distributed` processes. Each runs every line, and only the first writes the results."""

import contextlib
import json
import zlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from msa_jax.serving.jobs.results import Tally


def connect(coordinator: str, index: int, count: int) -> None:
    # A process that fails while the job runs gives up on the others, which wait for it in a step, after this timeout.
    jax.distributed.initialize(
        coordinator, count, index, cluster_detection_method="deactivate", shutdown_timeout_seconds=60
    )


@contextlib.contextmanager
def all_or_none() -> Iterator[None]:
    """If a user's mistake stops one process in this block, it stops all. The others would wait for it."""
    try:
        yield
    except (ValueError, OSError):
        _from_each(1)
        raise
    if failed := np.flatnonzero(_from_each(0)).tolist():
        raise ValueError(f"process {failed[0]} cannot run the job, and has said why")


def check_same(what: str, value: str) -> None:
    if len(set(_from_each(zlib.crc32(value.encode())))) > 1:
        raise ValueError(f"{what} differs between the processes; all must be given the same")


def share_progress(tally: Tally) -> None:
    """Tells the others which lines the first process has found done, and under which stamp."""
    heading = from_first(json.dumps([tally.num_done, tally.num_failed, tally.stamp]).encode())
    tally.num_done, tally.num_failed, tally.stamp = json.loads(heading)
    tally.bits = bytearray(from_first(bytes(tally.bits)))


def from_first(data: bytes) -> bytes:
    """The first process's `data`, in every process."""
    if jax.process_count() == 1:
        return data
    if not (size := _from_each(len(data))[0]):
        return b""
    own = np.frombuffer(data[:size].ljust(size, b"\0"), np.uint8)
    return multihost_utils.broadcast_one_to_all(own).astype(np.uint8).tobytes()


def _from_each(number: int) -> list[int]:
    if not jax.distributed.is_initialized():
        return [number]
    return multihost_utils.process_allgather(np.uint32(number)).tolist()
