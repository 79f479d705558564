"""A slice of M3 at its real widths, written by Transformers, on the Mosaic kernels. Use `pytest -s` for the figures."""

import gc
import shutil
import time

import jax
import numpy as np
import pytest
import torch

from benchmarks.activations import on_random_tokens
from msa_jax import LLM, SamplingParams
from msa_jax.parity import compare
from msa_jax.parity.recording import record
from tests.helpers.checkpoints import FULL_WIDTH, random_tokens, write_m3
from tests.helpers.mxfp8 import round_to_mxfp8

pytestmark = pytest.mark.gpu

BACKEND = "mosaic"
PARITY_TOKENS = 4096
PROMPT_LENGTHS = (100, 3000, 8191, 32768, 131072)
NEW_TOKENS = 16


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """4.5 GB, and the same values in MXFP8. PyTorch works in the quarter of the card that JAX leaves free."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    folder = write_m3(
        tmp_path_factory.mktemp("full-width"), dtype="bfloat16", device=device, shard_size="2GB", **FULL_WIDTH
    )
    quantized = round_to_mxfp8(folder, tmp_path_factory.mktemp("twin") / "mxfp8")
    gc.collect()
    torch.cuda.empty_cache()
    yield {"plain": folder, "mxfp8": quantized}
    shutil.rmtree(folder)
    shutil.rmtree(quantized)


@pytest.fixture
def compilations():
    """The names of the functions compiled so far, or fetched from the compile cache."""
    names = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("backend", [BACKEND, "triton"])
@pytest.mark.parametrize("weights", ["plain", "mxfp8"])
def test_parity_passes_in_bfloat16(twins, weights, backend):
    if backend == "triton":
        pytest.importorskip("jax_triton")
    report = compare(twins[weights], PARITY_TOKENS, dtype="bfloat16", backend=backend, reference=twins["plain"])
    print(report)
    assert report.passed, str(report)
    assert list(report.fp8_overlap) == [1, 2, 3]
    assert min(report.fp8_overlap.values()) > 0.9


def test_fp8_activations_change_the_logits_a_little(twins):
    free, forced = on_random_tokens(twins["mxfp8"], PARITY_TOKENS, BACKEND)
    print(f"FP8 activations: {free}, and with the same blocks and experts {forced}")
    # The logits have a spread of 1, so unrelated ones would be 1 nat apart.
    assert 0 < forced["kl"] < 0.02 and free["kl"] < 0.1


def test_a_mixed_batch_generates_with_the_fp8_indexer_and_no_compilation(twins, compilations):
    prompts = [random_tokens(length, seed=length, vocab_size=FULL_WIDTH["vocab_size"]) for length in PROMPT_LENGTHS]
    started = time.perf_counter()
    llm = LLM(
        twins["mxfp8"],
        dtype="bfloat16",
        index_dtype="float8_e4m3fn",
        backend=BACKEND,
        max_len=max(PROMPT_LENGTHS) + NEW_TOKENS,
        max_batch=8,
        prefix_caching=False,
    )
    loaded = time.perf_counter()
    llm.warmup()
    warm, num_compiled = time.perf_counter(), len(compilations)
    completions = llm.generate(prompts, SamplingParams(max_tokens=NEW_TOKENS, logprobs=0))
    print(f"load {loaded - started:.1f} s, warm-up {warm - loaded:.1f} s, generate {time.perf_counter() - warm:.1f} s")
    assert num_compiled > 0
    assert compilations[num_compiled:] == []
    assert [len(completion.token_ids) for completion in completions] == [NEW_TOKENS] * len(prompts)

    # A flipped near tie moves a single token's logits a lot, so both checks take the median over the new tokens.
    # The logits have a spread of 1, and a token picked at random lies about 3.5 below the best.
    texts = [prompt + completion.token_ids for prompt, completion in zip(prompts, completions, strict=True)]
    for length, completion, scores in zip(PROMPT_LENGTHS, completions, llm.score(texts), strict=True):
        drift = np.abs(np.array(scores[-NEW_TOKENS:]) - completion.logprobs)
        print(f"{length} tokens: decode and prefill log-probabilities differ by {drift.round(3)}")
        assert np.median(drift) < 0.1

    del llm
    gc.collect()
    for text in (text for text in texts if len(text) <= PARITY_TOKENS):
        logits = record(twins["plain"], np.array(text[:-1]), "bfloat16").logits[-NEW_TOKENS:]
        shortfall = logits.max(-1) - logits[np.arange(NEW_TOKENS), text[-NEW_TOKENS:]]
        print(
            f"{len(text) - NEW_TOKENS} tokens: the chosen tokens are below Transformers' best by {shortfall.round(3)}"
        )
        assert np.median(shortfall) < 0.1
