"""The real routes on a real socket, in this process, over a stand-in device."""

import contextlib
import http.client
import json
import socket
import threading
import time
import types

import pytest
import uvicorn

from msa_jax.engine.host.buckets import Sizes
from msa_jax.frontend.codec import Codec
from msa_jax.frontend.requests import Frontend
from msa_jax.serving.server.app import Settings, make_app
from tests.engine.host.test_scheduler import stand_in_engine
from tests.helpers.engines import CONFIG

MAX_LEN, NUM_PAGES = 4096, 1000


class Served:
    def __init__(self, max_queue=8, request_memory=2048):
        self.engine = stand_in_engine(Sizes(16, MAX_LEN, 4, 64, decode_steps=1), NUM_PAGES)
        self.frontend = Frontend(CONFIG, Codec(None, CONFIG.vocab_size), MAX_LEN, "max_len", True, {}, 0, None)
        llm = types.SimpleNamespace(engine=self.engine, frontend=self.frontend, max_len=MAX_LEN)
        app = make_app(llm, Settings("m", None, 2**24, max_queue, request_memory))
        self.server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=0.2))
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.thread = threading.Thread(target=self.server.run, args=([self.listener],))
        self.connections = contextlib.ExitStack()

    def connect(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        return self.connections.enter_context(contextlib.closing(connection))

    def start(self, body, headers=None):
        """Sends a request for a completion, and does not wait for the response."""
        if isinstance(body, dict):
            body = json.dumps({"prompt": [1, 2], "max_tokens": 2, "ignore_eos": True} | body)
        connection = self.connect()
        connection.request("POST", "/v1/completions", body, headers or {})
        return connection

    def post(self, body, headers=None):
        response = self.start(body, headers).getresponse()
        return response.status, json.load(response)

    def get(self, path):
        with contextlib.closing(self.connect()) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name):
        lines = (line.rsplit(" ", 1) for line in self.get("/metrics")[1].splitlines())
        return next((float(value) for key, value in lines if key == name), 0)

    def wait_for(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture
def serve():
    started = []

    def start(**settings):
        started.append(served := Served(**settings))
        served.thread.start()
        return served

    yield start
    for served in started:
        served.connections.close()
        served.server.should_exit = True
        served.thread.join()
