"""A stand-in for a mesh of which only one device is there, to time that device's work."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from msa_jax.parallel.collectives import Collectives, Kind
from msa_jax.parallel.mesh import MODEL, Mesh, planned_mesh

_TILE = 128
"""With many rows, an expert's time goes by its tiles of this many."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Share(Collectives):
    """It makes up the other ranks' parts from its own, so the numbers that a model computes with it mean nothing.

    It takes care that they cause as much work as real ones. Equal tokens, or rows of zeros, would all go to the same
    experts, and leave the device less to read.
    """

    data: int
    model: int

    @property
    def layout(self) -> Mesh:
        return planned_mesh(self.data, self.model)

    def from_owners(self, x: jax.Array, owner: jax.Array) -> jax.Array:
        return self._run("sum", x, MODEL)

    def gather_ids[T](self, ids: jax.Array, beside: T, axis: str, limit: int) -> tuple[jax.Array, T]:
        ranks = self.size(axis)
        gathered, beside = super().gather_ids(ids, beside, axis, limit)
        if ranks > 1:
            shifts = jnp.repeat(jnp.arange(ranks) * (limit // ranks + 1), len(ids))[:, None]
            gathered = jnp.where(gathered < 0, gathered, (gathered + shifts) % limit)
        return gathered, beside

    def own_experts(self, chosen: jax.Array, axes: tuple[str, ...], num_own: int) -> jax.Array:
        """A layer takes as long as its fullest device, so this plays the rank that `chosen` gives the most work."""
        ranks = math.prod(map(self.size, axes))
        if ranks == 1:
            return chosen
        loads = (chosen.reshape(-1, 1) == jnp.arange(ranks * num_own)).sum(axis=0)
        tiles = -(-loads // _TILE)
        return chosen - tiles.reshape(ranks, num_own).sum(axis=1).argmax() * num_own

    def _add_up(self, terms: list[jax.Array]) -> jax.Array:
        """The terms are copies, so their mean is what a plain sum gives here."""
        return super()._add_up(terms) / len(terms)

    def _transfer(self, kind: Kind, x: jax.Array, axis: str, dim: int) -> Any:
        ranks = self.size(axis)
        x = lax.optimization_barrier(x)  # XLA fuses nothing across a collective, so it must not across this.
        match kind:
            case "sum":
                return x
            case "gather":
                return jnp.concatenate([x] * ranks, dim)
            case "scatter":
                return x[: len(x) // ranks]
            case "exchange":
                return jnp.concatenate([x[: len(x) // ranks]] * ranks, axis=-1)
