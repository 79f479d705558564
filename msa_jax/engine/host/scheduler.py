"""Plans each call to the device, and writes its results into the requests.

Nothing here depends on time or chance, so processes that are given the same requests make the same plans.
"""

import itertools
import math
from collections.abc import Sequence

from msa_jax.engine.host.buckets import Bucket, Sizes
from msa_jax.engine.host.pacing import Pace, pace, rungs
from msa_jax.engine.host.plan import NOT_FINITE, Logprobs, Plan, Results, Span, describe
from msa_jax.engine.host.rank import Rank
from msa_jax.engine.host.request import Request


class Scheduler:
    """The ranks meet in every expert layer, so all run each call in one bucket, an idle one with no live row."""

    def __init__(self, sizes: Sizes, num_pages: int, num_ranks: int = 1) -> None:
        self.sizes = sizes
        self.ranks = [Rank(sizes, num_pages) for _ in range(num_ranks)]
        self.buckets = sizes.buckets()
        self.num_prefilled = 0
        self.num_generated = 0

    def reset(self, num_pages: int) -> None:
        """Forget every request and every cached page."""
        self.ranks = [Rank(self.sizes, num_pages) for _ in self.ranks]

    def add(self, request: Request) -> None:
        """A request goes to the rank that has the fewest, and among those, to the one that holds most of its prefix."""
        if len(self.ranks) > 1:
            costs = [(len(r.waiting) + len(r.running), -len(r.pool.find(r.keys(request)))) for r in self.ranks]
            request.rank = costs.index(min(costs))
        self.ranks[request.rank].waiting.add(request)

    @staticmethod
    def abort(request: Request) -> None:
        """Safe at any moment and from any thread: the pages are taken back by the next `retire`."""
        request.finish_reason = request.finish_reason or "abort"

    @staticmethod
    def fail(request: Request, cause: str) -> None:
        if not request.finish_reason:
            request.error, request.finish_reason = cause, "error"

    def retire(self) -> None:
        for rank in self.ranks:
            rank.retire()

    def plan(self) -> Plan | None:
        """The next call, or None if nothing can run before the one in flight is collected.

        Every request that decodes is in it. With prompts beside them it is one step, and otherwise several.
        """
        self.retire()
        for rank in self.ranks:
            rank.make_room()
        decoders = [rank.decoders(steps=1) for rank in self.ranks]
        paced = self._pace(max(map(len, decoders)))
        by_rank = [rank.prompt_spans(paced) for rank in self.ranks]
        if any(by_rank):
            bucket = self._mixed_bucket(by_rank, decoders)
        elif any(decoders):
            bucket = self._decode_bucket(decoders)
            if bucket.steps > 1:
                decoders = [rank.decoders(bucket.steps) for rank in self.ranks]
        else:
            return None
        for spans, requests in zip(by_rank, decoders, strict=True):
            spans += map(self._decode_span, requests)
        spans = [span for spans in by_rank for span in spans]
        for span in spans:
            span.isolated = span.request.isolated
            if span.emits:
                span.request.in_flight += bucket.steps
                if span.from_prompt and (rules := span.request.rules):
                    with span.keeping_errors():
                        span.rules_state = rules.state(span.request.tokens, span.request.prompt_len)
        contexts = [[span.start for span in spans] for spans in by_rank]
        return Plan(self.sizes.variant(bucket, all(span.request.greedy for span in spans), contexts), by_rank)

    def _pace(self, most_decoders: int) -> Pace:
        if len(self.ranks) == 1 or not self.sizes.paced:
            return Pace(self.sizes.chunk_size)
        chunks = [self.sizes.prompt_room(bucket, most_decoders) for bucket in rungs(self.buckets)]
        return pace([rank.backlog() for rank in self.ranks], chunks)

    def _mixed_bucket(self, prompts: list[list[Span]], decoders: list[list[Request]]) -> Bucket:
        tokens = [sum(span.count for span in spans) for spans in prompts]
        rows = max(count + len(own) * self.sizes.width for count, own in zip(tokens, decoders, strict=True))
        return next(bucket for bucket in self.buckets if bucket.chunk and bucket.num_rows >= rows)

    def _decode_bucket(self, decoders: list[list[Request]]) -> Bucket:
        count = max(map(len, decoders))
        bucket = next(bucket for bucket in self.buckets if not bucket.chunk and bucket.num_requests >= count)
        plan = Plan(bucket, [[*map(self._decode_span, requests)] for requests in decoders])
        # Masks and forced choices come from the host. Rules beside a recording are too rare for a program of their own.
        single = any(span.guided or span.forced for span in plan.spans) or (plan.needs.rules and plan.needs.recording)
        return bucket._replace(steps=1) if single else bucket

    def _decode_span(self, request: Request) -> Span:
        start = len(request.tokens) + request.in_flight - 1
        return Span(request, start, self.sizes.width, from_prompt=False, sealed=request.sealed * self.sizes.page_size)

    def update(self, plan: Plan, results: Sequence[Results]) -> list[Request]:
        """Take in each rank's results. Returns the requests that have new tokens, or that this finishes."""
        lengths = [(span.request, len(span.request.tokens)) for span in plan.spans if not span.request.finish_reason]
        for rank, spans, result in zip(self.ranks, plan.by_rank, results, strict=True):
            if result.chosen is not None:
                _record_choices(spans, result)
            self._take_chunks(spans, result.scores)
            self._take_outputs(rank, spans, result, plan.bucket.steps)
        return [request for request, length in lengths if len(request.tokens) > length or request.finish_reason]

    def _take_chunks(self, spans: list[Span], scores: Logprobs | None) -> None:
        """Take in what the prompts' chunks yield. Their rows come first in a batch, end to end."""
        first_row = 0
        for span in spans:
            if not span.from_prompt:
                break
            if not span.void:
                self._take_chunk(span, scores, first_row)
            first_row += span.count

    def _take_chunk(self, span: Span, scores: Logprobs | None, first_row: int) -> None:
        request, end = span.request, span.start + span.count
        self.num_prefilled += span.count
        # Even a finished request takes its scores, since others may borrow them.
        if span.scores:
            assert scores is not None
            _take_scores(span, scores, first_row)
            if len(request.prompt_logprobs) < min(end, request.prompt_len - 1):
                return self._meet_nan(request, len(request.prompt_logprobs) + 1)
        if end == request.final_len:
            request.finish_reason = request.finish_reason or "length"

    def _take_outputs(self, rank: Rank, spans: list[Span], result: Results, steps: int) -> None:
        """Give each request that was to get tokens those tokens, or the error that came in their place."""
        tokens, num_tokens, drafted = result.tokens.tolist(), result.num_tokens.tolist(), result.drafted.tolist()
        for b, span in enumerate(spans):
            if not span.emits:
                continue
            request = span.request
            request.in_flight -= steps
            if span.error:
                self.fail(request, span.error)
            if not (request.finish_reason or span.void):
                self._take_tokens(request, tokens[b], num_tokens[b], drafted[b], result.logprobs, b)
                rank.seal(request, len(request.tokens) - 1)
                if request.guide and result.next_drafts is not None:
                    request.drafts = [token for token in result.next_drafts[b, -1].tolist() if token >= 0]

    def _take_tokens(
        self,
        request: Request,
        tokens: list[list[int]],
        num_tokens: list[int],
        drafted: list[int],
        logprobs: Logprobs | None,
        b: int,
    ) -> None:
        """The host has the last word on where a request ends. The device stops it only to save work."""
        for step, count in enumerate(num_tokens):
            if request.finish_reason or not count:
                return
            request.drafted += drafted[step]
            before = len(request.tokens)
            for token in tokens[step][:count]:
                self._append(request, token)
                if request.finish_reason or token == NOT_FINITE:
                    break
            taken = len(request.tokens) - before
            request.accepted += min(taken, count - 1)
            self.num_generated += taken
            if logprobs is not None and request.params.logprobs is not None:
                where = b, step, slice(taken)
                request.logprobs += logprobs.of_token[where].tolist()
                request.top_logprobs += _likeliest(logprobs, where, request.params.logprobs)

    def _append(self, request: Request, token: int) -> None:
        if token == NOT_FINITE:
            return self._meet_nan(request, len(request.tokens))
        request.tokens.append(token)
        try:
            if (request.text is not None and request.text.push(token)) or token in request.stop_ids:
                request.finish_reason = "stop"
            elif len(request.tokens) >= request.final_len:
                request.finish_reason = "length"
            elif request.guide is not None:
                request.guide.push(token)
        except Exception as error:  # A client's code may raise anything, and the other requests must go on.
            self.fail(request, describe(error))

    def _meet_nan(self, request: Request, index: int) -> None:
        """The logits for token `index` are not finite. That fails a request only if it computed all of its pages.

        Attention multiplies later values by 0, so one NaN also spoils the pages before it, which others may share.
        """
        if request.shares_pages:
            self.ranks[request.rank].isolate(request)
        else:
            self.fail(request, _not_finite(index))


