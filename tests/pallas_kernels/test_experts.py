import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.products import linear_mgpu, linears
from pallas_kernels.products.packed import E2M1, E4M3, E8M0, UINT4, UINT8
from pallas_kernels.products.tasks import Matrix
from pallas_kernels.products.tiling import Tiling
from tests.helpers.options import on_a_small_gpu
from tests.helpers.paged import BF16, FP8, relative_error, rounded

FORMATS = ["bf16", "mxfp8", "nvfp4", "mxfp4", "int4", "int4-asymmetric"]


def random_weight(rng, shape, kind):
    """The weight as the kernels take it, and its values."""
    *rows, columns = shape
    if kind == "bf16":
        values = rounded(rng.normal(size=shape) * 3 / np.sqrt(columns), BF16)
        return jnp.asarray(values, BF16), values
    if kind == "mxfp8":
        codes, exponents = rounded(rng.normal(size=shape) * 64, FP8), rng.integers(-12, -7, (*rows, columns // 32))
        weight = pk.Quantized(jnp.asarray(codes, FP8), jnp.asarray(exponents + 127, jnp.uint8))
        return weight, codes * 2.0 ** exponents.repeat(32, axis=-1)
    nibbles = rng.integers(0, 16, shape, np.uint8)
    codes, groups = jnp.asarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4), (*rows, columns // 32)
    if kind == "mxfp4":
        exponents = rng.integers(-8, -3, groups)
        values = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * 2.0 ** exponents.repeat(32, axis=-1)
        return pk.Quantized(codes, jnp.asarray(exponents + 127, jnp.uint8)), values
    if kind != "nvfp4":
        scales = rounded(rng.uniform(-0.015, 0.015, groups), BF16)
        zeros = np.full(groups, 8) if kind == "int4" else rng.integers(0, 16, groups)
        weight = pk.Quantized(codes, jnp.asarray(scales, BF16), zeros=None if kind == "int4" else jnp.uint8(zeros))
        return weight, rounded((nibbles - zeros.repeat(32, axis=-1)) * scales.repeat(32, axis=-1), BF16)
    scales = rounded(rng.uniform(0, 448, (*rows, columns // 16)), FP8)
    row_scales = rng.uniform(1e-4, 3e-4, rows).astype(np.float32)
    values = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * scales.repeat(16, axis=-1)
    return pk.Quantized(codes, jnp.asarray(scales, FP8), jnp.asarray(row_scales)), values * row_scales[..., None]


def plain_experts(x, ids, weights, gate_up, down, live):
    out = np.zeros(x.shape)
    for t in np.flatnonzero(live):
        for expert, weight in zip(ids[t], weights[t], strict=True):
            if 0 <= expert < len(down):
                gate, up = np.split(gate_up[expert] @ x[t], 2)
                gate, up = np.minimum(gate, 7), np.clip(up, -7, 7)
                out[t] += weight * (down[expert] @ ((up + 1) * gate / (1 + np.exp(-1.702 * gate))))
    return out


def check_experts(backend, ids, live, experts, kind="bf16", hidden=128, inner=64, shared=None, shared_inner=None):
    """`shared` is the format of a shared expert."""
    rng = np.random.default_rng(0)
    x, weights = rounded(rng.normal(size=(len(ids), hidden)), BF16), rng.uniform(0.2, 1, ids.shape).astype(np.float32)
    x[~live] = weights[~live] = np.nan
    gate_up, down = (random_weight(rng, (experts, *s), kind) for s in [(2 * inner, hidden), (hidden, inner)])
    want, options = plain_experts(x, ids, weights, gate_up[1], down[1], live), {"backend": backend}
    if shared:
        width = shared_inner or inner
        first, second = (random_weight(rng, s, shared) for s in [(2 * width, hidden), (hidden, width)])
        want += plain_experts(x, 0 * ids[:, :1], np.ones((len(x), 1)), first[1][None], second[1][None], live)
        options["shared"] = first[0], second[0]
    got = np.float32(pk.expert_mlp(jnp.asarray(x, BF16), ids, weights, gate_up[0], down[0], live, **options))
    for got_row, want_row in zip(got, want, strict=True):
        assert relative_error(got_row, want_row) < 1e-2 if want_row.any() else not got_row.any()


def test_padding_foreign_ids_and_repeats(backend):
    ids = np.array([[0, 5], [5, -1], [12, 5], [7, 7]] + [[1, 2]] * 4)
    check_experts(backend, ids, np.arange(8) < 4, experts=12, kind="nvfp4", shared="mxfp8")


@pytest.mark.parametrize("live", [True, False])
def test_one_token(backend, live):
    check_experts(backend, np.array([[2, 3, 0]]), np.array([live]), experts=3, kind="mxfp8", shared="mxfp8")


def test_a_shared_expert_of_another_width(backend):
    check_experts(backend, np.array([[1]]), np.array([True]), experts=2, shared="bf16", shared_inner=128)


@pytest.mark.parametrize("kind", FORMATS[:3])
def test_rows_that_exactly_fill_the_last_tile(backend, kind):
    """With one expert the route map has no spare tile, so the interpreter raises on any read past its end."""
    check_experts(backend, np.zeros((8, 1), int), np.ones(8, bool), experts=1, kind=kind, inner=384)


def test_many_tokens_in_full_and_narrow_tiles(backend):
    """They are counted in chunks, of which the last is not whole."""
    ids = np.zeros((140, 1), int)
    ids[::20], ids[1] = 1, 9
    check_experts(backend, ids, np.arange(140) < 139, experts=2, kind="mxfp8", hidden=256, inner=128)


def test_two_consumers_share_a_ring(backend):
    """Both products have enough work for that in the interpreter, and more steps than stages."""
    ids = np.zeros((170, 1), int)
    ids[::5] = 1
    check_experts(backend, ids, np.arange(170) != 7, experts=2, kind="nvfp4", hidden=1024, inner=128, shared="mxfp8")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("tokens", [1, 5, 64, 700, 701])
def test_experts_at_a_share_of_m3s_width(kind, tokens):
    """Skewed, so that tiles of every size occur. The last count is tiled as for a small GPU: with two consumers."""
    backend = on_a_small_gpu("mosaic") if tokens == 701 else "mosaic"
    rng = np.random.default_rng(tokens)
    ids = np.minimum(rng.geometric(0.4, (tokens, 2)) - 1, 8)
    shared = "bf16" if kind == "bf16" else "mxfp8"
    check_experts(backend, ids, np.arange(tokens) != 3, experts=8, kind=kind, hidden=2048, inner=384, shared=shared)


def check_linears(backend, kind, tokens, rows, columns):
    rng = np.random.default_rng(0)
    x = rounded(rng.normal(size=(tokens, columns)), BF16)
    weights, values = zip(*(random_weight(rng, (count, columns), kind) for count in rows), strict=True)
    for got, weight in zip(linears(jnp.asarray(x, BF16), weights, backend=backend), values, strict=True):
        assert relative_error(got, x @ weight.T) < 5e-3


@pytest.mark.parametrize(
    ("kind", "tokens", "rows", "columns"),
    [
        pytest.param("mxfp8", 3, [64, 64], 128, id="two weights"),
        pytest.param("nvfp4", 20, [64], 512, id="two steps of four patches"),
        pytest.param("bf16", 130, [256], 384, id="two tiles"),
        pytest.param("mxfp4", 3, [64], 128, id="mxfp4"),
        pytest.param("int4", 3, [64], 128, id="int4"),
        pytest.param("int4-asymmetric", 3, [64], 128, id="int4 with zero points"),
        pytest.param("mxfp8", 1024, [64], 128, id="widened once"),
    ],
)
def test_linear(backend, kind, tokens, rows, columns):
    check_linears(backend, kind, tokens, rows, columns)


@pytest.mark.parametrize(
    ("kind", "tokens", "rows", "tiling"),
    [
        pytest.param("mxfp8", 3, [64, 64], Tiling(8, splits=2), id="two weights, split"),
        pytest.param("nvfp4", 20, [64], Tiling(32, splits=2), id="split among two owners"),
        pytest.param("int4", 37, [256], Tiling(64, slices=2, repeats=2, depth=2, staged=2), id="repeats"),
        pytest.param("mxfp8", 130, [512], Tiling(128, slices=2, consumers=2, repeats=2, stages=4), id="two consumers"),
    ],
)
def test_the_tilings_of_large_products(backend, kind, tokens, rows, tiling):
    """They are given here, since they are chosen only for products that take long to interpret."""
    if backend not in ("interpret", "mosaic"):
        pytest.skip("this is Mosaic's own kernel")
    rng = np.random.default_rng(0)
    x = rounded(rng.normal(size=(tokens, 384)), BF16)
    weights, values = zip(*(random_weight(rng, (count, 384), kind) for count in rows), strict=True)
    matrices = [Matrix.of(weight) for weight in weights]
    outs = linear_mgpu.products(jnp.asarray(x, BF16), matrices, tiling, interpret=backend == "interpret")
    for got, weight in zip(outs, values, strict=True):
        assert relative_error(got, x @ weight.T) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FORMATS[1:])
@pytest.mark.parametrize("tokens", [1, 16, 61, 200, 1100])
@pytest.mark.parametrize(("rows", "columns"), [([1280, 256], 6144), ([6144], 384)])
def test_linear_at_a_share_of_m3s_width(kind, tokens, rows, columns):
    check_linears("mosaic", kind, tokens, rows, columns)


@pytest.mark.parametrize("kind", FORMATS[1:])
def test_packing_loses_no_bit(kind):
    weight, values = random_weight(np.random.default_rng(0), (2, 128, 192), kind)
    packed = pk.pack(weight)
    assert sum(x.nbytes for x in jax.tree.leaves(packed)) == sum(x.nbytes for x in jax.tree.leaves(weight))
    assert isinstance(packed, pk.Quantized) and (packed.shape, packed.kind) == (weight.shape, kind)
    assert not hasattr(packed, "codes") and weight.unpack() is weight
    np.testing.assert_array_equal(packed.unpack().codes.view(np.uint8), weight.codes.view(np.uint8))
    np.testing.assert_array_equal(packed.unpack().scales.view(np.uint8), weight.scales.view(np.uint8))
    dtype = BF16 if kind.startswith("int4") else jnp.float32
    np.testing.assert_allclose(np.float32(packed[1].dequantize(dtype)), values[1], rtol=1e-6)


@pytest.mark.parametrize(
    ("encoding", "dtype"),
    [(E8M0, ml_dtypes.float8_e8m0fnu), (E4M3, ml_dtypes.float8_e4m3fn), (E2M1, ml_dtypes.float4_e2m1fn)],
)
def test_every_code_spreads_to_its_value(encoding, dtype):
    """The kernels read these bits as bfloat16, which the interpreter does not: a CPU flushes subnormals."""
    codes = np.random.default_rng(0).integers(0, 2**encoding.bits, (4096, len(encoding.moves), 2), np.uint8)
    want = codes.view(dtype).astype(np.float64)
    registers = np.stack(encoding.spread(encoding.encode(jnp.asarray(codes))), axis=1)
    got = registers[..., None].view(ml_dtypes.bfloat16).astype(np.float64) * 2.0**encoding.shortfall
    usual = np.isfinite(want) & (want != 2.0**-127)  # which `dequantize` takes for 0 too
    np.testing.assert_array_equal(got[usual], want[usual])


@pytest.mark.parametrize("encoding", [UINT4, UINT8])
def test_an_integer_spreads_to_a_subnormal(encoding):
    codes = np.random.default_rng(0).integers(0, 2**encoding.bits, (4096, len(encoding.moves), 2), np.uint8)
    registers = np.stack(encoding.spread(encoding.encode(jnp.asarray(codes))), axis=1)
    got = registers[..., None].view(ml_dtypes.bfloat16).astype(np.float64) * 2.0**encoding.shortfall
    np.testing.assert_array_equal(got, codes)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FORMATS[3:])
def test_the_kernel_decodes_every_bit(kind):
    weight, values = random_weight(np.random.default_rng(0), (128, 128), kind)
    got = pk.linear(jnp.eye(128, dtype=BF16), weight, backend="mosaic")
    np.testing.assert_array_equal(np.asarray(got, np.float64).T, values)


@pytest.mark.parametrize("kind", FORMATS[1:3])
def test_a_nan_in_a_weight_reaches_its_output(backend, kind):
    weight, _ = random_weight(np.random.default_rng(0), (64, 64), kind)
    name = "scales" if kind == "nvfp4" else "codes"
    weight = dataclasses.replace(weight, **{name: getattr(weight, name).at[5, 3].set(jnp.nan)})
    finite = np.isfinite(np.float32(pk.linear(jnp.ones((1, 64), BF16), weight, backend=backend)))
    np.testing.assert_array_equal(finite[0], np.arange(64) != 5)


def test_a_weight_that_cannot_be_packed_is_named():
    weight, _ = random_weight(np.random.default_rng(0), (64, 96), "mxfp8")
    with pytest.raises(ValueError, match=r"pack: weight has shape \[64, 96\]; the last two must be multiples of 64"):
        pk.pack(weight)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("int4", {"scales": jnp.ones((64, 1), BF16)}, r"weight.scales has shape \[64, 1\]; it must be \[64, 4\]"),
        ("mxfp4", {"zeros": jnp.ones((64, 4), jnp.uint8)}, "weight is mxfp4 by its dtypes, and only INT4 has zeros"),
        ("nvfp4", {"row_scales": jnp.ones(1)}, r"weight.row_scales has shape \[1\]; it must be \[64\]"),
        ("bf16", {}, "weight is a .*; it must be a Quantized"),
    ],
)
def test_packing_refuses_what_a_product_would(kind, changes, message):
    weight, _ = random_weight(np.random.default_rng(0), (64, 128), kind)
    with pytest.raises(ValueError, match=f"pack: {message}"):
        pk.pack(dataclasses.replace(weight, **changes) if changes else weight)


def test_scales_of_the_wrong_shape_are_named():
    weight = pk.Quantized(jnp.zeros((4, 64), FP8), jnp.zeros((4, 4), jnp.uint8))
    with pytest.raises(ValueError, match=r"linear: weight.scales has shape \[4, 4\]; it must be \[4, 2\]"):
        pk.linear(jnp.zeros((1, 64)), weight)
