"""The HTTP routes."""

import asyncio
import contextlib
import dataclasses
import secrets
import time
from collections.abc import AsyncIterator

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from msa_jax.llm import LLM
from msa_jax.serving.openai.bodies import CHAT_URL, TEXT_URL
from msa_jax.serving.server.errors import ApiError, as_api_error, json_response
from msa_jax.serving.server.handler import Handler, Shared
from msa_jax.serving.server.lanes import Lanes
from msa_jax.serving.server.limits import MIB, Limit
from msa_jax.serving.server.monitoring import Metrics, Recording
from msa_jax.serving.server.worker import Worker


@dataclasses.dataclass(frozen=True)
class Settings:
    model_name: str
    api_key: str | None
    max_body_bytes: int
    max_queue: int
    request_memory: int = 2048
    """In MiB."""


def make_app(llm: LLM, settings: Settings) -> FastAPI:
    server = _Server(llm, settings)
    app = FastAPI(lifespan=server.lifespan, openapi_url=None)
    app.add_middleware(Recording, metrics=server.metrics)
    app.api_route("/health", methods=["GET", "HEAD"])(server.health)
    app.get("/metrics")(server.scrape)
    guarded = APIRouter(dependencies=[Depends(server.check_key)])
    guarded.get("/v1/models")(server.models)
    guarded.get("/v1/models/{name:path}")(server.model)
    guarded.post(CHAT_URL)(server.chat)
    guarded.post(TEXT_URL)(server.text)
    app.include_router(guarded)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


class _Server:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        self._llm = llm
        self._settings = settings
        self._worker = Worker(llm.engine, llm.frontend)
        memory = settings.request_memory * MIB
        self._shared = Shared(
            llm.frontend,
            self._worker,
            llm.frontend.default_params(),
            settings.model_name,
            settings.max_body_bytes,
            places=Limit(settings.max_queue, settings.max_queue, "places for its choices", "--max-queue"),
            memory=Limit(memory, memory // 4, "MiB of memory", "--request-memory", MIB),
            lanes=Lanes(2 * settings.max_queue),
        )
        self.metrics = Metrics(llm.engine, self._worker, self._shared.memory)
        self._model = {
            "id": settings.model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "msa-jax",
            "max_model_len": llm.max_len,
        }

    @contextlib.asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        self._worker.start()
        try:
            yield
        finally:
            await asyncio.sleep(0.1)  # The requests that Uvicorn has just cancelled still have their errors to send.
            self._worker.stop()

    async def check_key(self, request: Request) -> None:
        """It comes as a bearer token, or in the header that Azure's or Anthropic's clients use."""
        if (key := self._settings.api_key) is None:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = [token.strip() if scheme.lower() == "bearer" else ""]
        given += [request.headers.get(name, "") for name in ("api-key", "x-api-key")]
        if not any(secrets.compare_digest(each.encode("latin-1"), key.encode()) for each in given):
            raise ApiError(401, "the API key is missing or wrong")

    async def health(self) -> Response:
        if trouble := self._worker.trouble:
            raise ApiError(503, trouble)
        return json_response({"status": "ok", **self._llm.engine.load._asdict()})

    async def scrape(self) -> Response:
        return self.metrics.response()

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._model]})

    async def model(self, name: str) -> Response:
        if name != self._settings.model_name:
            raise ApiError(404, f"there is no model {name!r:.80}; this server has {self._settings.model_name!r}")
        return json_response(self._model)

    async def chat(self, request: Request) -> Response:
        return Handler(self._shared, CHAT_URL, request.state.record)

    async def text(self, request: Request) -> Response:
        return Handler(self._shared, TEXT_URL, request.state.record)


async def _error_response(request: Request, error: Exception) -> Response:
    return as_api_error(error).response()
