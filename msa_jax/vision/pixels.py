"""From an image as a user has it to the pixels that the tower reads. Nothing here touches the network."""

import base64
import contextlib
import io
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from msa_jax.checks import invalid
from msa_jax.config.vision import VisionConfig

MAX_PIXELS = 80_000_000
"""Before resizing. A small file can declare far more than memory holds."""
MAX_ASPECT_RATIO = 200
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
"""Pillow knows many more, and runs other programs for some."""
_DECODER_BYTES = {"JPEG": 4, "MPO": 4, "PNG": 4, "GIF": 4, "BMP": 4, "TIFF": 8, "AVIF": 16, "WEBP": 16}
"""The peak for each pixel, as measured with Pillow 13. An MPO is a JPEG with further frames, as cameras write."""
_PROGRESSIVE_BYTES = 6
"""More for a progressive JPEG, whose decoder keeps all its coefficients."""
_BAND_PIXELS = 2**20
_UPRIGHT = {
    # By EXIF orientation: the edge of the stored image that belongs at the top, and the turn that puts it there.
    2: ("top", Image.Transpose.FLIP_LEFT_RIGHT),
    3: ("bottom", Image.Transpose.ROTATE_180),
    4: ("bottom", Image.Transpose.FLIP_TOP_BOTTOM),
    5: ("left", Image.Transpose.TRANSPOSE),
    6: ("left", Image.Transpose.ROTATE_270),
    7: ("right", Image.Transpose.TRANSVERSE),
    8: ("right", Image.Transpose.ROTATE_90),
}


class Header(NamedTuple):
    """What an image will cost, as far as that shows without decoding it."""

    num_tokens: int
    num_pixels: int
    """Before resizing."""
    decoding_bytes: int
    """The memory that `read_pixels` needs for a while."""
    resized_bytes: int
    """The size of what it returns."""


def read_header(source: Any, config: VisionConfig, folder: Path | None) -> Header:
    with _opened(source, folder) as image:
        stored, resized = math.prod(image.size), math.prod(fitted_size(*image.size, config))
        each = _DECODER_BYTES.get(image.format or "", 0) + _PROGRESSIVE_BYTES * ("progressive" in image.info)
    return Header(resized // config.token_side**2, stored, each * stored, 3 * resized)


def read_pixels(source: Any, config: VisionConfig, folder: Path | None) -> np.ndarray:
    """The image upright, in RGB and resized: uint8 `[height, width, 3]`.

    `source` is a PIL image, a data URL, or a path from `folder`. Without a `folder`, no file may be read.
    """
    with _opened(source, folder) as image, _decoding():
        image.load()
        edge, turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1), ("top", None))
        width, height = fitted_size(*(image.size[::-1] if edge in ("left", "right") else image.size), config)
        # Each pass clips, so their order shows. Transformers takes the width first, and Pillow whichever is quicker.
        # That pass keeps rows apart, so it can go band by band, and no second copy of a large image is ever made.
        bands = (_on_white(band if turn is None else band.transpose(turn)) for band in _bands(image, edge))
        narrow = [np.asarray(band.resize((width, band.height), Image.Resampling.BICUBIC)) for band in bands]
    return np.asarray(Image.fromarray(np.concatenate(narrow)).resize((width, height), Image.Resampling.BICUBIC))


def _bands(image: Image.Image, edge: str) -> Iterator[Image.Image]:
    """Strips that run along `edge`, beginning there."""
    upright = edge in ("top", "bottom")
    length, depth = image.size if upright else image.size[::-1]
    starts = range(0, depth, max(_BAND_PIXELS // length, 1))
    for start in starts if edge in ("top", "left") else reversed(starts):
        end = min(start + starts.step, depth)
        yield image.crop((0, start, length, end) if upright else (start, 0, end, length))


def fitted_size(width: int, height: int, config: VisionConfig) -> tuple[int, int]:
    """The nearest size in whole tokens, scaled if its area is outside the config's bounds."""
    side = config.token_side
    columns, rows = round(width / side), round(height / side)
    if columns * rows * side**2 > config.max_pixels:
        shrink = math.sqrt(width * height / config.max_pixels)
        columns, rows = (max(math.floor(length / shrink / side), 1) for length in (width, height))
    elif columns * rows * side**2 < config.min_pixels:
        stretch = math.sqrt(config.min_pixels / (width * height))
        columns, rows = (math.ceil(length * stretch / side) for length in (width, height))
    return columns * side, rows * side


@contextlib.contextmanager
def _opened(source: Any, folder: Path | None) -> Iterator[Image.Image]:
    """The image, of a size that is safe to decode."""
    with contextlib.ExitStack() as stack:
        image = source
        if not isinstance(source, Image.Image):
            file = _file(source, folder)
            with _decoding():
                image = stack.enter_context(Image.open(file, formats=FORMATS))
        width, height = image.size
        if not 0 < width * height <= MAX_PIXELS:
            raise ValueError(f"it has {width} × {height} pixels; an image may have from 1 to {MAX_PIXELS:,}")
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise ValueError(f"it has {width} × {height} pixels; the aspect ratio may be up to {MAX_ASPECT_RATIO}")
        if image.mode in ("I", "F"):
            raise ValueError("its pixels have 32 bits, and so no agreed white; convert it to 8 or 16 bits")
        yield image


def _file(source: Any, folder: Path | None) -> Path | io.BytesIO:
    if isinstance(source, str) and source[:5].lower() == "data:":
        return io.BytesIO(_from_data_url(source))
    if folder is None:
        raise invalid("it", source, "a data URL (data:image/png;base64,...), as no file is read and no address fetched")
    if not isinstance(source, str | os.PathLike) or "://" in str(source):
        raise invalid("it", source, "a PIL image, a path or a data URL; no address is fetched")
    path = folder / os.path.expanduser(source)
    if not os.path.isfile(path):
        raise ValueError(f"{str(path)!r:.200} is not a file")
    return path


def _from_data_url(url: str) -> bytes:
    header, _, content = url.partition(",")
    header = header.lower()
    if header.startswith("data:video/"):
        raise ValueError("it is a video, and video is not supported; give some of its frames as images")
    if not header.endswith(";base64"):
        raise ValueError("its data URL must be in base64, as in data:image/png;base64,...")
    try:
        # Tools break base64 into lines, leave its padding out, or use the alphabet that is safe in URLs.
        digits = "".join(content.split()).rstrip("=").replace("-", "+").replace("_", "/")
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise ValueError(f"its data URL is not valid base64: {error}") from None


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise ValueError(f"it has too many pixels; an image may have from 1 to {MAX_PIXELS:,}") from None
    except UnidentifiedImageError:
        raise ValueError(f"it is damaged, or in none of the formats {', '.join(FORMATS)}") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise ValueError(f"it cannot be read: {error!s:.200}") from error


def _on_white(image: Image.Image) -> Image.Image:
    """In RGB, with white showing through where it is transparent."""
    if image.mode.startswith("I;16"):  # Pillow would clip these, which leaves nearly all of the image white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
