"""The progress bars of a load, and of a walk through the layers."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator

from rich import progress
from rich.console import Console


@contextlib.contextmanager
def loading(total_bytes: float, shown: bool = True) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with the bytes of each part that is loaded. Only a terminal gets the bar."""
    hidden = not (shown and sys.stderr.isatty())
    columns = "Loading", progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    with progress.Progress(
        *columns, console=_console(hidden), transient=True, redirect_stdout=False, disable=hidden
    ) as bar:
        task = bar.add_task("", total=total_bytes)
        yield lambda size: bar.advance(task, size)


def counted_layers(count: int, label: str) -> Iterable[int]:
    """`range(count)`, with a bar on a terminal."""
    hidden = not sys.stderr.isatty()
    return progress.track(range(count), label, console=_console(hidden), transient=True, disable=hidden)


def _console(hidden: bool) -> Console:
    """Rich 13 ends even a disabled bar with an empty line."""
    return Console(stderr=True, quiet=hidden)
