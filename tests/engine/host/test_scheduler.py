"""The engine's host side against a stand-in device, under seeded random schedules."""

import collections
import itertools
import random
import threading
import time
from unittest import mock

import numpy as np
import pytest

from msa_jax.engine.host.batch import pack
from msa_jax.engine.host.buckets import Sizes
from msa_jax.engine.host.pages import PagePool, page_keys
from msa_jax.engine.host.params import SamplingParams
from msa_jax.engine.host.plan import NOT_FINITE
from msa_jax.engine.host.request import Embedded, Request
from msa_jax.engine.loop import Engine
from tests.helpers.stand_in_runner import POISON, VOCAB, StandIn, next_token, score

PAGE, MAX_LEN = 4, 40


class NoRepeats:
    """A guide that forbids the last token."""

    def __init__(self, last):
        self.last = last

    def masks(self, drafts):
        return [~np.uint32([1 << last]) for last in (self.last, *drafts)]

    def push(self, token):
        self.last = token


class EndsAt:
    """A text that holds a stop string after `count` tokens, or then raises."""

    def __init__(self, count, raises):
        self.count, self.raises, self.seen = count, raises, 0

    def push(self, token):
        self.seen += 1
        if self.seen == self.count and self.raises:
            raise KeyError("a client's fault")
        return self.seen == self.count


def random_request(rng, stem):
    prompt = stem[: rng.randrange(30)] + rng.choices(range(VOCAB), k=rng.randint(1, 8))
    if rng.random() < 0.05:
        prompt[rng.randrange(len(prompt))] = POISON
    options = {}
    if rng.random() < 0.25:
        options |= {"prompt_logprobs": 0, "max_tokens": rng.choice([0, None])}
    if rng.random() < 0.15:
        options["guide"] = NoRepeats(prompt[-1])
    if rng.random() < 0.2:
        options["text"] = EndsAt(rng.randint(1, 20), raises=rng.random() < 0.3)
    if rng.random() < 0.2 and len(prompt) > 9:
        value = rng.choice([100, 101])
        options["embedded"] = [Embedded(3, np.full((6, 1), value), bytes([value]))]
    params = SamplingParams(rng.randint(1, 30), stop_token_ids=[0] if rng.random() < 0.2 else [])
    return Request(prompt, params, max_len=MAX_LEN, **options)


def solo(request):
    """The tokens, the prompt's scores and the reason to end, from a plain loop."""
    tokens = request.tokens[: request.prompt_len].tolist()
    history, scores = list(tokens), []
    for part in request.embedded:
        history[part.start : part.end] = part.vectors[:, 0].tolist()
    if request.num_prompt_logprobs is not None:
        scores = [score(history[:i], tokens[i]) for i in range(1, len(tokens))]
    if np.isnan(scores).any():
        return tokens, None, "error"
    while len(tokens) < request.final_len:
        if (token := next_token(history, 1 << tokens[-1] if request.guide else 0)) == NOT_FINITE:
            return tokens, scores, "error"
        tokens.append(token)
        history.append(token)
        if request.text and len(tokens) - request.prompt_len == request.text.count:
            return tokens, scores, "error" if request.text.raises else "stop"
        if token in request.stop_ids:
            return tokens, scores, "stop"
    return tokens, scores, "length"


def stand_in_engine(sizes, num_pages, num_ranks=1, seed=0):
    return Engine(StandIn(sizes, num_pages, num_ranks, random.Random(seed)))


