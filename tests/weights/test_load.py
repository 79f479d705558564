import dataclasses
import json
import shutil
import types
from fnmatch import fnmatch

import huggingface_hub
import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from msa_jax.model import Transformer
from msa_jax.weights import load_config, load_model, load_tokenizer, resolve
from msa_jax.weights.hugging_face.tensors import list_tensors
from msa_jax.weights.parameters import abstract_model, parameters
from tests.helpers.checkpoints import write_llama, write_m3

INDEX_KEY = "language_model.model.layers.1.self_attn.index_k_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_m3(tmp_path_factory.mktemp("released"), shard_size="100KB")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def weight_map(folder):
    return json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]


def edit(folder, changes):
    """Changes tensors in the shard that holds INDEX_KEY. None removes one."""
    shard = folder / weight_map(folder)[INDEX_KEY]
    save_file({name: x for name, x in (load_file(shard) | changes).items() if x is not None}, shard)


def assert_same_weights(first, second):
    jax.tree.map(np.testing.assert_array_equal, parameters(first), parameters(second))


def test_experts_one_by_one_and_stacked_give_the_same_weights(original, tmp_path):
    stacked = write_m3(tmp_path, "text")
    assert "language_model.model.layers.1.block_sparse_moe.experts.7.w3.weight" in weight_map(original)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(stacked / "model.safetensors")
    assert load_config(original) == load_config(stacked)
    assert_same_weights(load_model(original), load_model(stacked))


def test_the_released_config_has_the_released_number_of_text_parameters():
    model = abstract_model(load_config("minimax-m3"), "bfloat16")
    assert sum(x.size for x in parameters(model).values()) == 426_174_572_928


def test_a_model_of_shapes_is_what_the_constructor_builds():
    kinds = {"sparse_layers": (False, True, True, False, True), "moe_layers": (False, True, False, True, True)}
    config = dataclasses.replace(load_config("minimax-m3"), **kinds)
    options = {"dtype": "bfloat16", "index_dtype": "float8_e4m3fn", "mtp_modules": 2}
    built = nnx.eval_shape(lambda: Transformer(config, **options, rngs=nnx.Rngs(0)))
    model = abstract_model(config, **options)
    assert nnx.graphdef(model) == nnx.graphdef(built)
    assert parameters(model) == parameters(built)


def test_norms_and_routers_stay_in_float32(original):
    exact = parameters(load_model(original))
    for name, x in parameters(load_model(original, dtype="bfloat16")).items():
        assert x.dtype == ("float32" if "norm" in name or "router" in name else "bfloat16"), name
        np.testing.assert_array_equal(x, exact[name].astype(x.dtype))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({INDEX_KEY: None}, "layers.1.self_attn.index_k_proj.weight is missing"),
        ({INDEX_KEY: np.zeros((31, 64), np.float32)}, r"index_k_proj.weight has shape \(31, 64\), not \(32, 64\)"),
        ({INDEX_KEY: np.zeros((32, 64), np.uint8)}, "index_k_proj.weight is U8"),
        ({INDEX_KEY: None, "model.layers.0.self_attn.q_proj.bias": np.zeros(3)}, "is missing; .*bias is unexpected"),
    ],
)
def test_a_wrong_tensor_is_named(folder, changes, message):
    edit(folder, changes)
    with pytest.raises(ValueError, match=message):
        load_model(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-10]), "is truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"), "is a Git LFS pointer"),
    ],
)
@pytest.mark.parametrize("file", ["shard", "model.safetensors.index.json"])
def test_a_bad_file_is_named(folder, damage, message, file):
    path = folder / (weight_map(folder)[INDEX_KEY] if file == "shard" else file)
    damage(path)
    with pytest.raises(ValueError, match=f"{path.name} {message}" if file == "shard" or path.exists() else path.name):
        load_model(folder)


@pytest.fixture
def on_hub(folder, tmp_path_factory, monkeypatch):
    """Serves `folder` as owner/model, and gives the folder that it is downloaded to."""
    downloads = tmp_path_factory.mktemp("downloads")

    def download(repo_id, revision, allow_patterns):
        assert repo_id == "owner/model"
        found = [path for path in folder.iterdir() if any(fnmatch(path.name, pattern) for pattern in allow_patterns)]
        assert found, "the client would log that no files matched"
        for path in found:
            shutil.copy2(path, downloads)
        return downloads

    def header(repo_id, filename, revision):
        return types.SimpleNamespace(tensors={tensor.name: tensor for tensor in list_tensors(folder / filename)})

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", header)
    return downloads


def test_a_hub_id_is_refused_by_its_headers_before_the_download(folder, on_hub):
    edit(folder, {INDEX_KEY: np.zeros((32, 64), np.uint8)})
    with pytest.raises(ValueError, match=r"index_k_proj.weight is U8"):
        load_model("owner/model")
    assert not list(on_hub.glob("*.safetensors"))


