"""Owns the arrays on the device, and launches calls without waiting for them.

XLA replays a step as a CUDA graph, and must rewrite that graph whenever one of its buffers has moved, which takes the
host longer than the step. So each bucket keeps its inputs and its outputs in place, and two tiny programs around the
call copy into the one and out of the other.
"""

import collections
import functools
import itertools
import operator
from array import array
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
from msa_jax.engine.device.executables import compile_side_by_side, start_compiling
from msa_jax.engine.device.next_tokens import SeatRules, seat_rules
from msa_jax.engine.device.program_store import usual_pages
from msa_jax.engine.device.programs import BY_RANK, FOR_HOST, OWN, Compiled, Compiler, Program, compiled
from msa_jax.engine.host.batch import pack, pack_embeddings, pack_tapes
from msa_jax.engine.host.buckets import Bucket, Sizes
from msa_jax.engine.host.guiding import nothing_forbidden
from msa_jax.engine.host.plan import Needs, Plan, Results
from msa_jax.engine.host.request import Rules
from msa_jax.model import Transformer
from msa_jax.model.choices import columns
from msa_jax.model.offload import copy_ahead_options, is_on_host, on_device
from msa_jax.parallel.collectives import Collectives
from msa_jax.parallel.mesh import DATA, Mesh, axis_size
from msa_jax.speculative.drafter import Drafter

_small_program = functools.cache(Compiler.jit)
"""For those that hold nothing of a model."""

_ID = operator.attrgetter("id")
_MOST_COMPARED_BYTES = 2**20
"""A larger input is sent in any case, since comparing it with the last would cost more than a launch."""

type Launch = functools.partial[Any]
"""A jitted function with its arguments, to run or to compile."""


def jitted_call(functions: Compiled, bucket: Bucket) -> Any:
    """`step.call`, which takes the weights, the state, the results to write over, and the inputs."""
    return functions.jit(step.call, bucket, (OWN, OWN, BY_RANK), OWN, donate=(1, 2))


def _in_layers(path: tuple) -> bool:
    """Whether a weight, by its path in `(model, drafter)`, is of no use once a step's layers have run."""
    return [key.key for key in path[:2]] in ([0, "layers"], [0, "vision"])


def _rung(bucket: Bucket) -> Bucket:
    """A bucket's variants share the buffers that have the same shapes in all."""
    return bucket._replace(steps=1, greedy=False, dealt=False)


def _equal(new: Any, old: Any) -> bool:
    is_known = isinstance(old, jax.Array) and not old.is_deleted()
    return new is old or (is_known and bool(jnp.array_equal(*on_device((new, old)))))


def _overwrite(old: jax.Array, new: jax.Array) -> jax.Array:
    return jnp.copy(new)


def _for_host(mesh: Mesh | None, results: Any) -> Any:
    """A copy of `results`, with a first axis for the ranks."""
    return Collectives(mesh).gather(jax.tree.map(lambda x: jnp.copy(x)[None], results), DATA)