def run_schedule(seed):
    rng = random.Random(seed)
    draft_len, max_batch, num_ranks = rng.randrange(4), rng.choice([1, 3, 16]), rng.choice([1, 1, 2, 3])
    steps = rng.choice([None, 1, 2, 5])
    sizes = Sizes(PAGE, MAX_LEN, max_batch, rng.randint(1, 30), draft_len, rng.randint(0, draft_len), steps, VOCAB)
    num_pages = sizes.table_width + rng.randrange(30)
    engine, stem = stand_in_engine(sizes, num_pages, num_ranks, seed), rng.choices(range(VOCAB), k=30)
    requests = [random_request(rng, stem) for _ in range(14)]
    if seed % 2:
        for request in requests:
            request.client, request.rush_len = rng.randrange(4), rng.choice([0, request.prompt_len + rng.randint(1, 9)])
    arrivals, reported = list(requests), []
    for _ in range(5000):
        while arrivals and rng.random() < 0.5:
            engine.submit(arrivals.pop())
        if rng.random() < 0.02:
            engine.abort(rng.choice(requests))
        reported += [request for request in engine.step() if request.finish_reason]
        if engine.idle and not arrivals:
            break
    assert engine.idle and engine.load == (0, 0, num_ranks * num_pages)
    assert collections.Counter(reported) == {r: 1 for r in requests if r.finish_reason != "abort"}
    for request in requests:
        tokens, scores, reason = solo(request)
        if request.finish_reason == "abort":
            assert request.tokens.tolist() == tokens[: len(request.tokens)]
        else:
            assert (request.tokens.tolist(), request.finish_reason) == (tokens, reason)
            assert scores is None or request.prompt_logprobs == scores
    seen = collections.Counter(request.finish_reason for request in requests)
    seen["preempted"] = sum(rank.preemptions for rank in engine.scheduler.ranks)
    seen["accepted"] = sum(request.accepted for request in requests)
    seen["accepted under a guide"] = sum(request.accepted for request in requests if request.guide)
    seen["borrowed scores"] = sum(request.cached for request in requests if request.prompt_logprobs)
    seen["spared a NaN"] = sum(request.isolated and request.finish_reason == "length" for request in requests)
    return seen


