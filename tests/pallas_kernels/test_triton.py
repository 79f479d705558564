"""The Triton back end without a GPU: its dispatch, its compilation and, in Triton's interpreter, its results.

On a GPU, and in the interpreter with `-m slow`, all the shared tests run it too. The last tests here add what only a
GPU can show.
"""

import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import dispatch
from pallas_kernels.options import H100, Device, Options
from tests.helpers import m3_layer
from tests.helpers.options import on_gpu
from tests.helpers.paged import BF16, FP8, make_batch
from tests.helpers.random_weights import FORMATS
from tests.pallas_kernels import test_experts, test_front, test_norm, test_router
from tests.pallas_kernels.attention import test_attention, test_window
from tests.pallas_kernels.indexer import test_indexer
from tests.pallas_kernels.products import test_linear


def choices_of(function, *shapes):
    with pk.explain() as choices:
        jax.eval_shape(function, *shapes)
    return choices


def msa_choices(backend, page_size):
    def msa():
        cache, lens = pk.init_cache(64, page_size=page_size), jnp.zeros(1, jnp.int32)
        spans = pk.Spans(jnp.zeros((1, 64), jnp.int32), lens, lens, 1)
        blocks = pk.select_blocks(jnp.zeros((1, 4, 128), BF16), cache, spans, backend=backend)
        return pk.sparse_attention(jnp.zeros((1, 64, 128), BF16), cache, blocks, spans, backend=backend)

    return choices_of(msa)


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
    assert [(choice.backend, reason in choice.reason) for choice in msa_choices(options, page_size)] == [
        (backend, True)
    ] * 2
    if backend == "reference":
        with pytest.raises(ValueError, match=f"backend 'triton' cannot run this: .*{reason.removeprefix('Triton: ')}"):
            msa_choices(options.with_backend("triton"), page_size)


def test_auto_prefers_mosaic_on_hopper():
    assert dispatch.choose("select_blocks", Options("auto", H100, has_triton=True), None, triton=None) == "mosaic"


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_a_product_that_no_kernel_takes_runs_the_reference(backend):
    x, weight = jnp.zeros((1, 96), BF16), jnp.zeros((64, 96), BF16)
    [choice] = choices_of(lambda: pk.linear(x, weight, backend=on_gpu((8, 0), backend)))
    assert choice.backend == "reference" and "Triton: a weight is [64, 96]" in choice.reason


