"""The worker's thread against a stand-in device."""

import asyncio
from unittest import mock

import pytest

from msa_jax import SamplingParams
from msa_jax.engine.host.buckets import Sizes
from msa_jax.frontend.codec import Codec
from msa_jax.frontend.requests import Frontend
from msa_jax.serving.server.worker import Failed, Worker
from tests.engine.host.test_scheduler import MAX_LEN, PAGE, solo, stand_in_engine
from tests.helpers.engines import CONFIG

NUM_PAGES = 20


@pytest.fixture
def engine():
    return stand_in_engine(Sizes(PAGE, MAX_LEN, 2, 8, decode_steps=2), NUM_PAGES)


@pytest.fixture
def frontend():
    return Frontend(CONFIG, Codec(None, CONFIG.vocab_size), MAX_LEN, "max_len", True, {}, 0, None)


def serve(worker, *requests):
    """The tokens of each request, or why it failed. All are queued before the thread starts."""

    async def outcome(ticket):
        try:
            return [token async for _, completion in ticket for token in completion.token_ids]
        except Failed as failure:
            return str(failure)

    async def main():
        tickets = [worker.submit([request], stream=False) for request in requests]
        worker.start()
        try:
            return [await outcome(ticket) for ticket in tickets]
        finally:
            worker.stop()

    return asyncio.run(main())


def test_a_reply_that_cannot_be_made_fails_alone(engine, frontend, monkeypatch):
    bad, good = (frontend.requests([1, 2], SamplingParams(count))[0] for count in (1, 20))
    completion = frontend.completion
    monkeypatch.setattr(frontend, "completion", lambda request: 1 / 0 if request is bad else completion(request))
    failure, tokens = serve(Worker(engine, frontend), bad, good)
    assert "division by zero" in failure
    assert tokens == solo(good)[0][2:]


@pytest.mark.parametrize("recovers", [True, False])
def test_after_a_failed_step_the_engine_gets_one_try_to_recover(engine, frontend, recovers):
    engine.runner.read = mock.Mock(side_effect=RuntimeError("the device is lost"))
    engine.runner.restore = mock.Mock(side_effect=None if recovers else [RuntimeError("it is still lost"), None])
    worker = Worker(engine, frontend)
    ticket = worker.submit(frontend.requests([1, 2], SamplingParams(9)), stream=False)
    worker._loop = mock.Mock(call_soon_threadsafe=lambda function, events: function(events))
    worker._step_until_idle()
    assert "the device is lost" in str(ticket.events.get_nowait())
    assert engine.runner.restore.call_count == 1
    assert engine.load == (0, 0, NUM_PAGES) and engine.idle == recovers
