"""Owns the arrays on the device, and launches steps without waiting for them."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_kernels as pk
from msa_jax.engine import memory, step
from msa_jax.engine.batch import pack, pack_tapes
from msa_jax.engine.buckets import Bucket, Sizes
from msa_jax.engine.mesh_step import BY_RANK, MeshStep
from msa_jax.engine.scheduler import Plan
from msa_jax.model import Transformer
from msa_jax.model.choices import columns
from msa_jax.sampling import Mode
from msa_jax.sharding import DATA, axis_size
from msa_jax.speculative.drafter import Drafter

# A step is hundreds of short launches. This puts even the shortest runs of them into CUDA graphs. Custom calls, and so
# the Mosaic kernels, are among the kinds that XLA captures by default.
# Products go to cuBLAS: searching Triton tilings for each would take most of a bucket's compilation.
GPU_COMPILER_OPTIONS = {"xla_gpu_graph_min_graph_size": 1, "xla_gpu_enable_triton_gemm": False}


class Outputs(NamedTuple):
    choice: step.Choice
    logprobs: tuple[jax.Array, jax.Array, jax.Array] | None
    scores: jax.Array | None
    chosen: jax.Array | None


@functools.cache
def _jit(function: Callable[..., Any], static: tuple[int, ...] = (), donate: tuple[int, ...] = ()) -> Any:
    options = GPU_COMPILER_OPTIONS if jax.default_backend() == "gpu" else None
    return jax.jit(function, static_argnums=static, donate_argnums=donate, compiler_options=options)


# Programs are compared by identity, which is quick, so equal ones must be one object to share their compiled steps.
_program = functools.cache(step.Program)
_mesh_step = functools.cache(MeshStep)


def use_compile_cache() -> None:
    """Keep compiled steps between runs, unless the user has chosen a folder or turned JAX's cache off.

    Of several processes only the first writes to it, so they need a folder that all can see, which the user must name.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None and jax.process_count() == 1:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        compilation_cache.set_cache_dir(str(home / "msa-jax" / "xla"))
        compilation_cache.reset_cache()


class Runner:
    def __init__(
        self,
        model: Transformer,
        drafter: Drafter | None,
        sizes: Sizes,
        *,
        num_pages: int | None,
        kv_dtype: Any,
        index_dtype: Any,
        backend: pk.Backend,
    ) -> None:
        graph, state = nnx.split((model, drafter))
        leaves, tree = jax.tree.flatten(state)
        self.sizes, self.tape_columns = sizes, columns(model.config)
        self.program = _program(graph, tree, sizes, backend)
        self.mesh, self.num_ranks = model.mesh, axis_size(model.mesh, DATA)
        self.device = leaves[0].addressable_shards[0].device
        self.step: Any = step
        if self.mesh is None:
            self.weights = jax.device_put(leaves, self.device)
        else:
            # A drafter's own weights are not on the mesh yet. Every device gets a copy.
            specs = tuple(x.sharding.spec if getattr(x.sharding, "mesh", None) == self.mesh else P() for x in leaves)
            self.weights = jax.device_put(leaves, [NamedSharding(self.mesh, spec) for spec in specs])
            self.step = _mesh_step(self.mesh, specs)

        def allocate(num_pages: int) -> tuple[Any, Any, step.Seats]:
            seats = jnp.zeros((sizes.max_batch, sizes.draft_len + 1), jnp.int32), jnp.zeros(sizes.max_batch, jnp.int32)
            draft_state = drafter and drafter.init_state(model, num_pages, sizes.max_batch, kv_dtype, index_dtype)
            return model.init_cache(num_pages, kv_dtype, index_dtype), draft_state, step.Seats(*seats)

        self._allocate = allocate
        self.num_pages = memory.pool_pages(allocate, model, sizes, self.device, num_pages)
        self.caches: Any = None
        self.draft_state: Any = None
        self.seats: Any = None
        self.restore()

    def restore(self) -> None:
        """Make the caches, or make them again after an interrupted step that took the donated arrays with it."""
        state = jax.tree.leaves((self.caches, self.draft_state, self.seats))
        if self.caches is None or any(array.is_deleted() for array in state):
            del state
            self.caches = self.draft_state = self.seats = None
            if self.mesh is not None:
                self.caches, self.draft_state, self.seats = self.step.allocate(lambda: self._allocate(self.num_pages))
                return
            # A step's outputs are committed to their device. So must its first inputs be, or it compiles twice.
            with jax.default_device(self.device):
                self.caches, self.draft_state, self.seats = jax.device_put(self._allocate(self.num_pages), self.device)

    def launch(self, plan: Plan) -> Outputs:
        """Start a step, and the copy of its small results to the host."""
        emitting = [row.request.params for row in plan.rows if row.emits]
        mode: Mode = "greedy"
        if sampled := [params for params in emitting if params.temperature]:
            mode = "filtered" if any(params.top_k or params.top_p < 1 for params in sampled) else "unfiltered"
        logprobs = any(params.logprobs is not None for params in emitting)
        outputs = self._run(plan, mode, logprobs, scores=any(row.request.scoring for row in plan.rows))
        for array in jax.tree.leaves(outputs):
            array.copy_to_host_async()
        return outputs

    def warm(self, bucket: Bucket) -> None:
        """Compile all that a bucket can run, by running it with no live row."""
        for mode in get_args(Mode):
            jax.block_until_ready(self._run(Plan(bucket, []), mode, logprobs=True, scores=not bucket.decode))

    def _pack(self, plan: Plan, pack_share: Callable[[Plan], Any]) -> Any:
        if (mesh := self.mesh) is None:
            return pack_share(plan)

        def joined(*shares: np.ndarray) -> jax.Array:
            whole = np.concatenate(shares)
            return jax.make_array_from_callback(whole.shape, NamedSharding(mesh, BY_RANK), whole.__getitem__)

        return jax.tree.map(joined, *map(pack_share, plan.by_rank(self.num_ranks)))

    def _run(self, plan: Plan, mode: Mode, logprobs: bool, scores: bool) -> Outputs:
        program, weights, bucket = self.program, self.weights, plan.bucket
        packed, replay = self._pack(plan, lambda share: pack(share, self.sizes, self.num_pages)), None
        tapes = [row.request.tape for row in plan.rows if row.request.tape]
        if tapes and self.tape_columns:
            replay = self._pack(plan, lambda share: pack_tapes(share, self.sizes, self.tape_columns))
        forward = _jit(self.step.forward, static=(0, 1), donate=(3,))
        self.caches, candidates, hidden, rows, chosen = forward(
            program, bucket, weights, self.caches, self.seats, packed, replay
        )
        choice, self.seats = _jit(self.step.choose, static=(0,))(mode, candidates, self.seats)
        if rows is not None:
            propose = _jit(self.step.propose, static=(0,), donate=(2,))
            self.draft_state, self.seats = propose(program, weights, self.draft_state, self.seats, rows)
        return Outputs(
            choice,
            _jit(self.step.logprobs)(candidates.logits, choice.tokens) if logprobs else None,
            _jit(self.step.score, static=(0, 1))(program, bucket, weights, hidden, packed) if scores else None,
            chosen if any(tape.recording for tape in tapes) else None,
        )
