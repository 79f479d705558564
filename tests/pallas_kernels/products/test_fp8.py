"""Products with folded weights, held to the same rounding done in float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.experts import as_multiplied
from pallas_kernels.options import H100
from pallas_kernels.products import linears
from pallas_kernels.products.folded import can_fold, fold
from pallas_kernels.products.quantized import abstract_weight
from tests.helpers.options import on_a_small_gpu, on_gpu
from tests.helpers.paged import BF16, FP8, relative_error, rounded
from tests.helpers.random_weights import FORMATS, random_weight

KINDS = ["mxfp8", "nvfp4", "mxfp4"]


@pytest.fixture
def in_fp8(backend):
    if pk.Options.of(backend).backend == "triton":
        pytest.skip("only Hopper's kernels multiply in FP8")
    return backend


def tokens_in_fp8(x):
    scales = np.maximum(np.abs(x).max(axis=-1, keepdims=True), 1e-30) / 448
    return rounded(x / scales, FP8) * scales


def without_ties(x):
    """In bfloat16. A token's largest value becomes a prime times a power of two, so no other is scaled onto a tie."""
    x = rounded(x, BF16)
    x[:, 0] = 251 * 2 ** np.ceil(np.log2(np.abs(x).max(axis=1) / 251))
    return x


def weight_in_fp8(rng, shape, kind):
    """The folded weight, and its values rounded to four significant bits."""
    weight, values = random_weight(rng, shape, kind)
    row_scales = 1 if weight.row_scales is None else np.float64(weight.row_scales)[..., None]
    fraction, exponent = np.frexp(np.float32(values / row_scales))
    return fold(weight), np.rint(fraction * 16) / 16 * 2.0**exponent * row_scales


def check_linears(options, kind, tokens, rows, columns):
    rng = np.random.default_rng(0)
    x = without_ties(rng.normal(size=(tokens, columns)) * 10.0 ** rng.uniform(-6, 6, (tokens, 1)))
    x[3:4] = 0
    weights, values = zip(*(weight_in_fp8(rng, (count, columns), kind) for count in rows), strict=True)
    for got, weight in zip(linears(jnp.asarray(x, BF16), weights, backend=options), values, strict=True):
        got, want = np.float64(got), tokens_in_fp8(x) @ weight.T
        assert not got[3:4].any()
        # Each token counts the same. One that was left in bfloat16 would be off by 0.026.
        sizes = np.maximum(np.linalg.norm(want, axis=1, keepdims=True), 1e-30)
        assert relative_error(got / sizes, want / sizes) < 8e-3


def check_experts(options, kind, tokens, experts, hidden, inner):
    rng = np.random.default_rng(0)
    ids, live = np.minimum(rng.geometric(0.4, (tokens, 1)) - 1, experts), np.arange(tokens) != 3
    x = without_ties(rng.normal(size=(tokens, hidden)) * rng.uniform(0.2, 2, (tokens, 1)))
    shapes = (2 * inner, hidden), (hidden, inner)
    gate_up, down = (weight_in_fp8(rng, (experts, *shape), kind) for shape in shapes)
    shared = [weight_in_fp8(rng, shape, "mxfp8") for shape in shapes]

    def mlp(x, gate_up, down):
        gate, up = np.split(tokens_in_fp8(x) @ gate_up.T, 2, axis=1)
        gate, up = np.minimum(gate, 7), np.clip(up, -7, 7)
        return tokens_in_fp8(rounded((up + 1) * gate / (1 + np.exp(-1.702 * gate)), BF16)) @ down.T

    want = mlp(x, shared[0][1], shared[1][1])
    for expert in range(experts):
        want[ids[:, 0] == expert] += mlp(x[ids[:, 0] == expert], gate_up[1][expert], down[1][expert])
    x[~live] = np.nan
    arguments = jnp.asarray(x, BF16), ids, np.ones(ids.shape, np.float32), gate_up[0], down[0], live
    got = np.float64(pk.expert_mlp(*arguments, shared=(shared[0][0], shared[1][0]), backend=options))
    assert not got[~live].any()
    # A sum that differs in its last bit may round the other way in E4M3. Without FP8 the difference is 0.05.
    assert relative_error(got[live], want[live]) < 2e-2


@pytest.mark.parametrize("kind", KINDS[:2])
def test_linear(in_fp8, kind):
    check_linears(in_fp8, kind, 20, [64], 256)


