import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from msa_jax.weights import load, load_config, load_model, load_tokenizer, resolve, save_model
from msa_jax.weights.orbax.reader import OrbaxFiles
from msa_jax.weights.parameters import parameters
from msa_jax.weights.save import convert
from tests.helpers.checkpoints import write_m3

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

# Converts into each folder, with no file allowed above 200 KB. A write that was left behind complains when it is freed.
LIMITED_CONVERSIONS = """
import gc, resource, sys
from msa_jax.cli import main

resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
for folder in sys.argv[1:]:
    sys.argv = ["msa", "convert", "tiny-m3", folder]
    try:
        main()
    except SystemExit as stop:
        print(stop.code)
    gc.collect()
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


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_simultaneous_saves_take_turns(source, saved):
    models = [load_model(source, num_layers=1), load_model(source, "bfloat16")]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save_model, models * 2, [saved] * 4))
    result = load_model(saved, load.reader_for(saved).dtype())
    assert_same(result, models[result.config.num_layers - 1])
    assert len(list(saved.iterdir())) == 2


def test_a_load_that_a_save_overtakes_gives_the_new_model(source, saved, monkeypatch):
    new, restore = load_model(source, num_layers=1), OrbaxFiles.read

    def overtaken(*arguments):
        monkeypatch.undo()
        save_model(new, saved)
        return restore(*arguments)

    monkeypatch.setattr(OrbaxFiles, "read", overtaken)
    assert_same(load_model(saved), new)


def test_a_save_that_the_disk_refuses_is_one_line_and_changes_nothing(saved, tmp_path):
    before = contents(tmp_path)
    command = [sys.executable, "-c", LIMITED_CONVERSIONS, saved, tmp_path / "new" / "folder"]
    run = subprocess.run(command, env={**os.environ, "JAX_PLATFORMS": "cpu"}, capture_output=True, text=True)
    assert run.stdout.split() == ["2", "2"]
    assert run.stderr.splitlines() == [f"msa: cannot write to {folder}: File too large" for folder in command[3:]]
    assert contents(tmp_path) == before


def test_a_save_in_many_batches_is_whole(source, tmp_path, monkeypatch):
    monkeypatch.setattr("msa_jax.weights.orbax.handler.BATCH_BYTES", 50_000)
    save_model(load_model(source), tmp_path)
    assert_same(load_model(tmp_path), load_model(source))


def test_a_save_that_fails_at_its_last_write_takes_its_tokenizer_back(saved, monkeypatch):
    def replace(path, target):
        if target.name == "msa_jax.json":
            raise OSError(28, "No space left on device")
        os.replace(path, target)

    monkeypatch.setattr(type(saved), "replace", replace)
    with pytest.raises(OSError, match=r"msa_jax\.json"):
        convert("tiny-m3", saved, num_layers=1)
    assert load_model(saved).config.num_layers == 2
    assert len(list(saved.iterdir())) == 2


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


def test_convert_carries_the_generation_config_and_drops_another_models(source, saved):
    (saved / "generation_config.json").write_text("{}")
    convert(source, saved, num_layers=1)
    assert (saved / "generation_config.json").read_bytes() == (source / "generation_config.json").read_bytes()
    convert("tiny-m3", saved, num_layers=1)
    assert not (saved / "generation_config.json").exists()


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
