"""M3's step on eight H100s, from shapes alone: traced with any JAX, and compiled with its CUDA plugin and no GPU."""

import math
import tempfile
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from jax.experimental import topologies
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_kernels as pk
from msa_jax.engine.device import step
from msa_jax.engine.device.compiling import step_compiler_options
from msa_jax.engine.device.programs import Compiled, Compiler, Program
from msa_jax.engine.device.runner import jitted_call
from msa_jax.engine.host.batch import pack
from msa_jax.engine.host.buckets import Sizes
from msa_jax.parallel.mesh import AXES
from msa_jax.weights.folding import fold_weights
from msa_jax.weights.formats import in_format
from msa_jax.weights.parameters import abstract_model, fill, specs
from msa_jax.weights.placing import shard_model
from pallas_kernels.options import H100

SIZES = Sizes(128, 2**17, 16, 2048, vocab_size=200064)


def node(data, model):
    """A mesh that can be compiled for, and cannot run."""
    jax.devices()  # loads the plugin
    h100 = Path(__file__).with_name("h100_on_nvlink.txtpb").read_text()
    devices = topologies.get_topology_desc("node", "cuda", target_config=h100, topology="1x1x8").devices
    return jax.sharding.Mesh(np.reshape(devices, (data, model)), AXES)


def traced_call(config, mesh, formats, bucket, sizes=SIZES, *, in_fp8=False):
    model = abstract_model(config, "bfloat16", "float8_e4m3fn")
    fill(model, {name: in_format(spec, formats.of(spec)) for name, spec in specs(model).items()})
    model = shard_model(model, mesh)
    model = fold_weights(model) if in_fp8 else model
    graph, state = nnx.split((model, None))
    weights, tree = jax.tree.flatten(state)

    options = pk.Options.for_device(H100)

    def stacked(x, axes):
        count = math.prod(mesh.shape[axis] for axis in axes)
        return jax.ShapeDtypeStruct((count * len(x), *x.shape[1:]), x.dtype, sharding=NamedSharding(mesh, P(axes)))

    def own_arrays():
        seats = step.Seats(np.zeros((sizes.max_batch, 1), np.int32), np.zeros(sizes.max_batch, np.int32))
        results = step.blank_results(bucket, sizes)
        return step.State(model.init_cache(1111, "float8_e4m3fn", backend=options), None, seats), results

    own = jax.tree.map(lambda x: stacked(x, AXES), jax.eval_shape(own_arrays))
    inputs = step.Inputs(stacked(pack([], bucket, sizes, 1), AXES[:1]))
    compiler = Compiler(mesh, step_compiler_options("gpu", mesh))
    program = Program(graph, tree, tuple(x.sharding.spec for x in weights), sizes, options, compiler)
    return jitted_call(Compiled(program), bucket).trace(tuple(weights), *own, inputs)


def compiled_listings(traced):
    """What XLA would launch, a line each, indented by what holds it. And how XLA assigns the buffers."""
    with tempfile.TemporaryDirectory() as dump:
        traced.lower().compile({"xla_dump_to": dump, "xla_dump_hlo_module_re": "jit_call"})
        thunks, buffers = (
            next(Path(dump).glob(f"*{name}*")).read_text()
            for name in ("thunk_sequence_after_thunk_passes", "buffer-assignment.txt")
        )
    return thunks, buffers