def test_one_file_on_the_hub_is_downloaded_only_once_its_header_is_sound(folder, original, on_hub):
    tensors = {}
    for shard in list(folder.glob("*.safetensors")):
        tensors |= load_file(shard)
        shard.unlink()
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(ValueError, match="holds no weights"):
        load_model("owner/model")
    save_file(tensors | {INDEX_KEY: np.zeros((32, 64), np.uint8)}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"index_k_proj.weight is U8"):
        load_model("owner/model")
    assert not list(on_hub.glob("*.safetensors"))
    save_file(tensors, folder / "model.safetensors")
    assert_same_weights(load_model("owner/model"), load_model(original))


def test_a_hub_id_fetches_only_the_shards_of_the_first_layers(original, on_hub):
    assert load_config("owner/model").num_layers == 3
    assert load_tokenizer("owner/model") is None
    assert not list(on_hub.glob("*.safetensors"))
    first, whole = parameters(load_model("owner/model", num_layers=1)), parameters(load_model(original))
    assert first.keys() == {name for name in whole if not name.startswith(("layers.1", "layers.2"))}
    for name, x in first.items():
        np.testing.assert_array_equal(x, whole[name])
    assert len(list(on_hub.glob("*.safetensors"))) < len(list(original.glob("*.safetensors")))


@pytest.mark.parametrize("revision", [None, "v1"])
def test_one_load_reads_one_commit_though_the_branch_moves(tmp_path, monkeypatch, revision):
    commits = {name: write_llama(tmp_path / name, seed=seed) for seed, name in enumerate(["a" * 40, "b" * 40])}
    asked = []

    def download(repo_id, revision, allow_patterns):
        asked.append(revision)
        return commits.get(revision) or commits["a" * 40 if len(asked) == 1 else "b" * 40]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert_same_weights(load_model("owner/model", revision=revision), load_model(commits["a" * 40]))
    assert (asked[0], set(asked[1:])) == (revision, {"a" * 40})
    with pytest.raises(ValueError, match="revision is 'v1', but only a Hub id has revisions"):
        load_model("tiny-m3", revision="v1")


def test_a_config_saved_on_windows_reads_the_same(folder, original):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_config(folder) == load_config(original)
    assert_same_weights(load_model(folder), load_model(original))


def test_bad_arguments_are_named(original, tmp_path):
    for source, message in [
        (tmp_path / "absent", "is not a folder, a Hub id"),
        ("tiny", "one of minimax-m3, tiny-m3"),
        (tmp_path, "holds no checkpoint"),
        (original / "config.json", "is a file"),
        ("minimax-m3", "holds no weights"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_model(source, num_layers=1)
    with pytest.raises(ValueError, match="dtype='float16' must be one of float32, bfloat16"):
        load_model(original, dtype="float16")
    with pytest.raises(ValueError, match="num_layers=4 exceeds the model's 3"):
        load_model(original, num_layers=4)


def test_tiny_m3_has_a_byte_tokenizer_and_the_kernels_geometry():
    config, tokenizer = load_model("tiny-m3").config, load_tokenizer("tiny-m3")
    assert (config.head_dim, config.index_dim, config.block_size) == (128, 128, 128)
    text = " naïve , 世界\r\n"
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    assert (len(tokenizer), (tokenizer.eos_token_id,)) == (config.vocab_size, config.eos_token_ids)


def test_tokenizer_files_saved_on_windows_work_or_are_named(tmp_path):
    folder = shutil.copytree(resolve("tiny-m3"), tmp_path / "copy")
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text(), encoding="utf-8-sig", newline="\r\n")
    chat = load_tokenizer(folder).apply_chat_template(
        [{"role": "user", "content": "Hi"}], tokenize=False, add_generation_prompt=True
    )
    assert chat == "<|turn|>user\nHi<|end|>\n<|turn|>assistant\n"

    settings = folder / "tokenizer_config.json"
    settings.write_text(settings.read_text(), encoding="utf-8-sig")
    assert load_tokenizer(folder).eos_token == "<|end|>"
    settings.write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer_config\.json is truncated"):
        load_tokenizer(folder)


def test_no_code_from_a_checkpoint_runs(tmp_path):
    folder = shutil.copytree(resolve("tiny-m3"), tmp_path / "copy")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    for name, auto_map in [
        ("config.json", {"AutoConfig": "custom.Config"}),
        ("tokenizer_config.json", {"AutoTokenizer": [None, "custom.Tokenizer"]}),
    ]:
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {"auto_map": auto_map}))
    assert load_tokenizer(folder).encode("a") == [97]
    assert load_model(folder).config == load_config("tiny-m3")
    assert not (tmp_path / "ran").exists()
