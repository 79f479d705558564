"""One request's blocks and experts, on the host."""

import zlib

import numpy as np


class Tape:
    """A row of ids for each position, in which -1 leaves a choice to the model. Steps obey it.

    When `recording`, steps also write down what they chose. A preempted request so replays its own choices, and the
    tape stays true of all its tokens, although a step of another size may round a near tie the other way.
    """

    def __init__(self, rows: np.ndarray, *, recording: bool) -> None:
        self.rows = rows.copy() if recording else rows
        self.recording = recording

    def digest(self) -> int:
        return zlib.crc32(self.rows.tobytes(), self.recording)

    def read(self, start: int, end: int) -> np.ndarray:
        known = self.rows[start:end]
        return np.pad(known, ((0, end - start - len(known)), (0, 0)), constant_values=-1)

    def write(self, start: int, rows: np.ndarray) -> None:
        if (end := start + len(rows)) > len(self.rows):
            self.rows = self.read(0, end + end // 4)  # With room to spare, so that few steps copy the tape.
        self.rows[start:end] = rows