@pytest.mark.parametrize("tokens", [1, 12, 130])
def test_experts(in_fp8, tokens):
    """The most tokens get two consumers, which fetch them from where they lie."""
    check_experts(on_a_small_gpu(in_fp8), "nvfp4", tokens, experts=4, hidden=256, inner=128)


def check_rounding_ahead(options, tokens, experts, hidden, inner):
    """As on a mesh, two ranks round their own rows, and those are joined."""
    rng, options = np.random.default_rng(0), dataclasses.replace(pk.Options.of(options), forward_only=True)
    x = jnp.asarray(rng.normal(size=(tokens, hidden)) * rng.uniform(0.2, 2, (tokens, 1)), BF16)
    shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
    stacks = [fold(random_weight(rng, shape, "nvfp4")[0]) for shape in shapes]
    rest = rng.integers(0, experts + 1, (tokens, 1)), np.ones((tokens, 1), np.float32), *stacks, np.ones(tokens, bool)
    halves = [as_multiplied(half, *stacks, backend=options) for half in jnp.split(x, 2)]
    ahead = jax.tree.map(lambda *parts: jnp.concatenate(parts), *halves)
    assert ahead.data.dtype == FP8
    np.testing.assert_array_equal(*(np.float32(pk.expert_mlp(rows, *rest, backend=options)) for rows in (ahead, x)))


@pytest.mark.parametrize("tokens", [6, 130])
def test_tokens_that_were_rounded_ahead_give_the_same_bits(tokens):
    if jax.default_backend() != "cpu":
        pytest.skip("the interpreter runs these kernels on a CPU")
    check_rounding_ahead("interpret", tokens, experts=4, hidden=256, inner=128)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "inner"), [(10, 384), (700, 384), (700, 1536)])
def test_so_they_do_at_a_share_of_m3s_width(tokens, inner):
    check_rounding_ahead(on_a_small_gpu("mosaic"), tokens, experts=8, hidden=2048, inner=inner)


@pytest.mark.parametrize(("tokens", "inner"), [(1, 384), (16, 384), (3072, 3072), (8192, 384)])
def test_they_lower_at_m3s_widths(tokens, inner):
    def layer(x, ids, routed, shared):
        options, live = pk.Options.for_device(H100), jnp.ones(tokens, bool)
        x = pk.expert_mlp(x, ids, jnp.ones(ids.shape), *routed, live, shared=shared, backend=options)
        return pk.linear(x, shared[0], backend=options)

    def weights(kind, *leading):
        shapes = (*leading, 2 * inner, 6144), (*leading, 6144, inner)
        return [jax.eval_shape(fold, abstract_weight(kind, shape, BF16)) for shape in shapes]

    rows = jax.ShapeDtypeStruct((tokens, 6144), BF16), jax.ShapeDtypeStruct((tokens, 4), jnp.int32)
    traced = jax.jit(layer).trace(*rows, weights("nvfp4", 16), weights("mxfp8"))
    assert "msa_tokens_in_fp8" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lay_out", [pk.pack, lambda weight: weight], ids=["packed", "unpacked"])
def test_folding_changes_only_values_far_below_their_rows_largest(kind, lay_out):
    weight, values = random_weight(np.random.default_rng(0), (2, 128, 256), kind)
    folded, largest = fold(lay_out(weight)), np.abs(values).max(axis=-1, keepdims=True)
    assert (folded.shape, folded.kind) == (weight.shape, "mxfp8" if kind == "mxfp8" else "nvfp4")
    errors = np.abs(np.float64(folded.dequantize()) - values) / largest
    assert errors.max() < 2**-12 and errors[np.abs(values) > 2**-10 * largest].max() < 1e-7


@pytest.mark.parametrize("kind", KINDS)
def test_an_outlier_or_a_group_of_zeros_leaves_the_rest_of_its_row(kind):
    weight, _ = random_weight(np.random.default_rng(0), (64, 256), kind)
    usual, outlying, largest = (0.1, 400, 448) if kind == "nvfp4" else (110, 122, 200)
    scales = jnp.full_like(weight.scales, usual).at[0, 0].set(outlying).at[1, 0].set(largest)
    zeros = weight.codes.shape[1] // scales.shape[1]
    weight = dataclasses.replace(weight, codes=weight.codes.at[1, :zeros].set(0), scales=scales)
    got, want = np.float64(fold(weight).dequantize()), np.float64(weight.dequantize())
    assert relative_error(got[0, 32:], want[0, 32:]) < 0.2
    np.testing.assert_allclose(got[1], want[1], atol=1e-5 * np.abs(want[1]).max())


