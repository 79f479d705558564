import itertools
import json
import shutil
import signal
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
import scipy.special
from safetensors.numpy import load_file, save_file

from msa_jax import LLM, SamplingParams, load_model, save_model
from msa_jax.engine.host.buckets import Sizes
from msa_jax.parity.dump import read_dump
from msa_jax.research import score_by_layers
from msa_jax.research.layerwise import Chunks
from msa_jax.research.scoring import passes
from msa_jax.research.scoring import run as scoring
from msa_jax.trees import num_bytes
from msa_jax.weights import layers
from msa_jax.weights.load import Checkpoint
from tests.helpers.chats import m3_tokenizer
from tests.helpers.checkpoints import random_tokens, torch_logits, write_llama, write_m3
from tests.helpers.quantized import quantize

SIZES = {"chunk_size": 32, "max_batch": 3}
OPTIONS = {"dtype": "float32", "index_dtype": "float32", **SIZES}
FLAGS = [word for name, value in OPTIONS.items() for word in (f"--{name.replace('_', '-')}", value)]
PROMPTS = [random_tokens(length, seed) for seed, length in enumerate([5, 90, 1, 2, 3, 27, 64, 71])]
"""They span chunks, fill a chunk's seats, end on its edge, and take more pages than the ring has."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer = m3_tokenizer()
    sizes = {"block_size": 8, "top_k": 3, "shared_intermediate_size": 64, "vocab_size": len(tokenizer)}
    folder = write_m3(tmp_path_factory.mktemp("m3"), sparse=(0, 1, 1, 1), moe=(0, 1, 1, 1), **sizes)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    return score_by_layers(folder, PROMPTS, capture=True, **OPTIONS)


def assert_same(results, expected):
    assert results == expected
    for ours, theirs in zip(results, expected, strict=True):
        jax.tree.map(np.testing.assert_array_equal, ours.choices, theirs.choices)


def transformers_logprobs(folder, tokens):
    return scipy.special.log_softmax(torch_logits(folder, tokens), axis=-1)[np.arange(len(tokens) - 1), tokens[1:]]


def test_it_gives_the_scores_and_choices_of_the_engine_and_of_transformers(folder, expected):
    llm = LLM(folder, "float32", "float32", max_len=96, num_pages=48, **SIZES)
    completions = llm.generate(PROMPTS, SamplingParams(max_tokens=1), capture=True)
    for scored, prompt, logprobs, completion in zip(expected, PROMPTS, llm.score(PROMPTS), completions, strict=True):
        assert scored.token_ids == prompt
        np.testing.assert_allclose(scored.logprobs, logprobs, atol=2e-5)
        jax.tree.map(np.testing.assert_array_equal, scored.choices, completion.choices)
    np.testing.assert_allclose(expected[1].logprobs, transformers_logprobs(folder, PROMPTS[1]), atol=1e-4)


def test_no_two_tokens_of_a_chunk_share_a_slot_of_the_ring():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        lengths = rng.integers(1, rng.integers(2, 60), rng.integers(1, 20)).tolist()
        chunks = Chunks(lengths, Sizes(4, 64, int(rng.integers(1, 6)), int(rng.integers(1, 40))))
        tokens = [(sequence, position) for sequence, length in enumerate(lengths) for position in range(length)]
        slots, passed = {}, []
        for index, chunk in enumerate(chunks):
            spans, own = jax.device_get(chunks.spans(index)), range(len(lengths))[chunk.sequences]
            rows = list(zip(own, spans.page_table, spans.q_lens, spans.kv_lens, strict=False))
            for sequence, pages, new, end in rows:
                passed += [(sequence, at) for at in range(end - new, end)]
                slots |= {(pages[at // 4], at % 4): (sequence, at) for at in range(end - new, end)}
            assert all(slots[pages[at // 4], at % 4] == (s, at) for s, pages, _, end in rows for at in range(end))
        assert passed == tokens


def test_a_quantized_checkpoint_and_its_save_give_the_scores_of_the_decoded_one(folder, tmp_path):
    quantized, plain = quantize(folder, tmp_path, "nvfp4")
    (scored,) = score_by_layers(quantized, PROMPTS[1], **OPTIONS)
    np.testing.assert_allclose(scored.logprobs, transformers_logprobs(plain, PROMPTS[1]), atol=1e-4)
    assert scored.choices is None
    save_model(load_model(quantized), tmp_path / "saved")
    assert score_by_layers(tmp_path / "saved", PROMPTS[1], **OPTIONS) == [scored]


def test_a_tied_head_is_read_again(tmp_path):
    folder = write_llama(tmp_path, tie_word_embeddings=True)
    (scored,) = score_by_layers(folder, PROMPTS[0], "float32")
    np.testing.assert_allclose(scored.logprobs, transformers_logprobs(folder, PROMPTS[0]), atol=1e-4)


def test_a_prompt_that_overflows_spoils_no_other_and_fails_the_command(folder, expected, tmp_path, msa):
    copy = shutil.copytree(folder, tmp_path / "copy")
    tensors = load_file(copy / "model.safetensors")
    token = min(set(PROMPTS[1]).difference(PROMPTS[0], *PROMPTS[2:]), key=PROMPTS[1].index)
    tensors["language_model.model.embed_tokens.weight"][token] = np.inf
    save_file(tensors, copy / "model.safetensors")
    first, spoiled, *rest = score_by_layers(copy, PROMPTS, **OPTIONS)
    assert np.isnan(spoiled.logprobs[-1]) and [first, *rest] == [expected[0], *expected[2:]]
    (tmp_path / "in").write_text("\n".join(json.dumps({"token_ids": prompt}) for prompt in PROMPTS))
    status, output, errors = msa("score", copy, "--input", tmp_path / "in", *FLAGS)
    (failed,) = (record for record in map(json.loads, output.splitlines()) if "error" in record)
    assert (status, failed["line"], failed["logprobs"][-1]) == (1, 2, None)
    assert "not finite" in failed["error"] and "1 of 8 prompts failed" in errors


@pytest.mark.parametrize("resident", [0, 2])
def test_the_device_holds_two_layers_and_the_chunks_that_fit(folder, expected, monkeypatch, watch_memory, resident):
    layer, chunk = num_bytes(load_model(folder).layers[1]), 32 * 64 * 4
    monkeypatch.setattr(passes.Passes, "_room", lambda *_: resident * chunk)
    seen = watch_memory(passes, "run_chunk")
    assert_same(score_by_layers(folder, PROMPTS, capture=True, **OPTIONS), expected)
    assert 1.9 * layer < max(seen) < 2.5 * layer


def test_a_layer_sends_the_device_nothing_that_would_wait_behind_the_weights(folder, expected, monkeypatch):
    def guarded(*arguments, run=passes.Passes.layer):
        with jax.transfer_guard_host_to_device("disallow_explicit"):
            return run(*arguments)

    monkeypatch.setattr(passes.Passes, "layer", guarded)
    assert score_by_layers(folder, PROMPTS, **OPTIONS) == expected


def test_a_part_is_asked_for_once_there_is_room_for_it(folder, monkeypatch):
    """Each part but the last arrives only after the next has been asked for, which must follow the one before's end."""
    asked, arrays = [threading.Event() for _ in range(4)], {}

    def read(_, part):
        assert all(arrays[earlier].is_deleted() for earlier in range(part - 1))
        asked[part].set()
        assert part == 3 or asked[part + 1].wait(60)
        return arrays.setdefault(part, jax.device_put(part))

    monkeypatch.setattr(layers, "read_part", read)
    assert [int(part) for part in layers.read_ahead(Checkpoint(folder, "float32"), range(4))] == [0, 1, 2, 3]


