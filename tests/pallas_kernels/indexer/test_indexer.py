import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.indexer import select_mgpu
from tests.helpers.paged import BF16, FP8, make_batch

SHAPES = {
    "decode": dict(q_lens=[1, 0, 1, 1, 0], kv_lens=[2500, 0, 1, 3000, 300], rows=5, groups=4),
    "nothing live": dict(q_lens=[0] * 5, kv_lens=[2500, 0, 1, 3000, 300], rows=5, groups=4),
    "verify across a page edge": dict(q_lens=[4, 3], kv_lens=[2178, 130], rows=8, groups=2, index_dtype=BF16),
    "three groups": dict(q_lens=[3], kv_lens=[2305], groups=3, width=300),
    "prefill": dict(q_lens=[140, 1, 0, 35], kv_lens=[2700, 2400, 0, 35], rows=600, groups=4),
    "prefill in bf16": dict(q_lens=[150], kv_lens=[2200], rows=1100, groups=2, index_dtype=BF16),
}


@pytest.fixture(autouse=True)
def few_rows_are_fewer(monkeypatch):
    """So that these small prompts take the top-k kernel of large ones."""
    monkeypatch.setattr(select_mgpu, "FEW_ROWS", 2048)


def select(batch, backend, **options):
    return np.asarray(pk.select_blocks(batch.index_q, batch.cache, batch.spans, backend=backend, **options))


def scored(block_scores, q_len=1, **options):
    """One request in which group g's query scores block j at `block_scores[g][j]`."""
    block_scores = np.asarray(block_scores, np.float64)
    groups, blocks = block_scores.shape
    keys = np.zeros((blocks * 128, 128))
    keys[:, :groups] = block_scores.T.repeat(128, axis=0)
    batch = make_batch([q_len], [len(keys)], groups=groups, index_k=[keys], **options)
    return dataclasses.replace(batch, index_q=jnp.broadcast_to(jnp.eye(groups, 128, dtype=BF16), batch.index_q.shape))


@pytest.mark.parametrize("shape", SHAPES)
def test_selection_matches_a_plain_loop(backend, shape):
    batch = make_batch(**SHAPES[shape])
    np.testing.assert_array_equal(select(batch, backend), batch.selection())


@pytest.mark.parametrize("rows", [3, 2100], ids=["few rows", "many rows"])
def test_forced_blocks_count_within_k(backend, rows):
    batch = make_batch([2, 1], [1281, 600], rows=rows, max_q_len=rows)
    quota = dict(top_k=6, local_blocks=2, init_blocks=1)
    np.testing.assert_array_equal(select(batch, backend, **quota), batch.selection(**quota))


