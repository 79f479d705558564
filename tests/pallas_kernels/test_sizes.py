"""M3's real sizes: lowered for CUDA on any machine, and run on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_kernels as pk
from pallas_kernels.norm import add_and_norm
from pallas_kernels.products import linears
from pallas_kernels.products.quantized import abstract_weight
from pallas_kernels.router import choose_experts
from pallas_kernels.timing import normal_like
from tests.helpers.paged import BF16, FP8, relative_error

Shape = jax.ShapeDtypeStruct


def layer(cache, qkv, index_qk, spans, *, backend, dense=True):
    rope, gains = pk.rope_table(spans.rows(len(qkv))[1], 64, 5e6), pk.Gains(*[jnp.ones(128)] * 4)
    q, index_q, cache = pk.rotate_and_append(cache, qkv, index_qk, spans, rope=rope, gains=gains, backend=backend)
    blocks = pk.select_blocks(index_q, cache, spans, backend=backend)
    out = pk.sparse_attention(q, cache, blocks, spans, backend=backend)
    return cache, blocks, out, pk.dense_attention(q, cache, spans, backend=backend) if dense else None


def layer_shapes(requests, q_len, context, groups=4, kv_dtype=BF16, index_dtype=FP8, pages=65536, heads=16):
    cache = jax.eval_shape(lambda: pk.init_cache(pages, groups, kv_dtype=kv_dtype, index_dtype=index_dtype))
    lens, rows = Shape((requests,), jnp.int32), requests * q_len
    spans = pk.Spans(Shape((requests, context // 128), jnp.int32), lens, lens, q_len)
    return cache, Shape((rows, (heads + 2) * groups, 128), BF16), Shape((rows, groups + 1, 128), BF16), spans


def count_kernels(function, *shapes):
    return jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu")


@pytest.mark.parametrize(
    ("sizes", "kernels"),
    [
        ((1, 1, 2**20, 4, FP8, FP8), 6),
        ((64, 4, 2**17, 2, BF16, BF16), 6),
        ((2, 32, 2**17, 1, FP8, FP8), 6),
        ((1, 8192, 2**20, 4, FP8, FP8), 8),
        ((4, 8192, 2**17, 2, BF16, BF16), 8),
        ((1, 8192, 2**17, 1, FP8, FP8, 65536, 8), 8),
    ],
)
def test_attention_layers_lower_for_cuda(sizes, kernels):
    assert count_kernels(functools.partial(layer, backend="mosaic"), *layer_shapes(*sizes)) == kernels


def test_the_backward_pass_lowers_for_cuda():
    cache, qkv, index_qk, spans = layer_shapes(1, 65536, 65536, pages=512)

    def loss(qkv, cache, index_qk, spans):
        return layer(cache, qkv, index_qk, spans, backend="mosaic", dense=False)[2].sum(dtype=jnp.float32)

    assert count_kernels(jax.grad(loss), qkv, cache, index_qk, spans) == 8


def weight_shapes(kind, *shape):
    return Shape(shape, BF16) if kind == "bf16" else abstract_weight(kind, shape, BF16)


@pytest.mark.parametrize(
    ("kind", "tokens", "width", "kernels"),
    [
        ("bf16", 8, 3072, 7),
        ("mxfp8", 1, 384, 6),
        ("nvfp4", 64, 384, 7),
        ("mxfp8", 8192, 768, 6),
        pytest.param("nvfp4", 8192, 3072, 7, marks=pytest.mark.slow),
    ],
)
def test_a_mixture_of_experts_lowers_for_cuda(kind, tokens, width, kernels):
    def block(x, norm, router, bias, routed, shared, live):
        _, x = add_and_norm(x, x, norm, offset=1.0, eps=1e-6, backend="mosaic")
        routing = choose_experts(x, router, bias, live, k=4, scale=2.0, backend="mosaic")
        return pk.expert_mlp(x, *routing, *routed, live, shared=shared, backend="mosaic")

    routed = weight_shapes(kind, 128, 2 * width, 6144), weight_shapes(kind, 128, 6144, width)
    kind = "bf16" if kind == "bf16" else "mxfp8"
    shared = weight_shapes(kind, 2 * width, 6144), weight_shapes(kind, 6144, width)
    small = (Shape(shape, jnp.float32) for shape in [(6144,), (128, 6144), (128,)])
    assert count_kernels(block, Shape((tokens, 6144), BF16), *small, routed, shared, Shape((tokens,), bool)) == kernels


def test_the_longest_step_has_grids_that_cuda_launches(monkeypatch):
    """Neither lowering nor compiling checks CUDA's limit on all but the last axis."""
    grids, kernel = {}, plgpu.kernel

    def recording(body, **options):
        grids[options["kernel_name"]] = options["grid"]
        return kernel(body, **options)

    monkeypatch.setattr(plgpu, "kernel", recording)
    tokens = 2**17
    routing = Shape((tokens, 1), jnp.int32), Shape((tokens, 1), jnp.float32)
    weights = Shape((2, 128, 384), BF16), Shape((2, 384, 64), BF16)
    experts = functools.partial(pk.expert_mlp, backend="mosaic")
    jax.eval_shape(experts, Shape((tokens, 384), BF16), *routing, *weights, Shape((tokens,), bool))
    assert sorted(grids["msa_combine"]) == [3, tokens]
    assert all(length <= 65_535 for grid in grids.values() for length in grid[:-1])


