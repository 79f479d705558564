"""One rank of the mesh's `data` axis: its queue, its seats and its pages. With no mesh there is one.

The next call is planned while the last one still runs. That is safe because the device runs calls in order: a page may
be shared as soon as the call that fills it is planned, and reused as soon as its holder has left its seat.
"""

from collections import deque

from msa_jax.engine.host.buckets import Sizes
from msa_jax.engine.host.pages import PagePool, page_keys
from msa_jax.engine.host.plan import Span
from msa_jax.engine.host.request import Request


class Rank:
    """First come, first served. When pages run out, the youngest request starts over."""

    def __init__(self, sizes: Sizes, num_pages: int) -> None:
        self.sizes = sizes
        self.pool = PagePool(num_pages)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0
        self._seats = list(range(sizes.max_batch))

    def keys(self, request: Request) -> list[bytes]:
        return page_keys(request, self.sizes.page_size, self.sizes.lookahead)

    def decoders(self, steps: int) -> list[Request]:
        """The requests that decode, now with pages for `steps` more steps in which every draft is accepted."""
        decoders = []
        for request in [request for request in self.running if request.decoding]:
            longest = len(request.tokens) + (request.in_flight + steps - 1) * self.sizes.width
            needed = self.sizes.pages_for(min(longest, request.final_len - 1))
            while request.seat is not None and len(request.pages) < needed:
                if self.pool.num_free:
                    request.pages.append(self.pool.take())
                else:
                    self._preempt(self.running[-1])
            if request.seat is not None:
                decoders.append(request)
        return decoders

    def prompt_spans(self) -> list[Span]:
        """Up to `chunk_size` tokens: of the prompt that is under way, then of waiting ones."""
        unfinished = [request for request in self.running if request.prefilled < request.prefill_len]
        # A step with a prompt costs far more than one without, so a full batch waits until it can seat several.
        if not unfinished and len(self._seats) < min(len(self.waiting), self.sizes.max_batch // 8):
            return []
        spans, budget = [], self.sizes.chunk_size
        while budget and (request := unfinished.pop() if unfinished else self._admit()):
            start, count = request.prefilled, min(budget, request.prefill_len - request.prefilled)
            span = Span(request, start, count, from_prompt=True, sealed=request.sealed * self.sizes.page_size)
            span.emits = start + count == request.prefill_len < request.final_len
            if request.scoring:
                span.scores, span.lender = True, self._lender(request, request.sealed)
            spans.append(span)
            request.prefilled += count
            self.seal(request, request.prefilled)
            budget -= count
        return spans

    def seal(self, request: Request, computed: int) -> None:
        """Publish the pages that lie wholly within the request's first `computed` positions."""
        page_size = self.sizes.page_size
        if request.seat is None or not request.shares_pages or computed // page_size <= request.sealed:
            return
        keys = self.keys(request)
        for index in range(request.sealed, min(computed // page_size, len(keys))):
            self.pool.publish(request.pages[index], keys[index])
            request.sealed = index + 1
            if request.num_prompt_logprobs is not None and request.sealed * page_size < request.prompt_len:
                self.pool.scorers[keys[index]] = request

    def isolate(self, request: Request) -> None:
        """Have the request start over on pages of its own, and keep others from those that it shared."""
        self.pool.withdraw(request.page_keys)
        request.isolated = True
        if request.seat is not None:
            self._preempt(request)

    def retire(self) -> None:
        """Take back the seats and pages of finished requests."""
        for request in [request for request in self.running if request.finish_reason]:
            self._unseat(request)
        while self.waiting and self.waiting[0].finish_reason:
            self.waiting.popleft()

    def _admit(self) -> Request | None:
        """Seat the next waiting request, with pages for its whole prompt."""
        while self.waiting and self.waiting[0].finish_reason:
            self.waiting.popleft()
        # A preempted request can start over only when all its tokens are known.
        if not self.waiting or not self._seats or self.waiting[0].in_flight:
            return None
        request = self.waiting[0]
        found = self._reusable_pages(request)
        missing = self.sizes.pages_for(len(request.tokens)) - len(found)
        # A spare page for each running request keeps the newcomer from being preempted at once.
        if missing + len(self.running) > self.pool.num_free - self.pool.count_idle(found):
            return None
        self.pool.hold(found)
        request.pages.extend(found + [self.pool.take() for _ in range(missing)])
        request.sealed = len(found)
        request.prefilled = len(found) * self.sizes.page_size
        request.prefill_len = len(request.tokens)
        if len(request.tokens) == request.prompt_len:
            request.cached = request.prefilled
        request.seat = self._seats.pop()
        self.running.append(self.waiting.popleft())
        return request

    def _reusable_pages(self, request: Request) -> list[int]:
        if not request.shares_pages:
            return []
        # The last token is always computed, for its logits.
        found = self.pool.find(self.keys(request)[: (len(request.tokens) - 1) // self.sizes.page_size])
        while found and request.scoring and not self._lender(request, len(found)):
            found.pop()
        return found

    def _lender(self, request: Request, num_pages: int) -> Request | None:
        """A request that has the scores that this one's first pages yield. The last is that of the token after them."""
        lender = self.pool.scorers.get(request.page_keys[num_pages - 1]) if num_pages else None
        if lender is None or lender.num_prompt_logprobs != request.num_prompt_logprobs:
            return None
        after = num_pages * self.sizes.page_size
        return lender if lender.tokens[after] == request.tokens[after] else None

    def _preempt(self, request: Request) -> None:
        self._unseat(request)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def _unseat(self, request: Request) -> None:
        assert request.seat is not None
        self.running.remove(request)
        self.pool.release(request.pages)
        del request.pages[:]
        self._seats.append(request.seat)
        request.seat = None
