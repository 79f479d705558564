"""The top-k kernels alone, at widths whose scoring would take too long to interpret."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.indexer import topk_few_mgpu, topk_many_mgpu
from pallas_kernels.indexer.ranking import Quota
from pallas_kernels.spans import Tiles


@pytest.mark.parametrize(
    ("kernel", "width", "quota"),
    [
        ("few_rows", 8192, Quota(16, 1, 0)),
        ("few_rows", 8192, Quota(32, 2, 5)),
        ("few_rows", 8192, Quota(3, 1, 1)),
        ("many_rows", 8256, Quota(16, 1, 0)),
    ],
    ids=["few rows", "few rows, k=32", "few rows, k=3", "many rows"],
)
def test_the_best_blocks_at_every_width(backend, kernel, width, quota):
    if backend not in ("interpret", "mosaic"):
        pytest.skip("these are Mosaic's own kernels")
    visible = np.array([width, quota.top_k + 1, 66, 1026, 2049] if kernel == "few_rows" else [width, 70])
    # Few distinct values make ties everywhere. The other groups rise, fall, and have two winners far apart.
    keys = np.random.default_rng(0).integers(-300, 300, (len(visible), 128, width), np.int32)
    keys[:, 1], keys[:, 2], keys[:, 3] = np.arange(width), -np.arange(width), 0
    keys[:, 3, [4096, 8190]] = 1
    if kernel == "many_rows":
        keys[:, 1, 300:] = 0  # a rising row is its slowest case
    tokens = jnp.arange(len(visible))
    tiles = Tiles(tokens, tokens, jnp.ones_like(tokens), jnp.asarray(visible * 128 - 1))
    scores = jnp.asarray(keys if kernel == "few_rows" else keys.swapaxes(1, 2))
    top_k = topk_few_mgpu.top_k if kernel == "few_rows" else topk_many_mgpu.top_k
    got = top_k(scores, tiles, (len(visible), 4), 1, quota, interpret=backend != "mosaic")
    for row, n in enumerate(visible):
        first, end = quota.init_blocks, n - quota.local_blocks
        for group in range(4):
            best = first + np.argsort(-keys[row, group, first:end], kind="stable")[: quota.ranked]
            assert got[row, group].tolist() == [*range(first), *sorted(best), *range(end, n)]
