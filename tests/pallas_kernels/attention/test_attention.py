import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.attention import attend_mgpu, flash_mgpu, policy, prefill_mgpu, unions_mgpu
from pallas_kernels.spans import live_tiles
from tests.helpers.paged import BF16, FP8, make_batch, relative_error

pytestmark = pytest.mark.usefixtures("prefill_kernels_at_any_size")

TOLERANCE = 5e-3
SCALED_FP8 = dict(kv_dtype=FP8, k_scale=0.5, v_scale=3.0)
SHAPES = {
    "decode": dict(q_lens=[1, 0, 1, 0], kv_lens=[700, 0, 1, 0], rows=4, groups=2),
    "a bucket a third full": dict(q_lens=[1, 0, 0], kv_lens=[700, 0, 0], rows=3),
    "nothing live": dict(q_lens=[0, 0, 0, 0], kv_lens=[700, 0, 1, 0], rows=4, groups=2),
    "one token in fp8": dict(q_lens=[1], kv_lens=[2177], **SCALED_FP8),
    "verify across a page edge": dict(q_lens=[4, 1], kv_lens=[514, 40], rows=6, **SCALED_FP8),
    "three heads a group": dict(q_lens=[3], kv_lens=[130], groups=3, heads=3),
    "prefill": dict(q_lens=[21, 0, 1, 6], kv_lens=[523, 0, 400, 6], rows=40, max_q_len=40),
    "prefill in fp8": dict(q_lens=[2, 15], kv_lens=[40, 390], rows=36, max_q_len=36, groups=2, **SCALED_FP8),
    "decode with 8 heads": dict(q_lens=[2, 1], kv_lens=[514, 40], rows=4, heads=8, **SCALED_FP8),
    "prefill with 8 heads": dict(q_lens=[21, 6], kv_lens=[290, 6], rows=40, max_q_len=40, heads=8, **SCALED_FP8),
}
MIXED_SHAPES = {
    "bf16": dict(groups=2),
    "fp8": dict(groups=2, **SCALED_FP8),
    "8 heads": dict(heads=8, **SCALED_FP8),
}
WIDE = 64
"""Behind a page table this wide, prefill sorts the choices of the tiles that share little."""
PHASES = {
    "decode": dict(max_q_len=2),
    "prefill": dict(max_q_len=33, rows=33),
    "sorted prefill": dict(max_q_len=33, rows=33, width=WIDE),
}


def attend(batch, blocks, backend):
    if blocks is None:
        return np.float32(pk.dense_attention(batch.q, batch.cache, batch.spans, backend=backend))
    return np.float32(pk.sparse_attention(batch.q, batch.cache, jnp.asarray(blocks), batch.spans, backend=backend))


def assert_rows_match(got, want):
    """Row by row, so that one wrong token cannot hide among right ones. Rows with nothing to see are exactly zero."""
    for got_row, want_row in zip(got, want, strict=True):
        assert relative_error(got_row, want_row) < TOLERANCE if want_row.any() else not got_row.any()


@pytest.fixture(params=PHASES)
def phase(request, monkeypatch):
    if request.param == "sorted prefill":  # a tile of 2 tokens would never be worth it
        monkeypatch.setattr(policy, "SORTING_COST", {8: 1e-3, 16: 1e-3})
    return request.param


@pytest.fixture(params=["sparse", "dense"])
def choose(request):
    return (lambda batch: batch.selection(top_k=3)) if request.param == "sparse" else (lambda batch: None)


@pytest.mark.parametrize("shape", SHAPES)
def test_attention_matches_a_plain_loop(backend, choose, shape):
    batch = make_batch(**SHAPES[shape])
    blocks = choose(batch)
    if blocks is not None:
        blocks[len(batch.live()) :] = 0  # what a larger step left behind
    assert_rows_match(attend(batch, blocks, backend), batch.attention(blocks))


def mixed_batch(**options):
    """The tokens of the first and the last request mostly agree. Those between share only their own block."""
    batch = make_batch([14, 0, 12, 12], [520, 0, 3230, 400], rows=41, width=WIDE, max_q_len=41, **options)
    blocks = batch.selection(top_k=3)
    blocks[:14, :, :2], blocks[26:, :, :2] = [0, 2], [1, 2]
    blocks[14:26, :, :2] = np.arange(24).reshape(12, 1, 2)
    blocks[5, :, 1], blocks[len(batch.live()) :] = 1, 0
    blocks[2, 0, 1], blocks[3, 0, 1], blocks[4, 0] = -5, 2**30, -1
    blocks[16, 0, 1], blocks[17, 0, 1], blocks[18, 0] = -5, 2**30, -1
    return batch, blocks


