import collections
import functools
import math
import re

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_kernels as pk
from msa_jax import LLM, SamplingParams, make_mesh
from msa_jax.engine.device import step
from msa_jax.engine.device.runner import compiled_call
from msa_jax.engine.host.batch import pack
from msa_jax.engine.host.buckets import Sizes
from msa_jax.parallel import collectives
from msa_jax.parallel.mesh import AXES, planned_mesh
from msa_jax.weights import load_config
from msa_jax.weights.formats import Formats, in_format
from msa_jax.weights.parameters import abstract_model, fill, specs
from msa_jax.weights.placing import shard_model


def traced_m3(mesh, formats, bucket_index, greedy):
    """The released config's call, traced from shapes alone."""
    model = abstract_model(load_config("minimax-m3"), "bfloat16", "float8_e4m3fn")
    sizes = Sizes(128, 2**17, 16, 2048, vocab_size=200064)
    fill(model, {name: in_format(spec, formats.of(spec)) for name, spec in specs(model).items()})
    model = shard_model(model, mesh)
    graph, state = nnx.split((model, None))
    (weights, tree), bucket = jax.tree.flatten(state), sizes.buckets()[bucket_index]._replace(greedy=greedy)

    def stacked(x, axes):
        count = math.prod(mesh.shape[axis] for axis in axes)
        return jax.ShapeDtypeStruct((count * len(x), *x.shape[1:]), x.dtype, sharding=NamedSharding(mesh, P(axes)))

    seats = step.Seats(np.zeros((16, 1), np.int32), np.zeros(16, np.int32))
    own = jax.eval_shape(
        lambda: (
            step.State(model.init_cache(1111), None, seats),
            step.blank_outputs(bucket, sizes, 6144, "bfloat16", 0),
        )
    )
    own = jax.tree.map(lambda x: stacked(x, AXES), own)
    inputs = step.Inputs(stacked(pack([], bucket, sizes, 1), AXES[:1]))
    call = compiled_call(
        step.Program(graph, tree, sizes, "mosaic"), bucket, mesh, tuple(x.sharding.spec for x in weights)
    )
    with pk.explain() as choices:
        traced = call.trace(tuple(weights), *own, inputs)
    return traced, bucket, choices


KINDS = {"all_reduce": "sum", "all_gather": "gather", "reduce_scatter": "scatter", "all_to_all": "exchange"}


def lowered_collectives(module):
    """The kind of each collective that a call passes in StableHLO, and whether it lies inside a loop."""
    functions = {op.name.value: op.operation for op in module.body if op.operation.name == "func.func"}

    @functools.cache
    def in_function(name, in_loop):
        return list(walk(functions[name], in_loop))

    def walk(op, in_loop):
        if op.name == "func.call":
            yield from in_function(op.attributes["callee"].value, in_loop)
        elif kind := KINDS.get(op.name.removeprefix("stablehlo.")):
            yield kind, in_loop
        for inner in (inner for region in op.regions for block in region for inner in block):
            yield from walk(inner.operation, in_loop or op.name == "stablehlo.while")

    return in_function("main", False)


@pytest.mark.parametrize(
    ("shape", "formats", "bucket_index", "greedy"),
    [
        ((2, 4), Formats(), 2, True),
        ((1, 8), Formats("mxfp8", "mxfp8"), 2, False),
        pytest.param((2, 4), Formats("mxfp8", "nvfp4"), -1, False, marks=pytest.mark.slow),
        pytest.param((8, 1), Formats("mxfp8", "nvfp4"), 2, True, marks=pytest.mark.slow),
    ],
)
def test_m3_lowers_for_eight_gpus_and_only_activations_travel(shape, formats, bucket_index, greedy):
    (data, model), (traced, bucket, choices) = shape, traced_m3(planned_mesh(*shape), formats, bucket_index, greedy)
    lowered = traced.lower(lowering_platforms=("cuda",))
    text = lowered.as_text()
    assert {choice.backend for choice in choices} == {"mosaic"} and "mosaic_gpu" in text
    # The call is one manual region, so the compiler has nowhere to add a collective of its own.
    assert text.count("sdy.manual_computation") == 1
    rows, requests, expected = bucket.num_rows, bucket.num_requests, collections.Counter()
    if model > 1:
        expected["sum", rows * 6144 * 2] = 2 * 60 + 1
        if greedy:
            expected["gather", requests * 2 * 4] = 1
        else:  # Each rank's tokens and their log-probabilities, and as many again for the 20 likeliest.
            expected["exchange", requests * 200064 // model * 4] = 1
            expected.update([("gather", requests // model * count * 4) for count in (1, 20)] * 2)
    if data > 1:
        routed = [("gather", rows * size) for size in (6144 * 2, 4 * 4, 4 * 4, 1)]
        expected.update([*routed, ("scatter", data * rows * 6144 * 2)] * 57)
    assert collections.Counter(collectives.count(traced.jaxpr.jaxpr)) == expected
    # A decode call loops over its steps, and nothing travels outside that loop.
    assert (bucket.steps > 1) == (bucket_index == 2)
    places = [(kind, bucket.steps > 1) for kind, _ in expected.elements()]
    assert sorted(lowered_collectives(lowered.compiler_ir())) == sorted(places)
    assert not re.search("collective_permute|collective_broadcast", text)


@pytest.mark.gpu
def test_the_kernels_run_under_shard_map():
    options = {"backend": "mosaic", "max_len": 4096, "num_pages": 64, "max_batch": 2, "chunk_size": 1024}
    prompts, params = ["sparse attention " * 150, "hi"], SamplingParams(max_tokens=8, logprobs=1)
    with pk.explain() as choices:
        meshed = LLM("tiny-m3", mesh=make_mesh(1, 1), **options).generate(prompts, params)
    ran = {choice.op for choice in choices if choice.backend == "mosaic"}
    assert ran >= {"rotate_and_append", "select_blocks", "sparse_attention", "dense_attention", "expert_mlp"}
    for ours, theirs in zip(meshed, LLM("tiny-m3", **options).generate(prompts, params), strict=True):
        assert ours.token_ids == theirs.token_ids
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=0.05)
