import jax
import pytest

import pallas_kernels as pk
from pallas_kernels import triton_launch, tuning
from tests.helpers.options import on_gpu

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("mosaic", "triton")]


@pytest.fixture(params=["reference", "interpret", pytest.param("triton on a CPU", marks=pytest.mark.slow), *ON_GPU])
def backend(request):
    """Every back end is held to the same tests. `test_triton.py` runs a few of them on a CPU without `-m slow`."""
    if request.param in ("interpret", "triton on a CPU") and jax.default_backend() != "cpu":
        pytest.skip("the interpreter runs these kernels on a CPU")
    if request.param == "triton":
        pytest.importorskip("jax_triton")
    return request.getfixturevalue("interpreted_triton") if request.param == "triton on a CPU" else request.param


@pytest.fixture(params=ON_GPU)
def kernels(request):
    """Each back end of a GPU, for sizes that are too large to interpret."""
    if request.param == "triton":
        pytest.importorskip("jax_triton")
    return request.param


@pytest.fixture
def triton_on_cpu():
    pytest.importorskip("triton")
    from tests.helpers import triton_on_cpu

    return triton_on_cpu


@pytest.fixture
def launch_with(monkeypatch, triton_on_cpu):
    """Put a stand-in in the place of jax-triton. Kernels that are traced with it must not outlive the test."""
    triton_on_cpu.forget_traces()
    yield lambda launch: monkeypatch.setattr(triton_launch, "launch", launch)
    triton_on_cpu.forget_traces()


@pytest.fixture
def interpreted_triton(launch_with, triton_on_cpu, monkeypatch):
    """Options for a GPU so small that the tests' products are split, and their prompts take the flash kernel."""
    triton_on_cpu.patch_interpreter(monkeypatch)
    launch_with(triton_on_cpu.interpreting)
    return on_gpu((8, 9), multiprocessors=8)


@pytest.fixture
def prefill_kernels_at_any_size():
    pk.set_prefill_threshold(0)
    yield
    pk.set_prefill_threshold(None)


@pytest.fixture
def fresh_settings(tmp_path, monkeypatch):
    """No threshold and no table of the user's. Calling it makes the environment and the table be read again."""

    def forget():
        tuning.measured.cache_clear()
        tuning._environment_threshold.cache_clear()
        pk.set_prefill_threshold(None)

    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("MSA_PREFILL_THRESHOLD", raising=False)
    forget()
    yield forget
    forget()


# The interpreter takes seconds a call. These cases only recombine what others cover, so they wait for `-m slow`.
RECOMBINED = (
    "test_attention_matches_a_plain_loop[interpret-dense-one token in fp8]",
    "test_attention_matches_a_plain_loop[interpret-dense-three heads a group]",
    "test_attention_matches_a_plain_loop[interpret-dense-prefill]",
    "test_attention_matches_a_plain_loop[interpret-sparse-prefill in fp8]",
    "test_attention_matches_a_plain_loop[interpret-dense-decode with 8 heads]",
    "test_attention_matches_a_plain_loop[interpret-dense-prefill with 8 heads]",
    "test_stale_memory_changes_no_bit[interpret-sparse-decode-bfloat16]",
    "test_stale_memory_changes_no_bit[interpret-dense-decode-float8_e4m3fn]",
    "test_stale_memory_changes_no_bit[interpret-sparse-prefill-bfloat16]",
    "test_stale_memory_changes_no_bit[interpret-dense-prefill-float8_e4m3fn]",
    "test_a_page_outside_the_pool_is_skipped[interpret-prefill-False]",
    "test_traced_lengths_beyond_the_table_give_zeros[interpret-dense-decode]",
    "test_traced_lengths_beyond_the_table_give_zeros[interpret-dense-prefill]",
    "test_selection_matches_a_plain_loop[interpret-prefill in bf16]",
    "test_prefill_with_shared_and_scattered_tiles[interpret-bf16-sorted]",
    "test_prefill_with_shared_and_scattered_tiles[interpret-bf16-decode]",
    "test_prefill_with_shared_and_scattered_tiles[interpret-fp8-decode]",
    "test_prefill_with_shared_and_scattered_tiles[interpret-8 heads-sorted]",
    "test_degenerate_scores[interpret-many rows]",
    "test_the_best_blocks_at_every_width[interpret-few rows, k=32]",
    "test_the_best_blocks_at_every_width[interpret-few rows, k=3]",
    "test_sparse_attention[interpret-shared and scattered]",
    "test_sparse_attention[interpret-fp8]",
    "test_dense_attention[interpret-decode]",
    "test_many_choices_take_several_passes_and_segments[interpret]",
)
SORTED_ONCE = "test_stale_memory_changes_no_bit[interpret-sparse-sorted prefill-bfloat16]"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        sorted_again = "[interpret-" in item.name and "sorted prefill" in item.name and item.name != SORTED_ONCE
        if item.name in RECOMBINED or sorted_again:
            item.add_marker(pytest.mark.slow)
