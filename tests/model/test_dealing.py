"""The ranks are lanes of `jax.vmap` here, under which collectives work as on devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from msa_jax.model.dealing import Deal
from msa_jax.parallel.collectives import Collectives
from msa_jax.parallel.mesh import MODEL, planned_mesh
from tests.helpers.paged import make_batch


def on_ranks(function, ranks, *arrays):
    collectives = Collectives(planned_mesh(1, ranks))
    return jax.jit(jax.vmap(lambda *own: function(collectives, *own), axis_name=MODEL, axis_size=ranks))(*arrays)


@pytest.mark.parametrize(("ranks", "groups"), [(8, 4), (2, 6)])
def test_dealt_selection_is_one_devices_selection(ranks, groups):
    """Keys are small integers, so many scores tie. Some requests verify drafts, and some have stopped."""
    q_lens, kv_lens = [3, 0, 1, 2, 1, 3, 0, 1, 1, 2, 1], [90, 0, 1, 200, 64, 200, 0, 33, 7, 150, 121]
    batch = make_batch(q_lens, kv_lens, rows=33, max_q_len=3, groups=groups, heads=groups, dim=16, page_size=8)
    expected = np.asarray(pk.select_blocks(batch.index_q, batch.cache, batch.spans, 5))
    own_groups = np.arange(ranks)[:, None] * groups // ranks + np.arange(max(groups // ranks, 1))

    def dealt(collectives, index_q):
        deal = Deal.of(batch.spans, len(index_q), collectives)
        return deal.select(lambda q, spans: pk.select_blocks(q, batch.cache, spans, 5), index_q, groups, collectives)

    blocks = on_ranks(dealt, ranks, jnp.asarray(batch.index_q)[:, own_groups].swapaxes(0, 1))
    np.testing.assert_array_equal(blocks, expected[:, own_groups].swapaxes(0, 1))
    assert len(np.unique(expected[5], axis=0)) > 1  # The groups choose differently.


def test_each_request_is_read_once_and_the_ranks_read_about_as_much():
    kv_lens = np.random.default_rng(0).integers(1000, 100_000, 64, dtype=np.int32)
    spans = pk.Spans(jnp.zeros((64, 1), jnp.int32), jnp.ones(64, jnp.int32), jnp.asarray(kv_lens), 1)
    own = np.asarray(on_ranks(lambda collectives: Deal.of(spans, 64, collectives).spans.kv_lens, 8))
    assert sorted(own.ravel()) == sorted(kv_lens)
    assert own.sum(axis=1).max() < 1.03 * kv_lens.sum() / 8
