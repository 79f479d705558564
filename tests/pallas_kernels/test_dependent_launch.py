"""A kernel starts while the one before it runs. These tests hold what it does before its wait."""

import dataclasses
import functools
import os
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_kernels as pk
from msa_jax.engine.device.compiling import GPU_COMPILER_OPTIONS
from pallas_kernels.norm import add_and_norm
from pallas_kernels.options import H100, Options
from pallas_kernels.products import linears
from pallas_kernels.products.quantized import abstract_weight
from pallas_kernels.router import choose_experts
from tests.helpers import m3_layer
from tests.helpers.jaxprs import equations
from tests.helpers.paged import BF16, FP8, relative_error, rounded
from tests.helpers.random_weights import random_weight


def at_rest(options):
    return dataclasses.replace(Options.of(options), weights_at_rest=True)


def copied_before_the_wait(function, *shapes):
    """The dtypes that a program's first kernel copies to shared memory before its first wait."""
    copied = []
    for equation in equations(jax.jit(function).trace(*shapes).jaxpr.jaxpr):
        if equation.primitive.name == "griddepcontrol_wait":
            return set(copied)
        if equation.primitive.name == "copy_gmem_to_smem":
            copied.append(str(equation.invars[0].aval.dtype))
    raise AssertionError("no kernel waits")


def test_only_weights_at_rest_are_copied_before_the_wait():
    plain, x = Options.for_device(H100), jax.ShapeDtypeStruct((1, 1024), BF16)
    packed, unpacked = m3_layer.weight("mxfp8", 6144, 1024), abstract_weight("mxfp8", (6144, 1024), BF16)

    def linear(options, weight):
        return copied_before_the_wait(functools.partial(pk.linear, backend=options), x, weight)

    def router(options, experts):
        choose = functools.partial(choose_experts, k=2, scale=1.0, backend=options)
        return copied_before_the_wait(choose, x, jnp.ones((experts, 1024)), jnp.ones(experts), jnp.ones(1, bool))

    assert linear(at_rest(plain), packed) == {"uint32"} and router(at_rest(plain), 64) == {"float32"}
    assert not linear(plain, packed) and not router(plain, 64)
    # The program itself packs the one and pads the other.
    assert not linear(at_rest(plain), unpacked)
    assert not router(at_rest(dataclasses.replace(plain, invariant=True)), 60)


@pytest.mark.parametrize("backend", ["interpret", pytest.param("mosaic", marks=pytest.mark.gpu)])
def test_kernels_that_ask_for_their_weights_first(backend):
    if backend == "interpret" and jax.default_backend() != "cpu":
        pytest.skip("the interpreter runs these kernels on a CPU")
    rng = np.random.default_rng(0)
    x = rounded(rng.normal(size=(1, 128)), BF16)
    shapes = (2, 128, 128), (2, 128, 64), (128, 128), (128, 64)
    weights, values = zip(*map(random_weight, [rng] * 4, shapes, ["nvfp4"] * 2 + ["mxfp8"] * 2), strict=True)
    gate_up, down, *shared = map(pk.pack, weights)
    rows = jnp.asarray(x, BF16)
    assert relative_error(pk.linear(rows, shared[0], backend=at_rest(backend)), x @ values[2].T) < 5e-3
    router = rng.normal(size=(64, 128)).astype(np.float32) / 8
    chosen, _ = choose_experts(rows, router, jnp.zeros(64), jnp.ones(1, bool), k=3, scale=1.0, backend=at_rest(backend))
    assert chosen[0].tolist() == np.argsort(-(x @ router.T)[0])[:3].tolist()
    choices = np.array([[1, 5]]), np.ones((1, 2), np.float32)
    experts = functools.partial(pk.expert_mlp, rows, *choices, gate_up, down, np.ones(1, bool), shared=tuple(shared))
    assert relative_error(experts(backend=at_rest(backend)), np.float64(experts(backend="reference"))) < 1e-2


@pytest.fixture
def another_process():
    """It keeps the card busy, so that the two processes' kernels are interrupted for each other."""
    busy = """
        import time
        import jax.numpy as jnp
        x = jnp.ones((2048, 2048))
        print(flush=True)
        while True:
            (x @ x).block_until_ready()
            time.sleep(0.001)
    """
    command, small = [sys.executable, "-c", textwrap.dedent(busy)], {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | small) as process:
        try:
            assert process.stdout.readline()
            yield
            assert process.poll() is None
        finally:
            process.kill()


def decode(options, steps, cache, spans, inputs, projections, router, routed, shared):
    """A checksum of each step of a layer. The inputs take turns, so a buffer that is read too early is stale."""
    rows, live = inputs.shape[1], spans.q_lens > 0

    def step(cache, n):
        x = inputs[n % len(inputs)]
        norm = functools.partial(add_and_norm, weight=jnp.ones(x.shape[1]), offset=0.0, eps=1e-6, backend=options)
        qkv, index = (y.reshape(rows, -1, 128) for y in linears(norm(x, x)[1], projections[:2], backend=options))
        q, index_q, cache = pk.rotate_and_append(cache, qkv, index, spans, rope=jnp.ones((rows, 64)), backend=options)
        heads = pk.sparse_attention(
            q, cache, pk.select_blocks(index_q, cache, spans, backend=options), spans, backend=options
        )
        _, x = norm(x, pk.linear(heads.reshape(rows, -1), projections[2], backend=options))
        ids, weights = choose_experts(x, router, jnp.zeros(len(router)), live, k=4, scale=2.0, backend=options)
        # Half of the choices are another device's.
        out = pk.expert_mlp(x, ids // 4, weights, *routed, live, shared=shared, total_experts=64, backend=options)
        return cache, lax.bitcast_convert_type(out, jnp.uint16).sum(dtype=jnp.uint32)

    return lax.scan(step, cache, jnp.arange(steps))[1]


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "steps"), [(1, 100_000), (5, 10_000)])
def test_a_layer_repeats_bit_for_bit_beside_another_process(request, rows, steps):
    rng, hidden = np.random.default_rng(0), m3_layer.HIDDEN

    def weights(kind, *shapes):
        return tuple(pk.pack(random_weight(rng, shape, kind)[0]) for shape in shapes)

    keys = jnp.asarray(rng.normal(size=(rows * 2560, 1, 128)), BF16)
    table, lengths = jnp.arange(rows * 20).reshape(rows, 20), jnp.full(rows, 2560)
    cache = pk.append(
        pk.init_cache(rows * 20, 1, kv_dtype=FP8), keys, keys, keys[:, 0], pk.Spans(table, lengths, lengths, 2560)
    )
    arrays = (
        cache,
        pk.Spans(table, jnp.ones(rows, jnp.int32), lengths, 1),
        jnp.asarray(rng.normal(size=(10, rows, hidden)), BF16),
        weights("mxfp8", (1280, hidden), (256, hidden), (hidden, 1024)),
        jnp.asarray(rng.normal(size=(64, hidden)) / 80, jnp.float32),
        weights("nvfp4", (8, 768, hidden), (8, hidden, 384)),
        weights("mxfp8", (768, hidden), (hidden, 384)),
    )
    run = jax.jit(decode, static_argnums=(0, 1), compiler_options=GPU_COMPILER_OPTIONS)
    waiting = np.asarray(run(Options.of("mosaic"), 10, *arrays))
    assert len(set(waiting)) == 10
    request.getfixturevalue("another_process")
    np.testing.assert_array_equal(run(at_rest("mosaic"), steps, *arrays), np.tile(waiting, steps // 10))
