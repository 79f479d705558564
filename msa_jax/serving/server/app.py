"""The HTTP routes, and the limits on what they take."""

import asyncio
import contextlib
import dataclasses
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from msa_jax.llm import LLM
from msa_jax.serving.openai.bodies import CHAT_URL, TEXT_URL, read_body
from msa_jax.serving.openai.exchange import Exchange, error_body
from msa_jax.serving.openai.objects import parse_object
from msa_jax.serving.server.worker import Failed, Ticket, Worker


@dataclasses.dataclass(frozen=True)
class Settings:
    model_name: str
    api_key: str | None
    max_body_bytes: int
    max_queue: int


def make_app(llm: LLM, settings: Settings) -> FastAPI:
    server = _Server(llm, settings)
    app = FastAPI(lifespan=server.lifespan, openapi_url=None)
    app.get("/health")(server.health)
    guarded = APIRouter(dependencies=[Depends(server.check_key)])
    guarded.get("/v1/models")(server.models)
    guarded.get("/v1/models/{name:path}")(server.model)
    guarded.post(CHAT_URL)(server.chat)
    guarded.post(TEXT_URL)(server.text)
    app.include_router(guarded)
    for kind in (HTTPException, Failed, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


class _Server:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        self._llm = llm
        self._settings = settings
        self._defaults = llm.frontend.default_params()
        self._worker = Worker(llm.engine, llm.frontend)
        self._model = {
            "id": settings.model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "msa-jax",
            "max_model_len": llm.max_len,
        }
        self._num_arriving = 0
        """Requests that have a place in the queue, and are still being tokenized."""
        self._watchers: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        self._worker.start()
        try:
            yield
        finally:
            self._worker.stop()

    async def check_key(self, request: Request) -> None:
        key = self._settings.api_key
        given = request.headers.get("authorization", "").encode("latin-1")
        if key is not None and not secrets.compare_digest(given, f"Bearer {key}".encode()):
            raise HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})

    async def health(self) -> Response:
        return _json({"status": "ok", **self._llm.engine.load._asdict()})

    async def models(self) -> Response:
        return _json({"object": "list", "data": [self._model]})

    async def model(self, name: str) -> Response:
        if name != self._settings.model_name:
            raise HTTPException(404, f"there is no model {name!r:.80}; this server has {self._settings.model_name!r}")
        return _json(self._model)

    async def chat(self, request: Request) -> Response:
        return await self._complete(CHAT_URL, request)

    async def text(self, request: Request) -> Response:
        return await self._complete(TEXT_URL, request)

    async def _complete(self, url: str, request: Request) -> Response:
        with self._places(1):
            data = await self._read(request)
        try:
            exchange = await self._prepare(url, data)
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        ticket = self._worker.submit(exchange.requests, exchange.body.stream)
        # The event loop holds a task only weakly.
        watcher = asyncio.create_task(self._cancel_at_disconnect(request, ticket))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        if exchange.body.stream:
            return StreamingResponse(_events(exchange, ticket), media_type="text/event-stream")
        completions = {index: completion async for index, completion in ticket}
        in_order = [completions[index] for index in range(len(completions))]
        return await run_in_threadpool(lambda: _json(exchange.response(in_order)))

    async def _read(self, request: Request) -> bytes:
        limit = self._settings.max_body_bytes
        too_large = HTTPException(413, f"the body is larger than {limit} bytes, which --max-body-bytes sets")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        data = bytearray()
        async for part in request.stream():
            data += part
            if len(data) > limit:
                raise too_large
        return bytes(data)

    async def _prepare(self, url: str, data: bytes) -> Exchange:
        """A long prompt or a large schema takes a while, so this work is kept off the event loop."""
        with self._places(1):
            body = await run_in_threadpool(lambda: read_body(url, parse_object("the body", data), self._defaults))
        if body.num_choices > (limit := self._settings.max_queue):
            raise ValueError(f"it asks for {body.num_choices} choices; the limit is {limit}, which --max-queue sets")
        with self._places(body.num_choices):
            return await run_in_threadpool(Exchange, self._llm.frontend, body, self._settings.model_name)

    @contextlib.contextmanager
    def _places(self, count: int) -> Iterator[None]:
        """Holds `count` places in the queue, or refuses the request."""
        limit = self._settings.max_queue
        if self._worker.num_requests + self._num_arriving + count > limit:
            raise HTTPException(429, f"the queue is full, at --max-queue {limit}; try again", {"Retry-After": "1"})
        self._num_arriving += count
        try:
            yield
        finally:
            self._num_arriving -= count

    async def _cancel_at_disconnect(self, request: Request, ticket: Ticket) -> None:
        """A response that is complete ends in the same message, so this also clears up after an error."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self._worker.cancel(ticket)


async def _events(exchange: Exchange, ticket: Ticket) -> AsyncIterator[str]:
    try:
        async for index, piece in ticket:
            yield _event(exchange.chunk(index, piece))
        if exchange.body.stream_usage:
            yield _event(exchange.usage_chunk())
    except Failed as error:
        yield _event(error_body(str(error), 500))
    yield "data: [DONE]\n\n"


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _json(content: dict[str, Any], status: int = 200, headers: Any = None) -> Response:
    # In ASCII, since an error may quote a lone surrogate, which UTF-8 cannot hold.
    return Response(json.dumps(content), status, headers, "application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json(error_body(error.detail, error.status_code), error.status_code, error.headers)
    return _json(error_body(str(error) if isinstance(error, Failed) else "the server failed; see its log", 500), 500)
