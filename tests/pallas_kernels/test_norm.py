import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.norm import add_and_norm
from tests.helpers.paged import BF16, relative_error, rounded


@pytest.mark.parametrize("hidden", [384, 6144])
def test_sum_and_norm_match_a_plain_loop_and_keep_zero_rows(backend, hidden):
    rng = np.random.default_rng(0)
    x, update = rounded(rng.normal(size=(2, 3, hidden)) * [[1e-3], [5], [0]], BF16)
    weight = rng.normal(size=hidden).astype(np.float32)
    total, normed = add_and_norm(*jnp.asarray([x, update], BF16), weight, offset=1, eps=1e-6, backend=backend)
    np.testing.assert_array_equal(np.float64(total), rounded(x + update, BF16))
    for got, row in zip(normed[:2], np.float64(total), strict=False):
        assert relative_error(got, row / np.sqrt(np.mean(row**2) + 1e-6) * (1 + weight)) < 3e-3
    assert not normed[2].any()


def test_a_lone_row_is_shared_among_cuda_blocks(backend):
    rng = np.random.default_rng(0)
    x, update = rounded(rng.normal(size=(2, 1, 6144)) * np.linspace(0.1, 9, 6144), BF16)
    weight = rng.normal(size=6144).astype(np.float32)
    total, normed = add_and_norm(*jnp.asarray([x, update], BF16), weight, offset=1, eps=1e-6, backend=backend)
    want = rounded(x + update, BF16)
    np.testing.assert_array_equal(np.float64(total), want)
    assert relative_error(normed, want / np.sqrt(np.mean(want**2) + 1e-6) * (1 + weight)) < 3e-3