def test_what_can_be_folded():
    weights = {kind: random_weight(np.random.default_rng(0), (64, 128), kind)[0] for kind in FORMATS}
    assert [kind for kind, weight in weights.items() if can_fold(weight, (64, 128))] == KINDS
    assert not any(can_fold(weights["mxfp8"], part) for part in [(32, 128), (64, 64)])


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_nan_in_a_weight_reaches_its_output(in_fp8, kind):
    weight, _ = random_weight(np.random.default_rng(0), (64, 128), kind)
    name = "scales" if kind == "nvfp4" else "codes"
    weight = dataclasses.replace(weight, **{name: getattr(weight, name).at[5, 3].set(jnp.nan)})
    for folded in fold(weight), fold(pk.pack(weight)):
        finite = np.isfinite(np.float32(pk.linear(jnp.ones((8, 128), BF16), folded, backend=in_fp8)))
        np.testing.assert_array_equal(finite[0], np.arange(64) != 5)


def test_a_weight_beside_a_folded_one_keeps_its_bits():
    rng = np.random.default_rng(0)
    x, (weight, _) = jnp.asarray(rng.normal(size=(3, 128)), BF16), random_weight(rng, (64, 128), "mxfp8")
    exact, rounded_ = linears(x, [weight, fold(weight)])
    np.testing.assert_array_equal(exact, pk.linear(x, weight))
    assert 0.01 < relative_error(rounded_, np.float64(exact)) < 0.05


def test_a_gradient_is_that_of_the_exact_product(in_fp8):
    rng = np.random.default_rng(0)
    weight, values = random_weight(rng, (64, 128), "nvfp4")
    x, d_out = (rounded(rng.normal(size=(8, width)) * 1e-6, BF16) for width in (128, 64))
    _, backward = jax.vjp(lambda x: pk.linear(x, fold(weight), backend=in_fp8), jnp.asarray(x, BF16))
    assert relative_error(backward(jnp.asarray(d_out, BF16))[0], d_out @ values) < 5e-3


def test_so_is_that_of_the_experts(in_fp8):
    rng = np.random.default_rng(0)
    weights = [random_weight(rng, shape, "nvfp4")[0] for shape in ((2, 256, 128), (2, 128, 128))]
    x, ids = jnp.asarray(rng.normal(size=(8, 128)) / 30, BF16), np.arange(8)[:, None] % 2

    def gradient(weights, backend):
        def total(x):
            return pk.expert_mlp(x, ids, np.ones((8, 1), np.float32), *weights, np.ones(8, bool), backend=backend).sum()

        return jax.grad(total)(x)

    assert relative_error(gradient([*map(fold, weights)], in_fp8), np.float64(gradient(weights, "reference"))) < 0.05


def test_triton_refuses_a_folded_weight():
    weight = fold(random_weight(np.random.default_rng(0), (64, 128), "mxfp8")[0])
    with pk.explain() as decisions:
        pk.linear(jnp.ones((1, 128), BF16), weight, backend=on_gpu((8, 0)))
    assert "only Hopper's kernels multiply in FP8" in str(*decisions)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_the_kernel_rounds_every_weight_as_defined(kind):
    weight, values = weight_in_fp8(np.random.default_rng(0), (128, 256), kind)
    got = pk.linear(448 * jnp.eye(256, dtype=BF16), weight, backend="mosaic")
    largest = np.abs(values).max(axis=1, keepdims=True)
    np.testing.assert_allclose(np.float64(got).T / 448 / largest, values / largest, rtol=2**-8, atol=2**-12)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize(
    ("tokens", "rows", "columns"),
    [(1, [6144], 1024), (5, [1280], 384), (16, [1280, 256], 6144), (427, [9216, 640], 3072), (1100, [6144], 384)],
)
def test_linear_at_m3s_width(kind, tokens, rows, columns):
    check_linears("mosaic", kind, tokens, rows, columns)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize(("tokens", "inner"), [(1, 384), (40, 384), (700, 384), (700, 1536)])
@pytest.mark.parametrize("small_gpu", [False, True])
def test_experts_at_a_share_of_m3s_width(kind, tokens, inner, small_gpu):
    options = on_a_small_gpu("mosaic") if small_gpu else "mosaic"
    check_experts(options, kind, tokens, experts=8, hidden=2048, inner=inner)
