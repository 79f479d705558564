import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.experts import groups_mgpu
from tests.helpers.options import on_a_small_gpu
from tests.helpers.paged import BF16, relative_error, rounded
from tests.helpers.random_weights import FORMATS, random_weight


def plain_experts(x, ids, weights, gate_up, down, live):
    out = np.zeros(x.shape)
    for t in np.flatnonzero(live):
        for expert, weight in zip(ids[t], weights[t], strict=True):
            if 0 <= expert < len(down):
                gate, up = np.split(gate_up[expert] @ x[t], 2)
                gate, up = np.minimum(gate, 7), np.clip(up, -7, 7)
                out[t] += weight * (down[expert] @ ((up + 1) * gate / (1 + np.exp(-1.702 * gate))))
    return out


def check_experts(
    backend, ids, live, experts, kind="bf16", hidden=128, inner=64, shared=None, shared_inner=None, **options
):
    """`shared` is the format of a shared expert."""
    rng = np.random.default_rng(0)
    x, weights = rounded(rng.normal(size=(len(ids), hidden)), BF16), rng.uniform(0.2, 1, ids.shape).astype(np.float32)
    x[~live] = weights[~live] = np.nan
    gate_up, down = (random_weight(rng, (experts, *s), kind) for s in [(2 * inner, hidden), (hidden, inner)])
    want, options = plain_experts(x, ids, weights, gate_up[1], down[1], live), options | {"backend": backend}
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


def test_wide_experts_get_their_tokens_copied_into_tiles(backend, monkeypatch):
    monkeypatch.setattr(groups_mgpu, "DISPATCH_FROM", 256)
    backend = on_a_small_gpu(backend) if backend == "mosaic" else backend
    ids = np.stack([np.arange(150) % 3 - 1, np.arange(150) % 2 * 5], axis=1)
    check_experts(backend, ids, np.arange(150) != 7, experts=2, kind="nvfp4", hidden=128, inner=256, shared="mxfp8")


def test_a_device_that_gets_far_more_than_its_share_drops_no_token(backend):
    """The grid of two consumers has room for three tiles, and goes round again for the fourth."""
    backend = on_a_small_gpu(backend) if backend == "mosaic" else backend
    ids = np.zeros((400, 1), int)
    check_experts(backend, ids, np.ones(400, bool), experts=2, kind="nvfp4", hidden=512, inner=256, total_experts=7)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("tokens", [1, 5, 64, 700, 701])
def test_experts_at_a_share_of_m3s_width(kernels, kind, tokens):
    """Skewed, so that tiles of every size occur. The last count is tiled as for a small GPU: with two consumers."""
    backend = on_a_small_gpu(kernels) if tokens == 701 else kernels
    rng = np.random.default_rng(tokens)
    ids = np.minimum(rng.geometric(0.4, (tokens, 2)) - 1, 8)
    shared = "bf16" if kind == "bf16" else "mxfp8"
    check_experts(backend, ids, np.arange(tokens) != 3, experts=8, kind=kind, hidden=2048, inner=384, shared=shared)
