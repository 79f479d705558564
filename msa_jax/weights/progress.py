"""The progress bar of a load."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from rich import progress
from rich.console import Console

from msa_jax.trees import num_bytes


@contextlib.contextmanager
def loading(wanted: Any) -> Iterator[Callable[[Any], None]]:
    """Yields a function to call with each part of `wanted` once it is loaded. Only a terminal gets the bar."""
    columns = "Loading", progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task("", total=num_bytes(wanted))
        yield lambda part: bar.advance(task, num_bytes(part))
