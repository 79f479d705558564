"""One client takes no more than its share, and gives it back when it leaves."""

import gc
import gzip
import json
import socket
import threading
import tracemalloc

import pytest

from msa_jax.serving.server import limits, transfer
from tests.helpers.stand_in_runner import POISON

ENDLESS = {"max_tokens": 4000}


def assert_gives_everything_back(served):
    served.wait_for(lambda: served.engine.idle and served.metric("msa_request_memory_bytes") == 0)


def test_a_small_request_passes_one_that_fills_the_queue_and_every_seat(serve):
    served = serve()
    large = served.start(ENDLESS | {"n": 8})
    served.wait_for(lambda: served.engine.load[:2] == (4, 4))
    assert served.post({"n": 2})[0] == 429
    assert served.post({})[0] == 200
    assert sum(served.engine.load[:2]) == 8
    large.close()
    assert_gives_everything_back(served)


def test_small_requests_fill_the_queue_too(serve):
    served = serve()
    for _ in range(8):
        served.start(ENDLESS)
    served.wait_for(lambda: sum(served.engine.load[:2]) == 8)
    response = served.start({}).getresponse()
    assert (response.status, response.headers["Retry-After"]) == (429, "1")


def test_stalled_uploads_take_no_place_and_end_at_a_deadline(serve, monkeypatch):
    served = serve()
    for _ in range(20):
        served.start(b"{", {"Content-Length": "9"})
    served.wait_for(lambda: served.metric("msa_request_memory_bytes") == 20 * limits.BYTES_PER_BODY_BYTE)
    assert served.post({"n": 8})[0] == 200
    monkeypatch.setattr(transfer, "UPLOAD_SECONDS", 0.05)
    status, answer = served.post(b"{", {"Content-Length": "9"})
    assert status == 408 and "paused" in answer["error"]["message"]
    served.connections.close()
    assert_gives_everything_back(served)


def test_preparation_is_dropped_with_its_client(serve, monkeypatch):
    served, prepared, release = serve(), [], threading.Event()
    requests = served.frontend.requests

    def slowly(prompt, *arguments, **options):
        prepared.append(prompt)
        release.wait()
        return requests(prompt, *arguments, **options)

    monkeypatch.setattr(served.frontend, "requests", slowly)
    leaving = served.start({"prompt": [[1], [2], [3]]})
    served.wait_for(lambda: prepared)
    leaving.close()
    served.wait_for(lambda: served.metric('msa_requests_total{status="499"}'))
    release.set()
    assert served.post({"prompt": [0]})[0] == 200
    assert prepared == [[1], [0]]
    assert_gives_everything_back(served)


def test_many_prompts_are_refused_before_most_are_encoded(serve, monkeypatch):
    served, lengths = serve(max_queue=64, request_memory=8), []
    requests = served.frontend.requests

    def counting(prompt, *arguments, **options):
        lengths.append(len(prompt))
        return requests(prompt, *arguments, **options)

    monkeypatch.setattr(served.frontend, "requests", counting)
    status, answer = served.post({"prompt": [[1] * 100] * 63 + [[1] * 5000]})
    assert status == 400 and "prompt 63: it has 5000 tokens" in answer["error"]["message"]
    assert lengths == [5000]
    status, answer = served.post({"prompt": [[1] * 100] * 64, "echo": True, "logprobs": 20})
    assert status == 400 and "--request-memory" in answer["error"]["message"]
    assert lengths == [5000, 100, 100, 100]
    choices = served.post({"prompt": [[1], [2, 2, 2], [3, 3]], "n": 2, "return_token_ids": True})[1]["choices"]
    assert [choice["prompt_token_ids"][0] for choice in choices] == [1, 1, 2, 2, 3, 3]
    assert_gives_everything_back(served)


def test_a_client_that_stops_reading_loses_its_request(serve, monkeypatch):
    monkeypatch.setattr(transfer, "SEND_SECONDS", 0.05)
    served = serve(max_queue=512)
    served.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    served.start({"prompt": [1] * 1000, "n": 512, "max_tokens": 1, "return_token_ids": True, "stream": True})
    served.wait_for(lambda: served.metric('msa_requests_total{status="499"}'))
    assert_gives_everything_back(served)


def test_large_requests_share_the_memory_and_leave_some_for_small_ones(serve):
    served, large = serve(request_memory=8), ENDLESS | {"user": "x" * 230_000}
    for count in range(1, 5):
        served.start(large)
        served.wait_for(lambda count=count: served.engine.load.running == count)
    status, answer = served.post(large)
    assert status == 429 and "--request-memory 8" in answer["error"]["message"]
    assert served.post({})[0] == 200
    status, answer = served.post({"user": "x" * 300_000})
    assert status in (400, 429) and "--request-memory" in answer["error"]["message"]
    served.connections.close()
    assert_gives_everything_back(served)


def test_tokens_past_those_claimed_ahead_are_counted_as_they_come(serve, monkeypatch):
    monkeypatch.setattr(limits, "TOKENS_CLAIMED_AHEAD", 1)
    monkeypatch.setattr(limits, "bytes_for_choices", lambda body, prompt_tokens, new_tokens: 2**17 * new_tokens)
    served = serve(request_memory=8)
    status, answer = served.post(ENDLESS)
    assert status == 400 and "the limit is 2, which --request-memory sets" in answer["error"]["message"]
    assert served.engine.num_generated > 16
    assert_gives_everything_back(served)


@pytest.mark.parametrize(
    "ending", [{}, {"stream": True}, {"top_p": 9}, {"prompt": [POISON]}, {"n": 9}, ENDLESS], ids=str
)
def test_a_body_is_freed_when_its_request_ends_without_waiting_for_a_collection(serve, ending):
    served, body = serve(), json.dumps({"prompt": [1], "max_tokens": 2, "user": "x" * 2**22} | ending).encode()
    gc.disable()
    tracemalloc.start()
    try:
        connection = served.start(body)
        if ending is ENDLESS:
            served.wait_for(lambda: served.engine.load.running)
        else:
            connection.getresponse().read()
        connection.close()
        served.wait_for(lambda: tracemalloc.get_traced_memory()[0] < 2**21)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_large_response_comes_in_parts_and_is_whole(serve):
    response = serve(max_queue=256).start({"prompt": [1] * 900, "n": 256, "return_token_ids": True}).getresponse()
    assert response.headers["Transfer-Encoding"] == "chunked"
    choices = json.load(response)["choices"]
    assert [(c["index"], c["prompt_token_ids"]) for c in choices] == [(index, [1] * 900) for index in range(256)]


def test_a_body_may_be_gzipped_within_the_same_limit(serve):
    served, headers = serve(), {"Content-Encoding": "gzip"}
    body = gzip.compress(json.dumps({"prompt": [1] * 700, "max_tokens": 1}).encode())
    assert served.post(body, headers)[1]["usage"]["prompt_tokens"] == 700
    assert served.post(gzip.compress(b" " * 2**25), headers)[0] == 413
    assert [served.post(bad, headers)[0] for bad in (b"{}", body[:20], body + b"x")] == [400] * 3
    assert served.post(body, {"Content-Encoding": "br"})[0] == 415
