"""The mesh of devices, and what its two axes split.

A sharded model runs under one `shard_map`, so its modules see their own device's share and name every collective
(`collectives.py`):

- `model` splits attention by heads, MLPs by width and the vocabulary by rows. Partial results are summed over it.
- `data` splits the requests. Each rank has its own cache, so no page ever crosses devices.
- Routed experts are dealt out over `data`, and `model` cuts each one's width. Tokens travel to them; they never move.
"""

import dataclasses

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh

from msa_jax.checks import checked_int
from msa_jax.config import ModelConfig
from pallas_kernels.products.packed import PATCH

DATA, MODEL = AXES = ("data", "model")


type Mesh = jax.sharding.Mesh | AbstractMesh


def make_mesh(data: int = 1, model: int | None = None) -> jax.sharding.Mesh:
    """A mesh of `data` × `model` devices, over all processes. By default `model` takes all that `data` leaves."""
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    data = checked_int("data", data, 1)
    model = max(len(devices) // data, 1) if model is None else checked_int("model", model, 1)
    # A process with no device in the mesh could not read a step's results.
    if data * model > len(devices) or (jax.process_count() > 1 and data * model < len(devices)):
        raise ValueError(f"data={data} and model={model} make {data * model} devices; there are {len(devices)}")
    # `model` varies fastest, which keeps its frequent sums within a host.
    return jax.sharding.Mesh(np.reshape(np.array(devices[: data * model]), (data, model)), AXES)


def default_device() -> jax.Device:
    """Where new arrays go. `jax.default_device` may have named a device or a platform."""
    chosen = jax.config.values["jax_default_device"]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def planned_mesh(data: int, model: int) -> AbstractMesh:
    """A mesh's shape without its devices, which is enough to size and to lower a step."""
    return AbstractMesh((checked_int("data", data, 1), checked_int("model", model, 1)), AXES)


def axis_size(mesh: Mesh | None, axis: str) -> int:
    return 1 if mesh is None else mesh.shape[axis]


def check_mesh(mesh: Mesh | None, config: ModelConfig) -> None:
    """Refuses a mesh that does not divide the model."""
    if mesh is None:
        return
    if not isinstance(mesh, jax.sharding.Mesh | AbstractMesh) or mesh.axis_names != AXES:
        raise ValueError(f"mesh={mesh!r:.80} must have the axes {AXES}, as make_mesh gives")
    ranks, groups, moe = mesh.shape[MODEL], config.num_kv_heads, any(config.moe_layers)
    widths = ["num_heads"] + ["dense_width"] * (not all(config.moe_layers)) + ["shared_width"] * moe
    for name in widths:
        if getattr(config, name) % ranks:
            raise ValueError(f"mesh has model={ranks}, which must divide {name}={getattr(config, name)}")
    if groups % ranks and ranks % groups:
        raise ValueError(f"mesh has model={ranks}, which must divide num_kv_heads={groups} or be a multiple of it")
    if moe and config.num_experts % mesh.size:
        raise ValueError(f"mesh has {mesh.size} devices, which must divide num_experts={config.num_experts}")


def local_heads(config: ModelConfig, mesh: Mesh | None) -> ModelConfig:
    """`config` with one device's heads. Where `model` exceeds the groups, several devices hold copies of each group."""
    ranks = axis_size(mesh, MODEL)
    return dataclasses.replace(
        config, num_heads=config.num_heads // ranks, num_kv_heads=max(config.num_kv_heads // ranks, 1)
    )


def expert_axes(config: ModelConfig, mesh: Mesh | None) -> tuple[str, ...]:
    """The axes over which the routed experts are dealt out.

    Cutting every expert's width gives the `model` ranks equal work however the tokens are routed, and a step takes as
    long as its fullest device. Where the kernels could not take the pieces, whole experts are dealt out there too.
    """
    return AXES if config.expert_width % (axis_size(mesh, MODEL) * PATCH) else (DATA,)


def from_each_process(number: int, mesh: Mesh | None) -> list[int]:
    """What each process that shares `mesh` passes."""
    if mesh is None or jax.process_count() == 1:
        return [number]
    # JAX would cut a 64-bit integer to 32.
    return (
        multihost_utils.process_allgather(np.array([number], np.int64).view(np.int32)).view(np.int64).ravel().tolist()
    )
