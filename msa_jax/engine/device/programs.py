"""What is static in the engine's calls, and the compiled functions that equal engines share."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

import jax
from flax import nnx
from jax.sharding import PartitionSpec as P

import pallas_kernels as pk
from msa_jax.engine.device.compile_worker import most_workers
from msa_jax.engine.device.compiling import CompilerOptions
from msa_jax.engine.device.executables import Function
from msa_jax.engine.device.fallbacks import Fallbacks
from msa_jax.engine.device.own_code import source_digest
from msa_jax.engine.device.program_keys import Common, written
from msa_jax.engine.device.recipes import Recipe
from msa_jax.engine.host.buckets import Bucket, Sizes
from msa_jax.model import Transformer
from msa_jax.model.offload import host_arrays
from msa_jax.parallel.mesh import AXES, DATA, Mesh
from msa_jax.speculative.drafter import Drafter

OWN = P(AXES)
"""What never leaves its device, such as a cache. On a mesh, its global array is the devices' arrays end to end."""
BY_RANK = P(DATA)
FOR_HOST = P()
"""Every device gets all of it, so that every process can read it."""


@dataclasses.dataclass(frozen=True)
class Compiler:
    """Compiles functions for a mesh, or for one device, with XLA's `options`."""

    mesh: Mesh | None
    options: CompilerOptions

    def jit(
        self, function: Callable[..., Any], static: tuple, inputs: tuple, outputs: Any, donate: tuple = (), **how: Any
    ) -> Function:
        """`function(*static, *arrays)` on each device, as `Recipe` says. `how` is for `Function`."""
        return Function(Recipe(function, static, inputs, outputs, donate, self.mesh, self.options), **how)


@dataclasses.dataclass(frozen=True)
class Program(Common):
    """With a bucket and the arrays' shapes, all that decides a compiled step. Tracing one reads no other setting.

    The weights travel as a flat list, which costs far less to pass than a module.
    """

    graph: Any
    tree: Any
    weight_specs: tuple[P, ...]
    sizes: Sizes
    options: pk.Options
    compiler: Compiler

    def modules(self, weights: list[jax.Array]) -> tuple[Transformer, Drafter | None]:
        return nnx.merge(self.graph, self.tree.unflatten(weights))

    def options_for_layers(self, weights: list[jax.Array]) -> pk.Options:
        """The model's weights are arguments, which only offloading or a user's code could replace inside a step."""
        is_own = source_digest() is not None and written([self]) is not None  # As a part, it is written only once.
        at_rest = is_own and not host_arrays(weights)
        return dataclasses.replace(self.options, weights_at_rest=at_rest, branches_on_device=True, forward_only=True)


class Compiled:
    """One program's jitted functions. They go with the last engine that uses them, as a model may hold users' code."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.jit = functools.cache(functools.partial(_jit, program, Fallbacks(program.options)))
        """As `Compiler.jit`, for a `function(program, bucket, weights, *arrays)`."""


def _jit(
    program: Program,
    fallbacks: Fallbacks,
    function: Any,
    bucket: Bucket,
    inputs: tuple,
    outputs: Any,
    donate: tuple = (),
) -> Function:
    size = f"{bucket.chunk:,} prompt tokens" if bucket.chunk else f"a batch of {bucket.num_requests}"
    return program.compiler.jit(
        function,
        (program, bucket),
        (program.weight_specs, *inputs),
        outputs,
        donate,
        label=f"the {function.__name__.replace('_', ' ')} for {size}",
        takes_weights=True,
        in_workers=compiles_in_workers(program.options),
        fallbacks=fallbacks,
    )


def compiles_in_workers(options: pk.Options) -> bool:
    """Only Mosaic's kernels need them. A worker would not know which of several processes it compiles for."""
    uses_mosaic = options.device.is_hopper and options.backend in ("auto", "mosaic")
    return uses_mosaic and most_workers() > 0 and jax.process_count() == 1


_IN_USE: MutableMapping[Program, Compiled] = weakref.WeakValueDictionary()


def compiled(program: Program) -> Compiled:
    return _IN_USE.setdefault(program, Compiled(program))
