"""How Orbax moves each array, such that no transfer is still under way when an error is raised.

At its first error Orbax closes its event loop and leaves the other transfers running. They would go on writing into a
folder that is being removed, and each would print a traceback at some later time.
"""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import orbax.checkpoint as ocp

from msa_jax.parallel.mesh import default_device
from msa_jax.weights.orbax.deferred import Deferred

BATCH_BYTES = 2**30
"""The host holds a batch twice: as it is, and encoded. A larger array is a batch of its own."""


def checkpointer() -> ocp.Checkpointer:
    registry = ocp.type_handlers.create_type_handler_registry()
    handler = _Handler(enable_write_sharding_file=False)  # A reader always says where its arrays go.
    registry.add(jax.Array, handler, func=lambda kind: issubclass(kind, jax.Array | Deferred))
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry))


class _Handler(ocp.type_handlers.ArrayHandler):
    async def serialize(self, values: Sequence[Deferred], infos: Sequence[Any], args: Any = None) -> list[Any]:
        """Writes a batch at a time, and returns when all are written."""
        # With no limit on the bytes in flight, Orbax writes a batch as one transaction, which fails as one.
        infos = [info.replace(byte_limiter=None) for info in infos]
        for batch in _batches(values):
            await self._write(values[batch], infos[batch], args and args[batch])
        return []

    async def _write(self, values: Sequence[Deferred], infos: Sequence[Any], args: Any) -> None:
        for write in await super().serialize([_as_jax_array(value.make()) for value in values], infos, args):
            write.result()

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> Sequence[jax.Array]:
        earlier = asyncio.all_tasks()
        try:
            return await super().deserialize(infos, args)
        except Exception:
            await asyncio.sleep(0)  # The tasks that have just ended hand on their errors in this turn of the loop.
            while tasks := asyncio.all_tasks() - earlier:
                await asyncio.gather(*tasks, return_exceptions=True)
            raise


def _as_jax_array(array: Any) -> jax.Array:
    """What is on the host stays there, since the devices may be full."""
    if isinstance(array, jax.Array):
        return array
    return jax.device_put(array, jax.sharding.make_single_device_sharding(default_device(), memory_kind="pinned_host"))


def _batches(arrays: Sequence[Deferred]) -> Iterator[slice]:
    start, size = 0, 0
    for index, array in enumerate(arrays):
        if size and size + array.nbytes > BATCH_BYTES:
            yield slice(start, index)
            start, size = index, 0
        size += array.nbytes
    yield slice(start, len(arrays))
