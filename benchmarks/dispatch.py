"""`msa tune`'s sweep, compiled in many processes, with all its times kept.

python -m benchmarks.dispatch sweep.json           measure what the file lacks, and judge the fit
python -m benchmarks.dispatch sweep.json --ship    and make it the table that the package ships for the H100
"""

import argparse
import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path

from benchmarks import harness
from pallas_kernels.attention import policy, sweep

PROCESSES = 16


def part(shapes: list[tuple[tuple[int, int], list[sweep.Point]]]) -> Callable[[], dict]:
    programs = [(sweep.compile_shape(*shape), points) for shape, points in shapes]
    return lambda: dict(timed for shape in programs for timed in sweep.time_shape(*shape))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--ship", action="store_true")
    arguments = parser.parse_args()
    saved = json.loads(arguments.file.read_text()) if arguments.file.exists() else []
    times = {sweep.Point(*point): dict(options) for point, options in saved}
    shapes = [(shape, points) for shape, points in sweep.shapes().items() if points[0] not in times]
    count = min(PROCESSES, -(-len(shapes) // 3))
    for _, found in harness.run({str(i): functools.partial(part, shapes[i::count]) for i in range(count)}, PROCESSES):
        times |= found
        arguments.file.write_text(json.dumps([(point, list(options.items())) for point, options in times.items()]))
    ladders = sweep.fit(times)
    losses = sweep.losses(times, ladders)
    print(json.dumps(ladders))
    print(
        f"held out: {len(losses)} points, {sum(loss > 1.05 for loss in losses.values())} more than 5% slower;", end=" "
    )
    print(f"median {statistics.median(losses.values()):.3f}, worst {max(losses.values()):.3f}")
    for point, loss in losses.items():
        if loss > 1.05:
            print(f"  {loss:.3f} at {point}")
    if triton := [t[sweep.TRITON] / min(t[s] for s in t if s) for t in times.values() if sweep.TRITON in t]:
        print(f"Triton over Mosaic's best: from {min(triton):.2f} to {max(triton):.2f}")
    if arguments.ship:
        table = {"format_version": policy.FORMAT_VERSION, "devices": {"NVIDIA H100 80GB HBM3": ladders}}
        policy.SHIPPED_TABLE.write_text(json.dumps(table) + "\n")


if __name__ == "__main__":
    main()
