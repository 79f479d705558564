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
from msa_jax.engine.device.compiling import CompilerOptions
from msa_jax.engine.host.buckets import Sizes
from msa_jax.model import Transformer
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

    def jit(self, function: Callable[..., Any], static: tuple, inputs: tuple, outputs: Any, donate: tuple = ()) -> Any:
        """`function(*static, *arrays)` on each device. `inputs` and `outputs` say how the arrays lie on the mesh."""

        def run(*arrays: Any) -> Any:
            return function(*static, *arrays)

        run.__name__ = function.__name__
        if self.mesh is not None:
            # A Pallas kernel does not say over which axes its results vary, so that check is off.
            run = jax.shard_map(run, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
        options = dict(self.options) or None
        return jax.jit(run, donate_argnums=donate, keep_unused=bool(donate), compiler_options=options)


@dataclasses.dataclass(frozen=True)
class Program:
    """With a bucket and the arrays' shapes, all that decides a compiled step. Tracing one reads nothing else.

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


class Compiled:
    """One program's jitted functions. They go with the last engine that uses them, as a model may hold users' code."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.jit = functools.cache(functools.partial(_jit, program))
        """As `Compiler.jit`, for a `function(program, bucket, weights, *arrays)`."""


def _jit(program: Program, function: Any, bucket: Any, inputs: tuple, outputs: Any, donate: tuple = ()) -> Any:
    return program.compiler.jit(function, (program, bucket), (program.weight_specs, *inputs), outputs, donate)


_IN_USE: MutableMapping[Program, Compiled] = weakref.WeakValueDictionary()


def compiled(program: Program) -> Compiled:
    return _IN_USE.setdefault(program, Compiled(program))
