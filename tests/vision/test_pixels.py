"""Images as people have them, against Transformers' processor."""

import base64
import io
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import transformers
from transformers.image_utils import load_image

from msa_jax.config.vision import VisionConfig
from msa_jax.vision import pixels
from msa_jax.vision.encoder import tower_inputs
from msa_jax.vision.pixels import fitted_size, read_header, read_pixels
from tests.helpers.images import data_url, encoded, photo

M3 = VisionConfig()


def their_levels(image):
    """Transformers' patches `[N, 3, 14, 14]`, taken back to whole levels from 0 to 255."""
    processor = transformers.MiniMaxM3VLImageProcessor()
    values = np.asarray(processor(image)["pixel_values"]).reshape(-1, 3, 2, 14, 14)[:, :, 0]
    mean, deviation = np.array([processor.image_mean, processor.image_std])[..., None, None]
    levels = (values * deviation + mean) * 255
    np.testing.assert_allclose(levels, levels.round(), atol=1e-3)
    return levels.round()


def our_levels(source, folder=None):
    patches, _, count = tower_inputs(read_pixels(source, M3, folder), M3)
    assert count == read_header(source, M3, folder).num_tokens
    return patches[:count].reshape(-1, 3, 14, 14)


def test_sizes_are_those_of_transformers():
    from transformers.models.minimax_m3_vl.image_processing_minimax_m3_vl import smart_resize

    sides = np.exp(np.random.default_rng(0).uniform(0, 9, (3000, 2))).astype(int).tolist()
    for width, height in [*sides, (42, 70), (672, 672), (686, 672), (1, 200)]:
        if max(width, height) <= 200 * min(width, height):
            expected = smart_resize(height, width, min_pixels=3136, max_pixels=451584)
            assert fitted_size(width, height, M3) == expected[::-1]


@pytest.mark.parametrize("size", [(84, 56), (301, 199), (13, 20), (1300, 900)])
def test_resizing_is_within_a_level_of_transformers(size):
    image = photo(*size)
    difference = np.abs(our_levels(image) - their_levels(image))
    assert difference.max() <= 1 and difference.mean() < 0.01


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "transparent P", "RGBA", "CMYK"])
def test_every_mode_comes_out_as_in_transformers_from_memory_a_file_or_a_url(mode, tmp_path):
    image = photo(84, 56).convert(mode.split()[-1])
    if "A" in mode:
        image.putalpha(photo(84, 56, seed=1).convert("L"))
    if mode == "transparent P":
        image.info["transparency"] = image.getpixel((0, 0))
    (tmp_path / "a picture").write_bytes(content := encoded(image, "TIFF" if mode == "CMYK" else "PNG"))
    expected = their_levels(image)
    for source in image, "a picture", tmp_path / "a picture", data_url(content):
        np.testing.assert_array_equal(our_levels(source, tmp_path), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_rotated_photo_is_set_upright(orientation, tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    photo(84, 56).save(path := tmp_path / "photo.jpg", exif=exif)
    expected = their_levels(load_image(str(path)))
    np.testing.assert_array_equal(our_levels(path, tmp_path), expected)
    with PIL.Image.open(path) as opened:
        np.testing.assert_array_equal(our_levels(opened), expected)
        assert opened.size == (84, 56)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_an_image_read_in_bands_equals_one_converted_whole(orientation, format, monkeypatch):
    image, exif = photo(301, 199), PIL.Image.Exif()
    image.putalpha(photo(301, 199, seed=1).convert("L"))
    exif[0x0112] = orientation
    content = encoded(image, format, exif=exif)
    whole = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(content)))
    whole = PIL.Image.alpha_composite(PIL.Image.new("RGBA", whole.size, "white"), whole).convert("RGB")
    width, height = fitted_size(*whole.size, M3)
    monkeypatch.setattr(pixels, "_BAND_PIXELS", 5000)
    expected = whole.resize((width, whole.height)).resize((width, height))
    np.testing.assert_array_equal(read_pixels(data_url(content), M3, None), expected)


def test_other_ways_to_save_an_image_give_the_same_pixels():
    grey = photo(84, 56).convert("L")
    content, deep = encoded(grey), PIL.Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    sources = [
        data_url(encoded(deep)),
        data_url(encoded(grey, "GIF", save_all=True, append_images=[grey.rotate(180)])),
        data_url(encoded(grey, "WEBP", lossless=True)),
        "DATA:image/jpeg;BASE64," + base64.encodebytes(content).decode(),
        "data:;base64," + base64.urlsafe_b64encode(content).decode().rstrip("="),
    ]
    for source in sources:
        np.testing.assert_array_equal(our_levels(source), our_levels(grey))


def png_that_claims(width, height):
    content = encoded(photo(1, 1))
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return data_url(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (data_url(encoded(photo(84, 56))[:-500]), "cannot be read: image file is truncated"),
        (data_url(b"<html>"), "none of the formats JPEG"),
        (data_url(encoded(photo(84, 56), "EPS")), "none of the formats JPEG"),
        (png_that_claims(9000, 9000), "9000 × 9000 pixels; an image may have from 1 to 80,000,000"),
        (png_that_claims(10**6, 10**6), "too many pixels"),
        (photo(402, 2), "aspect ratio may be up to 200"),
        (PIL.Image.new("RGB", (0, 0)), "0 × 0 pixels"),
        (PIL.Image.new("F", (9, 9)), "32 bits"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/svg+xml,<svg/>", "must be in base64"),
        ("data:video/mp4;base64,AAAA", "video is not supported"),
        ("https://images.invalid/cat.png", "no address is fetched"),
        ("missing.png", "missing.png' is not a file"),
        (".", "is not a file"),
        (np.zeros((9, 9, 3)), "must be a PIL image, a path or a data URL"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_the_cause(source, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_pixels(source, M3, tmp_path)


def test_without_a_folder_no_file_is_read(tmp_path):
    photo(56, 56).save(tmp_path / "photo.png")
    with pytest.raises(ValueError, match="must be a data URL"):
        read_pixels(str(tmp_path / "photo.png"), M3, None)
