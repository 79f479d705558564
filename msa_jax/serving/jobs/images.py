"""The image files that a job's lines name. They are part of its input, and must stay the same too."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from msa_jax.frontend.chat.content import checked_content, images_in
from msa_jax.serving.openai.objects import parse_object


class ImageFiles:
    def __init__(self, lines: Iterable[bytes], folder: Path) -> None:
        """Reads each file once. The paths in `lines` start from `folder`."""
        self._folder = folder
        self._digests: dict[str, bytes] = {}
        for line in lines:
            for source in _paths_in(line):
                if source not in self._digests:
                    self._digests[source] = self._read_digest(source)
        self.digest = hashlib.sha256(b"".join(self._digests.values())).hexdigest()

    def check_unchanged(self, line: bytes) -> None:
        """To be called after the line's images have been read."""
        for source in _paths_in(line):
            if self._read_digest(source) != self._digests[source]:
                raise ValueError(f"the image {source!r:.200} changed while the job ran; restore it to resume")

    def _read_digest(self, source: str) -> bytes:
        """A file that cannot be read fails its own line, and counts here as empty."""
        path = self._folder / os.path.expanduser(source)
        if os.path.isfile(path):
            with contextlib.suppress(OSError), path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
        return hashlib.sha256().digest()


def _paths_in(line: bytes) -> Iterator[str]:
    """In either format. A line that is malformed fails before any of its images is read."""
    with contextlib.suppress(ValueError):
        fields = parse_object("the line", line)
        body = fields.get("body", fields)
        messages = body.get("messages") if isinstance(body, dict) else None
        for message in messages if isinstance(messages, list) else []:
            if isinstance(message, dict) and isinstance(message.get("content"), list):
                for image in images_in(checked_content("a message", message["content"])):
                    if isinstance(image.source, str) and image.source[:5].lower() != "data:":
                        yield image.source
