"""Which part of each parameter a device holds."""

from typing import Any, NamedTuple

import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from msa_jax.config import ModelConfig
from msa_jax.parallel.mesh import AXES, DATA, MODEL, Mesh, expert_axes


class Placement(NamedTuple):
    """Where a parameter `[..., out, in]` lies on the mesh."""

    spec: P = P()
    order: np.ndarray | None = None
    """The original index of each stored row. A fused projection is stored rank by rank, so that an even cut
    gives each rank its part of every projection. What several ranks need is repeated, and padding is repeats too."""
    axis: int = 0
    """The rows': 1 in a stack of experts."""

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if self.order is None else (*shape[: self.axis], len(self.order), *shape[self.axis + 1 :])

    def unordered(self) -> "Placement":
        """Where the parameter can lie before its rows are put in order: no device may lack a row that it reorders."""
        if self.order is None:
            return self
        return Placement(P(AXES) if self.axis else P())

    def sharding(self, mesh: Mesh, ndim: int) -> NamedSharding:
        """Of the parameter, or of one array of a quantized one."""
        return NamedSharding(mesh, P(*tuple(self.spec)[:ndim]))


def placement(parameter: str, weight: Any, config: ModelConfig, mesh: Mesh) -> Placement:
    """The one table from parameters to the mesh. What it does not list is copied to every device."""
    shape, ranks, heads, groups = weight.shape, mesh.shape[MODEL], config.num_heads, config.num_kv_heads

    def fused(*projections: tuple[int, int]) -> Placement:
        """Each projection is a count of units, such as heads, and the rows in one."""
        shares, start = [], 0
        for count, size in projections:
            first_units = np.arange(ranks)[:, None] * count // ranks
            shares.append(start + first_units * size + np.arange(max(count // ranks, 1) * size))
            start += count * size
        return Placement(P(MODEL), np.concatenate(shares, axis=1).ravel() if ranks > 1 else None)

    match parameter.split("."):
        case ["embed" | "head", "weight"]:
            padding = -shape[0] % ranks
            return Placement(P(MODEL), np.arange(shape[0] + padding) % shape[0] if padding else None)
        case [*_, "qkv", "weight" | "bias"]:
            return fused((heads, config.head_dim), (groups, config.head_dim), (groups, config.head_dim))
        case [*_, "index_qk", "weight"]:
            return fused((groups, config.index_dim), (1, config.index_dim))
        case [*_, "gate_up", "weight"]:
            return fused((shape[0] // 2, 1), (shape[0] // 2, 1))
        case [*_, "out" | "down", "weight"]:
            return Placement(P(None, MODEL))
        case [*_, "gate_up" | "down"] if expert_axes(config, mesh) == AXES:
            return Placement(P(AXES))
        case [*_, "gate_up"]:
            return fused((shape[1] // 2, 1), (shape[1] // 2, 1))._replace(spec=P(DATA, MODEL), axis=1)
        case [*_, "down"]:
            return Placement(P(DATA, None, MODEL))
    return Placement()
