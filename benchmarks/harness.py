"""Runs measurements in processes that compile side by side, and then take turns on the GPU."""

import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

type Job = Callable[[], Callable[[], dict]]
"""Compiles, and returns the function that allocates and measures."""


def run(jobs: dict[str, Job], at_once: int) -> Iterator[tuple[str, dict]]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context, names = multiprocessing.get_context("spawn"), list(jobs)
    for start in range(0, len(names), at_once):
        workers = []
        for name in names[start : start + at_once]:
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(jobs[name], theirs), daemon=True)
            process.start()
            theirs.close()
            workers.append((name, process, ours))
        for _, _, connection in workers:
            connection.poll(None)
        for name, process, connection in workers:
            try:
                connection.recv()
                connection.send("go")
                yield name, connection.recv()
            except EOFError:
                yield name, {"error": "see standard error"}
            process.join()  # which frees its memory for the next


def _work(job: Job, connection: Connection) -> None:
    try:
        measure = job()
        connection.send("compiled")
        connection.recv()
        connection.send(measure())
    except Exception:
        traceback.print_exc()
    os._exit(0)  # an orderly shutdown of CUDA takes longer than most measurements
