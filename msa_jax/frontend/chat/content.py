"""A message's content: a string, or parts of text and images in OpenAI's, vLLM's or Transformers' spelling."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msa_jax.checks import invalid

_IMAGE_TYPES = ("image_url", "image", "image_pil")
_SOURCE_KEYS = (*_IMAGE_TYPES, "url", "path")


class ImagePart(NamedTuple):
    name: str
    """Where it stands, for errors."""
    source: Any
    """As the caller gave it. Nothing has been opened."""


type Content = str | list[str | ImagePart]
"""It is a list only if it holds an image."""


def checked_content(name: str, content: Any) -> Content:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise invalid(f"{name}'s content", content, "a string or a list of parts")
    return joined([_part(f"part {index} of {name}", part) for index, part in enumerate(content)])


def joined(contents: Sequence[Content | ImagePart]) -> Content:
    parts = [part for content in contents for part in (content if isinstance(content, list) else [content])]
    result: list[Any] = []
    for is_text, group in itertools.groupby(parts, lambda part: isinstance(part, str)):
        run: list[Any] = list(group)
        result += ["".join(run)] if is_text else run
    return result if images_in(result) else "".join(result)


def images_in(content: Content) -> list[ImagePart]:
    return [] if isinstance(content, str) else [part for part in content if isinstance(part, ImagePart)]


def num_characters(content: Content) -> int:
    return len(content) if isinstance(content, str) else sum(len(part) for part in content if isinstance(part, str))


def for_template(content: Content) -> str | list[dict[str, str]]:
    """A template writes one placeholder for an image, and never sees the image itself."""
    if isinstance(content, str):
        return content
    return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in content]


def _part(name: str, part: Any) -> str | ImagePart:
    if isinstance(part, str):
        return part
    fields = part if isinstance(part, Mapping) else {}
    kind = fields.get("type")
    if kind in ("text", "refusal") and isinstance(fields.get(kind), str):
        return fields[kind]
    if kind in ("video", "video_url"):
        raise ValueError(f"{name} is a video, and video is not supported; give some of its frames as images")
    sources = [fields[key] for key in _SOURCE_KEYS if fields.get(key) is not None]
    if kind not in _IMAGE_TYPES or len(sources) != 1:
        raise invalid(name, part, '{"type": "text", "text": ...} or {"type": "image_url", "image_url": {"url": ...}}')
    return ImagePart(f"the image in {name}", sources[0].get("url") if isinstance(sources[0], Mapping) else sources[0])
