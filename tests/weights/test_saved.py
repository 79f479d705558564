import json
import os
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

from msa_jax.weights import load_config, load_model, load_tokenizer, resolve, save_model
from msa_jax.weights.conversion import convert
from msa_jax.weights.parameters import parameters
from tests.checkpoints import write_m3

# Saves a model, and dies at the first rename onto a name that starts with argv[2].
KILLED_SAVE = """
import os, signal, sys
from msa_jax.weights import load_model, save_model

def die(event, args):
    if event == "os.rename" and os.path.basename(args[1]).startswith(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die)
save_model(load_model("tiny-m3", num_layers=1), sys.argv[1])
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_m3(
        tmp_path_factory.mktemp("source"), sparse=(0, 1), moe=(0, 1), num_mtp_modules=7, eos_token_id=[3, 5]
    )


@pytest.fixture(scope="module")
def original(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    save_model(load_model(source), folder)
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def assert_same(first, second):
    assert first.config == second.config
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), parameters(first), parameters(second))


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16", "num_layers": 1}])
def test_a_save_loads_like_its_source(source, saved, options):
    assert_same(load_model(saved, **options), load_model(source, **options))
    assert (load_config(saved).num_mtp_modules, load_config(saved).eos_token_ids) == (7, (3, 5))


@pytest.mark.parametrize("moment", ["weights-", "msa_jax.json"])
def test_a_killed_save_leaves_the_earlier_one_and_the_next_save_cleans_up(source, saved, moment):
    (saved / "weights-of-mine").mkdir()
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    run = subprocess.run([sys.executable, "-c", KILLED_SAVE, saved, moment], env=environment, capture_output=True)
    assert run.returncode == -signal.SIGKILL, run.stderr
    assert_same(load_model(saved), load_model(source))

    save_model(load_model(source, num_layers=1), saved)
    assert_same(load_model(saved), load_model(source, num_layers=1))
    current = json.loads((saved / "msa_jax.json").read_text())["weights"]
    assert {path.name for path in saved.iterdir()} == {"msa_jax.json", "weights-of-mine", current}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format_version=2), "format_version=2; this release of msa-jax reads 1"),
        (lambda manifest: manifest.pop("config"), "is damaged"),
        (lambda manifest: manifest["config"].update(sparse_layers=[True, True]), "layers.0.attention.index_"),
        (lambda manifest: manifest["config"].update(vocab_size=300), "incomplete or damaged"),
    ],
)
def test_a_manifest_that_does_not_fit_is_named(saved, change, message):
    manifest = json.loads((saved / "msa_jax.json").read_text())
    change(manifest)
    (saved / "msa_jax.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=message):
        load_model(saved)


def test_lost_data_is_never_replaced_by_zeros(saved):
    largest = max((path for path in saved.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    with pytest.raises(ValueError, match="incomplete or damaged"):
        load_model(saved)


def test_a_save_does_not_hide_a_hugging_face_checkpoint(source):
    with pytest.raises(ValueError, match="holds a Hugging Face checkpoint"):
        save_model(load_model(source), source)
    assert not (source / "msa_jax.json").exists()


def test_convert_keeps_the_dtype_and_carries_the_tokenizer(source, tmp_path):
    assert convert("tiny-m3", tmp_path).dtype == "bfloat16"
    assert convert(tmp_path, tmp_path).dtype == "bfloat16"
    with pytest.raises(ValueError, match="holds another model's tokenizer"):
        convert(source, tmp_path)
    assert_same(load_model(tmp_path), load_model("tiny-m3"))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("é<|end|>") == [195, 169, 258]
    assert tokenizer.chat_template == (resolve("tiny-m3") / "chat_template.jinja").read_text()
