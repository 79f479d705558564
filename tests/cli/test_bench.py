import dataclasses
import itertools
import json
import os
import types

import jax
import numpy as np
import pytest

from benchmarks import whole_model
from msa_jax import SamplingParams
from msa_jax.bench import floor, loads
from msa_jax.bench.profile import summed_by_kernel
from msa_jax.bench.random_model import Size, random_model
from msa_jax.bench.share import Share
from msa_jax.parallel.collectives import Collectives
from msa_jax.weights import load_config
from msa_jax.weights.formats import Formats
from msa_jax.weights.parameters import abstract_model
from pallas_kernels.timing import own_times
from tests.helpers.checkpoints import write_m3
from tests.helpers.engines import CONFIG, small_llm

SIZES = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 16, "index_dim": 16, "block_size": 8}
SIZES |= {"dense_intermediate_size": 128, "shared_intermediate_size": 128, "top_k": 3}


@pytest.fixture(scope="module")
def config_only(tmp_path_factory):
    folder = write_m3(tmp_path_factory.mktemp("m3"), sparse=(0, 1, 1), moe=(0, 1, 1), **SIZES)
    for path in folder.glob("*.safetensors"):
        path.unlink()
    return folder


def test_a_share_runs_from_a_config_and_counts_what_it_leaves_out(msa, config_only, monkeypatch):
    # By the closed loop's clock, each call to the device takes a second, and the host works for a quarter of that.
    wall, busy = itertools.count(), itertools.count(0, 0.25)
    monkeypatch.setattr(loads, "time", types.SimpleNamespace(perf_counter=wall.__next__, thread_time=busy.__next__))
    sizes = ["--requests", 1, "--context", 50, "--prefill", 40, "--chunk-size", 32, "--decode-steps", 2]
    arguments = ["bench", config_only, "--mesh", "2x4", "--weights", "nvfp4", "--layers", 2, "--vision", *sizes]
    status, out, _ = msa(*arguments, "--json", "--clients", 1, "--output-len", 4, "--seconds", 18)
    report, hidden = json.loads(out), load_config(config_only).hidden_size
    assert (status, report["share"], report["layers"]) == (0, True, 2)
    decode, prefill = report["cases"]
    assert (decode["name"], prefill["name"]) == ("decode 1 greedy", "prefill 40")
    # A sum for the embedding and two a layer, the best token, and around the experts a gather and another sum.
    assert decode["collectives"] == 5 + 1 + 2
    assert 8 * 2 * hidden < decode["collective_bytes"] < 9 * 2 * hidden
    loop = report["closed_loop"]
    assert decode["ms"] > 0 and loop["first_token_ms"] > 0 and loop["between_tokens_ms"] > 0
    assert loop["tokens_per_s"] / loop["prompts_per_s"] == pytest.approx(4, rel=0.03)  # It has run until steady.
    assert loop["host_busy_percent"] == pytest.approx(25)
    # Six small sums in XLA's kernel, two calls of NCCL, and one more after each call's two steps.
    assert decode["node_ms"] - decode["ms"] == pytest.approx((6 * 5.1 + 2.5 * 16) / 1e3)
    assert decode["node_nccl_ms"] - decode["ms"] == pytest.approx(8.5 * 16 / 1e3)
    assert prefill["node_ms"] - prefill["ms"] > 2 * (decode["node_ms"] - decode["ms"])  # A prompt takes two calls.
    assert 1.99 * loop["tokens_per_s"] < loop["node_tokens_per_s"] < 2 * loop["tokens_per_s"]

    status, out, _ = msa(*arguments)
    assert status == 0 and "one device's share" in out and "decode 1 greedy" in out


def test_many_requests_start_though_the_timed_prompt_is_short(msa, config_only):
    """Their last pages, 96 tokens, outgrow the bucket of 64 that the prompt is timed in."""
    sizes = ["--requests", 12, "--context", 16, "--prefill", 10, "--chunk-size", 256]
    status, out, _ = msa("bench", config_only, "--layers", 1, *sizes)
    assert status == 0 and "decode 12 greedy" in out and "prefill 10" in out


