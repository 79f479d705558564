import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import pallas_kernels as pk
from tests.paged import BF16, FP8, relative_error, rounded

FORMATS = ["bf16", "mxfp8", "nvfp4"]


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
    scales = rounded(rng.uniform(0, 448, (*rows, columns // 16)), FP8)
    row_scales = rng.uniform(1e-4, 3e-4, rows).astype(np.float32)
    codes = jnp.asarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4)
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


def check_experts(backend, ids, live, experts, kind="bf16", hidden=128, inner=128):
    rng = np.random.default_rng(0)
    x, weights = rounded(rng.normal(size=(len(ids), hidden)), BF16), rng.uniform(0.2, 1, ids.shape).astype(np.float32)
    x[~live] = weights[~live] = np.nan
    gate_up, down = (random_weight(rng, (experts, *s), kind) for s in [(2 * inner, hidden), (hidden, inner)])
    got = np.float32(pk.expert_mlp(jnp.asarray(x, BF16), ids, weights, gate_up[0], down[0], live, backend=backend))
    want = plain_experts(x, ids, weights, gate_up[1], down[1], live)
    for got_row, want_row in zip(got, want, strict=True):
        assert relative_error(got_row, want_row) < 1e-2 if want_row.any() else not got_row.any()


def test_padding_and_foreign_ids_go_to_no_expert(backend):
    ids = np.array([[0, 5], [5, -1], [12, 5]] + [[1, 2]] * 5)
    check_experts(backend, ids, np.arange(8) < 3, experts=12)


@pytest.mark.parametrize(("tokens", "hidden"), [(8, 128), (256, 256)])
def test_rows_that_exactly_fill_the_last_tile(backend, tokens, hidden):
    """With one expert the route map has no spare tile, so the interpreter raises on any read past its end."""
    check_experts(backend, np.zeros((tokens, 1), int), np.ones(tokens, bool), experts=1, hidden=hidden, inner=384)


@pytest.mark.parametrize("kind", FORMATS[1:])
def test_quantized_experts(backend, kind):
    check_experts(backend, np.array([[1], [1], [0]]), np.ones(3, bool), experts=2, kind=kind, hidden=512, inner=512)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("tokens", [3, 130])
def test_linear(backend, kind, tokens):
    rng = np.random.default_rng(0)
    x, (weight, values) = rounded(rng.normal(size=(tokens, 1024)), BF16), random_weight(rng, (256, 1024), kind)
    assert relative_error(pk.linear(jnp.asarray(x, BF16), weight, backend=backend), x @ values.T) < 5e-3


def test_scales_of_the_wrong_shape_are_named():
    weight = pk.Quantized(jnp.zeros((4, 64), FP8), jnp.zeros((4, 4), jnp.uint8))
    with pytest.raises(ValueError, match=r"linear: weight.scales has shape \[4, 4\]; it must be \[4, 2\]"):
        pk.linear(jnp.zeros((1, 64)), weight)
