"""What an operator sees: one log line for each request, and metrics for Prometheus. Neither holds a request's text."""

import dataclasses
import logging
import time
import uuid
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from fastapi import Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from msa_jax.engine.loop import Engine
from msa_jax.serving.server.limits import Limit
from msa_jax.serving.server.worker import Worker

PROBES = ("/health", "/metrics")
"""Programs ask for these every few seconds, so they are logged only when they fail."""
_SECONDS = [factor * 10.0**power for power in range(-3, 4) for factor in (1, 2.5, 5)]


@dataclasses.dataclass
class Record:
    """What is known of one request so far."""

    id: str = dataclasses.field(default_factory=lambda: f"req_{uuid.uuid4().hex}")
    start: float = dataclasses.field(default_factory=time.monotonic)
    status: int | None = None
    """For a stream that fails, that of its error."""
    choices: int = 0
    usage: dict[str, Any] | None = None
    first_token_at: float | None = None


class Metrics:
    def __init__(self, engine: Engine, worker: Worker, memory: Limit) -> None:
        self._engine, self._worker, self._memory = engine, worker, memory
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"msa_{name}", meaning, buckets=_SECONDS, registry=registry)

        self._requests = Counter("msa_requests", "Requests that have ended", ["status"], registry=registry)
        self._prompt_tokens = Counter("msa_prompt_tokens", "Of requests that have ended", registry=registry)
        self._cached_tokens = Counter("msa_cached_tokens", "Those found in the prefix cache", registry=registry)
        self._duration = histogram("request_duration_seconds", "From a completion's arrival to its last byte")
        self._first_token = histogram("time_to_first_token_seconds", "From its arrival to its first token")
        self._per_token = histogram("time_per_output_token_seconds", "The mean for the later tokens of a lone choice")

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    def collect(self) -> Iterator[Metric]:
        """Prometheus's client calls this for the values that are kept elsewhere."""
        engine, load = self._engine, self._engine.load
        pages = engine.runner.num_pages * engine.runner.num_ranks
        preemptions = sum(rank.preemptions for rank in engine.scheduler.ranks)
        yield GaugeMetricFamily("msa_healthy", "1 if /health gives 200", self._worker.trouble is None)
        yield GaugeMetricFamily("msa_waiting", "Choices that wait for a seat", load.waiting)
        yield GaugeMetricFamily("msa_running", "Choices that have a seat", load.running)
        yield GaugeMetricFamily("msa_cache_pages", "The cache's size", pages)
        yield GaugeMetricFamily("msa_cache_free_pages", "Pages that no request holds", load.free_pages)
        yield GaugeMetricFamily("msa_request_memory_bytes", "Claimed of --request-memory", self._memory.used)
        yield CounterMetricFamily("msa_prefilled_tokens", "Prompt tokens computed", engine.num_prefilled)
        yield CounterMetricFamily("msa_generated_tokens", "Tokens generated", engine.num_generated)
        yield CounterMetricFamily("msa_preemptions", "Times that a choice lost its seat", preemptions)

    def add(self, record: Record, end: float) -> None:
        self._requests.labels(record.status).inc()
        if record.usage is None or record.first_token_at is None:
            return
        self._prompt_tokens.inc(record.usage["prompt_tokens"])
        self._cached_tokens.inc(record.usage["prompt_tokens_details"]["cached_tokens"])
        self._first_token.observe(record.first_token_at - record.start)
        if record.status == 200:
            self._duration.observe(end - record.start)
            if record.choices == 1 and (later := record.usage["completion_tokens"] - 1) > 0:
                self._per_token.observe((end - record.first_token_at) / later)


class Recording:
    """Middleware that gives each request a `Record`, as `request.state.record`, and logs and counts it at the end."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        record = scope.setdefault("state", {})["record"] = Record()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", record.id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            record.status, end = record.status or 500, time.monotonic()
            if scope["path"] not in PROBES:
                self._metrics.add(record, end)
            if scope["path"] not in PROBES or record.status != 200:
                logging.getLogger(__name__).info(_log_line(scope, record, end))


def _log_line(scope: Scope, record: Record, end: float) -> str:
    fields = {
        "id": record.id,
        "client": (scope.get("client") or ["-"])[0],
        "method": scope["method"][:16],
        "path": scope["path"][:80],
        "status": record.status,
        "seconds": f"{end - record.start:.3f}",
    }
    if record.first_token_at is not None:
        fields["first_token_seconds"] = f"{record.first_token_at - record.start:.3f}"
    if usage := record.usage:
        fields |= {"choices": record.choices, "prompt_tokens": usage["prompt_tokens"]}
        fields |= {**usage["prompt_tokens_details"], "completion_tokens": usage["completion_tokens"]}
    return " ".join(f"{name}={quote(str(value), '/:')}" for name, value in fields.items())
