"""Data-parallel scheduling: each rank of the `data` axis has its own requests, seats and pages."""

from collections.abc import Iterable

from msa_jax.engine.buckets import Sizes
from msa_jax.engine.pages import page_keys
from msa_jax.engine.request import Request
from msa_jax.engine.scheduler import Plan, Scheduler


class Ranks:
    """A `Scheduler` for each rank, behind the interface of one.

    The ranks meet in every expert layer, so all run each step, in one bucket. A rank with nothing to do runs it with no
    live row. Nothing here depends on time or chance, so processes that are given the same requests make the same plans.
    """

    def __init__(self, sizes: Sizes, num_pages: int, count: int) -> None:
        self.sizes = sizes
        self.schedulers = [Scheduler(sizes, num_pages) for _ in range(count)]

    def add(self, requests: Iterable[Request]) -> None:
        """A request goes to the rank that has the fewest, and among those, to the one that holds most of its prefix."""
        for request in requests:
            keys = page_keys(request, self.sizes.page_size, self.sizes.lookahead)
            costs = [(len(s.waiting) + len(s.running), -len(s.pool.find(keys))) for s in self.schedulers]
            request.rank = costs.index(min(costs))
            self.schedulers[request.rank].add([request])

    def plan(self) -> Plan | None:
        self.retire()
        for decode in (False, True):
            plans = [plan for scheduler in self.schedulers if (plan := scheduler.plan_of_kind(decode))]
            if plans:
                return Plan(max(plan.bucket for plan in plans), [row for plan in plans for row in plan.rows])
        return None

    def retire(self) -> None:
        for scheduler in self.schedulers:
            scheduler.retire()

    def seal(self, request: Request, computed: int) -> None:
        self.schedulers[request.rank].seal(request, computed)
