"""Reads a file of JSON Lines, the same in gzip, or Parquet, as numbered lines of JSON."""

import contextlib
import gzip
import importlib.util
import itertools
import json
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1"
_MAX_LINE_BYTES = 2**28
_NESTED_COLUMNS = ("messages", "token_ids", "tools", "chat_template_kwargs", "structured_outputs", "logit_bias", "body")
"""Tables often hold these as JSON text, since a column's structs must all have the same fields."""


def read_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, numbered from 1. A Parquet file's rows are its lines."""
    if _opens_with(path, _PARQUET):
        yield from enumerate(_parquet_lines(path), start=1)
        return
    try:
        yield from _text_lines(gzip.open if _opens_with(path, _GZIP) else open, path)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"--input {path} is a gzip file that is damaged or cut short: {error}") from None


def _text_lines(opener: Any, path: Path) -> Iterator[tuple[int, bytes]]:
    """Of a line that is too long, only the limit and a byte is kept."""
    # Latin-1 maps bytes to themselves. So text mode splits at any line ending, and a bad byte spoils only its line.
    with opener(path, "rt", encoding="latin-1") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES + 1), ""), start=1):
            content = line.encode("latin-1")
            while len(line) > _MAX_LINE_BYTES and not line.endswith("\n"):
                line = file.readline(_MAX_LINE_BYTES + 1)
            if len(content) <= _MAX_LINE_BYTES:
                content = content.removeprefix(b"\xef\xbb\xbf").strip()
            if content:
                yield number, content


def check_nulls(path: Path) -> None:
    """Refuses a Parquet file in which a schema's null may be either a value or a field that the row lacks."""
    if not _opens_with(path, _PARQUET):
        return
    for number, row in enumerate(_parquet_rows(path, only=("tools", "structured_outputs", "body")), start=1):
        for column, value in row.items():
            if place := next(_unclear_nulls(value, (column,)), None):
                raise ValueError(
                    f"--input {path}, row {number}: {'.'.join(place):.200} is null or absent, which Parquet cannot "
                    f"tell apart; store the column {column} as JSON text"
                )


def _unclear_nulls(value: Any, place: tuple[str, ...], is_data: bool = False) -> Iterator[tuple[str, ...]]:
    """The null fields at or under a schema's keywords that hold data, where null is a value like any other."""
    if isinstance(value, list):
        for item in value:
            yield from _unclear_nulls(item, place, is_data)
    elif isinstance(value, dict):
        # A default and examples restrict no answer, but the model reads them in a tool's schema.
        keywords = ("const", "enum", "default", "examples") if "tools" in place else ("const", "enum")
        # A property may itself be called "properties", as in GeoJSON. Then its keys are keywords again.
        keys_are_names = len(list(itertools.takewhile(lambda step: step == "properties", reversed(place)))) % 2
        for key, item in value.items():
            is_keyword = key in keywords and not keys_are_names
            if item is None and (is_data or (is_keyword and key in ("const", "default"))):
                yield (*place, str(key))
            yield from _unclear_nulls(item, (*place, str(key)), is_data or is_keyword)


def _opens_with(path: Path, opening: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(opening)) == opening


def _parquet_rows(path: Path, only: Collection[str] | None = None) -> Iterator[dict[str, Any]]:
    """With all columns, or with `only` those."""
    if not importlib.util.find_spec("pyarrow"):
        raise ValueError(f'--input {path} is a Parquet file, which needs PyArrow: pip install "msa-jax[parquet]"')
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            # pandas stores an index that has no name as a column.
            columns = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            if len(set(columns)) < len(columns):
                raise ValueError("two columns have the same name")
            for batch in file.iter_batches(batch_size=64, columns=[x for x in columns if only is None or x in only]):
                yield from batch.to_pylist(maps_as_pydicts="strict")
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, TypeError, OverflowError) as error:
        raise _unreadable(path, error) from None


def _parquet_lines(path: Path) -> Iterator[bytes]:
    for row in _parquet_rows(path):
        try:
            yield json.dumps({name: _cell(name, value) for name, value in row.items()}, default=_text).encode()
        except (TypeError, ValueError) as error:  # A map's keys may be of any type.
            raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> ValueError:
    return ValueError(f"--input {path} is a Parquet file that cannot be read: {error!s:.200}")


def _cell(column: str, value: Any) -> Any:
    if column in _NESTED_COLUMNS and isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):  # Left as text, it fails in its own line.
            return json.loads(value)
    return value if column == "metadata" else _without_gaps(value)


def _without_gaps(value: Any) -> Any:
    """Parquet fills in a null for each field that only other rows have. It would end up in a tool's schema."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item is not None}
    return [_without_gaps(item) for item in value] if isinstance(value, list) else value


def _text(value: Any) -> str:
    """For what JSON lacks: bytes, dates and decimals."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