def test_a_run_that_is_stopped_goes_on_from_its_last_save(folder, expected, tmp_path, monkeypatch):
    def failing(self, layer, number, stream, run=passes.Passes.layer):
        numbers.append(number)
        result = run(self, layer, number, stream)
        if numbers == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return result

    numbers, options = [], {"capture": True, "folder": tmp_path, **OPTIONS}
    monkeypatch.setattr(passes.Passes, "layer", failing)
    monkeypatch.setattr(passes.Passes, "_room", lambda *_: 2 * 32 * 64 * 4)
    monkeypatch.setattr(scoring, "monotonic", itertools.count(step=40).__next__)  # so every second layer is saved
    with pytest.raises(KeyboardInterrupt):
        score_by_layers(folder, PROMPTS, **options)
    for source, prompts, changes, message in (
        (folder, PROMPTS[1:], {}, "another input"),
        (folder, PROMPTS, {"index_dtype": "bfloat16"}, "another precision"),
        (folder, PROMPTS, {"capture": False}, "capture=True, not False"),
        ("tiny-m3", [[1]], {}, "another model"),
    ):
        with pytest.raises(ValueError, match=message):
            score_by_layers(source, prompts, **options | changes)
    assert_same(score_by_layers(folder, PROMPTS, **options), expected)
    assert numbers[4:] == [2, 3] and not list(tmp_path.iterdir())


def test_a_checkpoint_that_is_written_during_the_run_is_refused(folder, tmp_path, monkeypatch):
    def overwriting(*arguments, embed=passes.Passes.embed):
        shutil.copy(folder / "model.safetensors", copy / "new")
        (copy / "new").replace(copy / "model.safetensors")
        return embed(*arguments)

    copy = shutil.copytree(folder, tmp_path / "copy")
    monkeypatch.setattr(passes.Passes, "embed", overwriting)
    with pytest.raises(ValueError, match="changed while it was being read"):
        score_by_layers(copy, PROMPTS, **OPTIONS)


