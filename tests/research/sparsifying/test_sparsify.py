import json
import shutil
import signal
import subprocess
import sys
from pydoc_data.topics import topics

import jax
import numpy as np
import pytest
import tokenizers
import transformers

from msa_jax import LLM, SamplingParams, load_model, research
from msa_jax.cli import main
from msa_jax.research.sparsifying import conversion, corpus, graft, retrieval
from msa_jax.trees import num_bytes
from msa_jax.weights import load_tokenizer, placing
from msa_jax.weights.load import Checkpoint
from msa_jax.weights.parameters import parameters
from msa_jax.weights.writing import claimed_folder
from pallas_kernels.products.packed import Packed
from tests.helpers.checkpoints import write_llama, write_m3
from tests.helpers.quantized import quantize

SETTINGS = {"length": 96, "sequences": 8, "steps": 40, "queries": 48, "top_k": 3, "block_size": 8, "index_dim": 32}
OPTIONS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
TEXT = "Café, naïve. " + topics["types"][:3000]


def with_tokenizer(folder):
    """A token for each byte, and a BOS token before them."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate([*alphabet, "<s>"])}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    inner.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return with_tokenizer(write_llama(tmp_path_factory.mktemp("dense"), vocab_size=257))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def sparse(dense, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    research.sparsify(dense, folder, text, **SETTINGS)
    return folder


def assert_same_run(folder, expected):
    assert (folder / "sparsify.json").read_text() == (expected / "sparsify.json").read_text()
    jax.tree.map(np.testing.assert_array_equal, parameters(load_model(folder)), parameters(load_model(expected)))
    assert not (folder / "sparsify-work").exists()


def test_the_indexer_learns_and_the_backbone_stays(dense, sparse):
    before, after = load_model(dense), load_model(sparse)
    assert (after.config.sparse_layers, after.config.top_k, after.config.init_blocks) == ((True, True), 3, 1)
    for name, weight in parameters(before).items():
        np.testing.assert_array_equal(parameters(after)[name], weight)

    start = [graft.initial_indexer(layer.attention, after.config, 96, seed=0) for layer in before.layers]
    unseen = corpus.cut_sequences(topics["types"][5000:6000], load_tokenizer(sparse), 96, 4)
    divergence = jax.jit(lambda model: research.losses(model, unseen, np.full(4, 96), warmup=True).indexer)
    trained, untrained = divergence(after), divergence(graft.with_indexers(before, after.config, start))
    assert (trained < untrained * 0.75).all()
    assert all(kl["last"] < kl["first"] for kl in json.loads((sparse / "sparsify.json").read_text())["layers"])


@pytest.mark.slow
def test_the_result_generates_as_the_dense_model_does_while_all_blocks_fit(dense, sparse):
    dense_text, sparse_text = (
        LLM(folder, "float32", max_len=64, max_batch=1).generate("Some text", SamplingParams(max_tokens=8))[0]
        for folder in (dense, sparse)
    )
    assert sparse_text == dense_text
    assert sparse_text.text


def test_an_interrupted_run_resumes_to_the_same_weights(dense, text, sparse, tmp_path, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    def sabotage(line):
        if line.startswith("Layer 1"):
            monkeypatch.setattr(conversion, "fit_indexer", interrupt)

    with pytest.raises(KeyboardInterrupt):
        research.sparsify(dense, tmp_path, text, **SETTINGS, report=sabotage)
    monkeypatch.undo()
    (tmp_path / "sparsify-work" / "stream-2").write_bytes(b"cut short")

    monkeypatch.setattr(sys, "argv", ["msa", "sparsify", str(dense), str(tmp_path), str(text), *OPTIONS])
    with pytest.raises(SystemExit) as stop:
        main()
    out, err = capsys.readouterr()
    assert (stop.value.code or 0, out) == (0, f"Saved a sparse model to {tmp_path}\n")
    assert "Layer 2 of 2" in err
    assert "Layer 1" not in err
    assert_same_run(tmp_path, sparse)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(dense, text, sparse, tmp_path):
    killing = """
