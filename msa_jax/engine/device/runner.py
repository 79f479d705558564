"""Owns the arrays on the device, and launches calls without waiting for them.

XLA replays a step as a CUDA graph, and must rewrite that graph whenever one of its buffers has moved, which takes the
host longer than the step. So each bucket keeps its inputs and its outputs in place, and two tiny programs around the
call copy into the one and out of the other.
"""

import collections
import concurrent.futures
import functools
import operator
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_kernels as pk
from msa_jax.engine.device import memory, step
from msa_jax.engine.device.compiling import step_compiler_options
from msa_jax.engine.device.next_tokens import SeatRules, put_rules
from msa_jax.engine.device.programs import BY_RANK, FOR_HOST, OWN, Compiled, Compiler, Program, compiled
from msa_jax.engine.host.batch import pack, pack_embeddings, pack_tapes
from msa_jax.engine.host.buckets import Bucket, Sizes
from msa_jax.engine.host.plan import Plan, Results, Span
from msa_jax.model import Transformer
from msa_jax.model.choices import columns
from msa_jax.parallel.collectives import Collectives
from msa_jax.parallel.mesh import DATA, Mesh, axis_size
from msa_jax.speculative.drafter import Drafter

_small_program = functools.cache(Compiler.jit)
"""For those that hold nothing of a model."""


def jitted_call(functions: Compiled, bucket: Bucket) -> Any:
    """`step.call`, which takes the weights, the state, the outputs to write over, and the inputs."""
    return functions.jit(step.call, bucket, (OWN, OWN, BY_RANK), OWN, donate=(1, 2))


def _equal(new: Any, old: Any) -> bool:
    return new is old or (isinstance(old, jax.Array) and not old.is_deleted() and bool(jnp.array_equal(new, old)))


def _overwrite(old: jax.Array, new: jax.Array) -> jax.Array:
    return jnp.copy(new)