def _parts(most: Needs, bucket: Bucket) -> list[Needs]:
    """Between them, these use every program that a call of the bucket can use if it needs no more than `most`."""
    if bucket.steps > 1:
        return [Needs(), Needs(rules=most.rules and not bucket.greedy), Needs(recording=most.recording)]
    prompts = bool(bucket.chunk)
    with_embeddings, with_tapes = sorted({False, most.embeddings and prompts}), sorted({False, most.tapes})
    layers = [Needs(embeddings, tapes, tapes) for embeddings, tapes in itertools.product(with_embeddings, with_tapes)]
    return [*layers, Needs(rules=most.rules and not bucket.greedy, scores=most.scores and prompts)]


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
        self.options, self._dtypes = options, (kv_dtype, index_dtype)
        for_offload = copy_ahead_options(model.layers, options.platform)
        self._compiler = Compiler(self.mesh, step_compiler_options(options.platform, self.mesh) + for_offload)
        self._taken: tuple[Any, list[Any]] = None, []
        self.take_weights()
        self.num_pages = memory.pool_pages(self._blank_state, model, sizes, self.device, num_pages)
        if num_pages is None:
            self.num_pages = usual_pages(self.num_pages, model.config, sizes)
        self.state: Any = None
        self._rules: SeatRules | None = None
        self._buffers: dict[tuple[str, Bucket], Any] = {}
        self._sent: dict[tuple[str, Bucket], Sequence[np.ndarray]] = {}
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
        self.device = min(next(x.sharding for x in leaves if hasattr(x, "sharding")).addressable_devices, key=_ID)
        # A drafter's own weights are not on the mesh yet. Every device gets a copy.
        shardings: list[Any] = [getattr(x, "sharding", None) for x in leaves]
        specs = tuple(s.spec if self.mesh and getattr(s, "mesh", None) == self.mesh else P() for s in shardings)
        places = [x.sharding if is_on_host(x) else self._sharding(spec) for x, spec in zip(leaves, specs, strict=True)]
        self.weights = tuple(self._put(leaves, places))
        # Each argument costs the host time at every launch, so the programs after the layers get only their own.
        paths = (path for path, _ in jax.tree.leaves_with_path(state))
        self._head_weights = tuple(None if _in_layers(p) else x for p, x in zip(paths, self.weights, strict=True))
        self._functions = compiled(Program(graph, tree, specs, self.sizes, self.options, self._compiler))
        self._taken = (graph, tree), leaves
        # `nnx.jit` gives a model new arrays even where it changes none. An adapter's count as changed, with no compile.
        new_adapter = set(map(id, jax.tree.leaves(nnx.filter_state(state, nnx.LoRAParam)))) - set(map(id, old))
        return bool(new_adapter) or not (same_model and all(map(_equal, leaves, old)))

    def restore(self) -> None:
        """Make the caches, or make them again after an interrupted call that took the donated arrays with it."""
        self._rules = None
        self._buffers.clear()
        if self.state is None or any(array.is_deleted() for array in jax.tree.leaves(self.state)):
            self.state = None
            self.state = self._allocate(lambda: self._blank_state(self.num_pages))

    def launch(self, plan: Plan, needs: Needs | None = None) -> Results:
        """Start a call, and the copy of its results to the host. `needs` overrides the plan's own."""
        bucket = plan.bucket
        if bucket.steps == 1:
            self.prepare_layers(plan, needs)()
            return self.launch_next_tokens(plan, None, needs)
        self._send_batch(plan)
        state, results = self._call(bucket, needs or plan.needs)()
        self.state, self._rules = state._replace(rules=None), state.rules or self._rules
        self._buffers["results", bucket] = results._replace(chosen=None)
        if results.chosen is not None:
            self._buffers["chosen", bucket] = results.chosen
        return self._to_host(results)

    def prepare_layers(self, plan: Plan, needs: Needs | None = None) -> Callable[[], None]:
        """Returns what starts the first half of a call of one step. It reads no request, so those may change meanwhile.

        `launch_next_tokens` must follow.
        """
        bucket, spans = plan.bucket, plan.spans
        self._send_batch(plan)
        if any(span.forced for span in spans):
            self._send_tapes(plan)
        layers, ruled = self._layers(plan, needs or plan.needs), [s for s in spans if s.rules_state is not None]
        to_seat = [(span.request.rules, span.rules_state, span.request.rank, span.request.seat) for span in ruled]

        def launch() -> None:
            caches, outputs = layers()
            self.state = self.state._replace(caches=caches)
            self._buffers["activations", _rung(bucket)] = outputs.activations
            if outputs.chosen is not None:
                self._buffers["chosen", _rung(bucket)] = outputs.chosen
            for each in to_seat:
                self._seat_rules(*each)

        return launch

    def launch_next_tokens(
        self, plan: Plan, forbidden: Sequence[np.ndarray] | None, needs: Needs | None = None
    ) -> Results:
        """Start the second half, and the copy of the results. `forbidden` is each rank's, if a request is guided."""
        bucket, needs = plan.bucket, needs or plan.needs
        if forbidden is not None:
            self._send("forbidden", bucket, forbidden)
        state, results = self._next_tokens(bucket, needs)()
        self.state = state._replace(caches=self.state.caches, rules=None)
        self._rules = state.rules or self._rules
        self._buffers["results", bucket] = results
        if needs.recording:
            results = results._replace(chosen=self._buffers["chosen", _rung(bucket)])
        return self._to_host(results)._replace(scores=self._to_host(self._score(bucket)()) if needs.scores else None)

    def read(self, launched: Results) -> list[Results]:
        """Wait for a call, and return each rank's results."""
        results = jax.tree.map(np.asarray, launched)
        return [jax.tree.map(operator.itemgetter(rank), results) for rank in range(self.num_ranks)]

    def trace(self, bucket: Bucket) -> jax.stages.Traced:
        """All of a plain call as one program, to inspect. One of a single step is run in two halves."""
        launch: Any = self._call(bucket, Needs())
        return launch.func.trace(*launch.args)

    def warm(self, buckets: Sequence[Bucket], most: Needs | None = None, rules: Rules | None = None) -> list[float]:
        """Compile the buckets' programs side by side, and run each with no live row. Returns the seconds for each.

        Calls are also prepared for any part of what `most` needs. `rules` stands for all of its kind.
        """
        if rules is not None:
            for length in 1, self.sizes.vocab_size:
                self._seat_rules(rules, rules.state(array("i", range(length)), length), None, None)
        calls = [(self._empty(bucket), needs) for bucket in buckets for needs in _parts(most or Needs(), bucket)]
        seconds = compile_side_by_side(launch for call in calls for launch in self._launches(*call))
        for call in calls:
            self.read(self.launch(*call))
        return seconds

    def start_compiling(self) -> None:
        """Have the programs of plain requests loaded or compiled in the background, the longest to compile first."""
        plans = map(self._empty, sorted(self.sizes.variants(*self.sizes.buckets()), reverse=True))
        start_compiling(launch for plan in plans for launch in self._launches(plan, Needs()))

    def close(self) -> None:
        """Let go of every array and program. Nothing of the runner can be used afterwards."""
        vars(self).clear()

    def _empty(self, bucket: Bucket) -> Plan:
        return Plan(bucket, [[]] * self.num_ranks)

    def _launches(self, plan: Plan, needs: Needs) -> list[Launch]:
        bucket = plan.bucket
        if bucket.steps > 1:
            return [self._call(bucket, needs)]
        return [self._layers(plan, needs), self._next_tokens(bucket, needs)] + [self._score(bucket)] * needs.scores

    def _call(self, bucket: Bucket, needs: Needs) -> Launch:
        state = self.state._replace(rules=self._rules if needs.rules else None)
        results = self._results(bucket)._replace(chosen=self._chosen(bucket) if needs.recording else None)
        arguments = self.weights, state, results, step.Inputs(self._packed(bucket))
        return functools.partial(jitted_call(self._functions, bucket), *arguments)

    def _layers(self, plan: Plan, needs: Needs) -> Launch:
        bucket, config = plan.bucket._replace(greedy=False), self.model.config
        tapes = chosen = embeddings = None
        if needs.tapes:
            tapes = self._input("tapes", bucket, lambda: pack_tapes([], bucket, self.sizes, columns(config)))
            chosen = self._chosen(_rung(bucket))
        if needs.embeddings:
            shape = bucket, config.hidden_size, self.model.dtype
            embeddings = self._by_rank(pack_embeddings(spans, *shape) for spans in plan.by_rank)
        outputs = step.LayerOutputs(self._activations(bucket), chosen)
        inputs = step.Inputs(self._packed(bucket), tapes, embeddings)
        layers = self._functions.jit(step.layers, bucket, (OWN, OWN, OWN, BY_RANK), OWN, donate=(1, 2))
        return functools.partial(layers, self.weights, self.state.caches, outputs, self.state.seats, inputs)

    def _next_tokens(self, bucket: Bucket, needs: Needs) -> Launch:
        state = self.state._replace(caches=None, rules=self._rules if needs.rules else None)
        blank = functools.partial(nothing_forbidden, bucket.num_requests, self.sizes)
        forbidden = None if bucket.greedy else self._input("forbidden", bucket, blank)
        arguments = state, self._results(bucket), self._activations(bucket), self._packed(bucket), forbidden
        layout = OWN, OWN, OWN, BY_RANK, BY_RANK
        next_tokens = self._functions.jit(step.next_tokens, bucket._replace(dealt=False), layout, OWN, donate=(1, 2))
        return functools.partial(next_tokens, self._head_weights, *arguments)

    def _score(self, bucket: Bucket) -> Launch:
        score = self._functions.jit(step.score, _rung(bucket), (OWN, BY_RANK), OWN)
        return functools.partial(score, self._head_weights, self._activations(bucket).hidden, self._packed(bucket))

    def _compiled(self, function: Any, static: tuple, inputs: tuple, outputs: Any, donate: tuple = ()) -> Any:
        return _small_program(self._compiler, function, static, inputs, outputs, donate)

    def _to_host(self, results: Any) -> Any:
        results = self._compiled(_for_host, (self.mesh,), (OWN,), FOR_HOST)(results)
        for leaf in jax.tree.leaves(results):
            leaf.copy_to_host_async()
        return results

    def _send_batch(self, plan: Plan) -> None:
        self.calls[plan.bucket] += 1
        self._send("packed", plan.bucket, [pack(own, plan.bucket, self.sizes, self.num_pages) for own in plan.by_rank])

    def _send_tapes(self, plan: Plan) -> None:
        shape = plan.bucket, self.sizes, columns(self.model.config)
        self._send("tapes", plan.bucket, [pack_tapes(own, *shape) for own in plan.by_rank])

    def _send(self, name: str, bucket: Bucket, shares: Sequence[np.ndarray]) -> None:
        """Copy each rank's array into the buffer that the bucket's programs read it from, unless it is there."""
        if (key := (name, _rung(bucket))) not in self._buffers:
            self._buffers[key] = jax.device_put(self._by_rank(shares), self._sharding(BY_RANK))
        elif self._sent.get(key) and all(map(np.array_equal, shares, self._sent[key])):
            return
        overwrite = self._compiled(_overwrite, (), (BY_RANK, BY_RANK), BY_RANK, donate=(0,))
        self._buffers[key] = overwrite(self._buffers[key], self._by_rank(shares))
        self._sent[key] = shares if shares[0].nbytes <= _MOST_COMPARED_BYTES else ()

    def _input(self, name: str, bucket: Bucket, blank: Callable[[], np.ndarray]) -> jax.Array:
        """What was last sent under this name."""
        if (name, _rung(bucket)) not in self._buffers:
            self._send(name, bucket, [blank()] * self.num_ranks)
        return self._buffers[name, _rung(bucket)]

    def _output(self, name: str, bucket: Bucket, blank: Callable[[], Any]) -> Any:
        """What a program last returned under this name, for the next to read or to write over."""
        if (name, bucket) not in self._buffers:
            self._buffers[name, bucket] = jax.tree.map(self._on_each_device, blank())
        return self._buffers[name, bucket]

    def _packed(self, bucket: Bucket) -> jax.Array:
        return self._input("packed", bucket, lambda: pack([], bucket, self.sizes, self.num_pages))

    def _results(self, bucket: Bucket) -> Results:
        return self._output("results", bucket, lambda: step.blank_results(bucket, self.sizes))

    def _chosen(self, bucket: Bucket) -> jax.Array:
        shape = bucket.steps, bucket.num_rows, columns(self.model.config)
        return self._output("chosen", bucket, lambda: np.zeros(shape, np.int32))

    def _activations(self, bucket: Bucket) -> step.Activations:
        blank = functools.partial(step.blank_activations, bucket, self.model, self.drafter)
        return self._output("activations", _rung(bucket), blank)

    def _seat_rules(self, rules: Any, packed: np.ndarray, rank: int | None, seat: int | None) -> None:
        """Put the state of a request's rules at its seat. With no rank, this only makes the table."""
        seats, vocab_size = self.sizes.max_batch, self.sizes.vocab_size
        if self._rules is None:
            row = jax.eval_shape(functools.partial(rules.unpack, vocab_size=vocab_size), packed)
            blank = functools.partial(jax.tree.map, lambda x: jnp.zeros((seats, *x.shape), x.dtype), row)
            self._rules = SeatRules(self._allocate(blank), rules.apply, rules.count)
        inputs = [(np.array([seat if r == rank else seats], np.int32), packed) for r in range(self.num_ranks)]
        put = self._compiled(seat_rules, (rules.unpack, vocab_size), (OWN, BY_RANK, BY_RANK), OWN, donate=(0,))
        self._rules = put(self._rules, *self._by_rank(inputs))

    def _blank_state(self, num_pages: int) -> step.State:
        model, drafter, sizes = self.model, self.drafter, self.sizes
        return step.State(
            model.init_cache(num_pages, *self._dtypes),
            drafter and drafter.init_state(model, num_pages, sizes.max_batch, *self._dtypes),
            step.Seats(jnp.zeros((sizes.max_batch, sizes.width), jnp.int32), jnp.zeros(sizes.max_batch, jnp.int32)),
        )

    def _put(self, arrays: Any, shardings: Any) -> Any:
        return jax.device_put(arrays, shardings)

    def _on_each_device(self, array: np.ndarray) -> Any:
        """A copy from the host compiles nothing, and so is quicker than `_allocate` for all but the largest arrays."""
        if self.mesh is None:
            return jax.device_put(array, self.device)
        shape = self.mesh.size * len(array), *array.shape[1:]
        return jax.make_array_from_callback(shape, self._sharding(OWN), lambda _: array)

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
