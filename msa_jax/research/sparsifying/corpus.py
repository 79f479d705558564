"""From a user's text files to sequences of tokens."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np


def read_texts(paths: Sequence[str | os.PathLike[str]]) -> str:
    """The files' text in order, with a blank line between two. Line endings and byte-order marks leave no trace."""
    if not paths:
        raise ValueError("texts is empty; it must name at least one text file")
    return "\n\n".join(_read(Path(path).expanduser()) for path in paths)


def _read(path: Path) -> str:
    if not path.exists() or path.is_dir():
        raise ValueError(f"text file {path} " + ("is a folder; name its files" if path.exists() else "does not exist"))
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"text file {path} is not UTF-8 at byte {error.start}; save it as plain UTF-8 text") from None
    if "\0" in text:
        raise ValueError(f"text file {path} holds NUL bytes, as UTF-16 does; save it as plain UTF-8 text")
    if not text:
        raise ValueError(f"text file {path} is empty")
    return text


def cut_sequences(text: str, tokenizer: Any, length: int, limit: int) -> np.ndarray:
    """int32 `[up to limit, length]`, spread evenly over the text. Each opens as a prompt does, with any BOS token."""
    ids = np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int32)
    opening = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
    size = length - len(opening)
    if len(ids) < size:
        raise ValueError(f"the text has {len(ids)} tokens, and length={length} needs {size}; add text, or lower length")
    count = min(limit, len(ids) // size)
    starts = np.arange(count) * (len(ids) // count)
    return np.array([[*opening, *ids[start : start + size]] for start in starts], np.int32)
