"""`msa parity --image`."""

import json

import numpy as np
import pytest

from msa_jax import load_model
from msa_jax.parity import compare, comparison
from tests.helpers.images import photo

IMAGE = photo(150, 90)


def test_the_command_checks_the_tower_and_a_prompt_that_opens_with_the_image(checkpoint, tmp_path, msa):
    IMAGE.save(tmp_path / "photo.png")
    options = ["--tokens", 20, "--num-layers", 1, "--json", tmp_path / "report"]
    status, output, errors = msa("parity", checkpoint, "--image", tmp_path / "photo.png", *options)
    assert status == 0, output + errors
    report = json.loads((tmp_path / "report").read_text())
    parts = [check["part"] for check in report["checks"]]
    assert parts[:6] == ["patch embedding", "tower layer 0", "tower layer 1", "merger", "whole tower", "embedding"]
    assert report["num_tokens"] == 5 * 3 + 20 and report["max_logit_difference"] < 1e-4


def test_a_fault_in_the_tower_shows_in_its_own_layer_alone(checkpoint):
    model = load_model(checkpoint, num_layers=1, vision=True)
    bias = model.vision.layers.attention.q_proj.bias
    bias.set_value(bias[...].at[1].set(0))
    report = compare(model, 20, image=IMAGE, reference=checkpoint)
    assert [check.part for check in report.checks if check.faults] == ["tower layer 1", "whole tower"]
    assert report.max_logit_difference > 1e-2


def test_a_fault_between_the_towers_parts_fails(checkpoint, monkeypatch):
    monkeypatch.setattr(comparison, "encode", lambda *arguments, encode=comparison.encode: encode(*arguments) * np.nan)
    assert compare(checkpoint, 20, num_layers=1, image=IMAGE).first_fault.part == "whole tower"


def test_what_cannot_take_an_image_is_refused(checkpoint, tmp_path):
    for source, options, message in (
        ("tiny-m3", {}, "holds no vision tower"),
        (load_model(checkpoint), {}, "give load_model vision=True"),
        (checkpoint, {"reference": "tiny-m3"}, "reference='tiny-m3' holds no vision tower"),
        (checkpoint, {"record": tmp_path / "dump"}, "does not go with a dump"),
        (checkpoint, {"image": "missing.png"}, "image: 'missing.png' is not a file"),
    ):
        with pytest.raises(ValueError, match=message):
            compare(source, **{"image": IMAGE} | options)
