"""The scheduler against a mock device, whose pages record which sequence wrote each slot."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msa_jax.engine.batch import pack
from msa_jax.engine.buckets import Sizes
from msa_jax.engine.pages import PagePool, page_keys
from msa_jax.engine.request import Request, SamplingParams
from msa_jax.engine.scheduler import Scheduler

PAGE = 4


def next_token(tokens):
    return hash(tuple(tokens)) % 3


class MockDevice:
    """Runs a step at launch, as the device would in order, and checks every slot that the step reads or writes."""

    def __init__(self, draft_len, rng):
        self.slots, self.seats, self.draft_len, self.rng = {}, {}, draft_len, rng

    def run(self, plan):
        results = []
        for request, sealed, _, start, end in plan.rows:
            if plan.bucket.decode:
                tokens = self.seats[request.seat]
                start, garbage = len(tokens) - 1, 2 * self.draft_len
                for _ in range(self.rng.integers(self.draft_len + 1)):
                    tokens = [*tokens, next_token(tokens)]
            else:
                tokens, garbage = request.tokens[:end].tolist(), self.draft_len
            assert start >= sealed
            for position in range(start, max(len(tokens), start + 1 + garbage)):
                content = tokens[: position + 1] if position < len(tokens) else None
                self.slots[request.pages[position // PAGE], position % PAGE] = content
            for position in range(len(tokens)):
                assert self.slots[request.pages[position // PAGE], position % PAGE] == tokens[: position + 1]
            self.seats[request.seat] = [*tokens, next_token(tokens)]
            results.append(self.seats[request.seat][start + 1 if plan.bucket.decode else end :])
        return results


@settings(max_examples=300, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32), spare=st.integers(0, 20), draft_len=st.integers(0, 3), chunk=st.integers(1, 30))
def test_every_request_reads_only_its_own_history_and_every_page_comes_back(seed, spare, draft_len, chunk):
    rng = np.random.default_rng(seed)
    sizes = Sizes(PAGE, 40, int(rng.choice([1, 3, 16])), chunk, draft_len, lookahead=draft_len)
    scheduler, device = Scheduler(sizes, sizes.table_width + spare), MockDevice(draft_len, rng)
    stem = rng.integers(0, 3, 30).tolist()
    prompts = [stem[: rng.integers(30)] + rng.integers(0, 3, rng.integers(1, 9)).tolist() for _ in range(20)]
    requests = [Request(p, SamplingParams(int(rng.integers(1, 30))), max_len=sizes.max_len) for p in prompts]
    arrivals, previous = list(requests), []
    for _ in range(5000):
        while arrivals and rng.random() < 0.5:
            scheduler.waiting.append(arrivals.pop())
        if rng.random() < 0.02:
            rng.choice(requests).abort()
        plan = scheduler.plan()
        launched = list(zip(plan.rows, device.run(plan), strict=True)) if plan else []
        for row, tokens in previous:
            row.request.in_flight -= row.emits
            if row.emits and not row.request.finish_reason:
                for token in tokens[: row.request.final_len - len(row.request.tokens)]:
                    row.request.append(token)
                scheduler.seal(row.request, len(row.request.tokens) - 1)
        previous = launched
        if all(request.finish_reason for request in requests):
            break
    scheduler.retire()
    assert scheduler.pool.num_free == sizes.table_width + spare
    for request, expected in zip(requests, prompts, strict=True):
        while len(expected) < request.final_len:
            expected.append(next_token(expected))
        assert request.finish_reason == "abort" or request.tokens.tolist() == expected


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


def test_the_default_gpu_ladder_is_short():
    buckets = Sizes(128, 2**20, 128, 8192).buckets()
    assert [b.num_rows for b in buckets] == [1, 4, 16, 64, 128, 512, 2048, 8192]
    assert [b.max_q_len for b in Sizes(128, 2**20, 3, 100, draft_len=3).buckets()] == [4, 4, 100]


@pytest.mark.parametrize("page", [-1, 6, 7])
def test_a_page_outside_the_pool_is_refused(page):
    sizes = Sizes(PAGE, 16, 2, 8)
    scheduler = Scheduler(sizes, 6)
    scheduler.waiting.append(request := Request([1] * 7, SamplingParams()))
    plan = scheduler.plan()
    request.pages[1] = page
    with pytest.raises(ValueError, match=f"page {page}; the pool's pages are 0 to 5"):
        pack(plan, sizes, 6)
