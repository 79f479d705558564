"""The requests that wait for a seat."""

from collections import OrderedDict, deque
from collections.abc import Hashable

from msa_jax.engine.host.request import Request


class Waiting:
    """Each client has a queue of its own, and the clients take turns."""

    def __init__(self) -> None:
        self._queues: OrderedDict[Hashable, deque[Request]] = OrderedDict()
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, request: Request) -> None:
        self._queues.setdefault(request.client, deque()).append(request)
        self._size += 1

    def put_back(self, request: Request) -> None:
        """A request that lost its seat is its client's next, and its client has the next turn."""
        self._queues.setdefault(request.client, deque()).appendleft(request)
        self._queues.move_to_end(request.client, last=False)
        self._size += 1

    def heads(self) -> list[Request]:
        """Each client's next request, in the order of their turns."""
        return [queue[0] for queue in self._queues.values()]

    def take(self, head: Request) -> None:
        """Remove one of `heads`. Its client's next turn comes after all others'."""
        queue = self._queues[head.client]
        queue.popleft()
        self._size -= 1
        self._queues.move_to_end(head.client)
        if not queue:
            del self._queues[head.client]

    def drop_finished(self) -> None:
        """Those behind a head that is not finished go once they are heads themselves."""
        while finished := [head for head in self.heads() if head.finish_reason]:
            for head in finished:
                self.take(head)
