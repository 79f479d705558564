"""How clients share seats, pages and calls. Time is counted in steps."""

import collections

import pytest

from msa_jax.engine.host.buckets import Sizes
from msa_jax.engine.host.params import SamplingParams
from msa_jax.engine.host.request import Request
from tests.engine.host.test_scheduler import PAGE, solo, stand_in_engine

SIZES = Sizes(PAGE, 1200, max_batch=16, chunk_size=256, decode_steps=1)


def submit(engine, client, prompt, max_tokens, n=1, rush=0):
    requests = [Request(prompt, SamplingParams(max_tokens)) for _ in range(n)]
    for request in requests:
        request.client, request.rush_len = client, rush and len(prompt) + rush
        engine.submit(request)
    return requests


def steps_until(engine, condition):
    for count in range(2000):
        if condition():
            return count
        engine.step()
    pytest.fail("it never happened")


def seats(engine):
    return collections.Counter(request.client for request in engine.scheduler.ranks[0].running)


@pytest.mark.parametrize("num_pages", [3000, 60], ids=["seats are short", "pages are short"])
def test_many_samples_do_not_hold_up_another_client(num_pages):
    engine = stand_in_engine(SIZES, num_pages)
    many = submit(engine, "many", [1], 40, n=50)
    steps_until(engine, lambda: len(many[0].tokens) > 20)
    (one,) = submit(engine, "one", [2, 3] * 10, 4)
    assert steps_until(engine, lambda: one.finish_reason) == 5
    steps_until(engine, lambda: engine.idle)
    assert all(request.tokens.tolist() == solo(request)[0] for request in [*many, one])


def test_seats_are_evened_out_and_then_stay_put():
    engine = stand_in_engine(SIZES, 3000)
    for client in "abc":
        submit(engine, client, [1], 200, n=30)
        for _ in range(20):
            engine.step()
    assert sorted(seats(engine).values()) == [5, 5, 6]
    assert engine.scheduler.ranks[0].preemptions == 8 + 5


def test_a_rushed_request_passes_more_clients_than_there_are_seats():
    engine = stand_in_engine(SIZES, 3000)
    long = [submit(engine, client, [client % 4], 100)[0] for client in range(20)]
    steps_until(engine, lambda: len(long[0].tokens) > 5)
    (small,) = submit(engine, "small", [2, 3], 4, rush=8)
    assert steps_until(engine, lambda: small.finish_reason) == 5
    steps_until(engine, lambda: len(seats(engine)) == 16)
    assert set(seats(engine)) == set(range(16))


def test_rushed_requests_take_only_a_quarter_of_the_seats_from_others():
    engine = stand_in_engine(SIZES, 3000)
    long = [submit(engine, client, [1], 100)[0] for client in range(16)]
    engine.step()
    for client in range(100, 140):
        submit(engine, client, [2], 8, rush=8)
    steps_until(engine, lambda: len(long[0].tokens) > 50)
    assert [len(request.tokens) for request in long[:12]] == [51] * 12


def test_a_long_prompt_lets_a_rushed_request_by_and_keeps_its_steps_short():
    engine = stand_in_engine(SIZES, 3000)
    (long,) = submit(engine, "long", [1, 2] * 550, 1)
    engine.step()
    (small,) = submit(engine, "small", [3], 4, rush=8)
    steps_until(engine, lambda: engine.idle)
    chunks = [sum(span.count for span in plan.spans if span.request is long) for plan in engine.runner.plans]
    assert chunks == [256, 64, 64, 64, 64, 64, 256, 256, 12]
    assert [any(span.request is small for span in plan.spans) for plan in engine.runner.plans[:5]] == [0, 1, 1, 1, 1]


def test_shorter_prompts_without_end_leave_a_long_one_every_other_call():
    engine = stand_in_engine(SIZES, 3000)
    (long,) = submit(engine, "long", [1, 2] * 550, 1)
    engine.step()
    short = [submit(engine, client, [client % 4, client // 4] + [3] * 298, 1)[0] for client in range(16)]
    assert steps_until(engine, lambda: short[0].finish_reason) <= 4
    assert steps_until(engine, lambda: long.finish_reason) <= 6


@pytest.mark.parametrize(("length", "seated"), [(255, False), (256, True)])
def test_a_free_seat_waits_for_others_unless_its_prompt_fills_a_call(length, seated):
    engine = stand_in_engine(SIZES, 3000)
    running = submit(engine, None, [1], 3) + submit(engine, None, [2], 90, n=15)
    first, _ = submit(engine, None, [3] * length, 90, n=2)
    steps_until(engine, lambda: len(running[1].tokens) > 20)
    assert (first.seat is not None) == seated
