"""One request for a completion, from the first byte of its body to the last of its response."""

import asyncio
import contextlib
import dataclasses
import functools
import json
from collections.abc import Coroutine, Iterator
from typing import TYPE_CHECKING, Any

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from msa_jax.engine.host.params import SamplingParams
from msa_jax.frontend.completion import Completion
from msa_jax.frontend.requests import Frontend
from msa_jax.serving.openai.bodies import CHAT_URL, Body, read_body
from msa_jax.serving.openai.exchange import Exchange
from msa_jax.serving.openai.objects import MAX_VALUES, MAX_VALUES_WITH_IDS, check_count, json_pieces, parse_object
from msa_jax.serving.server import limits
from msa_jax.serving.server.errors import CLIENT_LEFT, ApiError, as_api_error
from msa_jax.serving.server.lanes import Lanes, Work
from msa_jax.serving.server.limits import Claim, Limit
from msa_jax.serving.server.monitoring import Record
from msa_jax.serving.server.transfer import SEND_BYTES, Sender, fail_at_disconnect, receive_body
from msa_jax.serving.server.worker import Ticket, Worker

if TYPE_CHECKING:
    from msa_jax.vision.pixels import Header

_JSON, _EVENTS = "application/json", "text/event-stream; charset=utf-8"
_DONE = "data: [DONE]\n\n"

# Rough times in seconds. They only sort work into lanes.
_TO_PARSE_A_BYTE = 2e-7
_TO_TOKENIZE_A_BYTE = 2e-6
_TO_MAKE_A_CHOICE = 1e-4
_TO_COMPILE_A_CHARACTER = 2e-5
_TO_DECODE_A_PIXEL = 2e-8
_TO_WRITE_A_CLAIMED_BYTE = 2e-8


@dataclasses.dataclass(frozen=True)
class Shared:
    """What all requests have in common."""

    frontend: Frontend
    worker: Worker
    defaults: SamplingParams
    model_name: str
    max_body_bytes: int
    places: Limit
    memory: Limit
    lanes: Lanes


