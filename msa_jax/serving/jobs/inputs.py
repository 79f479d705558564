"""A job's input as a whole: what kind of file it is, and that it stays the same while the job runs."""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from msa_jax.serving.jobs.files import read_lines
from msa_jax.serving.openai.objects import parse_object

PROMPTS = {"prompt": "a string", "messages": "a list of messages", "token_ids": "a list of integers"}
_BATCH_BYTES = 2**16
_OTHER_FORMATS = {
    b"PAR1": "Parquet inside gzip",
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "Arrow",
    b"\x1f\x8b": "gzip inside gzip",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"\xfd7zXZ": "xz",
    b"BZh": "bzip2",
    b"PK\x03\x04": "ZIP or Excel",
    b"\xd0\xcf\x11\xe0": "Excel",
    b"\x93NUMPY": "NumPy",
    b"\x80": "pickle",
    b"SQLite format": "SQLite",
    b"%PDF": "PDF",
    b"version https://git-lfs": "Git LFS pointer",
}
"""By how their files begin."""


def survey(path: Path) -> tuple[int, str]:
    """The number of lines to run, and a digest of them that does not depend on line endings or a byte-order mark."""
    if not path.is_file():
        raise ValueError(f"--input {path} is not a file" + (": a job reads it twice" if path.exists() else ""))
    count, digest, any_object = 0, hashlib.sha256(), False
    for number, line in read_lines(path):
        if count == 0:
            _check_first_line(path, line)
        count += 1
        any_object = any_object or line.startswith(b"{")
        digest.update(b"%d %s\n" % (number, line))
    if count == 0:
        raise ValueError(f"--input {path} is empty")
    if not any_object:
        raise ValueError(f"--input {path} is not JSON Lines (it may be CSV or plain text): no line holds a JSON object")
    return count, digest.hexdigest()


def _check_first_line(path: Path, line: bytes) -> None:
    for opening, name in _OTHER_FORMATS.items():
        if line.startswith(opening):
            raise ValueError(f"--input {path} is not JSON Lines; its format is {name}")
    if b"\0" in line[:8]:
        raise ValueError(f"--input {path} is not UTF-8 text (it may be UTF-16); save it as UTF-8")
    if b"\0" in line and not line.startswith(b"{"):
        raise ValueError(f"--input {path} is not JSON Lines; it is a binary file")
    if re.match(rb"{$|\[\s*($|{)", line):
        raise ValueError(f"--input {path} is not JSON Lines: each line must hold one whole JSON object")


def surveyed_lines(path: Path, digest: str) -> Iterator[tuple[int, bytes]]:
    """The lines that `survey` gave this digest for. If the file has changed, it raises before giving any other line.

    A first pass checks the digest, and notes its value after each batch. A second holds each batch to that value.
    """
    checkpoints = [so_far for _, so_far in _batches(path)]
    changed = ValueError(f"--input {path} changed while the job ran; restore it to resume, or choose another --output")
    if checkpoints[-1].hex() != digest:
        raise changed
    for (lines, so_far), expected in zip(_batches(path), checkpoints, strict=False):
        if so_far != expected:
            raise changed
        yield from lines


def _batches(path: Path) -> Iterator[tuple[list[tuple[int, bytes]], bytes]]:
    """Runs of lines, each with the digest of the file up to its end. The last is short, and may be empty."""
    lines, size, digest = [], 0, hashlib.sha256()
    for number, line in read_lines(path):
        lines.append((number, line))
        size += len(line)
        digest.update(b"%d %s\n" % (number, line))
        if size >= _BATCH_BYTES:
            yield lines, digest.digest()
            lines, size = [], 0
    yield lines, digest.digest()


def is_openai(path: Path) -> bool:
    """The first line that holds an object decides, so that even a broken line gets a record in the right format."""
    for _, line in read_lines(path):
        with contextlib.suppress(ValueError):
            keys = parse_object("the line", line).keys()
            return bool(keys & {"custom_id", "body"}) and not keys & PROMPTS.keys()
    return False
