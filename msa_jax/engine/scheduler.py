"""Chooses each step's requests and gives them pages.

The next step is planned while the last one still runs. That is safe because the device runs steps in order: a page
may be shared as soon as the step that fills it is planned, and reused as soon as its holder is known to be finished.
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from msa_jax.engine.buckets import Bucket, Sizes
from msa_jax.engine.pages import PagePool, page_keys
from msa_jax.engine.request import Request


class Row(NamedTuple):
    """One request's part in a step."""

    request: Request
    sealed: int
    """Positions before this one must not be written."""
    emits: bool
    """Whether the step gives it tokens. A prefill chunk does only if it is the last."""
    start: int = 0
    end: int = 0
    """The positions of a prefill chunk. In decode, the device knows where the request stands."""


class Plan(NamedTuple):
    bucket: Bucket
    rows: list[Row]

    def by_rank(self, num_ranks: int) -> list["Plan"]:
        plans = [Plan(self.bucket, []) for _ in range(num_ranks)]
        for row in self.rows:
            plans[row.request.rank].rows.append(row)
        return plans


class Scheduler:
    """First come, first served, with prefill before decode. When pages run out, the youngest request starts over."""

    def __init__(self, sizes: Sizes, num_pages: int) -> None:
        self.sizes = sizes
        self.pool = PagePool(num_pages)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0
        self._seats = list(range(sizes.max_batch))
        self.buckets = sizes.buckets()

    def add(self, requests: Iterable[Request]) -> None:
        self.waiting.extend(requests)

    def plan(self) -> Plan | None:
        """The next step, or None if nothing can run before the step in flight is collected."""
        self.retire()
        return self.plan_of_kind(decode=False) or self.plan_of_kind(decode=True)

    def plan_of_kind(self, decode: bool) -> Plan | None:
        """A decode step may be asked for only when there is no prefill step."""
        if not decode and (rows := self._prefill_rows()):
            num_rows = sum(row.end - row.start for row in rows)
            return Plan(next(b for b in self.buckets if not b.decode and b.num_rows >= num_rows), rows)
        if decode and (rows := self._decode_rows()):
            return Plan(next(b for b in self.buckets if b.decode and b.num_requests >= len(rows)), rows)
        return None

    def retire(self) -> None:
        """Take back the seats and pages of finished requests."""
        for request in [request for request in self.running if request.finish_reason]:
            self._evict(request)

    def seal(self, request: Request, computed: int) -> None:
        """Publish the pages that lie wholly within the request's first `computed` positions."""
        if request.tape is None and (whole := computed // self.sizes.page_size) > request.sealed:
            keys = page_keys(request, self.sizes.page_size, self.sizes.lookahead)
            for index in range(request.sealed, min(whole, len(keys))):
                self.pool.publish(request.pages[index], keys[index])
                request.sealed = index + 1

    def _prefill_rows(self) -> list[Row]:
        unfinished = [request for request in self.running if request.prefilled < request.prefill_len]
        # A prefill step reads all the weights however few its tokens, so it waits until it can seat several requests.
        if not unfinished and len(self._seats) < min(len(self.waiting), self.sizes.max_batch // 8):
            return []
        rows: list[Row] = []
        budget = self.sizes.chunk_size
        while budget and len(rows) < self.sizes.prefill_requests:
            if (request := unfinished.pop() if unfinished else self._admit()) is None:
                break
            start, end = request.prefilled, min(request.prefilled + budget, request.prefill_len)
            emits = end == request.prefill_len and not request.scoring
            rows.append(Row(request, request.sealed * self.sizes.page_size, emits, start, end))
            request.prefilled = end
            request.in_flight += emits
            self.seal(request, end)
            budget -= end - start
        return rows

    def _admit(self) -> Request | None:
        """Seat the next waiting request, with pages for its whole prompt, so that a prefill is never preempted."""
        while self.waiting and self.waiting[0].finish_reason:
            self.waiting.popleft()
        if not self.waiting or not self._seats:
            return None
        request, page_size = self.waiting[0], self.sizes.page_size
        # The last token is always computed, for its logits. Scoring needs the logits of all.
        reusable = 0 if request.scoring or request.tape else (len(request.tokens) - 1) // page_size
        found = self.pool.find(page_keys(request, page_size, self.sizes.lookahead)[:reusable])
        missing = self.sizes.pages_for(len(request.tokens)) - len(found)
        # A spare page for each running request keeps the newcomer from being preempted at once.
        if missing + len(self.running) > self.pool.num_free - self.pool.count_idle(found):
            return None
        self.pool.hold(found)
        request.pages.extend(found + [self.pool.take() for _ in range(missing)])
        request.sealed, request.prefilled, request.prefill_len = len(found), len(found) * page_size, len(request.tokens)
        if len(request.tokens) == request.prompt_len:
            request.cached = request.prefilled
        request.seat = self._seats.pop()
        self.running.append(self.waiting.popleft())
        return request

    def _decode_rows(self) -> list[Row]:
        active = [request for request in self.running if len(request.tokens) + request.in_flight < request.final_len]
        missing = [max(self.sizes.pages_for(len(r.tokens) + r.in_flight) - len(r.pages), 0) for r in active]
        while sum(missing) > self.pool.num_free:
            # Only a request whose tokens are all known can start over, and the step in flight may free pages.
            if any(request.in_flight or request.scoring for request in self.running):
                return []
            missing.pop()
            self._evict(active[-1])
            self.waiting.appendleft(active.pop())
            self.preemptions += 1
        for request, count in zip(active, missing, strict=True):
            request.pages.extend(self.pool.take() for _ in range(count))
            request.in_flight += 1
        return [Row(request, request.sealed * self.sizes.page_size, True) for request in active]

    def _evict(self, request: Request) -> None:
        self.running.remove(request)
        self.pool.release(request.pages)
        del request.pages[:]
        self._seats.append(request.seat)
