import dataclasses
import errno

import jax
import numpy as np
import optax
import pytest
import torch
import transformers
from flax import nnx

from msa_jax import load_model, save_model
from msa_jax.weights import load_tokenizer
from msa_jax.weights.hugging_face import export
from msa_jax.weights.parameters import abstract_model, parameters
from tests.helpers.checkpoints import random_tokens, torch_logits, write_m3
from tests.helpers.engines import CONFIG, small_model
from tests.helpers.quantized import quantize

LLAMA = {"moe_layers": (False, False), "activation": "silu", "norm_offset": 0.0, "qk_norm": False, "rotary_dim": 16}


def test_a_fine_tuned_tiny_m3_gives_the_same_logits_in_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 2**20)
    model = load_model("tiny-m3").reconfigured(block_size=16, top_k=3)
    tokens, lengths = np.array([random_tokens(90)]), np.array([90])

    @jax.jit
    def step(model):
        def loss(model):
            logits = model(tokens, lengths)
            return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean(), logits

        gradients, logits = jax.grad(loss, has_aux=True)(model)
        return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, model, gradients), logits

    tuned, before = step(model)
    _, after = step(tuned)
    assert np.abs(after - before).max() > 0.1
    save_model(tuned, tmp_path, format="hf", tokenizer=load_tokenizer("tiny-m3"))

    assert len(list(tmp_path.glob("*.safetensors"))) > 5
    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not loading["missing_keys"]
    with torch.no_grad():
        np.testing.assert_allclose(theirs(torch.tensor(tokens), use_cache=False).logits, after, rtol=0, atol=1e-4)
    chat = [{"role": "user", "content": "Héllo"}]
    tokenizers = transformers.AutoTokenizer.from_pretrained(tmp_path), load_tokenizer("tiny-m3")
    assert tokenizers[0].apply_chat_template(chat) == tokenizers[1].apply_chat_template(chat)
    loaded = load_model(tmp_path)
    assert loaded.config == tuned.config and len(loaded.mtp) == 1
    jax.tree.map(np.testing.assert_array_equal, parameters(loaded), parameters(tuned))


def test_the_command_widens_quantized_weights(tmp_path, msa):
    source = write_m3(tmp_path / "source", sparse=(1,), moe=(1,), block_size=8, top_k=3, shared_intermediate_size=64)
    quantized, plain = quantize(source, tmp_path, "nvfp4")
    assert msa("convert", quantized, tmp_path / "out", "--to", "hf")[0] == 0
    tokens = random_tokens(60)
    np.testing.assert_allclose(torch_logits(tmp_path / "out", tokens), torch_logits(plain, tokens), rtol=0, atol=1e-4)

    status, _, errors = msa("convert", quantized, tmp_path / "out", "--to", "hf")
    assert status == 2 and "does not replace" in errors


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"init_blocks": 1}, "init_blocks=1: its MiniMaxM3VLForCausalLM has 0"),
        ({"attend_densely": True}, "attend_densely=True"),
        ({"qk_norm": False}, "qk_norm=False"),
        (LLAMA, r"sparse_layers=\(False, True\): its LlamaForCausalLM"),
        (LLAMA | {"sparse_layers": (False, False), "rotary_dim": 8}, "rotary_dim=8"),
    ],
)
def test_what_transformers_cannot_express_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(ValueError, match=f"cannot express this model's {named}"):
        save_model(abstract_model(dataclasses.replace(CONFIG, **changes), "float32"), tmp_path / "out", format="hf")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("format", ["orbax", "hf"])
def test_either_format_takes_a_tokenizer_and_refuses_a_selector(tmp_path, format):
    with pytest.raises(ValueError, match="has a selector"):
        save_model(small_model().reconfigured(selector=lambda seen: seen.k[:, 0, 0]), tmp_path, format)
    with pytest.raises(ValueError, match="tokenizer is 'minimax-m3'"):
        save_model(small_model(), tmp_path, format, tokenizer="minimax-m3")
    save_model(small_model(), tmp_path, format, tokenizer="tiny-m3")
    assert load_tokenizer(tmp_path).encode("Hi") == [72, 105]
    assert nnx.graphdef(load_model(tmp_path)) == nnx.graphdef(small_model())
    with pytest.raises(ValueError, match="does not replace"):
        save_model(small_model(), tmp_path, "hf")


def test_a_failed_export_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    write = export.write_atomically

    def until_the_disk_is_full(path, content):
        if path.name == "config.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    monkeypatch.setattr(export, "write_atomically", until_the_disk_is_full)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(OSError, match="No space"):
        save_model(small_model(), tmp_path, "hf", tokenizer="tiny-m3")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
