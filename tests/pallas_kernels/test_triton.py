"""The Triton back end without a GPU: its dispatch, its compilation and, in Triton's interpreter, its results.

On a GPU the shared tests run it too. The last tests here add what only a GPU can show.
"""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import dispatch, triton_launch
from pallas_kernels.options import H100, Device, Options
from tests.helpers.options import on_gpu
from tests.helpers.paged import BF16, FP8, make_batch
from tests.pallas_kernels.attention import test_attention
from tests.pallas_kernels.indexer import test_indexer

L4_SHARED_BYTES = 99 * 1024


@pytest.fixture
def launch_with(monkeypatch):
    """Put a stand-in in the place of jax-triton. Kernels that are traced with it must not outlive the test."""
    pytest.importorskip("triton")
    from pallas_kernels.attention.sparse_triton import attention
    from pallas_kernels.indexer.select_triton import select_blocks

    attention.clear_cache(), select_blocks.clear_cache()
    yield lambda launch: monkeypatch.setattr(triton_launch, "launch", launch)
    attention.clear_cache(), select_blocks.clear_cache()


@pytest.fixture
def on_cpu():
    pytest.importorskip("triton")
    from tests.helpers import triton_on_cpu

    return triton_on_cpu


@pytest.fixture
def interpreted(launch_with, on_cpu, monkeypatch):
    on_cpu.patch_interpreter(monkeypatch)
    launch_with(on_cpu.interpreting)
    return on_gpu((8, 9))


def trace_layer(backend, *, requests=1, q_len=1, **geometry):
    """The choices that one layer of M3's size makes over 1M tokens."""

    def layer():
        cache, rows = pk.init_cache(65536, **geometry), requests * q_len
        lens = jnp.zeros(requests, jnp.int32)
        spans = pk.Spans(jnp.zeros((requests, 8192), jnp.int32), lens, lens, q_len)
        blocks = pk.select_blocks(jnp.zeros((rows, 4, 128), BF16), cache, spans, backend=backend)
        return pk.sparse_attention(jnp.zeros((rows, 64, 128), BF16), cache, blocks, spans, backend=backend)

    with pk.explain() as choices:
        jax.eval_shape(layer)
    return [(choice.backend, choice.reason) for choice in choices]


def no_launch(kernel, *inputs, out, **options):
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), out)


@pytest.mark.parametrize(
    ("capability", "installed", "page_size", "backend", "reason"),
    [
        ((8, 0), True, 128, "triton", "no Hopper GPU"),
        ((12, 0), True, 128, "triton", "no Hopper GPU"),
        ((9, 0), True, 64, "triton", "page_size is 64"),
        ((8, 0), True, 48, "reference", "Triton: page_size is 48"),
        ((8, 0), False, 128, "reference", "jax-triton is not installed"),
        ((7, 5), True, 128, "reference", "sm_80 or later"),
        ((), True, 128, "reference", "sm_80 or later"),
    ],
)
def test_auto_takes_triton_where_mosaic_cannot_run(launch_with, capability, installed, page_size, backend, reason):
    launch_with(no_launch)
    options = on_gpu(capability, "auto", has_triton=installed)
    choices = trace_layer(options, page_size=page_size)
    assert [(chosen, reason in why) for chosen, why in choices] == [(backend, True)] * 2
    if backend == "reference":
        with pytest.raises(ValueError, match=f"backend 'triton' cannot run this: .*{reason.removeprefix('Triton: ')}"):
            trace_layer(options.with_backend("triton"), page_size=page_size)


def test_auto_prefers_mosaic_on_hopper():
    assert dispatch.choose("select_blocks", Options("auto", H100, has_triton=True), None, triton=None) == "mosaic"


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_an_operation_without_a_triton_kernel_takes_the_reference(backend):
    backend = on_gpu((8, 0), backend)
    cache, x = pk.init_cache(2, 1), jnp.zeros((1, 1, 128), BF16)
    spans = pk.Spans(np.zeros((1, 1), int), np.ones(1, int), np.ones(1, int), 1)
    with pk.explain() as choices:
        jax.eval_shape(
            lambda: pk.dense_attention(x, pk.append(cache, x, x, x[0], spans, backend=backend), spans, backend=backend)
        )
    assert [(c.backend, "no Triton kernel" in c.reason) for c in choices] == [("reference", True)] * 2


QUICK = [(80, 1, FP8), (80, 8192, BF16), (90, 1, FP8)]
TARGETS = itertools.product([80, 86, 89, 90, 120], [1, 8192], [FP8, BF16])


@pytest.mark.parametrize(
    ("arch", "q_len", "dtype"),
    [pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow) for case in TARGETS],
)
def test_every_kernel_compiles(launch_with, on_cpu, monkeypatch, tmp_path, arch, q_len, dtype):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels = []
    launch_with(on_cpu.compiling(arch, kernels))
    trace_layer(on_gpu(divmod(arch, 10), multiprocessors=108), q_len=q_len, kv_dtype=dtype, index_dtype=dtype)
    names = ["msa_block_scores", "msa_top_k", "msa_sparse_attention"] + ["msa_merge"] * (q_len == 1)
    assert [kernel.name for kernel in kernels] == names
    assert all("mma" in kernel.asm["ptx"] for kernel in kernels[::2])
    assert arch == 90 or max(kernel.metadata.shared for kernel in kernels) <= L4_SHARED_BYTES


