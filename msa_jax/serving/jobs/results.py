"""A job's output, which is also all the state that resuming needs.

Each record is one line that names its input line and carries the job's stamp. A line counts once its newline is
written, so whatever follows the last newline is a write that was cut short, and is done again.
"""

import json
import math
import os
import time
from pathlib import Path
from typing import Any

import filelock

from msa_jax.serving.jobs.stamps import check_stamp, new_stamp

_OPENING = b'{"id": '


def to_json(record: dict[str, Any], *, ensure_ascii: bool = False) -> str:
    """One line of strict JSON, which has no NaN and no infinity: they become null."""
    try:
        text = json.dumps(record, ensure_ascii=ensure_ascii, allow_nan=False)
    except ValueError:
        text = json.dumps(_finite(record), ensure_ascii=ensure_ascii, allow_nan=False)
    # Python's splitlines, among others, takes these for line ends. A lone surrogate is escaped as JSON would.
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace").decode()


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Tally:
    """Which lines are done. It is all that a process keeps if another one writes the results."""

    def __init__(self) -> None:
        self.num_done = 0
        self.num_failed = 0
        self.bits = bytearray()
        """One for each input line."""
        self.stamp = ""
        """That of the records. A new job has none until `begin`."""

    def begin(self, digests: dict[str, str], salt: str) -> None:
        """Called before the first `write`. A job that is resumed keeps its stamp, even one in an older format."""
        self.stamp = self.stamp or new_stamp(digests, salt)

    def __contains__(self, line: int) -> bool:
        return line // 8 < len(self.bits) and bool(self.bits[line // 8] >> line % 8 & 1)

    def write(self, record: dict[str, Any]) -> None:
        byte, bit = divmod(record["line"], 8)
        self.bits.extend(bytes(max(byte + 1 - len(self.bits), 0)))
        self.bits[byte] |= 1 << bit
        self.num_done += 1
        self.num_failed += record.get("error") is not None


class Results(Tally):
    def __init__(self, path: Path, input_digest: str) -> None:
        """Lock the file, and refuse at once one that is not this input's. Nothing in it changes before `begin`."""
        if path.exists() and not path.is_file():
            raise ValueError(f"--output {path} is not a regular file")
        super().__init__()
        self.path = path
        self._length = 0
        """Of the whole records that the file held."""
        self._is_new = not path.exists()
        self._synced = time.monotonic()
        self._file = path.open("ab", buffering=0)
        try:
            if not filelock.lock_descriptor(self._file.fileno(), blocking=False):
                raise ValueError(f"--output {path} is being written by another job")
            self._size = os.fstat(self._file.fileno()).st_size
            self._read()
            self._check({"input": input_digest})
        except BaseException:
            self._file.close()
            raise

    def begin(self, digests: dict[str, str], salt: str) -> None:
        self._check(digests)
        self._check_untouched()
        super().begin(digests, salt)
        self._file.truncate(self._length)
        self._size = self._length

    def write(self, record: dict[str, Any]) -> None:
        data = (to_json(record | {"job": self.stamp}) + "\n").encode()
        self._check_untouched()
        try:
            while data:
                written = self._file.write(data)
                self._size += written
                data = data[written:]
            if time.monotonic() - self._synced > 5:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            raise OSError(f"cannot write {self.path}: {error.strerror}; the same command resumes the job") from error
        super().write(record)

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())
            if self._is_new and self._size == 0 and self._is_untouched():
                self.path.unlink()

    def _is_untouched(self) -> bool:
        """The lock keeps out other jobs, but not `rm`, an editor or a shell's `>`."""
        own = os.fstat(self._file.fileno())
        return own.st_size == self._size and self.path.exists() and os.path.samestat(own, self.path.stat())

    def _check_untouched(self) -> None:
        if not self._is_untouched():
            raise ValueError(f"--output {self.path} was changed or removed while the job ran; run the command again")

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
                    self.stamp = record["job"]
                    super().write(record)
                self._length += len(line)

    def _is_next(self, record: dict[str, Any]) -> bool:
        line, stamp = record.get("line"), record.get("job")
        if type(line) is not int or not 0 < line < 2**32 or line in self:
            return False
        return isinstance(stamp, str) and stamp == (self.stamp or stamp)

    def _check(self, digests: dict[str, str]) -> None:
        if self.stamp:
            check_stamp(f"--output {self.path}", self.stamp, digests)


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None
