"""A job's output, which is also all the state that resuming needs.

Each record is one line that names its input line and carries the job's stamp. A line counts once its newline is
written, so whatever follows the last newline is a write that was cut short, and is done again.
"""

import fcntl
import json
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

FORMAT = "v1"
_OPENING = b'{"id": '


class Stamp(NamedTuple):
    """Digests of what a result depends on."""

    input: str
    model: str
    settings: str

    def __str__(self) -> str:
        return "-".join([FORMAT, *(digest[:10] for digest in self)])


class Results:
    def __init__(self, path: Path, input_digest: str) -> None:
        """Lock the file, and refuse at once one that is not this input's. Nothing in it changes before `begin`."""
        if path.exists() and not path.is_file():
            raise ValueError(f"--output {path} is not a regular file")
        self.path = path
        self.num_done = 0
        self.num_failed = 0
        self._done = bytearray()
        """A bit for each input line."""
        self._stamp = ""
        self._length = 0
        self._synced = time.monotonic()
        self._file = path.open("ab", buffering=0)
        try:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"--output {path} is being written by another job") from None
            self._read()
            self._check(Stamp(input_digest, "", ""), "input")
        except BaseException:
            self._file.close()
            raise

    def begin(self, stamp: Stamp) -> None:
        self._check(stamp, "model")
        self._check(stamp, "settings")
        self._stamp = str(stamp)
        self._file.truncate(self._length)

    def __contains__(self, line: int) -> bool:
        return line // 8 < len(self._done) and bool(self._done[line // 8] >> line % 8 & 1)

    def write(self, record: dict[str, Any]) -> None:
        text = json.dumps(record | {"job": self._stamp}, ensure_ascii=False)
        # Python's splitlines, among others, takes these for line ends. A lone surrogate is escaped as JSON would.
        for separator in "\x85\u2028\u2029":
            text = text.replace(separator, f"\\u{ord(separator):04x}")
        data = (text + "\n").encode(errors="backslashreplace")
        try:
            while data:
                data = data[self._file.write(data) :]
            if time.monotonic() - self._synced > 5:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            raise OSError(f"cannot write {self.path}: {error.strerror}; the same command resumes the job") from error
        self._count(record)

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _count(self, record: dict[str, Any]) -> None:
        byte, bit = divmod(record["line"], 8)
        self._done.extend(bytes(max(byte + 1 - len(self._done), 0)))
        self._done[byte] |= 1 << bit
        self.num_done += 1
        self.num_failed += "error" in record

    def _read(self) -> None:
        with self.path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                # After a power cut, a file may end in zeros.
                torn = not line.endswith(b"\n") and _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)])
                record = _parse(line)
                if torn and (record is None or "job" in record):
                    return
                if line.strip():
                    if record is None or not self._is_next(record):
                        raise ValueError(f"line {number} of --output {self.path} is not a result of this job")
                    self._stamp = record["job"]
                    self._count(record)
                self._length += len(line)

    def _is_next(self, record: dict[str, Any]) -> bool:
        line, stamp = record.get("line"), record.get("job")
        if type(line) is not int or not 0 < line < 2**32 or line in self:
            return False
        return isinstance(stamp, str) and stamp == (self._stamp or stamp)

    def _check(self, stamp: Stamp, part: str) -> None:
        if not self._stamp:
            return
        found = self._stamp.split("-")
        if found[0] != FORMAT or len(found) != 1 + len(stamp):
            raise ValueError(f"--output {self.path} is in format {found[0]:.20}; this release resumes {FORMAT}")
        if not getattr(stamp, part).startswith(getattr(Stamp(*found[1:]), part)):
            other = {"input": "another input", "model": "another model or dtype", "settings": "other options"}[part]
            raise ValueError(f"--output {self.path} holds results from {other}; choose another file, or delete it")


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None