def test_a_rehearsal_compiles_the_very_programs_that_are_then_timed(config_only, caplog, monkeypatch, empty_cache):
    def compiled():
        return sum("XLA compilation of jit(layers_" in message for message in caplog.messages)

    def rehearse(command, rehearse=whole_model._rehearse):
        assert os.environ["XLA_CLIENT_MEM_FRACTION"] == "0.92"  # JAX reads it only as it starts.
        rehearse(command)

    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.endswith("_MEM_FRACTION")})
    monkeypatch.setattr(whole_model, "_rehearse", rehearse)
    sizes = "--layers 1 --requests 1 --context 20 --prefill 0 --chunk-size 16 --num-pages 20"
    caplog.set_level("DEBUG", "jax._src.dispatch")
    measure = whole_model.share(f"{config_only} --mesh 1x8 --weights plain {sizes}")
    assert compiled() == 2
    (case,) = measure()["cases"]
    assert (case["name"], compiled()) == ("decode 1 greedy", 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--requests", "1;2"], "--requests is '1;2'"),
        (["--sampling", "beam"], "--sampling is 'beam'"),
        (["--weights", "int3"], "--weights is 'int3'"),
        (["--requests", "0", "--prefill", "0"], "nothing to time"),
        (["--max-batch", "2"], "must hold the 64 requests"),
        (["--context", "2000000"], "above the limit of 1048576"),
        (["--mesh", "1x3"], "must divide"),
        ([], "does not fit"),
    ],
)
def test_a_bad_option_gets_one_line(msa, arguments, message):
    status, out, err = msa("bench", "minimax-m3", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


def test_random_weights_spread_tokens_evenly_over_the_experts():
    widths = {"hidden_size": 256, "expert_width": 64, "shared_width": 64, "dense_width": 64}
    config = dataclasses.replace(CONFIG, num_experts=8, **widths)
    model, _ = random_model(config, Formats("mxfp8", "nvfp4").of, Collectives(), "float32", None)
    tokens = np.arange(256).reshape(2, 128)
    logits, choices = jax.jit(lambda model: model.capture(tokens, np.array([128, 128])))(model)
    assert 0.5 < np.std(logits) < 2
    assert np.bincount(np.ravel(choices[1].experts), minlength=8).min() > 0.6 * 256 * 2 / 8


def test_a_share_samples_few_of_the_requests_and_still_gives_each_a_token_of_its_own(no_decode_programs):
    """Requests with one token would choose the same experts, and the step would read far less than a real one."""
    model, _ = random_model(CONFIG.first_layers(1), Formats().of, Share(data=1, model=2), "float32", None)
    prompts, params = [[5], [6], [7], [8]], SamplingParams(temperature=1.0, max_tokens=3, ignore_eos=True, seed=0)
    answers = small_llm(model, max_batch=4).generate(prompts, params)
    assert len({tuple(answer.token_ids) for answer in answers}) == 4


def test_the_floor_counts_the_experts_that_are_reached_and_the_pages_that_are_read():
    model = abstract_model(CONFIG, "float32")
    sizes = {"embed.weight": Size(7, 0), "head.weight": Size(1000, 0), "layers.0.attention.qkv.weight": Size(100, 25)}
    sizes["layers.1.mlp.down"] = Size(4000, 1000, is_experts=True)
    kv, caches = 2 * 2 * 16 * 4, model.init_cache(1)
    pages = 100 * kv + (100 * 16 * 4 + 3 * 8 * kv)
    assert floor.decode_bytes(model, sizes, caches, 2, 1, 100) == 1000 + 100 + 0.75 * 4000 + 2 * pages
    assert floor.prefill_flops(model, sizes, 10) == 2 * 10 * (25 + 500)


def test_kernels_of_a_kind_add_up():
    assert summed_by_kernel([("fusion_1", 1.0), ("attend", 5.0), ("fusion_22", 2.0), ("attend", 7.0)], 2) == {
        "kernel_ms": 7.5,
        "launches": 2,
        "kernels": [{"name": "attend", "launches": 1, "ms": 6.0}, {"name": "fusion", "launches": 1, "ms": 1.5}],
    }


def test_a_kernel_that_starts_early_is_not_charged_for_its_wait():
    launches = [(1, 7, "early"), (0, 4, "first"), (9, 11, "after a gap"), (2, 8, "earlier still")]
    assert list(own_times(launches)) == [("first", 4), ("early", 3), ("earlier still", 1), ("after a gap", 2)]


def test_a_share_plays_the_rank_with_the_most_experts_to_read():
    few_experts_often, many_once = [0, 0, 0, 0, 1, -1], [4, 5, 6]
    share = Share(data=2, model=4)
    assert share.own_experts(np.array(few_experts_often + many_once), ("data",), 4)[-3:].tolist() == [0, 1, 2]
    assert share.own_experts(np.array(few_experts_often * 100 + many_once), ("data",), 4)[-3:].tolist() == [4, 5, 6]
