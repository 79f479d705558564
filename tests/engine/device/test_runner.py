import contextlib
import dataclasses
import gc
import os
import types
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from msa_jax import ModelConfig, NGramDraft, SamplingParams
from msa_jax.engine.device import executables, memory, programs
from msa_jax.engine.device.compiling import step_compiler_options
from msa_jax.engine.device.executables import Build
from msa_jax.engine.host.buckets import Sizes
from msa_jax.engine.host.plan import Needs
from msa_jax.parallel.mesh import planned_mesh
from msa_jax.weights.offload import to_host
from msa_jax.weights.parameters import abstract_model
from tests.helpers.engines import assert_all_returned, assert_greedy, fewer_programs, prompt, small_llm, small_model
from tests.helpers.paged import filled


@contextlib.contextmanager
def compilations():
    """Counts lowerings too, since a hit in the persistent cache would hide a compilation."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        # A saved program is not compiled, but it is begun on as any other.
        with mock.patch.object(executables, "Build", lambda *given: seen.append(given[0].recipe) or Build(*given)):
            yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_nothing_compiles_after_warmup():
    llm, on_device = small_llm(draft=NGramDraft(2), max_batch=3, num_pages=25), jnp.arange(50)
    with compilations() as during:
        llm.warmup()
    regex = {"structured_outputs": {"regex": "[a-z]{9}"}}
    settings = [{}, {"temperature": 0.3}, {"temperature": 1, "top_p": 0.9, "logprobs": 2}, {"min_tokens": 2}, regex]
    with compilations() as after:
        for count in range(1, 6):
            for changes in [*settings, regex | {"presence_penalty": 0.1 * count, "prompt_logprobs": 1}]:
                params = SamplingParams(max_tokens=count + 1, seed=count, **changes)
                llm.generate([prompt(13 * i + count, i) for i in range(count)], params)
        llm.generate([np.arange(9, dtype=np.uint8), on_device, "text"])
        llm.score([prompt(70), [1]])
    assert during and not after


@pytest.mark.slow
def test_nor_does_a_capture_or_a_replay_if_the_warmup_was_asked_for_them():
    llm, prompts = fewer_programs(small_llm(num_pages=26)), [prompt(50), prompt(9, 1)]
    llm.warmup(capture=True)
    with compilations() as after:
        for params in SamplingParams(4), SamplingParams(4, temperature=1, repetition_penalty=2):
            choices = [completion.choices for completion in llm.generate(prompts, params, capture=True)]
            llm.generate(prompts, params, forced=choices)
        llm.score(prompts, forced=choices)
    assert not after


def test_a_call_does_not_copy_the_pool():
    runner = small_llm().engine.runner
    caches = jax.eval_shape(lambda: runner.model.init_cache(100_000))
    pools = [x.size * x.dtype.itemsize for x in jax.tree.leaves(caches)]
    runner.state = runner.state._replace(caches=caches)
    for bucket in runner.sizes.buckets()[-2:]:
        used = runner.trace(bucket._replace(greedy=True)).lower().compile().memory_analysis()
        assert used.alias_size_in_bytes >= sum(pools)
        assert used.temp_size_in_bytes < min(pools) / 10


def test_no_buffer_of_a_call_moves():
    llm = small_llm()
    runner, addresses = llm.engine.runner, []
    for seed in range(2):
        llm.generate([prompt(9, seed)], SamplingParams(max_tokens=9))
        addresses.append([x.unsafe_buffer_pointer() for x in jax.tree.leaves((runner.state, runner._buffers))])
    assert addresses[0] == addresses[1]


def test_a_step_that_is_packed_as_the_last_is_not_sent_again():
    llm, sent = small_llm(), []
    llm.generate([prompt(9)], params := SamplingParams(6, structured_outputs={"regex": "[a-z]{99}"}))
    runner = llm.engine.runner
    by_rank = runner._by_rank
    with mock.patch.object(runner, "_by_rank", lambda shares: sent.append(shares[0].dtype) or by_rank(shares)):
        (again,) = llm.generate([prompt(9, 1)], params)
    assert len(again.token_ids) == 6 and 1 <= sent.count(np.int32) <= 2


def test_weights_are_at_rest_unless_a_users_code_or_offloading_could_replace_them():
    def at_rest(model, place=lambda weight: weight):
        runner = small_llm(model).engine.runner
        return runner._functions.program.options_for_layers([*map(place, runner.weights)]).weights_at_rest

    assert at_rest(small_model())
    assert not at_rest(small_model(), to_host)
    assert not at_rest(small_model().reconfigured(selector=lambda seen: seen.index_k.max(axis=1) @ seen.index_q))


def test_xla_knows_the_gpu_options_and_the_user_can_keep_collectives_out_of_graphs(monkeypatch):
    options = dict(step_compiler_options("gpu", planned_mesh(1, 8)))
    assert "COLLECTIVES" in options["xla_gpu_enable_command_buffer"]
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer=-COLLECTIVES")
    assert "xla_gpu_enable_command_buffer" not in dict(step_compiler_options("gpu", planned_mesh(1, 8)))


def test_a_deleted_llm_frees_its_selector_and_its_programs(monkeypatch, no_decode_programs):
    monkeypatch.setattr(programs, "_IN_USE", weakref.WeakValueDictionary())

    def rule(seen):
        return seen.index_k.max(axis=1) @ seen.index_q

    llm = small_llm(small_model().reconfigured(selector=rule))
    llm.generate([prompt(30)], SamplingParams(max_tokens=1))
    assert len(programs._IN_USE) == 1
    alive = weakref.ref(rule)
    del llm, rule
    gc.collect()
    assert alive() is None and not programs._IN_USE


def test_tracing_a_step_reads_nothing_of_the_process(monkeypatch):
    monkeypatch.setattr(programs, "_IN_USE", {})
    runner = small_llm().engine.runner
    bucket = runner.sizes.buckets()[-1]
    runner._call(bucket, Needs())  # Makes its buffers.
    for owner, name in (jax, "default_backend"), (jax, "devices"), (pk.Options, "for_device"):
        monkeypatch.setattr(owner, name, mock.Mock(side_effect=AssertionError(name)))
    assert runner.trace(bucket).jaxpr.eqns


def test_the_cache_is_donated():
    llm = small_llm()
    before = jax.tree.leaves(llm.engine.runner.state.caches)
    llm.generate([[1]], SamplingParams(max_tokens=1))
    assert all(array.is_deleted() for array in before)


def fill_pools(llm, value):
    runner = llm.engine.runner
    runner.state = runner.state._replace(caches=jax.device_put(filled(runner.state.caches, value), jax.devices()[0]))


def test_padding_writes_nothing():
    llm = small_llm()
    fill_pools(llm, 99)
    llm.warmup()
    llm.generate([prompt(n, n) for n in (3, 9, 5)], SamplingParams(max_tokens=3))
    for pool in pk.read_pages(llm.engine.runner.state.caches[1], np.arange(llm.num_pages)):
        written = (np.asarray(pool) != 99).reshape(llm.num_pages * 8, -1).any(axis=1)
        assert written.sum() == 3 + 9 + 5 + 3 * 2


@pytest.mark.parametrize("stale", [np.nan, 448.0])
def test_stale_pages_change_nothing(stale):
    params = SamplingParams(max_tokens=9, logprobs=2)
    llm = small_llm()
    fill_pools(llm, stale)
    llm.generate([prompt(150, 1)], params)
    assert llm.generate([prompt(57)], params) == small_llm().generate([prompt(57)], params)


@pytest.mark.parametrize("where", ["before the launch", "with the cache donated", "while collecting"])
def test_ctrl_c_leaves_the_llm_usable(monkeypatch, where):
    llm, prompts = small_llm(), [prompt(100), prompt(30, 1)]
    engine, calls = llm.engine, iter(range(100))
    owner, name = (engine.scheduler, "update") if where == "while collecting" else (engine.runner, "launch")
    real = getattr(owner, name)

    def interrupted(*args):
        if next(calls) < 1:
            return real(*args)
        if where == "with the cache donated":
            donated = engine.runner.state
            real(*args)
            engine.runner.state = donated
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupted)
        llm.generate(prompts)
    for tokens, completion in zip(prompts, llm.generate(prompts, SamplingParams(max_tokens=6)), strict=True):
        assert_greedy(tokens, completion, 6)
    assert_all_returned(llm)


def test_a_stream_that_shared_the_interrupted_step_is_told(monkeypatch):
    llm = small_llm()
    next(stream := llm.stream([prompt(9)]))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm.engine.runner, "read", mock.Mock(side_effect=KeyboardInterrupt))
        llm.generate([1])
    with pytest.raises(RuntimeError, match="lost when another call"):
        list(stream)


def test_a_plan_takes_three_quarters_of_a_card_unless_a_share_is_set(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    gpu = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 80 << 30, "bytes_in_use": 50 << 30})
    assert memory.free_bytes(gpu) == 10 << 30
    os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.9"  # Then the limit is that share already.
    assert memory.free_bytes(gpu) == 30 << 30


def test_the_pool_is_sized_from_a_gpus_free_memory(monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.9")
    model = abstract_model(ModelConfig().first_layers(4), "bfloat16", "float8_e4m3fn")
    page, sizes = 128 * (4 * 2048 + 128), Sizes(128, 2**20, 128, 8192)

    def pages(free_gib, sizes=sizes, wanted=None):
        gpu = types.SimpleNamespace(
            memory_stats=lambda: {"bytes_limit": (50 + free_gib) << 30, "bytes_in_use": 50 << 30}
        )
        return memory.pool_pages(model.init_cache, model, sizes, gpu, wanted)

    assert 18 << 30 < pages(30) * page < 26 << 30
    assert pages(30, dataclasses.replace(sizes, max_len=1024)) == 128 * 8
    with pytest.raises(ValueError, match="chunk_size 8192"):
        pages(3)
    with pytest.raises(ValueError, match=f"num_pages is 40000; .* hold {(30 << 30) // page} pages"):
        pages(30, wanted=40000)
