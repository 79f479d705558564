"""The one thread that steps the engine, and hands each request's results to the event loop."""

import asyncio
import logging
import threading
from typing import NamedTuple

from msa_jax.engine.host.request import Request
from msa_jax.engine.loop import Engine
from msa_jax.frontend.completion import Completion
from msa_jax.frontend.requests import Frontend


class Failed(Exception):
    """A request that was accepted cannot go on."""


class Ticket:
    """The results of one client's requests, as they come."""

    def __init__(self, requests: list[Request], stream: bool) -> None:
        self.requests = requests
        self.stream = stream
        self.events: asyncio.Queue[tuple[int, Completion] | Failed] = asyncio.Queue()
        self._num_open = len(requests)

    def __aiter__(self) -> "Ticket":
        return self

    async def __anext__(self) -> tuple[int, Completion]:
        """A request's index, and its next piece or, without `stream`, its completion."""
        if not self._num_open:
            raise StopAsyncIteration
        event = await self.events.get()
        if isinstance(event, Failed):
            raise event
        self._num_open -= event[1].finish_reason is not None
        return event


type _Delivery = tuple[Ticket, tuple[int, Completion] | Failed]


class _Owner(NamedTuple):
    ticket: Ticket
    choice: int


class Worker:
    """Its public methods are for the event loop, and none waits for a step."""

    def __init__(self, engine: Engine, frontend: Frontend) -> None:
        self._engine = engine
        self._frontend = frontend
        self._owners: dict[Request, _Owner] = {}
        self._wake = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="msa-engine", daemon=True)

    @property
    def num_requests(self) -> int:
        """Those that wait or run."""
        return len(self._owners)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join()

    def submit(self, requests: list[Request], stream: bool) -> Ticket:
        ticket = Ticket(requests, stream)
        for index, request in enumerate(requests):
            self._owners[request] = _Owner(ticket, index)
            self._engine.submit(request)
        self._wake.set()
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        """Frees the pages of what has not finished, and wakes whoever waits for it."""
        for request in ticket.requests:
            self._drop(request)
        ticket.events.put_nowait(Failed("the request was cancelled"))
        self._wake.set()

    def _run(self) -> None:
        while not self._stopping:
            self._wake.wait()
            self._wake.clear()
            self._step_until_idle()

    def _step_until_idle(self) -> None:
        """The step after a failed one starts the engine over. If that fails too, the next try waits for a request."""
        failures = 0
        while not self._engine.idle and not self._stopping and failures < 2:
            try:
                events = [event for request in self._engine.step() for event in self._news(request)]
                failures = 0
            except Exception as error:  # The server outlives a failed step, though the requests in it do not.
                logging.getLogger(__name__).exception("A step failed")
                events = self._fail_all(Failed(f"the engine failed: {error!s:.300}"))
                failures += 1
            if events:
                self._loop.call_soon_threadsafe(_deliver, events)

    def _news(self, request: Request) -> list[_Delivery]:
        owner = self._owners.get(request)
        if owner is None or not (request.finish_reason or owner.ticket.stream):
            return []
        try:
            result = self._frontend.piece(request) if owner.ticket.stream else self._frontend.completion(request)
        except Exception as error:  # A tokenizer may raise anything, and the other requests must go on.
            logging.getLogger(__name__).exception("A reply failed")
            self._drop(request)
            return [(owner.ticket, Failed(f"the reply could not be made: {error!s:.300}"))]
        if result.finish_reason:
            self._owners.pop(request, None)
        if result.finish_reason in ("error", "abort"):
            return [(owner.ticket, Failed(result.error or "the request was cancelled"))]
        return [(owner.ticket, (owner.choice, result))] if result.token_ids or result.finish_reason else []

    def _fail_all(self, failure: Failed) -> list[_Delivery]:
        owners = self._owners.copy()
        for request in owners:
            self._drop(request)
        return [(owner.ticket, failure) for owner in owners.values()]

    def _drop(self, request: Request) -> None:
        if self._owners.pop(request, None):
            self._engine.abort(request)


def _deliver(events: list[_Delivery]) -> None:
    for ticket, event in events:
        ticket.events.put_nowait(event)