def test_the_command_resumes_after_a_kill_and_writes_records_and_dumps(folder, expected, tmp_path, msa):
    lines = [{"id": f"p{i}", "token_ids": prompt, "max_tokens": 3} for i, prompt in enumerate(PROMPTS)]
    (tmp_path / "in").write_text("\n" + "\n".join(map(json.dumps, lines)))
    files = ["--input", tmp_path / "in", "--output", tmp_path / "out", "--capture", tmp_path / "choices"]
    arguments = list(map(str, ["score", folder, *files, *FLAGS]))
    killing = """
import os, signal, sys, msa_jax.cli, msa_jax.research.scoring.run
msa_jax.research.scoring.run.SAVE_SECONDS = 0
sys.modules["msa_jax.cli.score"].say = lambda line: os.kill(os.getpid(), signal.SIGKILL)
msa_jax.cli.main()
"""
    assert subprocess.run([sys.executable, "-c", killing, *arguments]).returncode == -signal.SIGKILL
    status, output, errors = msa(*arguments)
    assert (status, output) == (0, "") and "Resuming: 1 of 4 layers are done" in errors and "Layer 4 of 4" in errors
    records = list(map(json.loads, (tmp_path / "out").read_text().splitlines()))
    assert [record["logprobs"] for record in records] == [scored.logprobs for scored in expected]
    assert (records[1]["id"], records[1]["line"], records[1]["token_ids"]) == ("p1", 3, PROMPTS[1])
    dump = read_dump(tmp_path / "choices/3.safetensors", load_model(folder).config)
    np.testing.assert_array_equal(dump.layers[2]["blocks"], expected[1].choices[2].blocks)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["choices", "in", "out"]
    assert "must name a new file" in msa(*arguments)[2]


@pytest.fixture
def score_file(folder, tmp_path, msa):
    (tmp_path / "in").write_text("\n".join(json.dumps({"token_ids": prompt}) for prompt in PROMPTS))
    return lambda *options: msa("score", folder, "--input", tmp_path / "in", *FLAGS, *options)


@pytest.mark.parametrize("option", ["--output", "--capture"])
def test_a_second_run_to_the_same_place_is_refused(score_file, expected, tmp_path, monkeypatch, option):
    """It starts while the first is still opening the model, and would finish first."""

    def overtaken(source):
        monkeypatch.setattr(scoring, "load_config", load_config)
        second.extend(score_file(option, tmp_path / "out"))
        return load_config(source)

    second, load_config = [], scoring.load_config
    monkeypatch.setattr(scoring, "load_config", overtaken)
    assert score_file(option, tmp_path / "out")[0] == 0
    assert second[0] == 2 and "is being written by another run" in second[2]
    written = (tmp_path / "out").read_text().splitlines() if option == "--output" else (tmp_path / "out").iterdir()
    assert len(list(written)) == len(expected)


@pytest.mark.parametrize(("name", "message"), [("out", "File exists"), ("choices/2.safetensors", "from another run")])
def test_a_file_that_appears_during_the_run_is_kept(score_file, tmp_path, monkeypatch, name, message):
    def embed(*arguments, embed=passes.Passes.embed):
        (tmp_path / name).write_text("theirs")
        return embed(*arguments)

    monkeypatch.setattr(passes.Passes, "embed", embed)
    status, _, errors = score_file("--output", tmp_path / "out", "--capture", tmp_path / "choices")
    assert (status, (tmp_path / name).read_text()) == (2, "theirs") and message in errors


def test_bad_input_is_refused_before_any_weight_is_read(folder, tmp_path, msa, monkeypatch):
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    for prompts, options, message in (
        (["a", ""], {}, "prompt 1: it is empty"),
        ([1, 2, 3], {"max_len": 2}, "it has 3 tokens; the limit is 2"),
        ("a", {"dtype": "int8"}, "dtype"),
        ("a", {"capture": "no"}, "capture"),
        ("a", {"folder": folder}, "holds other files"),
        ("a", {"folder": folder / "config.json"}, "is a file"),
    ):
        with pytest.raises(ValueError, match=message):
            score_by_layers(bare, prompts, **options)
    assert score_by_layers(bare, []) == []
    (tmp_path / "in").write_text('{"prompt": "a"}\n{"token_ids": [-1]}')
    for arguments, message in (
        (["--input", tmp_path / "in"], "line 2: token 0 is -1"),
        (["-p", "a", "--mesh", "1x2"], "runs on one device"),
        (["-p", "a", "--capture", folder], "holds no safetensors files"),
        ([], "either --prompt TEXT or --input FILE"),
    ):
        status, _, errors = msa("score", bare, *arguments)
        assert status == 2 and message in errors
    monkeypatch.setattr(passes, "free_bytes", lambda device: 1000)
    with pytest.raises(ValueError, match="two layers take"):
        score_by_layers(folder, "a")
