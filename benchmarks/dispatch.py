"""`msa tune`'s sweep, compiled in many processes.

python -m benchmarks.dispatch              judge the shipped table by the times that are kept beside it
python -m benchmarks.dispatch --measure    measure them anew on an H100, and fit the shipped table to them
"""

import argparse
import functools
import json
import statistics
from collections.abc import Callable

from benchmarks import harness
from pallas_kernels import tuning
from pallas_kernels.attention import sweep

TIMES = tuning.SHIPPED_TABLE.with_name("sweep.json")
DEVICE = "NVIDIA H100 80GB HBM3"
PROCESSES = 16


def part(shapes: list[tuple[sweep.Shape, list[sweep.Point]]]) -> Callable[[], dict]:
    programs = [(sweep.compile_shape(shape), points) for shape, points in shapes]
    return lambda: dict(timed for shape in programs for timed in sweep.time_shape(*shape))


def measure() -> None:
    shapes = list(sweep.shapes().items())
    jobs = {str(i): functools.partial(part, shapes[i::PROCESSES]) for i in range(PROCESSES)}
    times: sweep.Times = {}
    for _, found in harness.run(jobs, PROCESSES):
        if "error" in found:
            raise SystemExit("A part of the sweep failed, so the table stays as it is.")
        times |= found
    sweep.write_times(TIMES, times)
    table = {"format_version": tuning.FORMAT_VERSION, "devices": {DEVICE: sweep.fit(times)}}
    tuning.SHIPPED_TABLE.write_text(json.dumps(table) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--measure", action="store_true")
    if parser.parse_args().measure:
        measure()
    times, ladders = sweep.read_times(TIMES), tuning.read_table(tuning.SHIPPED_TABLE)[DEVICE]
    losses = sweep.losses(times, ladders)
    print(json.dumps(ladders))
    print(f"{len(times)} points. At {len(losses)} that were held out, the choice's time over the best one's:")
    print(f"median {statistics.median(losses.values()):.3f}, worst {max(losses.values()):.3f}")
    for point, loss in losses.items():
        if loss > 1.05:
            print(f"  {loss:.3f} at {point}")
    if triton := [t[sweep.TRITON] / min(t[s] for s in t if s) for t in times.values() if sweep.TRITON in t]:
        print(f"Triton over Mosaic's best: from {min(triton):.2f} to {max(triton):.2f}")


if __name__ == "__main__":
    main()
