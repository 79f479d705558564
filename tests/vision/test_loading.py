"""The tower from every kind of checkpoint, against Transformers."""

import json
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers

from msa_jax import load_model, save_model
from msa_jax.config.vision import VisionConfig, read_vision_config
from msa_jax.vision import encoder
from msa_jax.vision.pixels import read_pixels
from msa_jax.weights import load_config, resolve
from msa_jax.weights.load import load_vision_config
from msa_jax.weights.parameters import abstract_model, parameters
from tests.helpers.checkpoints import load_torch, random_tokens, torch_logits
from tests.helpers.images import photo


@pytest.fixture(scope="module")
def model(checkpoint):
    return load_model(checkpoint, vision=True)


@torch.no_grad()
def their_vectors(folder, image):
    inputs = transformers.MiniMaxM3VLImageProcessor()(image, return_tensors="pt")
    return load_torch(folder).model.get_image_features(**inputs).pooler_output[0].numpy()


def our_vectors(model, image):
    return encoder.encode(model.vision, read_pixels(image, model.vision.settings, None))


def assert_same_model(loaded, model):
    assert loaded.vision.settings == model.vision.settings
    jax.tree.map(np.testing.assert_array_equal, parameters(loaded), parameters(model))


def changed(checkpoint, folder, file, **keys):
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    present = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
    (folder / file).write_text(json.dumps(present | keys))
    return folder


@pytest.mark.parametrize("size", [(56, 56), (140, 84), (224, 252), (28, 2044)])
def test_the_vectors_are_those_of_transformers(checkpoint, model, size):
    """The third fills the smallest bucket, and the last is one token too large for it."""
    np.testing.assert_allclose(our_vectors(model, photo(*size)), their_vectors(checkpoint, photo(*size)), atol=2e-5)


def test_bfloat16_is_close(checkpoint, model):
    narrow, image = load_model(checkpoint, "bfloat16", vision=True), photo(140, 84)
    ours, exact = our_vectors(narrow, image), our_vectors(model, image)
    assert ours.dtype == "bfloat16" and np.linalg.norm(ours - exact) < 0.02 * np.linalg.norm(exact)


def test_padding_is_not_read_and_comes_out_as_zeros(model):
    patches, places, count = encoder.tower_inputs(np.asarray(photo(140, 84)), model.vision.settings)
    clean = encoder.run_tower(model.vision, patches, places, count)
    patches[count:], places[count:] = 255, 3
    np.testing.assert_array_equal(encoder.run_tower(model.vision, patches, places, count), clean)
    assert clean[:count].all() and not clean[count:].any()


def test_the_released_config_gives_the_released_tower():
    config = json.loads((resolve("minimax-m3") / "config.json").read_text())
    settings = read_vision_config(config, {"size": [672, 672]})
    assert settings == VisionConfig()
    assert encoder.buckets(settings) == [72, 144, 288, 576]
    tower = abstract_model(load_config("minimax-m3").first_layers(1), "bfloat16", vision=settings).vision
    assert sum(x.size for x in parameters(tower).values()) == 631_185_920 + 234_381_312


def test_the_tower_is_loaded_only_when_asked_for(checkpoint, model, tmp_path):
    assert load_model(checkpoint).vision is None
    assert model.reconfigured(top_k=4).vision.settings == model.vision.settings
    with pytest.raises(ValueError, match="source='tiny-m3' holds no vision tower"):
        load_model("tiny-m3", vision=True)
    unknown = changed(checkpoint, tmp_path, "config.json", projector_hidden_act="relu")
    load_model(unknown)
    with pytest.raises(ValueError, match="projector_hidden_act='relu' is not implemented"):
        load_model(unknown, vision=True)


def test_the_names_that_transformers_has_in_memory_load_too(checkpoint, model, tmp_path):
    load_torch(checkpoint).save_pretrained(tmp_path, save_original_format=False)
    assert_same_model(load_model(tmp_path, vision=True), model)


def test_the_processors_settings_count(checkpoint, tmp_path):
    settings = {"max_pixels": 10**6, "size": {"shortest_edge": 784, "longest_edge": 5}, "image_std": [1, 2, 3]}
    expected = {"max_pixels": 10**6, "min_pixels": 784, "deviation": (1, 2, 3)}
    for folder in (
        changed(checkpoint, tmp_path / "own", "preprocessor_config.json", **settings),
        changed(checkpoint, tmp_path / "nested", "processor_config.json", image_processor=settings),
    ):
        assert expected.items() <= vars(load_vision_config(folder)).items()
    with pytest.raises(ValueError, match="resample=2 is not implemented"):
        load_vision_config(changed(checkpoint, tmp_path / "own", "preprocessor_config.json", resample=2))


def test_a_conversion_keeps_the_tower_unless_told_not_to(checkpoint, model, tmp_path, msa):
    assert "model and its vision tower" in msa("convert", checkpoint, tmp_path)[1]
    assert_same_model(load_model(tmp_path, vision=True), model)
    assert load_model(tmp_path).vision is None
    assert msa("convert", checkpoint, tmp_path, "--no-vision")[0] == 0
    with pytest.raises(ValueError, match="holds no vision tower"):
        load_model(tmp_path, vision=True)


def test_a_conversion_leaves_out_a_tower_that_cannot_load_unless_it_is_asked_for(checkpoint, tmp_path, msa):
    unknown = changed(checkpoint, tmp_path / "unknown", "config.json", projector_hidden_act="relu")
    assert msa("convert", unknown, tmp_path / "saved", "--vision")[0] == 2
    with pytest.warns(UserWarning, match="tower is left out: .*projector_hidden_act='relu'"):
        status, out, _ = msa("convert", unknown, tmp_path / "saved")
    assert status == 0 and "2-layer model in float32" in out


def test_an_export_keeps_the_tower_for_transformers_too(checkpoint, model, tmp_path):
    save_model(model, tmp_path, format="hf")
    assert_same_model(load_model(tmp_path, vision=True), model)
    image, tokens = photo(140, 84), random_tokens(20)
    np.testing.assert_array_equal(their_vectors(tmp_path, image), their_vectors(checkpoint, image))
    np.testing.assert_array_equal(torch_logits(tmp_path, tokens), torch_logits(checkpoint, tokens))
    exported, usual = (
        transformers.AutoImageProcessor.from_pretrained(tmp_path),
        transformers.MiniMaxM3VLImageProcessor(),
    )
    np.testing.assert_array_equal(exported(image)["pixel_values"], usual(image)["pixel_values"])
