"""XLA compiles three of M3's layers for eight H100s on NVLink. It needs the `cuda` extra, and no GPU."""

import collections
import re

import pytest

from msa_jax import ModelConfig
from msa_jax.bench.charges import in_own_kernel
from msa_jax.engine.host.buckets import Bucket
from msa_jax.parallel.collectives import list_collectives
from msa_jax.weights.formats import Formats
from tests.helpers.eight_gpus import compiled_listings, node, traced_call

pytest.importorskip("jax_cuda13_plugin")

LAYERS = ModelConfig(sparse_layers=(False, True, True), moe_layers=(False, True, True))
NCCL_CALLS = {"sum": "kAllReduce", "gather": "kAllGather", "scatter": "kReduceScatter", "exchange": "kAllToAll"}
COLLECTIVES = {"kCollectiveKernel", *NCCL_CALLS.values()}


def compiled(shape, bucket, **options):
    """The launches, once it is seen that the collectives among them are those that `msa bench` charges for."""
    traced = traced_call(LAYERS, node(*shape), Formats("mxfp8", "nvfp4"), bucket, **options)
    launches, buffers = compiled_listings(traced)
    charged = [
        "kCollectiveKernel" if in_own_kernel(x) else NCCL_CALLS[x.kind] for x in list_collectives(traced.jaxpr.jaxpr)
    ]
    launched = [kind for kind in re.findall(r"\d+: (k\w+)", launches) if kind in COLLECTIVES]
    assert collections.Counter(launched) == collections.Counter(charged)
    # With a colour, the temporaries would lie in the memory for collectives, which cannot grow.
    (temporaries,) = re.findall(r"^allocation .*preallocated-temp", buffers, re.MULTILINE)
    assert "color" not in temporaries
    return launches


@pytest.mark.parametrize(
    ("shape", "bucket"),
    [
        ((1, 8), Bucket(0, 16, 16, steps=8, dealt=True)),
        ((2, 4), Bucket(0, 16, 16, steps=8)),
        pytest.param((1, 8), Bucket(0, 1, 1, steps=16, greedy=True), marks=pytest.mark.slow),
        pytest.param((8, 1), Bucket(0, 16, 16, steps=8), marks=pytest.mark.slow),
    ],
)
def test_a_decode_step_is_one_graph(shape, bucket):
    (loop,) = re.findall(r"^  body:\n((?:    .*\n)+)", compiled(shape, bucket), re.MULTILINE)
    assert re.findall(r"^    \d+: (k\w+)", loop, re.MULTILINE) == ["kCommandBuffer"]


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "most_rows"), [((1, 8), 336), ((2, 4), 672), ((4, 2), 1360)])
def test_the_charges_know_where_xla_turns_to_nccl(shape, most_rows):
    assert "kAllReduce" not in compiled(shape, Bucket(most_rows - 16, 16, most_rows))
    assert "kCollectiveKernel" not in compiled(shape, Bucket(most_rows, 16, most_rows + 16))


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "rows"), [((8, 1), 384), ((2, 4), 8320)])
def test_a_large_step_gathers_once_a_layer_and_the_host_takes_no_branch(shape, rows):
    launches = compiled(shape, Bucket(rows - 16, 16, rows, greedy=True))
    assert not re.search(r"^\d+: kConditional", launches, re.MULTILINE)
    # With `model` ranks there are also six norms' rows, two routers' choices and the tokens.
    assert len(re.findall(r"\d+: kAllGather", launches)) == 2 + 9 * (shape[1] > 1)


@pytest.mark.slow
def test_rows_in_fp8_are_gathered_in_one_call_too():
    launches = compiled((8, 1), Bucket(368, 16, 384, greedy=True), in_fp8=True)
    assert len(re.findall(r"\d+: kAllGather", launches)) == 2