def test_a_tile_keeps_its_union_only_where_tokens_agree(backend):
    if backend not in ("interpret", "mosaic"):
        pytest.skip("this is Mosaic's own kernel")
    batch, blocks = mixed_batch(groups=2)
    tiles = live_tiles(batch.spans, len(blocks), 128, 12)
    pages = batch.spans.page_table, batch.cache.num_pages
    unions = unions_mgpu.unite(jnp.asarray(blocks), tiles, *pages, size=12, part=4, interpret=backend == "interpret")
    by_page = prefill_mgpu.left_to_sorting(unions.costs / (36 * policy.SORTING_COST[16]), tiles.live.repeat(2) / 12)
    assert jnp.where(by_page, -1, unions.lengths).reshape(-1, 2).T.tolist() == [[5, 3, -1, 3, 0, 0, 0]] * 2


def test_unions_match_a_plain_loop_over_several_windows(backend):
    """The last tile ends with the array, and is shorter than what the kernel reads."""
    if backend not in ("interpret", "mosaic"):
        pytest.skip("this is Mosaic's own kernel")
    rng, width = np.random.default_rng(0), 2100
    table = rng.integers(-1, 9, (2, width), np.int32)
    tiles = live_tiles(pk.Spans(table, jnp.array([10, 30]), jnp.array([700, width * 128]), 40), 40, 128, 24)
    candidates = [-3, 0, 4, 5, 6, 127, 128, 1023, 1024, 2047, 2048, 2099, 2100, *range(200, 2000, 37)]
    blocks = np.int32([rng.choice(candidates, 7, replace=False) for _ in range(40)])[:, None]
    unions = unions_mgpu.unite(blocks, tiles, table, 8, size=24, part=8, interpret=backend == "interpret")
    for own, (request, row, live, position) in enumerate(np.transpose(tiles)):
        want = collections.Counter()
        for token in range(live):
            for block in blocks[row + token, 0]:
                if 0 <= block <= (position + token) // 128 and 0 <= table[request, block] < 8:
                    want[block] += 1 << token
        listed = zip(*(x[own, : unions.lengths[own]].tolist() for x in (unions.blocks, unions.masks)), strict=True)
        assert sorted(listed) == sorted(want.items())
        assert unions.costs[own] == sum(2 + sum(mask >> i & 255 > 0 for i in (0, 8, 16)) for mask in want.values())


def test_a_near_tie_goes_the_way_of_most_tiles():
    def scattered(*costs):
        return prefill_mgpu.left_to_sorting(jnp.array(costs), jnp.ones(len(costs))).tolist()

    assert scattered(0.5, 0.5, 0.6, 1.1, 9) == [False, False, False, False, True]
    assert scattered(0.5, 0.9, 1.1, 1.1, 9) == [False, True, True, True, True]


def test_a_short_tile_is_sorted_only_if_most_tiles_are():
    fill = jnp.array([1, 1, 1 / 3, 1 / 3, 0])
    assert prefill_mgpu.left_to_sorting(jnp.array([2, 2, 0.7, 0.2, 0]), fill).tolist() == [
        True,
        True,
        True,
        False,
        False,
    ]
    assert not prefill_mgpu.left_to_sorting(jnp.array([0.5, 0.5, 0.7, 0.2, 0]), fill).any()


def test_requests_that_decode_keep_to_the_decode_kernel_and_have_no_say_in_the_prompt():
    fill = jnp.array([1 / 12] * 30 + [1, 1])
    assert prefill_mgpu.left_to_decode(jnp.array([0.16] * 30 + [0.5, 1.1]), fill).tolist() == [True] * 30 + [False] * 2
    assert prefill_mgpu.left_to_decode(jnp.array([0.16] * 30 + [0.8, 1.1]), fill).all()


@pytest.mark.parametrize("beside", ["sorted", "decode"])
@pytest.mark.parametrize("shape", MIXED_SHAPES)
def test_prefill_with_shared_and_scattered_tiles(backend, shape, beside, monkeypatch):
    monkeypatch.setitem(policy.SORTING_COST, 8, 0.3)  # these tiles are half full at 8 heads
    if beside == "decode":  # with these, the tile that is scattered is the only long one to go there
        pk.set_prefill_threshold(None)
        monkeypatch.setattr(policy, "decoding_cost", lambda *_, **__: 1.0)
        monkeypatch.setattr(flash_mgpu, "splits_for_unions", lambda *_: (2, 1.0))
    batch, blocks = mixed_batch(**MIXED_SHAPES[shape])
    missing = np.zeros(blocks.shape, bool)
    missing[14:] = blocks[14:] < 2
    table = batch.spans.page_table.at[2:, :2].set(jnp.array([-1, batch.cache.num_pages]))
    batch.spans = dataclasses.replace(batch.spans, page_table=table)
    assert_rows_match(attend(batch, blocks, backend), batch.attention(np.where(missing, -1, blocks)))


