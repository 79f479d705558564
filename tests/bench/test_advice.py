"""The advice against the real scheduler, which runs ragged jobs with no device."""

import dataclasses
import functools
import random

import pytest

from benchmarks.report import measured
from msa_jax.bench.advice import Lengths, Node, advise
from msa_jax.bench.cards import H100, TIMED
from msa_jax.engine.host.buckets import checked_sizes
from msa_jax.parallel.mesh import planned_mesh
from msa_jax.weights import load_config
from msa_jax.weights.formats import Formats
from tests.helpers.simulation import Simulation

M3, FP8 = load_config("minimax-m3"), "float8_e4m3fn"
DEFAULTS = checked_sizes(M3, None, None, None, cpu=False)
DTYPES = {"dtype": "bfloat16", "index_dtype": FP8, "kv_dtype": FP8}


@functools.cache
def node(data, model):
    mesh, available = planned_mesh(data, model), int(0.92 * H100.num_bytes)
    return Node.of(M3, Formats("mxfp8", "nvfp4").of, H100, mesh, available, **DTYPES)


def simulated(shape, sizes, job):
    """Seconds, for lengths from half to one and a half times the job's."""
    rng, own = random.Random(0), node(*shape)
    lengths = [[rng.randint(mean // 2, mean * 3 // 2) for mean in job[1:]] for _ in range(job.requests)]
    return Simulation(own.costs, dataclasses.replace(sizes, selecting_ranks=shape[1]), own.pages(sizes)).run(lengths)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("shape", "job"),
    [
        ((2, 4), Lengths(2500, 100, 30)),
        slow((8, 1), Lengths(2500, 8192, 1024)),
        slow((4, 2), Lengths(3000, 1024, 128)),
        slow((2, 4), Lengths(400, 20000, 100)),
        slow((1, 8), Lengths(1000, 4096, 512)),
        slow((1, 8), Lengths(2500, 256, 256)),
    ],
)
def test_advice_and_pacing_slow_no_job_and_the_estimates_hold(shape, job):
    advice = advise(node(*shape), DEFAULTS, job, None, None)
    unpaced = dataclasses.replace(DEFAULTS, paced=False)
    advised, default, at_once = (simulated(shape, sizes, job) for sizes in (advice.sizes, DEFAULTS, unpaced))
    assert advised <= default <= 1.01 * at_once
    assert (advice.seconds, advice.default_seconds) == pytest.approx((advised, default), rel=0.2)


@pytest.mark.parametrize(
    ("name", "chunk_size"),
    [
        ("model:nvfp4 clients", None),
        ("job:4x2", 684),
        ("job:8x1", 342),
        ("job:8x1 fp8", 342),
        ("h200:mxfp8 clients", None),
        ("h200:mxfp8 clients fp8", None),
    ],
)
def test_an_endless_job_runs_about_as_fast_as_the_measured_loop(name, chunk_size):
    report = measured()[name]
    loop, mesh = report["closed_loop"], planned_mesh(*map(int, report["mesh"].split("x")))
    dtypes = DTYPES | {"activation_dtype": FP8 if name.endswith(" fp8") else None}
    roomy = Node.of(M3, Formats("mxfp8", report["weights"]).of, TIMED[report["device"]], mesh, 2**40, **dtypes)
    job = Lengths(10**9, loop["prompt_len"], loop["output_len"])
    seconds = roomy.seconds(checked_sizes(M3, None, loop["clients"], chunk_size, cpu=False), job)
    assert job.requests * job.output / seconds == pytest.approx(loop["node_tokens_per_s"], rel=0.15)


def test_short_requests_get_more_seats_unless_the_user_has_chosen():
    job = Lengths(10**5, 256, 256)
    assert advise(node(2, 4), DEFAULTS, job, None, None).sizes.max_batch > 2 * DEFAULTS.max_batch
    assert advise(node(2, 4), DEFAULTS, job, 128, None).sizes.max_batch == 128
    assert advise(node(2, 4), DEFAULTS, job, None, 8192).sizes.chunk_size == 8192


def test_a_job_that_is_all_prompts_keeps_the_defaults():
    assert advise(node(2, 4), DEFAULTS, Lengths(10**5, 30000, 1), None, None).sizes == DEFAULTS


def test_smaller_chunks_make_room_for_a_request_that_the_defaults_do_not_hold():
    pages = node(2, 4).pages(DEFAULTS)
    longer, job = dataclasses.replace(DEFAULTS, max_len=128 * pages), Lengths(100, 128 * pages - 100, 100)
    advice = advise(node(2, 4), longer, job, None, None)
    assert node(2, 4).pages(longer) < pages <= node(2, 4).pages(advice.sizes)
    assert advise(node(2, 4), dataclasses.replace(longer, max_len=256 * pages), job, None, None) is None