class Handler(Response):
    """As a response, it is given the connection, and so it knows when all that it has claimed can be given back."""

    def __init__(self, shared: Shared, url: str, record: Record) -> None:
        super().__init__()
        self._shared, self._url, self._record = shared, url, record
        self._places, self._memory = Claim(shared.places), Claim(shared.memory)
        self._work = Work(shared.lanes)
        self._image_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._sender = Sender(send)
        try:
            await self._serve(Request(scope, receive))
            return
        except asyncio.CancelledError:  # Uvicorn's way to end what is left once the time to shut down has passed.
            error = ApiError(503, "the server is shutting down")
        except Exception as raised:
            error = as_api_error(raised)
            _drop_tracebacks(raised)
        if self._sender.finished:  # The end of a response looks like a disconnection too.
            return
        self._record.status = error.status
        if self._sender.media_type is None:
            await error.response()(scope, receive, send)
        elif error.status != CLIENT_LEFT and self._sender.media_type == _EVENTS:
            with contextlib.suppress(ApiError):
                await self._sender.write(_event(error.body) + _DONE, last=True)

    async def _serve(self, request: Request) -> None:
        if cause := self._shared.worker.halted:
            raise ApiError(503, cause)
        try:
            data = await receive_body(request, self._shared.max_body_bytes, self._claim_body)
            await _first_of(self._answer(data), fail_at_disconnect(request.receive))
        finally:
            self._places.release()
            self._memory.release()

    def _claim_body(self, size: int) -> None:
        self._memory.set(body=size * limits.BYTES_PER_BODY_BYTE)

    async def _answer(self, data: bytes) -> None:
        try:
            exchange = await self._prepare(data)
        except ValueError as error:
            raise ApiError(400, error) from None
        ticket = self._shared.worker.submit(exchange.requests, exchange.body.stream)
        try:
            respond = self._stream if exchange.body.stream else self._send_whole
            await _first_of(respond(exchange, ticket), self._claim_as_it_grows(exchange, ticket))
        finally:
            self._shared.worker.cancel(ticket)
            self._record.choices, self._record.usage = len(exchange.requests), exchange.usage()
            self._record.first_token_at = ticket.first_token_at

    async def _prepare(self, data: bytes) -> Exchange:
        """Before each stage it claims what the stage may need."""
        shared, work, size = self._shared, self._work, len(data)
        self._places.set(choices=1)
        body = await work.run(size * _TO_PARSE_A_BYTE, lambda: self._parse(data))

        self._places.set(choices=body.num_choices)
        # The prompts' lengths are not known yet, but no text has more tokens than bytes. Each sample copies them.
        for_tokens = 4 * body.params.n * min(size, len(body.prompts) * shared.frontend.max_len)
        self._memory.set(choices=for_tokens)
        self._memory.set(grammars=body.num_choices * limits.bytes_for_grammar(body))

        def seconds_for(prompt: Any) -> float:
            tokenizing = (size if body.is_chat else len(prompt)) * _TO_TOKENIZE_A_BYTE
            return tokenizing + body.params.n * _TO_MAKE_A_CHOICE + compiling

        async def wait_to_encode(prompt: Any, prompt_tokens: int) -> None:
            await work.go_on_for(seconds_for(prompt))  # It ends dropped work, whose claim nobody would release.
            self._memory.set(choices=max(for_tokens, limits.bytes_for_choices(body, prompt_tokens, 0)))

        def make() -> Exchange:
            return Exchange(
                shared.frontend,
                body,
                shared.model_name,
                before_image=lambda header: work.call_in_loop(self._wait_to_decode(header)),
                between_prompts=lambda prompt, tokens: work.call_in_loop(wait_to_encode(prompt, tokens)),
            )

        compiling = limits.grammar_size(body) * _TO_COMPILE_A_CHARACTER
        _, first = body.longest_first[0]
        exchange = await work.run(seconds_for(first), make)

        self._memory.set(decoding=0, choices=_bytes_for(exchange, limits.TOKENS_CLAIMED_AHEAD))
        return exchange

    def _parse(self, data: bytes) -> Body:
        check_count("the body", data, MAX_VALUES if self._url == CHAT_URL else MAX_VALUES_WITH_IDS)
        return read_body(self._url, parse_object("the body", data), self._shared.defaults)

    async def _wait_to_decode(self, header: "Header") -> None:
        self._memory.set(decoding=0)
        await self._work.go_on_for(header.num_pixels * _TO_DECODE_A_PIXEL)
        self._image_bytes += header.resized_bytes
        self._memory.set(decoding=header.decoding_bytes, images=self._image_bytes)

    async def _claim_as_it_grows(self, exchange: Exchange, ticket: Ticket) -> None:
        while True:
            await asyncio.sleep(1)
            unsent = ticket.events.qsize() * limits.BYTES_PER_UNSENT_PIECE
            self._memory.set(choices=_bytes_for(exchange, limits.TOKENS_CLAIMED_AHEAD), unsent=unsent)
            if cause := self._shared.worker.halted:
                raise ApiError(503, cause)

    async def _send_whole(self, exchange: Exchange, ticket: Ticket) -> None:
        async for _ in ticket:
            pass
        seconds = _bytes_for(exchange, 0) * _TO_WRITE_A_CLAIMED_BYTE
        pieces = json_pieces(exchange.lazy_response(map(self._shared.frontend.completion, exchange.requests)))
        next_part = functools.partial(_next_part, pieces)
        text, last = await self._work.run(seconds, next_part)
        await self._sender.start(_JSON, len(text) if last else None)
        while not last:
            await self._sender.write(text)
            text, last = await self._work.run(seconds, next_part)
        await self._sender.write(text, last=True)

    async def _stream(self, exchange: Exchange, ticket: Ticket) -> None:
        def events(index: int, piece: Completion) -> str:
            return "".join(map(_event, exchange.chunks(index, piece)))

        await self._sender.start(_EVENTS)
        body = exchange.body
        repeat_prompt = set(range(body.num_choices) if body.echo or body.return_token_ids else ())
        seconds = _bytes_for(exchange, 0) / body.num_choices * _TO_WRITE_A_CLAIMED_BYTE
        async for index, piece in ticket:
            assert piece is not None
            if index in repeat_prompt:  # Only a choice's first piece does, and only that can take long.
                repeat_prompt.remove(index)
                await self._sender.write(await self._work.run(seconds, functools.partial(events, index, piece)))
            else:
                await self._sender.write(events(index, piece))
        await self._sender.write((_event(exchange.usage_chunk()) if body.stream_usage else "") + _DONE, last=True)


def _bytes_for(exchange: Exchange, tokens_ahead: int) -> int:
    """For the choices' tokens so far or, if that is more, for up to `tokens_ahead` new ones each."""
    prompt_tokens = sum(request.prompt_len for request in exchange.requests)
    tokens = sum(max(len(r.tokens), min(r.prompt_len + tokens_ahead, r.final_len)) for r in exchange.requests)
    return limits.bytes_for_choices(exchange.body, prompt_tokens, tokens - prompt_tokens)


async def _first_of(main: Coroutine[Any, Any, None], watcher: Coroutine[Any, Any, None]) -> None:
    """Run `main`, unless `watcher` raises before it is done."""
    tasks = [asyncio.create_task(main), asyncio.create_task(watcher)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _drop_tracebacks(error: BaseException | None) -> None:
    """Their frames hold the body and refer back to the error, so it would stay until a full garbage collection."""
    while error is not None:
        error.__traceback__, error = None, error.__context__


def _next_part(pieces: Iterator[str]) -> tuple[str, bool]:
    """The next pieces joined, and whether they are the last."""
    part, size = [], 0
    for piece in pieces:
        part.append(piece)
        if (size := size + len(piece)) >= SEND_BYTES:
            return "".join(part), False
    return "".join(part), True


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"
