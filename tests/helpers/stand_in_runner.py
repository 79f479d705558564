"""A runner with no device. Like the real one it sees only packed batches, and its pages record who wrote each slot."""

import functools

import numpy as np

from msa_jax.engine.host.batch import pack, pack_embeddings, unpack
from msa_jax.engine.host.plan import NOT_FINITE, Logprobs, Results

VOCAB, POISON = 4, 9
"""After `POISON`, which only a prompt can hold, the logits are not finite."""


def next_token(history, forbidden=0):
    if POISON in history:
        return NOT_FINITE
    ranked = [(hash(tuple(history)) // 7 + i) % VOCAB for i in range(VOCAB)]
    return next(token for token in ranked if not forbidden >> token & 1)


def score(history, token):
    return np.nan if POISON in history else -float(hash((*history, token)) % 1000)


class StandIn:
    def __init__(self, sizes, num_pages, num_ranks, rng):
        self.sizes, self.num_pages, self.num_ranks, self.rng = sizes, num_pages, num_ranks, rng
        self.slots = [{} for _ in range(num_ranks)]
        self.seats = [{} for _ in range(num_ranks)]
        self.plans = []

    def launch(self, plan):
        self.prepare_layers(plan)
        return self.launch_next_tokens(plan, [None] * self.num_ranks)

    def prepare_layers(self, plan):
        self.plans.append(plan)
        self._packed = [
            (pack(spans, plan.bucket, self.sizes, self.num_pages), pack_embeddings(spans, plan.bucket, 1, np.int32))
            for spans in plan.by_rank
        ]
        return self.launch_layers

    def launch_layers(self):
        """Here the second half does all the work."""

    def launch_next_tokens(self, plan, forbidden):
        return [
            self._call(rank, spans, plan.bucket, *self._packed[rank], forbidden[rank])
            for rank, spans in enumerate(plan.by_rank)
        ]

    def read(self, launched):
        return launched

    def _call(self, rank, spans, bucket, packed, embeddings, masks):
        batch = unpack(packed, bucket, self.sizes)
        assert batch.count.sum() <= bucket.num_rows
        assert (batch.count * batch.from_prompt).sum() <= bool(bucket.chunk) * self.sizes.chunk_size
        inputs = np.where(embeddings.given, embeddings.vectors[:, 0], batch.tokens).tolist()
        shape = len(spans), bucket.steps
        tokens, num_tokens, drafted = (
            np.zeros((*shape, self.sizes.width), int),
            np.zeros(shape, int),
            np.zeros(shape, int),
        )
        next_drafts = np.full((*shape, self.sizes.draft_len), -1)
        scores, first_row = np.zeros(bucket.num_rows), 0
        for b in range(len(spans)):
            run = functools.partial(self._run, self.slots[rank], batch.page_table[b].tolist(), batch.sealed[b])
            seat, start, count = int(batch.seat[b]), int(batch.start[b]), int(batch.count[b])
            forbidden = masks[b, :, 0].tolist() if batch.guided[b] else [0] * self.sizes.width
            for step in range(bucket.steps):
                if batch.from_prompt[b]:
                    history = run(start, inputs[first_row : first_row + count], self.sizes.draft_len - 1)
                    targets = [*batch.tokens[first_row + 1 : first_row + count].tolist(), int(batch.ahead[b, 0])]
                    for i, target in enumerate(targets):
                        scores[first_row + i] = score(history[: start + i + 1], target)
                    first_row += count
                    new = [next_token(history, forbidden[0])]
                elif self.seats[rank][seat] is None:
                    break
                else:
                    position, last, drafts = self.seats[rank][seat]
                    history = run(position, [last], 0)
                    new = [next_token(history, forbidden[0])]
                    drafted[b, step] = len(drafts)
                    while len(new) <= len(drafts) and new[-1] == drafts[len(new) - 1]:
                        history = run(len(history), new[-1:], 0)
                        new.append(next_token(history, forbidden[len(new)]))
                    run(len(history), [], max(drafted[b, step] + 1 - len(new), self.sizes.draft_len - 1))
                tokens[b, step, : len(new)], num_tokens[b, step] = new, len(new)
                stopped = set(new) & {NOT_FINITE, *batch.stop_ids[b]} or len(history) + 1 >= batch.final_len[b]
                drafts = self._drafts([*history, new[-1]])
                next_drafts[b, step, : len(drafts)] = drafts
                self.seats[rank][seat] = None if stopped else (len(history), new[-1], drafts)
        none = np.zeros((bucket.num_rows, 0))
        return Results(tokens, num_tokens, drafted, None, next_drafts, Logprobs(scores, none, none))

    def _drafts(self, history):
        """Most are what would follow with no guide."""
        drafts = []
        for _ in range(self.rng.randrange(self.sizes.width)):
            drafts.append((next_token(history + drafts) + (self.rng.random() < 0.3)) % VOCAB)
        return drafts

    def _run(self, slots, pages, sealed, start, inputs, num_rejected):
        """Reads the history before `start`, and writes `inputs` and then rubbish, as rejected drafts do.

        As in attention, where 0 times NaN is NaN, `POISON` also spoils the slots of the inputs before it.
        """
        size, history, spoiled = self.sizes.page_size, [], False
        assert start >= sealed
        for position in range(start):
            before, value, is_nan = slots[pages[position // size], position % size]
            assert before == hash(tuple(history))
            history.append(value)
            spoiled |= is_nan
        for position, value in enumerate([*inputs, *[None] * num_rejected], start):
            written = hash(tuple(history)), value, spoiled or POISON in inputs
            slots[pages[position // size], position % size] = value is not None and written
            history += [] if value is None else [value]
        return [POISON, *history[1:]] if spoiled else history
