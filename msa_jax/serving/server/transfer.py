"""Bytes to and from one client, which may be slow, or gone."""

import asyncio
import time
import zlib
from collections.abc import Callable

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Send

from msa_jax.serving.server.errors import CLIENT_LEFT, ApiError

UPLOAD_SECONDS = 20
"""The longest pause in a body. In all it has that long, and a second for each `UPLOAD_RATE` bytes that have come."""
UPLOAD_RATE = 100_000
SEND_SECONDS = 60
"""For the client to take `SEND_BYTES` of the response."""
SEND_BYTES = 2**18


async def receive_body(request: Request, limit: int, claim: Callable[[int], None]) -> bytes:
    """`claim` is told of each new size, and may refuse it."""
    too_large = ApiError(413, f"the body is larger than {limit} bytes, which --max-body-bytes sets")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise ApiError(415, f"the body's Content-Encoding is {encoding!r:.40}; it may be gzip, or none")
    gzip, parts, size, start = zlib.decompressobj(wbits=31), [], 0, time.monotonic()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS) as deadline:
            async for part in request.stream():
                parts.append(gzip.decompress(part, limit + 1 - size) if encoding == "gzip" else part)
                size += len(parts[-1])
                if size > limit:
                    raise too_large
                if gzip.unused_data:
                    raise zlib.error("more data follows its end")
                claim(size)
                behind = max(time.monotonic() - start - size / UPLOAD_RATE, 0)
                deadline.reschedule(asyncio.get_running_loop().time() + UPLOAD_SECONDS - behind)
    except TimeoutError:
        raise ApiError(408, f"the body paused for {UPLOAD_SECONDS} s, or fell that far behind 100 kB/s") from None
    except ClientDisconnect:
        raise ApiError(CLIENT_LEFT, "the client left") from None
    except zlib.error as error:
        raise ApiError(400, f"the body is not valid gzip: {error}") from None
    return b"".join(parts)


async def fail_at_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise ApiError(CLIENT_LEFT, "the client left")


class Sender:
    """Sends a response of status 200 in parts."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.media_type: str | None = None
        """None until the response has begun."""
        self.finished = False

    async def start(self, media_type: str, length: int | None = None) -> None:
        self.media_type = media_type
        headers = [(b"content-type", media_type.encode())]
        headers += [] if length is None else [(b"content-length", str(length).encode())]
        await self._in_time({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, text: str, last: bool = False) -> None:
        """`text` is ASCII."""
        for start in range(0, len(text) or 1, SEND_BYTES):
            part, more = text[start : start + SEND_BYTES], not last or start + SEND_BYTES < len(text)
            await self._in_time({"type": "http.response.body", "body": part.encode(), "more_body": more})
        self.finished = last

    async def _in_time(self, message: Message) -> None:
        try:
            async with asyncio.timeout(SEND_SECONDS):
                await self._send(message)
        except TimeoutError:
            raise ApiError(CLIENT_LEFT, "the client stopped reading") from None
