"""Short work passes long work, and work that is dropped does not go on."""

import asyncio
import threading

import pytest

from msa_jax.serving.server.lanes import Lanes, Work


@pytest.fixture
def lanes(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    return Lanes(50)


def test_short_work_goes_first_and_dropped_work_never_starts(lanes):
    release, done = threading.Event(), []

    async def main():
        def start(seconds):
            return asyncio.create_task(Work(lanes).run(seconds, lambda: done.append(seconds)))

        first = asyncio.create_task(Work(lanes).run(1, release.wait))
        waiting = {seconds: start(seconds) for seconds in (5, 3, 4, 2)}
        await start(0.1)
        await start(0.001)
        waiting.pop(3).cancel()
        first.cancel()
        await start(0.002)  # The thread of `first` still runs, and so still holds its lane.
        release.set()
        await asyncio.gather(*waiting.values())

    asyncio.run(main())
    assert done == [0.1, 0.001, 0.002, 2, 4, 5]


@pytest.mark.parametrize("dropped_while", ["it works", "it waits"])
def test_work_in_stretches_gives_way_between_them_and_stops_when_dropped(lanes, dropped_while):
    done, gates = [], {name: threading.Event() for name in ("many", "one")}

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.001)

    async def main():
        work = Work(lanes)

        def many():
            for index in range(9):
                work.call_in_loop(work.go_on_for(1))
                done.append(index)
                gates["many"].wait()

        first = asyncio.create_task(work.run(0, many))
        await until(lambda: done)
        second = asyncio.create_task(Work(lanes).run(1.5, lambda: (done.append("one"), gates["one"].wait())))
        await asyncio.sleep(0)
        if dropped_while == "it works":
            first.cancel()
            await asyncio.wait([first])
        gates["many"].set()
        await until(lambda: "one" in done)
        first.cancel()
        gates["one"].set()
        await second
        await Work(lanes).run(99, lambda: done.append("last"))

    asyncio.run(main())
    assert done == [0, "one", "last"]
