import collections
import functools
import re

import numpy as np
import pytest

import pallas_kernels as pk
from msa_jax import LLM, ModelConfig, SamplingParams, make_mesh
from msa_jax.engine.host.buckets import Bucket
from msa_jax.parallel import collectives
from msa_jax.parallel.mesh import planned_mesh
from msa_jax.weights import load_config
from msa_jax.weights.formats import Formats
from tests.helpers.eight_gpus import SIZES, traced_call


def traced_m3(mesh, formats, bucket_index, greedy):
    bucket = SIZES.buckets()[bucket_index]._replace(greedy=greedy)
    with pk.explain() as choices:
        traced = traced_call(load_config("minimax-m3"), mesh, formats, bucket)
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
    places = []
    if model > 1:
        expected["sum", model, rows * 6144 * 2] = 2 * 60 + 1
        places += ["sum"] * (2 * 60 + 1)
        if greedy:
            expected["gather", model, requests * 2 * 4] = 1
            places += ["gather"]
        else:  # Each rank's tokens and their log-probabilities, and as many again for the 20 likeliest.
            expected["exchange", model, requests * 200064 // model * 4] = 1
            expected["gather", model, requests // model * 2 * 21 * 4] = 1
            places += ["exchange"] + ["gather"] * 4
    if data > 1:  # A row travels with its four experts, their weights, and whether it is live.
        expected["gather", data, rows * (6144 * 2 + 4 * 4 + 4 * 4 + 1)] = 57
        back = "scatter" if data * rows * 6144 * 2 > 2**20 else "sum"
        expected[back, data, data * rows * 6144 * 2] = 57
        places += (["gather"] * 4 + [back]) * 57
    assert collections.Counter(collectives.list_collectives(traced.jaxpr.jaxpr)) == expected
    # A call loops over its steps, even over one, and nothing travels outside that loop.
    assert (bucket.steps > 1) == (bucket_index == 2)
    assert sorted(lowered_collectives(lowered.compiler_ir())) == sorted((kind, True) for kind in places)
    assert not re.search("collective_permute|collective_broadcast", text)


def test_with_fp8_activations_a_row_travels_in_fp8():
    layer, bucket = ModelConfig(sparse_layers=(False,), moe_layers=(True,)), Bucket(16, 16, 32, greedy=True)
    traced = traced_call(layer, planned_mesh(8, 1), Formats("mxfp8", "nvfp4"), bucket, in_fp8=True)
    # It has a scale, four experts and their weights, and says whether it is live.
    assert ("gather", 8, 32 * (6144 + 4 + 4 * 4 + 4 * 4 + 1)) in collectives.list_collectives(traced.jaxpr.jaxpr)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert re.findall(r"all_gather.*-> tensor<256x6144x(\w+)>", text) == ["f8E4M3FN"]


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