@pytest.mark.parametrize(
    ("kind", "tokens", "kernels"),
    [
        ("mxfp8", 1, 1),
        ("mxfp8", 200, 1),
        ("mxfp8", 8192, 2),
        ("mxfp4", 1, 1),
        ("int4", 8192, 2),
        ("int4-asymmetric", 1, 1),
    ],
)
def test_projections_lower_for_cuda(kind, tokens, kernels):
    weights = [weight_shapes(kind, rows, 6144) for rows in (1280, 256)]
    assert count_kernels(functools.partial(linears, backend="mosaic"), Shape((tokens, 6144), BF16), weights) == kernels


def test_no_temporary_is_quadratic_and_the_cache_is_written_in_place(backend):
    if backend not in ("reference", "mosaic", "triton"):
        pytest.skip("an interpreter keeps its buffers outside XLA")
    shapes = layer_shapes(1, 8192, 131072, pages=32768)  # K and V take 4 GiB each
    compiled = jax.jit(functools.partial(layer, backend=backend), donate_argnums=0).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 2**30


@pytest.mark.gpu
def test_decode_reads_an_fp8_pool_in_place(kernels):
    shapes = layer_shapes(8, 1, 131072, kv_dtype=FP8, pages=16384)  # K and V take 1 GiB each
    compiled = jax.jit(functools.partial(layer, backend=kernels), donate_argnums=0).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**26


@pytest.mark.gpu
@pytest.mark.parametrize(("q_len", "context", "groups", "kv_dtype"), [(4, 131072, 4, FP8), (4500, 16384, 2, BF16)])
def test_each_kernel_matches_the_reference_on_the_same_selection(kernels, q_len, context, groups, kv_dtype):
    cache, qkv, _, spans = layer_shapes(4, q_len, context, groups, kv_dtype, pages=4096)
    cache, q, index_q = normal_like(
        (cache, qkv.update(shape=(len(qkv), 16 * groups, 128)), qkv.update(shape=(len(qkv), groups, 128)))
    )
    table = np.random.default_rng(0).permutation(4096)[: 4 * context // 128].reshape(4, -1)
    spans = pk.Spans(table, np.array([q_len, 1, 0, q_len - 1]), np.array([context, 100, 0, 5000]), q_len)

    blocks = pk.select_blocks(index_q, cache, spans, backend=kernels)
    exact = pk.select_blocks(index_q, cache, spans, backend="reference")
    scores = pk.block_scores(index_q, cache, spans)
    got, want = (jnp.sort(jnp.where(b < 0, 0, jnp.take_along_axis(scores, b, -1))) for b in (blocks, exact))
    # FP8 tensor cores accumulate with 14 bits, so scores this close may change places.
    np.testing.assert_allclose(got, want, atol=0.05)
    for op, inputs in ((pk.sparse_attention, (cache, blocks, spans)), (pk.dense_attention, (cache, spans))):
        assert relative_error(op(q, *inputs, backend=kernels), op(q.astype(jnp.float32), *inputs)) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "heads", "groups", "kv_dtype"),
    [(4096, 16, 4, FP8), (4096, 8, 1, BF16), (1000, 8, 1, FP8), (384, 16, 4, FP8)],
)
def test_prefill_matches_the_reference_at_any_overlap(kernels, tokens, heads, groups, kv_dtype):
    """Each token keeps a share of its neighbour's choices, which falls from all to none along the prompt."""
    rng = np.random.default_rng(0)
    cache = layer_shapes(1, tokens, 32768, groups, kv_dtype, pages=256)[0]
    cache, q = normal_like((cache, Shape((tokens, heads * groups, 128), BF16)))
    scores = rng.normal(size=(tokens, groups, 256))
    for t in range(1, tokens):
        scores[t] = np.where(rng.random((groups, 256)) < (t / tokens) ** 8, scores[t], scores[t - 1])
    blocks = np.argsort(scores)[..., :16]
    spans = pk.Spans(rng.permutation(256)[None], np.array([tokens - 5]), np.array([32700]), tokens)
    got = np.float32(pk.sparse_attention(q, cache, blocks, spans, backend=kernels)).reshape(tokens, -1)
    want = np.float32(pk.sparse_attention(q.astype(jnp.float32), cache, blocks, spans)).reshape(tokens, -1)
    assert (np.linalg.norm(got - want, axis=1) <= 5e-3 * np.linalg.norm(want, axis=1)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("q_len", [1, 4400])
@pytest.mark.parametrize("pages", [3 * 2**16, 2**18 + 40], ids=["3 GiB", "4 GiB"])
def test_pages_beyond_32_bit_offsets(backend, q_len, pages):
    """Each of the three pools has that size: past a signed offset's reach, or just past an unsigned one's."""
    if backend not in ("reference", "mosaic", "triton"):
        pytest.skip("too large to interpret")
    run = jax.jit(functools.partial(layer, backend=backend), donate_argnums=0)
    cache, results = pk.init_cache(pages, 1, kv_dtype=FP8), []
    k, v, index_k, *inputs = normal_like(
        [Shape(s, BF16) for s in [(4400, 1, 128)] * 2 + [(4400, 128), (q_len, 18, 128), (q_len, 2, 128)]]
    )
    write = jax.jit(functools.partial(pk.append, backend=backend), donate_argnums=0)
    for first in (0, 2**17 + 1, pages - 35):
        table = jnp.arange(first, first + 128)[None]  # wide enough that prefill has both of its kernels
        length = jnp.array([4400])
        cache = write(cache, k, v, index_k, pk.Spans(table, length, length, 4400))
        cache, *outputs = run(cache, *inputs, pk.Spans(table, jnp.array([q_len]), length, q_len))
        results.append([np.float32(x) for x in outputs])
        cache = jax.jit(lambda c: jax.tree.map(jnp.zeros_like, c), donate_argnums=0, keep_unused=True)(cache)
    assert all(x.any() for x in results[0])
    np.testing.assert_equal(results[1:], results[:1] * 2)
