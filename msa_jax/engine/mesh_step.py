"""The functions of `step`, run on every device of a mesh."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from msa_jax import sampling
from msa_jax.engine import step
from msa_jax.engine.buckets import Bucket
from msa_jax.sharding import AXES, DATA, Mesh

_OWN = P(AXES)
"""State that never leaves its device, such as a cache. Its global array is merely the devices' arrays end to end."""
BY_RANK = P(DATA)
_FOR_HOST = P()
"""Results of all ranks, in rank order. Every device gets them, so that every process can read them."""


@dataclasses.dataclass(frozen=True)
class MeshStep:
    mesh: Mesh
    weight_specs: tuple[P, ...]

    def allocate(self, make: Callable[[], Any]) -> Any:
        """Has each device make its own state."""
        return jax.jit(self._each_device(make, (), _OWN))()

    def forward(self, program: step.Program, bucket: Bucket, weights: Any, caches: Any, seats: Any, *batch: Any) -> Any:
        def run(weights: Any, caches: Any, seats: Any, batch: Any) -> Any:
            *own, chosen = step.forward(program, bucket, weights, caches, seats, *batch)
            return own, _gather(chosen)

        inputs = list(self.weight_specs), _OWN, _OWN, BY_RANK
        own, chosen = self._each_device(run, inputs, (_OWN, _FOR_HOST))(weights, caches, seats, batch)
        return *own, chosen

    def choose(self, mode: sampling.Mode, candidates: step.Candidates, seats: step.Seats) -> Any:
        """The `model` ranks hold equal logits, so they choose equal tokens without a word between them."""

        def run(candidates: step.Candidates, seats: step.Seats) -> Any:
            if candidates.drafts is None:
                candidates = candidates._replace(drafts=jnp.zeros((len(candidates.seat), 0), jnp.int32))
            choice, seats = step.choose(mode, candidates, seats)
            return _gather(choice), seats

        # JAX 0.11's compiler crashes on an empty array that enters a `shard_map`.
        drafts: Any = candidates.drafts if candidates.drafts.size else None
        return self._each_device(run, _OWN, (_FOR_HOST, _OWN))(candidates._replace(drafts=drafts), seats)

    def propose(self, program: step.Program, *arrays: Any) -> Any:
        run = functools.partial(step.propose, program)
        return self._each_device(run, (list(self.weight_specs), _OWN, _OWN, _OWN), _OWN)(*arrays)

    def logprobs(self, *arrays: Any) -> Any:
        return self._each_device(lambda *own: _gather(step.logprobs(*own)), (_OWN, BY_RANK), _FOR_HOST)(*arrays)

    def score(self, program: step.Program, bucket: Bucket, *arrays: Any) -> Any:
        def run(*own: Any) -> jax.Array:
            return _gather(step.score(program, bucket, *own))

        return self._each_device(run, (list(self.weight_specs), _OWN, BY_RANK), _FOR_HOST)(*arrays)

    def _each_device(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        # A Pallas kernel does not say over which axes its results vary, so that check is off.
        return jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def _gather(results: Any) -> Any:
    return lax.all_gather(results, DATA, tiled=True)
