"""Runs the work around the engine, such as tokenizing and decoding images, on a few threads, short work first.

Work is sorted into lanes by the time that it is expected to take. So however much long work there is, short work does
not wait for it, and only a few threads compete with the engine's for Python's interpreter.
"""

import asyncio
import heapq
import itertools
import math
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class _Lane:
    """A semaphore that lets in the shortest of the work that waits."""

    def __init__(self, longest: float, num_threads: int) -> None:
        self.longest = longest
        self._free = num_threads
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._order = itertools.count()

    def enter(self, seconds: float) -> asyncio.Future[None]:
        """Once the future is done the caller must `leave`. Before that, it may cancel the future instead."""
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (seconds, next(self._order), turn))
        self._let_in()
        return turn

    def leave(self) -> None:
        self._free += 1
        self._let_in()

    def _let_in(self) -> None:
        while self._free and self._waiting:
            *_, turn = heapq.heappop(self._waiting)
            if not turn.cancelled():
                self._free -= 1
                turn.set_result(None)


class Lanes:
    def __init__(self, max_requests: int) -> None:
        """A request that waits between two of its images keeps its thread, so each may need one."""
        wide = min(max((os.cpu_count() or 1) // 4, 1), 4)
        self._lanes = [_Lane(0.02, 2 * wide), _Lane(0.3, wide), _Lane(math.inf, wide)]
        self.threads = ThreadPoolExecutor(max_requests + 4 * wide, "msa-request")

    def lane_for(self, seconds: float) -> _Lane:
        return next(lane for lane in self._lanes if seconds <= lane.longest)


class Work:
    """One request's work, which is dropped with its client. Every method but `call_in_loop` is for the event loop."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._loop = asyncio.get_running_loop()
        self._place: tuple[_Lane, asyncio.Future[None]] | None = None
        self._seconds = 0.0
        self._dropped = False

    async def run[T](self, seconds: float, function: Callable[[], T]) -> T:
        """Call `function` in a thread, which is expected to take so long. If cancelled, it stops where it can."""
        self._seconds, running = 0, None
        try:
            await self.go_on_for(seconds)
            running = self._loop.run_in_executor(self._lanes.threads, function)
            running.add_done_callback(self._leave_after)
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            self._dropped = True
            # A thread cannot be interrupted, so one that has its turn keeps it until it next asks for one.
            if running is None or (self._place and not self._place[1].done()):
                self._leave()
            raise

    async def go_on_for(self, seconds: float) -> None:
        """Wait for a new turn, behind all work that is shorter than this has been in all."""
        self._leave()
        if self._dropped:
            raise asyncio.CancelledError
        self._seconds += seconds
        lane = self._lanes.lane_for(self._seconds)
        self._place = lane, lane.enter(self._seconds)
        await self._place[1]
        if self._dropped:
            raise asyncio.CancelledError

    def call_in_loop(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """For the function given to `run`, between two stretches of its work."""
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _leave_after(self, running: asyncio.Future[Any]) -> None:
        self._leave()
        running.exception()  # Nobody else reads that of dropped work, and asyncio would log it.

    def _leave(self) -> None:
        if self._place is not None:
            (lane, turn), self._place = self._place, None
            turn.cancel()
            if not turn.cancelled():
                lane.leave()