def test_each_group_selects_for_itself(backend):
    got = select(scored([np.arange(61) // 15 == g for g in range(4)]), backend)
    assert got[0].tolist() == [[*range(15 * g, 15 * g + 15), 60] for g in range(4)]


@pytest.mark.parametrize("rows", [1, 2100], ids=["few rows", "many rows"])
def test_degenerate_scores(backend, rows):
    equal, negative, zeros = np.ones(40), -np.arange(40.0, 0, -1), np.resize([-0.0, 0.0], 40)
    first = [*range(15), 39]
    got = select(scored([equal, negative, zeros], index_dtype=BF16, rows=-(-rows // 3), max_q_len=rows), backend)
    assert got[0].tolist() == [first, [*range(24, 40)], first]

    wild = np.full(40, np.nan)
    wild[[3, 30, 31, 35, 20]] = np.inf, np.inf, 2, -5, -np.inf
    batch = scored([np.ones(40)], index_dtype=BF16, rows=rows, max_q_len=rows)
    keys = jnp.zeros((40 * 128, 128)).at[:, 0].set(wild.repeat(128))
    everything = pk.Spans(batch.spans.page_table, batch.spans.kv_lens, batch.spans.kv_lens, len(keys))
    batch.cache = pk.append(batch.cache, keys[:, None], keys[:, None], keys, everything, backend="reference")
    assert select(batch, backend)[0, 0].tolist() == [*range(12), 30, 31, 35, 39]


def test_rejected_draft_keys_do_not_affect_a_choice(backend):
    keys = np.random.default_rng(0).integers(-4, 5, (2178, 128)).astype(float)
    keys[2175:] = 448
    batch = make_batch([1], [2178], index_k=[keys])
    batch.spans = dataclasses.replace(batch.spans, kv_lens=jnp.array([2175]))
    np.testing.assert_array_equal(select(batch, backend, top_k=5), batch.selection(top_k=5))


def test_index_queries_saturate(backend):
    batch = scored([[1, 0, 0, 0], [0, 0, 1, 0]])
    # Saturated, the two channels tie and block 0 wins. A NaN would do the same, so the second group must pick block 2.
    batch.index_q = jnp.zeros((1, 2, 128), BF16).at[0, :, :2].set(jnp.array([[465, 1000], [-1000, 465]]))
    assert select(batch, backend, top_k=2)[0].tolist() == [[0, 3], [2, 3]]


def test_a_page_outside_the_pool_scores_lowest(backend):
    batch = scored([[5, 4, 3, 2, -1, 0]], stale=448)
    table = batch.spans.page_table.at[0, :3].set(jnp.array([-1, batch.cache.num_pages, batch.cache.num_pages + 1]))
    batch.spans = dataclasses.replace(batch.spans, page_table=table)
    assert select(batch, backend, top_k=3)[0, 0].tolist() == [3, 4, 5]


def test_traced_lengths_beyond_the_table_select_nothing(backend):
    batch = make_batch([1, 1], [700, 700])
    spans = dataclasses.replace(batch.spans, kv_lens=jnp.array([5000, 700]))
    got = jax.jit(lambda *args: pk.select_blocks(*args, top_k=3, backend=backend))(batch.index_q, batch.cache, spans)
    np.testing.assert_array_equal(got, [[[-1] * 3], batch.selection(top_k=3)[1]])


@pytest.mark.parametrize(("blocks", "rows"), [(200, 1), (1000, 1), (2000, 1), (8192, 1), (8192, 2100), (9000, 1)])
def test_no_cap_on_the_number_of_blocks(backend, blocks, rows):
    if backend == "interpret":
        pytest.skip("too many pages to interpret: test_top_k covers these widths")
    # A page may serve many blocks, which keeps the pool small.
    batch = scored([[1, 2, 0]], rows=rows)
    low, high, _ = np.asarray(batch.spans.page_table[0])
    table = np.full((1, blocks), low)
    table[0, [blocks // 2, blocks - 2]] = high
    batch.spans = pk.Spans(table, np.array([1]), np.array([blocks * 128]), 1)
    assert select(batch, backend)[0, 0].tolist() == [*range(13), blocks // 2, blocks - 2, blocks - 1]


@pytest.mark.parametrize(
    ("page_size", "dim", "index_dtype", "quota"),
    [(16, 64, FP8, (5, 1, 0)), (7, 24, jnp.float32, (4, 0, 1)), (32, 32, BF16, (30, 3, 2)), (8, 8, BF16, (2, 1, 1))],
)
def test_the_reference_takes_any_geometry(page_size, dim, index_dtype, quota):
    batch = make_batch([270, 3], [300, 17 * page_size], groups=6, dim=dim, page_size=page_size, index_dtype=index_dtype)
    quota = dict(zip(["top_k", "local_blocks", "init_blocks"], quota, strict=True))
    np.testing.assert_array_equal(select(batch, "auto", **quota), batch.selection(**quota))
    scores = np.asarray(pk.block_scores(batch.index_q, batch.cache, batch.spans))
    for got, want in zip(scores, batch.scores(), strict=True):
        np.testing.assert_array_equal(got[:, : want.shape[1]], want)
        assert (got[:, want.shape[1] :] == -np.inf).all()
    with pytest.raises(ValueError, match="select_blocks: backend 'interpret' cannot run this"):
        select(batch, "interpret", **quota)