@pytest.mark.parametrize("seeds", [range(300), pytest.param(range(300, 10_000), marks=pytest.mark.slow)])
def test_every_request_gets_its_solo_result_and_every_page_comes_back(seeds):
    seen = collections.Counter()
    for seed in seeds:
        try:
            seen += run_schedule(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    events = {"preempted", "accepted", "accepted under a guide", "borrowed scores", "spared a NaN"}
    assert set(seen) == {"stop", "length", "abort", "error", *events}


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_while_a_long_prompt_is_read_every_running_request_gets_a_token_in_every_step(num_ranks):
    engine = stand_in_engine(Sizes(PAGE, 400, 4, 8, decode_steps=4), 300, num_ranks)
    running = [Request([i], SamplingParams(300)) for i in range(3)]
    for request in running:
        engine.submit(request)
    engine.step()
    engine.step()
    engine.submit(long := Request([1, 2] * 100, SamplingParams(2)))
    engine.step()
    for _ in range(200 // 8):
        before = [len(request.tokens) for request in running]
        assert len(long.tokens) == 200
        engine.step()
        assert [len(request.tokens) for request in running] == [length + 1 for length in before]
    assert len(long.tokens) == 201
    assert [plan.bucket.steps for plan in engine.runner.plans] == [1, 4] + [1] * 25 + [4]


def test_a_steps_masks_are_made_while_its_layers_are_launched():
    """Each waits for the other, so either order of the two on one thread would time out."""
    engine = stand_in_engine(Sizes(PAGE, MAX_LEN, 2, 8, vocab_size=VOCAB), 20)
    meeting, events = threading.Barrier(2, timeout=20), mock.Mock()
    guided = Request([1, 2], SamplingParams(3), guide=NoRepeats(2))

    def masks(drafts, real=guided.guide.masks):
        meeting.wait()
        return real(drafts)

    engine.runner.launch_layers = meeting.wait
    events.read.side_effect, events.masks.side_effect = engine.runner.read, masks
    engine.runner.read, guided.guide.masks = events.read, events.masks
    list(engine.run([guided, Request([3], SamplingParams(3))]))
    assert guided.finish_reason == "length"
    assert [call[0] for call in events.mock_calls] == ["masks", "read"] * 3


def test_after_an_interrupted_launch_the_engine_starts_over_only_once_the_guides_are_done():
    engine, order = stand_in_engine(Sizes(PAGE, MAX_LEN, 2, 8, vocab_size=VOCAB), 20), []
    guided = Request([1, 2], SamplingParams(3), guide=NoRepeats(2))
    guided.guide.masks = lambda drafts: time.sleep(0.1) or order.append("masks") or [None]
    engine.runner.launch_layers = mock.Mock(side_effect=KeyboardInterrupt)
    engine.runner.restore = lambda: order.append("restore")
    engine.submit(guided)
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    assert engine.step() == [guided] and order == ["masks", "restore"]


def test_among_many_guides_one_that_raises_fails_only_its_own_request():
    engine = stand_in_engine(Sizes(PAGE, MAX_LEN, 32, 64, 2, vocab_size=VOCAB), 400)
    requests = [Request([i % 4, i // 8], SamplingParams(20), guide=NoRepeats(i // 8)) for i in range(32)]
    requests[20].guide.masks = mock.Mock(side_effect=IndexError("a client's fault"))
    list(engine.run(requests))
    assert "a client's fault" in requests.pop(20).error
    assert [request.tokens.tolist() for request in requests] == [solo(request)[0] for request in requests]


def test_the_device_stops_a_request_in_the_middle_of_a_call():
    engine = stand_in_engine(Sizes(PAGE, MAX_LEN, 1, 8, decode_steps=8), 10)
    list(engine.run([Request([1, 2, 3], SamplingParams(4))]))
    assert len(engine.runner.slots[0]) == 3 + 4 - 1


def test_an_abort_at_any_moment_of_a_requests_arrival_leaves_nothing_waiting():
    engine = stand_in_engine(Sizes(PAGE, MAX_LEN, 1, 8), 10)

    class AbortedAsItIsRead(Request):
        def __getattribute__(self, name):
            value = super().__getattribute__(name)
            if name == "finish_reason" and next(reads) == moment:
                engine.abort(self)
            return value

    for moment in range(4):  # noqa: B007
        reads = itertools.count()
        engine.submit(request := AbortedAsItIsRead([1, 2], SamplingParams(20)))
        while not engine.idle:
            engine.step()
        assert request.finish_reason == "abort" and engine.load == (0, 0, 10)


def test_a_key_covers_the_whole_prefix_and_the_lookahead():
    def keys(tokens, lookahead=0):
        return page_keys(Request(tokens, SamplingParams()), 2, lookahead)

    assert keys([1, 2, 3, 4, 5]) == keys([1, 2, 3, 4])
    assert keys([1, 2, 3, 4])[1] != keys([0, 2, 3, 4])[1]
    assert len(keys([1, 2, 3, 4], lookahead=1)) == 1
    assert keys([1, 2, 3], lookahead=1) != keys([1, 2, 4], lookahead=1)


def test_blank_pages_go_first_and_then_the_end_of_the_oldest_prefix():
    pool = PagePool(5)
    old, new = [pool.take(), pool.take()], [pool.take(), pool.take()]
    for page, key in zip(old + new, [b"a", b"b", b"c", b"d"], strict=True):
        pool.publish(page, key)
    pool.release(old)
    pool.release(new)
    assert pool.take() not in old + new
    assert pool.take() == old[1]
    assert (pool.find([b"a", b"b"]), pool.find([b"c", b"d"]), pool.find([b"b", b"c"])) == (old[:1], new, [])


@pytest.mark.parametrize("page", [-1, 6, 7])
def test_a_page_outside_the_pool_is_refused(page):
    sizes = Sizes(PAGE, 16, 2, 8)
    scheduler = stand_in_engine(sizes, 6).scheduler
    scheduler.add(request := Request([1] * 7, SamplingParams()))
    plan = scheduler.plan()
    request.pages[1] = page
    with pytest.raises(ValueError, match=f"page {page}; the pool's pages are 0 to 5"):
        pack(plan.spans, plan.bucket, sizes, 6)
