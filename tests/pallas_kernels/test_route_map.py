"""The route map, held to a plain loop."""

import functools

import jax
import numpy as np
import pytest

from pallas_kernels.experts import sort_mgpu
from pallas_kernels.experts.route_map import RouteShape, route_many


def check_routes(route, tokens, k, experts, size, *, skewed=False):
    """Some ids are no expert's, a token may repeat one, and some tokens are not live."""
    rng = np.random.default_rng(tokens)
    ids = rng.geometric(0.5, (tokens, k)) - 1 if skewed else rng.integers(-2, experts + 2, (tokens, k))
    live, tiles = rng.random(tokens) < 0.9, RouteShape.of(tokens, k, experts, size, shared=True)
    got = jax.device_get(jax.jit(route, static_argnums=2)(np.int32(ids), np.int32(live), tiles))

    slots, owners = np.full(ids.shape, -1), []
    for expert in range(experts):
        own = np.argwhere((ids == expert) & live[:, None])
        slots[tuple(own.T)] = (tiles.shared + len(owners)) * size + np.arange(len(own))
        owners += [(expert, min(len(own) - first, size)) for first in range(0, len(own), size)]
    np.testing.assert_array_equal(got.slot, slots)
    np.testing.assert_array_equal(got.token[slots[slots >= 0]], np.nonzero(slots >= 0)[0])
    assert [*zip(got.expert, got.load, strict=True)][: got.used[0]] == owners


def test_in_plain_jax():
    check_routes(route_many, 150, 3, experts=5, size=16)


@pytest.mark.parametrize(("tokens", "k", "experts"), [(3, 2, 130), (100, 3, 5)])
def test_the_kernel(monkeypatch, tokens, k, experts):
    if jax.default_backend() != "cpu":
        pytest.skip("the interpreter runs these kernels on a CPU")
    monkeypatch.setattr(sort_mgpu, "BATCH", 256)
    check_routes(functools.partial(sort_mgpu.route, interpret=True), tokens, k, experts, size=16)


@pytest.mark.gpu
@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize(
    ("tokens", "k", "experts", "size"),
    [(2, 4, 128, 8), (64, 4, 128, 8), (45, 3, 200, 8), (3072, 4, 16, 128), (8201, 4, 128, 128), (32768, 4, 16, 128)],
)
def test_the_kernel_at_m3s_sizes(tokens, k, experts, size, skewed):
    check_routes(functools.partial(sort_mgpu.route, interpret=False), tokens, k, experts, size, skewed=skewed)
