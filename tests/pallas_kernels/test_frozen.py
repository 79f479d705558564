"""The gradients that pass through frozen weights on kernels, against PyTorch's autograd in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import pallas_kernels as pk
from pallas_kernels.products import linears
from pallas_kernels.products.quantized import abstract_weight
from pallas_kernels.router import choose_experts
from tests.helpers.options import on_a_small_gpu
from tests.helpers.paged import BF16, relative_error, rounded
from tests.helpers.random_weights import FORMATS, random_weight

TOLERANCE = 1e-2
LIMIT = 0.25 + 2**-10
"""Many values pass it. It lies halfway between two of bfloat16, so rounding moves none across."""
Shape = jax.ShapeDtypeStruct


def autograd(x, ids, weights, pairs, d_out):
    """`pairs` has each expert's two weights. Returns the gradients of `x` and of `weights`."""
    x, weights = (torch.tensor(np.float64(a), requires_grad=True) for a in (x, weights))
    for expert, (gate_up, down) in enumerate(pairs):
        token, choice = np.nonzero(ids == expert)
        gate, up = (x[token] @ torch.tensor(gate_up).T).chunk(2, dim=-1)
        gate, up = gate.clamp(max=LIMIT), up.clamp(-LIMIT, LIMIT)
        out = ((up + 1) * gate * torch.sigmoid(1.702 * gate)) @ torch.tensor(down).T
        (out * weights[token, choice, None]).backward(torch.tensor(d_out[token]))
    return x.grad.numpy(), weights.grad.numpy()


def check_experts(backend, ids, live, experts, kind, hidden=128, inner=64, shared=None):
    rng = np.random.default_rng(0)
    x, d_out = (rounded(rng.normal(size=(len(ids), hidden)) * size, BF16) for size in (0.25, 1))
    weights = rng.uniform(0.2, 1, ids.shape).astype(np.float32)
    shapes = (2 * inner, hidden), (hidden, inner)
    routed, values = zip(*(random_weight(rng, (experts, *shape), kind) for shape in shapes), strict=True)
    pairs, all_ids, all_weights = [*zip(*values, strict=True)], np.where(ids < experts, ids, -1), weights
    if shared:
        shared, values = zip(*(random_weight(rng, shape, shared) for shape in shapes), strict=True)
        pairs.append(values)
        all_ids, all_weights = np.c_[all_ids, np.full(len(ids), experts)], np.c_[weights, np.ones(len(ids))]
    want_x, want_weights = autograd(x, np.where(live[:, None], all_ids, -1), all_weights, pairs, d_out)
    x[~live] = d_out[~live] = np.nan

    def run(x, weights):
        return pk.expert_mlp(x, ids, weights, *routed, live, shared=shared, limit=LIMIT, backend=backend)

    out, pull_back = jax.vjp(run, jnp.asarray(x, BF16), weights)
    d_x, d_weights = pull_back(jnp.asarray(d_out, BF16))
    assert not np.float32(d_x)[~live].any()
    assert relative_error(d_x, want_x) < TOLERANCE
    assert relative_error(d_weights, want_weights[:, : ids.shape[1]]) < TOLERANCE
    return out, lambda: run(jnp.asarray(x, BF16), weights)


@pytest.fixture(params=["interpret", pytest.param("mosaic", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "interpret" and jax.default_backend() != "cpu":
        pytest.skip("the interpreter runs these kernels on a CPU")
    return request.param


def test_padding_foreign_ids_and_repeats(backend):
    ids = np.array([[0, 1], [1, -1], [12, 1], [0, 0], [1, 2]])
    check_experts(backend, ids, np.arange(5) < 4, experts=3, kind="nvfp4", shared="mxfp8")


def test_one_token(backend):
    check_experts(backend, np.array([[1, 2]]), np.array([True]), experts=2, kind="bf16")


@pytest.mark.slow
def test_two_consumers_share_a_ring(backend):
    ids = np.zeros((170, 1), int)
    ids[::5] = 1
    check_experts(backend, ids, np.arange(170) != 7, experts=2, kind="nvfp4", hidden=512, inner=256, shared="mxfp8")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("tokens", [5, 700, 701])
def test_experts_at_a_share_of_m3s_width(kind, tokens):
    """The last count is tiled as for a small GPU: with two consumers. A gradient changes no bit of the result."""
    backend = on_a_small_gpu("mosaic") if tokens == 701 else "mosaic"
    ids = np.minimum(np.random.default_rng(tokens).geometric(0.4, (tokens, 2)) - 1, 8)
    shared = "bf16" if kind == "bf16" else "mxfp8"
    out, forward = check_experts(backend, ids, np.arange(tokens) != 3, 8, kind, 2048, 384, shared)
    np.testing.assert_array_equal(out, forward())


def test_products(backend):
    rng = np.random.default_rng(0)
    weights, values = zip(*(random_weight(rng, (64, 128), kind) for kind in ("mxfp8", "nvfp4")), strict=True)
    x, d_outs = rng.normal(size=(3, 128)), rounded(rng.normal(size=(2, 3, 64)), BF16)
    pull_back = jax.vjp(lambda x: linears(x, weights, backend=backend), jnp.asarray(x, BF16))[1]
    (d_x,) = pull_back([jnp.asarray(d, BF16) for d in d_outs])
    assert relative_error(d_x, d_outs[0] @ values[0] + d_outs[1] @ values[1]) < TOLERANCE


def test_the_router(backend):
    rng, live = np.random.default_rng(0), np.arange(6) < 5
    x, d_weights = rounded(rng.normal(size=(6, 512)), BF16), rng.normal(size=(6, 4)).astype(np.float32)
    weight, bias = (rng.normal(size=shape).astype(np.float32) / 20 for shape in [(128, 512), 128])

    def run(x):
        return choose_experts(x, weight, bias, live, k=4, scale=2.0, backend=backend)[::-1]

    _, pull_back, experts = jax.vjp(run, jnp.asarray(np.where(live[:, None], x, np.nan), BF16), has_aux=True)
    wide = torch.tensor(x, requires_grad=True)
    scores = torch.sigmoid(wide[:5] @ torch.tensor(np.float64(weight)).T).gather(1, torch.tensor(np.int64(experts[:5])))
    (2 * scores / scores.sum(dim=1, keepdim=True)).backward(torch.tensor(np.float64(d_weights[:5])))
    assert relative_error(pull_back(d_weights)[0], wide.grad.numpy()) < TOLERANCE


@pytest.mark.parametrize(
    "kind", ["nvfp4", *(pytest.param(kind, marks=pytest.mark.slow) for kind in FORMATS if kind != "nvfp4")]
)
def test_the_experts_gradient_lowers_for_cuda_with_no_loop_of_the_reference(kind):
    def loss(x, weights, ids, routed, live):
        return pk.expert_mlp(x, ids, weights, *routed, live, backend="mosaic").sum(dtype=jnp.float32)

    like = functools.partial(Shape, dtype=BF16) if kind == "bf16" else lambda s: abstract_weight(kind, s, BF16)
    routing = Shape((8192, 4), jnp.float32), Shape((8192, 4), jnp.int32)
    shapes = Shape((8192, 6144), BF16), *routing, [like((128, 768, 6144)), like((128, 6144, 384))], Shape((8192,), bool)
    text = jax.jit(jax.grad(loss, (0, 1))).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@mosaic_gpu") == 7
    assert "stablehlo.case" not in text
