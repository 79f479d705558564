import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.products import linear_mgpu, linears
from pallas_kernels.products.tasks import Matrix
from pallas_kernels.products.tiling import Tiling
from tests.helpers.paged import BF16, FP8, relative_error, rounded
from tests.helpers.random_weights import FORMATS, random_weight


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
        pytest.param("nvfp4", 40, [64], Tiling(48, splits=2), id="owners of 24 tokens"),
        pytest.param("int4", 37, [256], Tiling(64, slices=2, repeats=2, depth=2, staged=2), id="repeats"),
        pytest.param("mxfp8", 130, [512], Tiling(128, slices=2, consumers=2, repeats=2, stages=4), id="two consumers"),
        pytest.param("nvfp4", 100, [256, 64], Tiling(72, slices=2, consumers=2, stages=4), id="an overhanging N tile"),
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
def test_linear_at_a_share_of_m3s_width(kernels, kind, tokens, rows, columns):
    check_linears(kernels, kind, tokens, rows, columns)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [40, 72, 90, 104, 144])
def test_tiles_between_the_powers_of_two(kernels, tokens):
    check_linears(kernels, "mxfp8", tokens, [1280, 256], 6144)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FORMATS[3:])
def test_the_kernel_decodes_every_bit(kernels, kind):
    weight, values = random_weight(np.random.default_rng(0), (128, 128), kind)
    got = pk.linear(jnp.eye(128, dtype=BF16), weight, backend=kernels)
    np.testing.assert_array_equal(np.asarray(got, np.float64).T, values)


@pytest.mark.parametrize("kind", FORMATS[1:3])
def test_a_nan_in_a_weight_reaches_its_output(backend, kind):
    weight, _ = random_weight(np.random.default_rng(0), (64, 64), kind)
    name = "scales" if kind == "nvfp4" else "codes"
    weight = dataclasses.replace(weight, **{name: getattr(weight, name).at[5, 3].set(jnp.nan)})
    finite = np.isfinite(np.float32(pk.linear(jnp.ones((1, 64), BF16), weight, backend=backend)))
    np.testing.assert_array_equal(finite[0], np.arange(64) != 5)


def test_scales_of_the_wrong_shape_are_named():
    weight = pk.Quantized(jnp.zeros((4, 64), FP8), jnp.zeros((4, 4), jnp.uint8))
    with pytest.raises(ValueError, match=r"linear: weight.scales has shape \[4, 4\]; it must be \[4, 2\]"):
        pk.linear(jnp.zeros((1, 64)), weight)