OTHER_GEOMETRIES = {
    "small pages": lambda: make_batch([2, 0, 1], [130, 9, 20], rows=4, page_size=16, dim=64, groups=3, heads=3),
    "small E4M3 pages": lambda: make_batch([70], [150], page_size=16, dim=32, groups=2, kv_dtype=FP8),
    "many heads": lambda: make_batch([1], [330], page_size=32, dim=32, heads=20, kv_dtype=FP8, index_dtype=BF16),
}


def check_geometry(backend, geometry, quota):
    batch = OTHER_GEOMETRIES[geometry]()
    quota = dict(zip(["top_k", "local_blocks", "init_blocks"], quota, strict=True))
    blocks = test_indexer.select(batch, backend, **quota)
    np.testing.assert_array_equal(blocks, batch.selection(**quota))
    test_attention.assert_rows_match(test_attention.attend(batch, blocks, backend), batch.attention(blocks))


def check_huge_queries(backend):
    """Against an E4M3 cache, queries pass through float16, whose largest value is 65,504."""
    batch = make_batch([1], [200], kv_dtype=FP8, k_scale=2.0**-40)
    batch.q *= 2.0**40
    test_attention.assert_rows_match(test_attention.attend(batch, batch.selection(), backend), batch.attention())


def test_interpreted_small_pages(interpreted):
    check_geometry(interpreted, "small pages", (3, 0, 1))


def test_interpreted_huge_queries(interpreted):
    check_huge_queries(interpreted)


def test_interpreted_padding_rows_lend_their_programs(interpreted):
    backend = on_gpu((8, 9), multiprocessors=2)
    batch = make_batch([1, 0, 1], [130, 9, 70], rows=7, page_size=16, dim=32)
    blocks = batch.selection(top_k=5)
    test_attention.assert_rows_match(test_attention.attend(batch, blocks, backend), batch.attention(blocks))


def test_interpreted_degenerate_scores(interpreted):
    test_indexer.test_degenerate_scores(interpreted, rows=1)


def test_interpreted_stray_ids_and_pages(interpreted):
    test_attention.test_any_list_of_blocks_is_accepted(interpreted, "decode")
    test_attention.test_a_page_outside_the_pool_is_skipped(interpreted, "decode", sparse=True)


@pytest.fixture(params=["e4m3", "bytes"])
def real_gpu(request):
    """With "bytes", any GPU widens E4M3 as an A100 must."""
    pytest.importorskip("jax_triton")
    return on_gpu((8, 0), multiprocessors=Device.default().multiprocessors) if request.param == "bytes" else "triton"


@pytest.mark.gpu
@pytest.mark.parametrize("geometry", OTHER_GEOMETRIES)
@pytest.mark.parametrize("quota", [(3, 0, 1), (2, 1, 1), (40, 2, 0)], ids=str)
def test_other_geometries(real_gpu, geometry, quota):
    check_geometry(real_gpu, geometry, quota)


@pytest.mark.gpu
def test_huge_queries(real_gpu):
    check_huge_queries(real_gpu)


@pytest.mark.gpu
def test_every_e4m3_code_is_widened_exactly(real_gpu):
    """A row that sees one token returns that token's value."""
    codes = np.arange(256, dtype=np.uint8).view(FP8).reshape(1, 2, 128)
    batch = make_batch([1], [1], groups=2, kv_dtype=FP8)
    zeros = jnp.zeros(codes.shape, FP8)
    batch.cache = pk.append(batch.cache, zeros, jnp.asarray(codes), zeros[:, 0], batch.spans, backend="reference")
    got = test_attention.attend(batch, batch.selection(), real_gpu)
    np.testing.assert_array_equal(got[:, ::16], np.float32(codes))


@pytest.mark.gpu
def test_one_nan_key_ranks_its_block_last(real_gpu):
    batch = test_indexer.scored([[3, 2, 1, 0]])
    nan = jnp.full((1, 1, 128), jnp.nan)
    sixth = dataclasses.replace(batch.spans, kv_lens=jnp.array([6]))
    batch.cache = pk.append(batch.cache, nan, nan, nan[0], sixth, backend="reference")
    assert test_indexer.select(batch, real_gpu, top_k=3)[0, 0].tolist() == [1, 2, 3]


@pytest.mark.gpu
def test_pages_beyond_4_gib():
    pytest.importorskip("jax_triton")
    batch = make_batch([2], [2500], kv_dtype=FP8)
    blocks = batch.selection()
    want = test_attention.attend(batch, blocks, "triton")
    shift = 2**32 // (128 * 128)
    batch.cache = jax.tree.map(lambda pool: jnp.pad(pool, [(shift, 0)] + [(0, 0)] * (pool.ndim - 1)), batch.cache)
    batch.spans = dataclasses.replace(batch.spans, page_table=batch.spans.page_table + shift)
    np.testing.assert_array_equal(test_indexer.select(batch, "triton"), blocks)
    np.testing.assert_array_equal(test_attention.attend(batch, blocks, "triton"), want)