import os, signal, typer, msa_jax.cli
typer.echo = lambda line, err: line.startswith("Layer 1") and os.kill(os.getpid(), signal.SIGKILL)
msa_jax.cli.main()
"""
    arguments = ["sparsify", dense, tmp_path, text, *OPTIONS]
    assert subprocess.run([sys.executable, "-c", killing, *arguments]).returncode == -signal.SIGKILL
    subprocess.run([sys.executable, "-c", "from msa_jax.cli import main; main()", *arguments], check=True)
    assert_same_run(tmp_path, sparse)


def test_the_device_holds_two_layers_of_a_deeper_model(text, tmp_path, watch_memory):
    deep = with_tokenizer(write_llama(tmp_path / "deep", vocab_size=257, num_hidden_layers=5))
    layer = num_bytes(load_model(deep).layers[0])
    seen = watch_memory(conversion, "run_layer")
    research.sparsify(deep, tmp_path / "sparse", text, **SETTINGS)
    assert len(seen) == 5 * 8 and 1.9 * layer < max(seen) < 2.5 * layer


def test_a_run_that_is_stopped_before_its_save_only_saves(dense, text, sparse, tmp_path):
    def stop(line):
        if line.startswith("Layer 2"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        research.sparsify(dense, tmp_path, text, **SETTINGS, report=stop)
    research.sparsify(dense, tmp_path, text, **SETTINGS, report=stop)
    assert_same_run(tmp_path, sparse)


def test_a_model_that_is_replaced_during_the_run_is_not_saved(dense, text, tmp_path):
    def replace(line):
        if line.startswith("Layer 2"):
            write_llama(copy, vocab_size=257, seed=1)

    copy = shutil.copytree(dense, tmp_path / "dense")
    with pytest.raises(ValueError, match="changed while it was being read"):
        research.sparsify(copy, tmp_path / "sparse", text, **SETTINGS, report=replace)
    assert not (tmp_path / "sparse" / "msa_jax.json").exists()


def test_a_quantized_model_is_known_by_its_stored_weights_and_not_by_the_kernels_layout(tmp_path, monkeypatch):
    quantized, _ = quantize(write_m3(tmp_path / "m3", sparse=[0], moe=[0]), tmp_path, "mxfp8")
    assert isinstance(load_model(quantized, "bfloat16").layers[0].attention.qkv.weight.get_value(), Packed)
    digest = conversion._model_digest(Checkpoint(quantized, "bfloat16"))
    monkeypatch.setattr(placing, "can_pack", lambda shape: False)
    assert conversion._model_digest(Checkpoint(quantized, "bfloat16")) == digest


def test_a_folder_belongs_to_one_run(dense, text, sparse, tmp_path):
    folder = shutil.copytree(sparse, tmp_path / "sparse")
    (tmp_path / "more.txt").write_text("More.")
    other = with_tokenizer(write_llama(tmp_path / "other", vocab_size=257, seed=1))
    arguments = {"source": dense, "folder": folder, "texts": text, **SETTINGS}
    for changes, message in [
        ({"steps": 41}, "holds a run with steps=40, not 41"),
        ({"retrieval": 0.5}, "holds a run with retrieval=0.0, not 0.5"),
        ({"texts": [text, tmp_path / "more.txt"]}, "holds a run with another text"),
        ({"source": other}, "holds a run with another model"),
        ({"folder": tmp_path}, "holds other files"),
        ({"source": sparse}, "already has 2 sparse layers"),
    ]:
        with pytest.raises(ValueError, match=message):
            research.sparsify(**arguments | changes)
    with claimed_folder("folder", folder), pytest.raises(ValueError, match="being written by another run"):
        research.sparsify(**arguments)

    research.sparsify(**arguments, report=pytest.fail)
    (folder / "sparsify.json").write_text('{"format_version": 2}')
    with pytest.raises(ValueError, match="format_version=2; this release reads 1"):
        research.sparsify(**arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"length": 8}, "length is 8; it must be above block_size, 8"),
        ({"length": 8193}, "length is 8193; the model takes at most 8192"),
        ({"length": 4096}, r"the text has \d+ tokens, and length=4096 needs 4095"),
        ({"steps": 0}, "steps is 0; it must be an integer from 1"),
        ({"queries": 97}, "queries is 97; it must be at most length, 96"),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"retrieval": 1.5}, "retrieval is 1.5"),
        ({"top_k": 1}, "top_k=1"),
        ({"index_dim": 8}, "at most index_dim=8"),
        ({"texts": 5}, "texts is 5; it must be a list of paths"),
        ({"texts": []}, "texts is empty"),
        ({"texts": "absent.txt"}, "absent.txt does not exist"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(dense, text, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        research.sparsify(dense, tmp_path / "out", **{"texts": text, **SETTINGS} | changes)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_how_a_file_was_saved_leaves_no_trace(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text(TEXT + "\n\n", encoding=encoding, newline=newline)
    assert corpus.read_texts([tmp_path / "a.txt"] * 2) == f"{TEXT.strip()}\n\n{TEXT.strip()}"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Café".encode("cp1252"), "not UTF-8 at byte 3"),
        ("Text".encode("utf-16"), "not UTF-8 at byte 0"),
        ("Text".encode("utf-16-le"), "NUL bytes"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
    ],
)
def test_a_file_that_is_not_text_is_named(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=f"a.txt .*{message}"):
        corpus.read_texts([tmp_path / "a.txt"])


def test_sequences_open_with_bos_and_span_the_text(dense):
    tokenizer = load_tokenizer(dense)
    assert tokenizer.batch_decode(corpus.cut_sequences("abcdefghijkl", tokenizer, 3, 3)) == ["<s>ab", "<s>ef", "<s>ij"]


@pytest.mark.parametrize("seed", range(5))
def test_each_record_comes_twice_and_the_prose_keeps_its_order(dense, seed):
    prose = np.arange(1000, 1600, dtype=np.int32)  # Ids that no record can have, and that decode to nothing.
    tokenizer = load_tokenizer(dense)
    mixed = retrieval.with_records(prose, tokenizer, 0.5, np.random.default_rng(seed))
    kept, records = mixed[mixed >= 1000], tokenizer.decode(mixed[mixed < 1000]).splitlines()
    assert (len(mixed), mixed[0]) == (600, 1000) and 300 <= len(kept) < 400
    np.testing.assert_array_equal(kept, prose[: len(kept)])
    assert {records.count(record) for record in records} == {2}


def test_records_reach_the_training(dense, text, sparse, tmp_path):
    research.sparsify(dense, tmp_path, text, **SETTINGS, retrieval=0.9)
    with_records, without = (json.loads((folder / "sparsify.json").read_text()) for folder in (tmp_path, sparse))
    assert all(kl["last"] < kl["first"] for kl in with_records["layers"])
    assert with_records["layers"] != without["layers"]