def _take_scores(span: Span, scores: Logprobs, first_row: int) -> None:
    """Extend the scores of the request's prompt to the span's end, or up to the first that is not finite."""
    request, known = span.request, len(span.request.prompt_logprobs)
    assert request.num_prompt_logprobs is not None
    if span.lender:
        request.prompt_logprobs += span.lender.prompt_logprobs[known : span.start]
        request.prompt_top_logprobs += span.lender.prompt_top_logprobs[known : span.start]
    if len(request.prompt_logprobs) < span.start:  # It, or its lender, has met a NaN.
        return
    origin = first_row - span.start
    first, end = origin + len(request.prompt_logprobs), origin + min(span.start + span.count, request.prompt_len - 1)
    finite = list(itertools.takewhile(math.isfinite, scores.of_token[first:end].tolist()))
    request.prompt_logprobs += finite
    request.prompt_top_logprobs += _likeliest(scores, slice(first, first + len(finite)), request.num_prompt_logprobs)


def _record_choices(spans: list[Span], result: Results) -> None:
    """Write a call's blocks and experts on the tapes, before its tokens are appended. Rejected drafts are left out."""
    positions = [span.start if span.from_prompt else len(span.request.tokens) - 1 for span in spans]
    for chosen, num_tokens, drafted in zip(result.chosen, result.num_tokens.T, result.drafted.T, strict=True):
        first_row = 0
        for b, span in enumerate(spans):
            request, num_kept, num_rows = span.request, span.count, span.count
            if not span.from_prompt:
                num_kept = int(num_tokens[b])
                num_rows = 1 + int(drafted[b]) if num_kept else 0  # A request that has stopped is padding.
            if request.tape and request.tape.recording and not request.finish_reason:
                request.tape.write(positions[b], chosen[first_row : first_row + num_kept])
            positions[b] += num_kept
            first_row += num_rows


def _likeliest(logprobs: Logprobs, where: slice | tuple, count: int) -> list[dict[int, float]]:
    ids, values = logprobs.top_ids[where][:, :count].tolist(), logprobs.top[where][:, :count].tolist()
    return [dict(zip(*pair, strict=True)) for pair in zip(ids, values, strict=True)]


def _not_finite(index: int) -> str:
    return f"the logits for token {index} are not finite: a weight may be NaN, or an activation may overflow"
