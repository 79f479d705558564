"""`msa serve`: answer OpenAI's HTTP requests."""

import contextlib
import gc
import importlib.util
import ipaddress
import logging
import resource
import socket
import sys
from typing import Annotated

import typer
from typer import Option

import msa_jax
from msa_jax.checks import checked_int
from msa_jax.cli.options import EngineOptions, with_engine_options

_IDLE_SECONDS = 620
"""Longer than clients and proxies keep an idle connection. A request that meets the server's closing of it is lost."""


@with_engine_options
def serve(
    model: Annotated[str, typer.Argument(help="A folder, a Hub id or tiny-m3.")] = "tiny-m3",
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 is open to the network.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="MSA_API_KEY", help="The key that clients must send.")] = None,
    served_model_name: Annotated[str | None, Option(help="The model's name in responses. [default: MODEL]")] = None,
    max_body_bytes: Annotated[int, Option(help="The largest request.")] = 2**24,
    max_queue: Annotated[int, Option(help="The most choices that wait or run.")] = 1024,
    request_memory: Annotated[int, Option(help="The host memory for all requests together, in MiB.")] = 2048,
    warmup: Annotated[bool, Option(help="Compile every bucket before listening.")] = False,
    *,
    engine: EngineOptions,
) -> None:
    """Serve a model through OpenAI's HTTP interface."""
    if not all(map(importlib.util.find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise ValueError('the server needs FastAPI, Uvicorn and prometheus-client: pip install "msa-jax[serve]"')
    if api_key == "":
        raise ValueError("--api-key is empty")
    checked_int("--max-body-bytes", max_body_bytes, 1)
    checked_int("--max-queue", max_queue, 1)
    checked_int("--request-memory", request_memory, 4)
    _listen(host, checked_int("--port", port, 0, 65535)).close()  # Loading can take many minutes.

    import uvicorn

    from msa_jax.serving.server.app import Settings, make_app

    llm = msa_jax.LLM(model, **engine.arguments())
    app = make_app(llm, Settings(served_model_name or model, api_key, max_body_bytes, max_queue, request_memory))
    if warmup:
        llm.warmup()
    _set_up_process()
    with contextlib.closing(_listen(host, port)) as listener:
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            print("There is no --api-key, so anyone who can reach this address may use the model.", file=sys.stderr)
        shown = f"[{address}]" if listener.family == socket.AF_INET6 else address
        print(f"Serving {model} at http://{shown}:{port}/v1", file=sys.stderr, flush=True)
        config = uvicorn.Config(
            app, log_level="warning", timeout_keep_alive=_IDLE_SECONDS, timeout_graceful_shutdown=10
        )
        uvicorn.Server(config).run([listener])


def _set_up_process() -> None:
    handler, log = logging.StreamHandler(), logging.getLogger("msa_jax.serving.server")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    # Each connection is a file, and the usual limit of 1,024 is below a full queue's.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    # A step gives up the interpreter many times, and by default waits 5 ms each time if another thread is busy.
    sys.setswitchinterval(0.0002)
    gc.freeze()  # A full collection would go through all of JAX and Transformers, and no step runs meanwhile.


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
