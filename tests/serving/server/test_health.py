"""What the server says when it, or a request, is in trouble."""

import json
import threading
from unittest import mock

import pytest

from msa_jax.serving.server import worker
from tests.helpers import stand_in_runner
from tests.helpers.stand_in_runner import POISON


@pytest.fixture(autouse=True)
def quick_probes(monkeypatch):
    monkeypatch.setattr(worker, "PROBE_SECONDS", 0.05)


def last_events(response):
    *_, error, done = response.read().decode().strip().split("\n\n")
    return json.loads(error.removeprefix("data: "))["error"], done


@pytest.mark.parametrize("fault", ["steps", "steps and restoring", "logits"])
def test_health_is_503_for_as_long_as_every_request_fails(serve, monkeypatch, fault):
    served = serve()
    with monkeypatch.context() as patch:
        lost = mock.Mock(side_effect=RuntimeError("the device is lost"))
        patch.setattr(served.engine.runner, "restore", lost if "restoring" in fault else mock.Mock(), raising=False)
        if fault == "logits":
            patch.setattr(stand_in_runner, "next_token", lambda *_: stand_in_runner.NOT_FINITE)
        else:
            patch.setattr(served.engine.runner, "read", lost)
        for _ in range(3):
            status, answer = served.post({})
            assert (status, answer["error"]["type"]) == (500, "server_error")
            served.wait_for(lambda: served.get("/health")[0] == 503)
        assert "the engine is failing" in json.loads(served.get("/health")[1])["error"]["message"]
        assert served.metric("msa_healthy") == 0
    served.engine.runner.restore = mock.Mock()
    served.wait_for(lambda: served.get("/health")[0] == 200)  # With no request to show it.
    assert served.post({})[0] == 200


def test_a_request_that_fails_by_its_own_fault_leaves_the_server_healthy(serve):
    served = serve()
    for _ in range(5):
        assert "not finite" in served.post({"prompt": [POISON]})[1]["error"]["message"]
        assert served.get("/health")[0] == 200
    error, done = last_events(served.start({"prompt": [POISON], "stream": True}).getresponse())
    assert "not finite" in error["message"] and done == "data: [DONE]"
    served.wait_for(lambda: served.metric('msa_requests_total{status="500"}') == 6)


@pytest.mark.parametrize("method", ["completion", "piece"])
def test_a_reply_that_cannot_be_made_fails_alone(serve, monkeypatch, method):
    served = serve()
    make = getattr(served.frontend, method)
    monkeypatch.setattr(served.frontend, method, lambda request: 1 / 0 if request.tokens[0] == 3 else make(request))
    good, bad = (served.start({"prompt": [token], "max_tokens": 20, "stream": method == "piece"}) for token in (1, 3))
    assert b"server_error" in bad.getresponse().read()
    assert b'"finish_reason": "length"' in good.getresponse().read()


def test_a_step_that_never_ends_gives_503(serve, monkeypatch):
    served, release = serve(), threading.Event()
    monkeypatch.setattr(worker, "STUCK_SECONDS", 0.2)
    served.engine.runner.read = lambda launched: release.wait() and launched
    try:
        assert [served.post({})[0], served.get("/health")[0], served.post({})[0]] == [503] * 3
    finally:
        release.set()


def test_at_shutdown_unfinished_requests_get_errors_in_openais_shape(serve):
    served = serve()
    uploading = served.start(b"{", {"Content-Length": "9"})
    whole, stream = (served.start({"max_tokens": 4000, "stream": stream}) for stream in (False, True))
    served.wait_for(lambda: served.engine.load.running == 2)
    served.server.should_exit = True
    error, done = last_events(stream.getresponse())
    assert (error["message"], done) == ("the server is shutting down", "data: [DONE]")
    for response in whole.getresponse(), uploading.getresponse():
        assert (response.status, json.load(response)["error"]) == (503, error)