@pytest.fixture
def compiled_for(launch_with, triton_on_cpu, monkeypatch, tmp_path):
    """Given an architecture, it returns a list, to which each launch from then on adds its compiled kernel."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def start(arch):
        launch_with(triton_on_cpu.compiling(arch, kernels := []))
        return kernels

    return start


CARDS = {  # multiprocessors, and the KiB of shared memory that NVIDIA allows a block
    80: (108, 163),  # A100
    86: (82, 99),  # RTX 3090
    89: (142, 99),  # L40S
    90: (132, 227),  # H100
    100: (148, 227),  # B200
    120: (170, 99),  # RTX 5090
}
TENSOR_MEMORY_COLUMNS = 512
STEPS = {
    "one request": dict(ranks=1),
    "16 requests": dict(requests=16),
    "128 requests in bfloat16": dict(requests=128, ranks=1, experts="bf16", others="bf16", kv_dtype=BF16),
    "64 drafts": dict(requests=64, q_len=4, experts="mxfp8"),
    "a short prompt": dict(q_len=768, ranks=2, experts="int4-asymmetric"),
    "a prompt": dict(q_len=8192),
    "a prompt in bfloat16": dict(q_len=8192, ranks=1, experts="bf16", others="bf16", kv_dtype=BF16),
}
QUICK = [(80, "16 requests"), (89, "a prompt in bfloat16"), (100, "a prompt"), (120, "64 drafts")]


@pytest.mark.parametrize(
    ("arch", "step"),
    [pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow) for case in itertools.product(CARDS, STEPS)],
)
def test_a_whole_layer_compiles_and_fits_the_card(compiled_for, arch, step):
    kernels, (multiprocessors, shared_kib) = compiled_for(arch), CARDS[arch]
    layer, shapes = m3_layer.layer(on_gpu(divmod(arch, 10), multiprocessors=multiprocessors), **STEPS[step])
    assert {choice.backend for choice in choices_of(layer, *shapes)} == {"triton"}
    on_tensor_cores = {kernel.name for kernel in kernels if "mma" in kernel.asm["ptx"]}
    assert on_tensor_cores >= {"msa_block_scores", "msa_attention", "msa_experts"}
    assert [(k.name, k.metadata.shared) for k in kernels if k.metadata.shared > 1024 * shared_kib] == []
    assert max(kernel.metadata.tmem_size for kernel in kernels) <= TENSOR_MEMORY_COLUMNS


def test_the_shared_expert_and_the_routed_ones_use_the_same_shared_memory(compiled_for):
    kernels, x, options = compiled_for(90), jnp.zeros((1, 2048), BF16), on_gpu((9, 0))
    routed, shared = ([m3_layer.weight("bf16", *n, *s) for s in [(768, 2048), (2048, 384)]] for n in [(8,), ()])

    def experts(routed, shared):
        choices = jnp.zeros((1, 2), jnp.int32), jnp.ones((1, 2))
        return pk.expert_mlp(x, *choices, *routed, jnp.ones(1, bool), shared=tuple(shared), backend=options)

    jax.eval_shape(experts, routed, shared)
    assert max(kernel.metadata.shared for kernel in kernels) <= 1024 * CARDS[90][1]


def test_on_hopper_no_product_is_in_flight_while_weights_are_widened(compiled_for):
    """It would read registers that have been written over, which spoils a few rows of some calls."""
    kernels, x = compiled_for(90), jnp.zeros((64, 1024), BF16)
    jax.eval_shape(lambda w: pk.linear(x, w, backend=on_gpu((9, 0))), m3_layer.weight("nvfp4", 64, 1024))
    assert set(re.findall(r"wgmma.wait_group.sync.aligned (\d+)", kernels[0].asm["ptx"])) == {"0"}


@pytest.mark.parametrize("asked", ["0", "1"])
def test_the_environment_does_not_decide_what_is_fused(compiled_for, monkeypatch, asked):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", asked)
    kernels, x = compiled_for(80), jnp.zeros((1, 256), BF16)
    jax.eval_shape(lambda: test_norm.add_and_norm(x, x, x[0], offset=1, eps=1e-6, backend=on_gpu((8, 0))))
    assert "mul.rn.f32" in kernels[0].asm["ptx"] and "fma.rn.f32" not in kernels[0].asm["ptx"]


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


def test_interpreted_small_pages(interpreted_triton):
    check_geometry(interpreted_triton, "small pages", (3, 0, 1))


def test_interpreted_huge_queries(interpreted_triton):
    check_huge_queries(interpreted_triton)


def test_interpreted_padding_rows_lend_their_programs(interpreted_triton):
    backend = on_gpu((8, 9), multiprocessors=2)
    batch = make_batch([1, 0, 1], [130, 9, 70], rows=7, page_size=16, dim=32)
    blocks = batch.selection(top_k=5)
    test_attention.assert_rows_match(test_attention.attend(batch, blocks, backend), batch.attention(blocks))


def test_interpreted_degenerate_scores(interpreted_triton):
    test_indexer.test_degenerate_scores(interpreted_triton, rows=1)


def test_interpreted_stray_ids_and_pages(interpreted_triton):
    test_attention.test_any_list_of_blocks_is_accepted(interpreted_triton, "decode")
    test_attention.test_a_page_outside_the_pool_is_skipped(interpreted_triton, "decode", sparse=True)


def test_interpreted_prompts_in_tiles_and_beyond_their_reach(interpreted_triton):
    """The first request is all in tiles. The second leaves their reach on the way, and the third has too few rows."""
    batch = make_batch([19, 14, 2], [60, 102, 40], rows=40, max_q_len=40, page_size=16, dim=32, kv_dtype=FP8)
    for blocks in (batch.selection(top_k=3), None):
        test_attention.assert_rows_match(
            test_attention.attend(batch, blocks, interpreted_triton), batch.attention(blocks)
        )


def test_interpreted_window(interpreted_triton):
    test_window.test_it_matches_a_plain_loop(interpreted_triton, "across page edges")
    test_window.test_the_window_ends_at_the_right_key(interpreted_triton)


@pytest.mark.parametrize("kind", FORMATS)
def test_interpreted_products(interpreted_triton, kind):
    test_linear.check_linears(interpreted_triton, kind, 3, [64, 128], 256)


def test_interpreted_splits(interpreted_triton):
    test_linear.check_linears(interpreted_triton, "mxfp8", 3, [64], 3072)
    test_experts.check_experts(interpreted_triton, np.array([[1]]), np.array([True]), 2, "nvfp4", hidden=3072)


def test_interpreted_experts(interpreted_triton):
    test_experts.test_padding_foreign_ids_and_repeats(interpreted_triton)
    test_experts.test_many_tokens_in_full_and_narrow_tiles(interpreted_triton)


def test_interpreted_front(interpreted_triton):
    test_front.test_e4m3_saturates_and_rounds_once(interpreted_triton)
    test_front.test_a_page_outside_the_pool_is_not_written(interpreted_triton)
    test_front.test_the_fused_front_matches_a_plain_loop(interpreted_triton, 8, 1, 64, FP8, True)


def test_interpreted_norm_and_router(interpreted_triton):
    test_norm.test_sum_and_norm_match_a_plain_loop_and_keep_zero_rows(interpreted_triton, 384)
    test_router.test_choices_and_weights_have_float32_accuracy(interpreted_triton)
    test_router.test_forced_rows_are_obeyed(interpreted_triton)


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
