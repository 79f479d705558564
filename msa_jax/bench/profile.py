"""The time of each kernel, by the GPU's own clock."""

import collections
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax


@contextlib.contextmanager
def kernel_times() -> Iterator[list[tuple[str, float]]]:
    """After the block, the list holds the name and the milliseconds of each kernel that the first GPU ran in it."""
    launches: list[tuple[str, float]] = []
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            yield launches
        (path,) = Path(folder).rglob("*.xplane.pb")
        gpu = jax.profiler.ProfileData.from_file(str(path)).find_plane_with_name("/device:GPU:0")
        streams = [line for line in gpu.lines if line.name.startswith("Stream")] if gpu else []
        events = (event for stream in streams for event in stream.events)
        launches += [(x.name, x.duration_ns / 1e6) for x in events if not x.name.startswith(("Memcpy", "Memset"))]


def summed_by_kernel(launches: list[tuple[str, float]], count: int) -> dict[str, Any]:
    """From each launch's name and milliseconds in `count` steps. Names that differ only in a number add up."""
    kinds = collections.defaultdict(list)
    for name, ms in launches:
        kinds[name.rstrip("_0123456789") or name].append(ms)
    kernels = [{"name": name, "launches": len(ms) / count, "ms": sum(ms) / count} for name, ms in kinds.items()]
    return {
        "kernel_ms": sum(ms for _, ms in launches) / count,
        "launches": len(launches) / count,
        "kernels": sorted(kernels, key=lambda kernel: kernel["ms"], reverse=True),
    }