def _for_host(mesh: Mesh | None, results: Any) -> Any:
    """A copy of `results`, with a first axis for the ranks."""
    return Collectives(mesh).gather(jax.tree.map(lambda x: jnp.copy(x)[None], results), DATA)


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
        options: pk.Options,
    ) -> None:
        self.model, self.drafter, self.sizes = model, drafter, sizes
        self.mesh = model.mesh
        self.num_ranks = axis_size(self.mesh, DATA)
        self._options, self._dtypes = options, (kv_dtype, index_dtype)
        self._compiler = Compiler(self.mesh, step_compiler_options(options.platform, self.mesh))
        self._taken: tuple[Any, list[Any]] = None, []
        self.take_weights()
        self.num_pages = memory.pool_pages(self._blank_state, model, sizes, self.device, num_pages)
        self.state: Any = None
        self._rules: SeatRules | None = None
        self._buffers: dict[tuple[Bucket, bool], tuple[jax.Array, step.Outputs]] = {}
        self.calls = collections.Counter[Bucket]()
        """How often each bucket was launched."""
        self.restore()

    def take_weights(self) -> bool:
        """Use the model as it is now, and say whether it has changed: its owner may train it between calls."""
        graph, state = nnx.split((self.model, self.drafter))
        leaves, tree = jax.tree.flatten(state)
        same_model, old = (graph, tree) == self._taken[0], self._taken[1]
        if same_model and all(map(operator.is_, leaves, old)):
            return False
        self.device = next(x for x in leaves if isinstance(x, jax.Array)).addressable_shards[0].device
        # A drafter's own weights are not on the mesh yet. Every device gets a copy.
        shardings: list[Any] = [getattr(x, "sharding", None) for x in leaves]
        specs = tuple(s.spec if self.mesh and getattr(s, "mesh", None) == self.mesh else P() for s in shardings)
        self.weights = tuple(jax.device_put(leaves, [self._sharding(spec) for spec in specs]))
        self._functions = compiled(Program(graph, tree, specs, self.sizes, self._options, self._compiler))
        self._taken = (graph, tree), leaves
        # `nnx.jit` gives a model new arrays even where it changes none.
        return not (same_model and all(map(_equal, leaves, old)))

    def restore(self) -> None:
        """Make the caches, or make them again after an interrupted call that took the donated arrays with it."""
        self._rules = None
        self._buffers.clear()
        if self.state is None or any(array.is_deleted() for array in jax.tree.leaves(self.state)):
            self.state = None
            self.state = self._allocate(lambda: self._blank_state(self.num_pages))

    def launch(self, plan: Plan, embeds: bool = False) -> Results:
        """Start a call, and the copy of its results to the host. With `embeds` it takes embeddings, needed or not."""
        bucket, spans = plan.bucket, plan.spans
        inputs = self._inputs(plan, embeds)
        key = bucket, inputs.replay is not None
        packed, outputs = self._buffers.get(key) or self._blank_buffers(*key)
        packed = self._compiled(_overwrite, (), (BY_RANK, BY_RANK), BY_RANK, donate=(0,))(packed, inputs.packed)
        for span in spans:
            if span.rules_state is not None:
                self._seat_rules(span)
        with_rules = any(span.request.rules for span in spans) and self._rules is not None
        state = self.state._replace(rules=self._rules if with_rules else None)

        state, outputs = self._call(bucket)(self.weights, state, outputs, inputs._replace(packed=packed))

        self.calls[bucket] += 1
        self.state = state._replace(rules=None)
        self._rules = state.rules or self._rules
        self._buffers[key] = packed, outputs
        results = outputs.results
        if not any(span.request.tape and span.request.tape.recording for span in spans):
            results = results._replace(chosen=None)
        results = self._for_host(results)
        if any(span.scores for span in spans):
            results = results._replace(scores=self._score(bucket, outputs, packed))
        for array in jax.tree.leaves(results):
            array.copy_to_host_async()
        return results

    def read(self, launched: Results) -> list[Results]:
        """Wait for a call, and return each rank's results."""
        results = jax.tree.map(np.asarray, launched)
        return [jax.tree.map(operator.itemgetter(rank), results) for rank in range(self.num_ranks)]

    def trace(self, bucket: Bucket, embeds: bool = False) -> jax.stages.Traced:
        """The bucket's call, with none of the optional inputs but, with `embeds`, embeddings."""
        packed, outputs = self._buffers.get((bucket, False)) or self._blank_buffers(bucket, False)
        self._buffers[bucket, False] = packed, outputs
        inputs = self._inputs(Plan(bucket, [[]] * self.num_ranks), embeds)._replace(packed=packed)
        return self._call(bucket).trace(self.weights, self.state, outputs, inputs)

    def warm(self, buckets: Sequence[Bucket], embeds: bool = False) -> list[float]:
        """Compile the buckets side by side, and run each with no live row. Returns the seconds to compile each."""

        def finish(lowered: jax.stages.Lowered, start: float) -> float:
            lowered.compile()
            return time.perf_counter() - start

        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            compilations = []
            for bucket in buckets:
                start = time.perf_counter()
                compilations.append(pool.submit(finish, self.trace(bucket, embeds).lower(), start))
        for bucket in buckets:
            self.read(self.launch(Plan(bucket, [[]] * self.num_ranks), embeds))
        return [compilation.result() for compilation in compilations]

    def warm_scores(self, bucket: Bucket) -> None:
        packed, outputs = self._buffers[bucket, False]
        jax.block_until_ready(self._score(bucket, outputs, packed))

    def _call(self, bucket: Bucket) -> Any:
        return jitted_call(self._functions, bucket)

    def _compiled(self, function: Any, static: tuple, inputs: tuple, outputs: Any, donate: tuple = ()) -> Any:
        return _small_program(self._compiler, function, static, inputs, outputs, donate)

    def _for_host(self, results: Any) -> Any:
        return self._compiled(_for_host, (self.mesh,), (OWN,), FOR_HOST)(results)

    def _score(self, bucket: Bucket, outputs: step.Outputs, packed: jax.Array) -> Any:
        score = self._functions.jit(step.score, bucket, (OWN, BY_RANK), OWN)
        return self._for_host(score(self.weights, outputs.hidden, packed))

    def _inputs(self, plan: Plan, embeds: bool) -> step.Inputs:
        bucket, config, spans = plan.bucket, self.model.config, plan.spans
        tape_columns = columns(config) if any(span.request.tape for span in spans) else 0
        embeds = embeds or any(span.embedded for span in spans)
        return self._by_rank(
            step.Inputs(
                pack(own, bucket, self.sizes, self.num_pages),
                pack_tapes(own, bucket, self.sizes, tape_columns) if tape_columns else None,
                pack_embeddings(own, bucket, config.hidden_size, self.model.dtype) if embeds else None,
            )
            for own in plan.by_rank
        )

    def _seat_rules(self, span: Span) -> None:
        request, seats = span.request, self.sizes.max_batch
        assert request.rules is not None
        if self._rules is None:
            blank = functools.partial(jax.tree.map, lambda x: jnp.zeros_like(x, shape=(seats, *np.shape(x))))
            self._rules = SeatRules(
                self._allocate(lambda: blank(span.rules_state)), request.rules.apply, request.rules.count
            )
        new = jax.tree.map(lambda x: np.asarray(x)[None], span.rules_state)
        ranks = range(self.num_ranks)
        inputs = self._by_rank(
            (np.array([request.seat if rank == request.rank else seats], np.int32), new) for rank in ranks
        )
        self._rules = self._compiled(put_rules, (), (OWN, BY_RANK, BY_RANK), OWN, donate=(0,))(self._rules, *inputs)

    def _blank_state(self, num_pages: int) -> step.State:
        model, drafter, sizes = self.model, self.drafter, self.sizes
        return step.State(
            model.init_cache(num_pages, *self._dtypes),
            drafter and drafter.init_state(model, num_pages, sizes.max_batch, *self._dtypes),
            step.Seats(jnp.zeros((sizes.max_batch, sizes.width), jnp.int32), jnp.zeros(sizes.max_batch, jnp.int32)),
        )

    def _blank_buffers(self, bucket: Bucket, replay: bool) -> tuple[jax.Array, step.Outputs]:
        config = self.model.config
        shapes = bucket, self.sizes, config.hidden_size, self.model.dtype, columns(config) if replay else 0
        packed = self._by_rank([pack([], bucket, self.sizes, self.num_pages)] * self.num_ranks)
        return jax.device_put(packed, self._sharding(BY_RANK)), self._allocate(lambda: step.blank_outputs(*shapes))

    def _allocate(self, make: Callable[[], Any]) -> Any:
        """Has each device make its own arrays."""
        if self.mesh is not None:
            return jax.jit(jax.shard_map(make, mesh=self.mesh, in_specs=(), out_specs=OWN, check_vma=False))()
        # A call's outputs are committed to their device. So must its first inputs be, or it compiles twice.
        with jax.default_device(self.device):
            return jax.device_put(make(), self._sharding(OWN))

    def _by_rank(self, shares: Iterable[Any]) -> Any:
        """One pytree of the ranks' NumPy arrays, in which each device gets its rank's."""
        if self.mesh is None:
            return next(iter(shares))

        def joined(*arrays: np.ndarray) -> jax.Array:
            whole = np.concatenate(arrays)
            return jax.make_array_from_callback(whole.shape, self._sharding(BY_RANK), whole.__getitem__)

        return jax.tree.map(joined, *shares)

    def _sharding(self, spec: P) -> Any:
        return self.device if self.mesh is None else NamedSharding(self.mesh, spec)
