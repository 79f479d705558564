"""The top-k kernels alone, at widths whose scoring would take too long to interpret."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.indexer import topk_mgpu
from pallas_kernels.indexer.ranking import Quota
from pallas_kernels.spans import Tiles


@pytest.mark.parametrize(("kernel", "width"), [("few_rows", 8192), ("many_rows", 8256)])
def test_the_best_blocks_at_every_width(backend, kernel, width):
    if backend not in ("interpret", "mosaic"):
        pytest.skip("these are Mosaic's own kernels")
    visible = np.array([width, 17, 200, 1000, 2000, 2049] if kernel == "few_rows" else [width, 70])
    # Few distinct values make ties everywhere. The other groups rise, fall, and have two winners far apart.
    keys = np.random.default_rng(0).integers(-300, 300, (len(visible), 128, width), np.int32)
    keys[:, 1], keys[:, 2], keys[:, 3] = np.arange(width), -np.arange(width), 0
    keys[:, 3, [4096, 8190]] = 1
    if kernel == "many_rows":
        keys[:, 1, 300:] = 0  # a rising row is its slowest case
    tokens = jnp.arange(len(visible))
    tiles = Tiles(tokens, tokens, jnp.ones_like(tokens), jnp.asarray(visible * 128 - 1))
    scores = jnp.asarray(keys if kernel == "few_rows" else keys.swapaxes(1, 2))
    got = getattr(topk_mgpu, kernel)(
        scores, tiles, (len(visible), 4), 1, Quota(16, 1, 0), interpret=backend != "mosaic"
    )
    for row, n in enumerate(visible):
        best = np.sort(np.argsort(-keys[row, :4, : n - 1], kind="stable")[:, :15])
        np.testing.assert_array_equal(got[row], np.pad(best, ((0, 0), (0, 1)), constant_values=n - 1))
