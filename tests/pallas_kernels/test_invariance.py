"""With `invariant`, a row's bits are the same in calls of any size.

Only a GPU can show that of the tensor cores. The interpreter shows that the same paths compute the right thing.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.attention import attend_mgpu
from pallas_kernels.logits import logits
from pallas_kernels.norm import add_and_norm
from pallas_kernels.options import H100, Options
from pallas_kernels.products.folded import fold
from pallas_kernels.router import choose_experts, choose_mgpu
from pallas_kernels.timing import normal
from tests.helpers.options import on_gpu
from tests.helpers.paged import BF16, FP8, make_batch, relative_error
from tests.helpers.random_weights import random_weight

MOSAIC = ["interpret", pytest.param("mosaic", marks=pytest.mark.gpu)]
ROWS = 2304


def invariant(backend, **changes):
    if backend == "interpret" and jax.default_backend() != "cpu":
        pytest.skip("the interpreter runs these kernels on a CPU")
    return dataclasses.replace(Options.of(backend), invariant=True, **changes)


def assert_same_bits(got, want):
    for own, other in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(np.float32(own), np.float32(other))


def assert_rows_stand_alone(operation, *arrays, counts=(1, 16, 64, 300)):
    """Runs of the rows, in calls of their own and at other places in a tile, give what all the rows at once give."""
    whole = operation(*arrays)
    for count in counts:
        for start in range(5, ROWS - count, 97):
            own = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=count)
            assert_same_bits(operation(*map(own, arrays)), jax.tree.map(own, whole))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "shape"), [("mxfp8", (1280, 6144)), ("nvfp4", (6144, 1024)), ("bf16", (2304, 3072))])
def test_linear(kind, shape):
    weight, values = random_weight(np.random.default_rng(0), shape, kind)
    weight, x = weight if kind == "bf16" else pk.pack(weight), normal(0, (ROWS, shape[1]), BF16)
    operation = functools.partial(pk.linear, weight=weight, backend=invariant("mosaic"))
    assert relative_error(operation(x)[-9:], np.float64(x[-9:]) @ values.T) < 3e-3
    assert_rows_stand_alone(operation, x)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "lay_out"), [("mxfp8", pk.pack), ("nvfp4", pk.pack), ("nvfp4", fold)])
def test_experts(kind, lay_out):
    rng = np.random.default_rng(0)
    gate_up, down = (lay_out(random_weight(rng, shape, kind)[0]) for shape in ((8, 256, 6144), (8, 6144, 128)))
    ids, shares = jnp.asarray(rng.random((ROWS, 8)).argsort()[:, :2]), jnp.asarray(rng.random((ROWS, 2)))

    def operation(x, ids, shares):
        shared, live = (gate_up[0], down[0]), jnp.ones(len(x), bool)
        return pk.expert_mlp(x, ids, shares, gate_up, down, live, shared=shared, backend=invariant("mosaic"))

    assert_rows_stand_alone(operation, normal(0, (ROWS, 6144), BF16), ids, shares, counts=(1, 16, 300))


@pytest.mark.gpu
def test_linear_in_fp8():
    weight = fold(random_weight(np.random.default_rng(0), (1280, 6144), "mxfp8")[0])
    operation = functools.partial(pk.linear, weight=weight, backend=invariant("mosaic"))
    assert_rows_stand_alone(operation, normal(0, (ROWS, 6144), BF16))


@pytest.mark.gpu
def test_the_norm_the_router_and_the_head():
    options, x, gains = invariant("mosaic"), normal(0, (ROWS, 6144), BF16), normal(1, (6144,), jnp.float32)
    router, head = normal(2, (128, 6144), jnp.float32) / 80, normal(3, (1000, 6144), BF16)

    def route(x):
        return choose_experts(x, router, gains[:128] / 9, jnp.ones(len(x), bool), k=4, scale=2.0, backend=options)

    assert_rows_stand_alone(lambda x: add_and_norm(x, x, gains, offset=1.0, eps=1e-6, backend=options), x)
    assert_rows_stand_alone(route, x)
    assert_rows_stand_alone(lambda x: logits(x, head, backend=options), x)


@pytest.mark.gpu
@pytest.mark.parametrize("sparse", [True, False], ids=["sparse", "dense"])
@pytest.mark.parametrize(("kv_dtype", "groups", "heads"), [(FP8, 1, 8), (BF16, 2, 16)])
def test_a_prompt_its_chunks_and_decoding_attend_alike(sparse, kv_dtype, groups, heads):
    batch = make_batch([2900], [2900], groups=groups, heads=heads, kv_dtype=kv_dtype)
    options, index_q = invariant("mosaic", prefill_threshold=0), normal(0, batch.index_q.shape, BF16)
    q = batch.q * (4.0 ** (np.arange(2900) % 5 - 3)).astype(BF16)[:, None, None]  # from flat weights to sharp ones

    def attend(starts, length):
        rows, table = (starts[:, None] + np.arange(length)).ravel(), batch.spans.page_table.repeat(len(starts), axis=0)
        spans = pk.Spans(table, jnp.full(len(starts), length), jnp.asarray(starts + length), length)
        if not sparse:
            return rows, pk.dense_attention(q[rows], batch.cache, spans, backend=options)
        blocks = pk.select_blocks(index_q[rows], batch.cache, spans, backend=options)
        return rows, pk.sparse_attention(q[rows], batch.cache, blocks, spans, backend=options)

    _, whole = attend(np.array([0]), 2900)
    if not sparse:
        assert relative_error(whole, pk.dense_attention(q, batch.cache, batch.spans, backend="reference")) < 5e-3
    for starts, length in (np.arange(0, 2900, 3), 1), (np.arange(3, 2890, 61), 8), (np.array([77, 2001]), 333):
        rows, got = attend(starts, length)
        assert_same_bits(got, whole[rows])


@pytest.mark.parametrize("backend", MOSAIC)
@pytest.mark.parametrize("kv_dtype", [FP8, pytest.param(BF16, marks=pytest.mark.slow)])
def test_both_sparse_kernels_match_a_plain_loop(backend, kv_dtype):
    scales = {"k_scale": 0.5, "v_scale": 3.0} if kv_dtype == FP8 else {}
    batch = make_batch([2, 0, 1], [257, 0, 5], rows=4, heads=8, kv_dtype=kv_dtype, **scales)
    blocks = jnp.array([[[0, 1]], [[0, 2]], [[0, -1]], [[0, 1]]])
    for max_q_len in 2, 40:
        spans, options = dataclasses.replace(batch.spans, max_q_len=max_q_len), invariant(backend, prefill_threshold=0)
        got = pk.sparse_attention(batch.q, batch.cache, blocks, spans, backend=options)
        assert relative_error(got, batch.attention(blocks)) < 5e-3


@pytest.mark.parametrize("backend", MOSAIC)
def test_dense_attention_matches_a_plain_loop(backend, monkeypatch):
    """The first request's rows lie on both sides of a page's edge, and the second leaves a split with no page."""
    monkeypatch.setattr(attend_mgpu, "INVARIANT_DENSE_SPLITS", 2)
    batch = make_batch([2, 1], [257, 5], rows=4, heads=16, width=3)
    got = pk.dense_attention(batch.q, batch.cache, batch.spans, backend=invariant(backend))
    assert relative_error(got, batch.attention()) < 5e-3


@pytest.mark.parametrize("backend", MOSAIC)
@pytest.mark.parametrize("shape", [(67, 256), (3, 8)])
def test_logits_at_any_size(backend, shape):
    x, weight = normal(0, (9, shape[1]), BF16), normal(1, shape, BF16)
    assert relative_error(logits(x, weight, backend=invariant(backend)), np.float64(x) @ np.float64(weight).T) < 1e-6


@pytest.mark.parametrize("backend", MOSAIC)
def test_a_router_of_few_experts_gives_the_same_bits_in_parts_and_added_up(backend, monkeypatch):
    x, weight, bias = normal(0, (3, 384), BF16), normal(1, (5, 384), jnp.float32) / 20, jnp.full(5, -9.0)
    route = functools.partial(choose_experts, weight=weight, bias=bias, k=2, scale=1.0)
    in_parts = route(x[:2], live=jnp.ones(2, bool), backend=invariant(backend))
    monkeypatch.setattr(choose_mgpu, "MOST_IN_PARTS", 2)
    ids, shares = route(x, live=jnp.ones(3, bool), backend=invariant(backend))
    assert_same_bits(in_parts, (ids[:2], shares[:2]))
    scores = 1 / (1 + np.exp(-np.float64(x) @ np.float64(weight).T))
    np.testing.assert_array_equal(ids, np.argsort(-scores)[:, :2])
    chosen = np.take_along_axis(scores, np.asarray(ids), axis=1)
    np.testing.assert_allclose(shares, chosen / chosen.sum(axis=1, keepdims=True), rtol=1e-5)


def test_what_cannot_be_promised_is_refused():
    for options in Options.for_device(H100, "reference"), Options.for_device(H100, "triton"), on_gpu((8, 0), "auto"):
        with pytest.raises(ValueError, match="invariant=True needs the Mosaic kernels on a Hopper GPU"):
            dataclasses.replace(options, invariant=True)
    options, x = dataclasses.replace(Options.for_device(H100), invariant=True), jnp.ones((1, 96), BF16)
    with pytest.raises(ValueError, match=r"linear: invariant=True needs the Mosaic kernel.* multiples of 64"):
        pk.linear(x, x, backend=options)
    with pytest.raises(ValueError, match=r"add_and_norm: invariant=True needs the Mosaic kernel.* hidden is 96"):
        add_and_norm(x, x, x[0], offset=0.0, eps=1e-6, backend=options.with_backend("mosaic"))
    batch = make_batch([1], [1])
    with pytest.raises(ValueError, match="invariant=True takes a top_k of up to 16, and it is 17"):
        pk.sparse_attention(batch.q, batch.cache, jnp.zeros((1, 1, 17), int), batch.spans, backend=options)