@pytest.mark.parametrize("sorting_cost", [pytest.param(100, id="none"), pytest.param(0.01, id="all")])
def test_a_branch_skips_the_sort_only_if_no_tile_is_left_to_it(backend, sorting_cost, monkeypatch):
    if backend not in ("interpret", "mosaic"):
        pytest.skip("this is Mosaic's own kernel")
    monkeypatch.setattr(policy, "sorting_cost", lambda *_: sorting_cost)
    batch = make_batch([3], [300], rows=40, max_q_len=40)
    blocks, options = batch.selection(), dataclasses.replace(pk.Options.of(backend), branches_on_device=True)
    assert_rows_match(attend(batch, blocks, options), batch.attention(blocks))


@pytest.mark.gpu
@pytest.mark.parametrize(("splits", "kv_dtype"), [(3, FP8), (5, BF16), (12, FP8), (16, BF16)])
def test_any_splits_of_a_table_make_a_cluster(splits, kv_dtype):
    batch = make_batch([2, 1], [2300, 700], rows=7, kv_dtype=kv_dtype)
    blocks = batch.selection()
    settings = dict(scale=128**-0.5, splits=splits, multiprocessors=132, interpret=False)
    got = attend_mgpu.attention(batch.q, batch.cache, blocks, batch.spans, **settings)
    assert_rows_match(np.float32(got), batch.attention(blocks))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["mosaic", "triton", "auto"])
@pytest.mark.parametrize("rows", [16, 64, 128, 160])
def test_a_bucket_at_any_fill(backend, rows):
    if backend == "triton":
        pytest.importorskip("jax_triton")
    pk.set_prefill_threshold(10**6)
    for live in (1, 5, rows // 3, rows - 1):
        batch = make_batch([0, live], [0, 2300], rows=rows, max_q_len=rows, groups=4, kv_dtype=FP8)
        blocks = batch.selection()
        assert_rows_match(attend(batch, blocks, backend), batch.attention(blocks))


def test_unused_ids_are_not_addresses(backend, phase):
    batch = make_batch([2], [130], **PHASES[phase])
    assert_rows_match(attend(batch, batch.selection(top_k=16), backend), batch.attention())


def test_any_list_of_blocks_is_accepted(backend, phase):
    batch = make_batch([2, 2], [600, 300], **PHASES[phase])
    blocks = np.full((len(batch.q), 1, 5), -1)
    blocks[:4, 0] = [[4, -1, 0, -7, 2], [1, 2, -1, -1, -1], [3, 4, 2**30, -1, -1], [9, 2, -1, -1, 1]]
    assert_rows_match(attend(batch, blocks, backend), batch.attention(blocks))


@pytest.mark.parametrize("kv_dtype", [BF16, FP8])
def test_stale_memory_changes_no_bit(backend, choose, phase, kv_dtype):
    batches = [make_batch([2], [385], kv_dtype=kv_dtype, stale=stale, **PHASES[phase]) for stale in (0, np.nan, 448)]
    clean, *stale = (attend(batch, choose(batches[0]), backend) for batch in batches)
    assert clean.any()
    for got in stale:
        np.testing.assert_array_equal(got, clean)


@pytest.mark.parametrize("sparse", [True, False])
def test_a_page_outside_the_pool_is_skipped(backend, phase, sparse):
    batch = make_batch([2], [600], **PHASES[phase])
    bad = jnp.array([-1, batch.cache.num_pages, batch.cache.num_pages + 1])
    table = batch.spans.page_table.at[0, jnp.array([0, 1, 3])].set(bad)
    batch.spans = dataclasses.replace(batch.spans, page_table=table)
    got = attend(batch, batch.selection(top_k=5) if sparse else None, backend)
    assert_rows_match(got, batch.attention(np.broadcast_to([2, 4], (len(got), 1, 2))))


def test_traced_lengths_beyond_the_table_give_zeros(backend, choose, phase):
    batch = make_batch([2, 2], [300, 200], **PHASES[phase])
    blocks, spans = choose(batch), dataclasses.replace(batch.spans, kv_lens=jnp.array([9000, 200]))
    op = pk.dense_attention if blocks is None else lambda q, c, s, **kw: pk.sparse_attention(q, c, blocks, s, **kw)
    want = batch.attention(blocks)
    want[:2] = 0
    assert_rows_match(np.float32(jax.jit(lambda s: op(batch.q, batch.cache, s, backend=backend))(spans)), want)


@pytest.mark.parametrize("width", [None, 200], ids=["narrow table", "wide table"])
def test_the_reference_takes_any_geometry(choose, width):
    options = dict(groups=6, heads=3, dim=24, page_size=7, kv_dtype=jnp.float32, dtype=jnp.float32)
    batch = make_batch([270, 3], [300, 119], rows=280, width=width, **options)
    blocks = choose(batch)
    np.testing.assert_allclose(attend(batch, blocks, "auto"), batch.attention(blocks), atol=2e-5)
    with pytest.raises(ValueError, match="attention: backend 'mosaic' cannot run this: page_size is 7"):
        attend(batch, blocks, "mosaic")
