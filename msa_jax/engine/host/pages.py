"""Who holds each page, and which pages can be found again by their tokens.

One page id addresses K, V and the index keys of every layer, a draft's too, so they are shared and freed together.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from msa_jax.engine.host.request import Request


def page_keys(request: Request, page_size: int, lookahead: int) -> list[bytes]:
    """A key for each whole page of the request, which stands for all that the page's contents depend on.

    That is every token and embedding up to the page's end, and `lookahead` more tokens where a draft reads ahead.
    """
    keys = request.page_keys
    for start in range(len(keys) * page_size, len(request.tokens) - lookahead - page_size + 1, page_size):
        digest = hashlib.sha256(keys[-1] if keys else request.namespace)
        digest.update(request.tokens[start : start + page_size + lookahead])
        for part in request.embedded:
            if part.start < start + page_size and start < part.end:
                digest.update(repr((part.start, part.end, part.key)).encode())
        keys.append(digest.digest())
    return keys


class PagePool:
    """Counts the holders of each page. A published page outlives its last holder until its room is needed."""

    def __init__(self, num_pages: int) -> None:
        self._holders = [0] * num_pages
        self._blank = list(reversed(range(num_pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Published pages that nobody holds, least recently used first."""
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self.scorers: dict[bytes, Request] = {}
        """For a published key, a request that has the scores of the tokens up to there."""

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages published under the longest run of leading keys."""
        pages = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            pages.append(page)
        return pages

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            self._unpublish(page)
        self._holders[page] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def withdraw(self, keys: Iterable[bytes]) -> None:
        """The pages under these keys cannot be found any more. Those who hold them keep them."""
        for page in [self._page_of[key] for key in keys if key in self._page_of]:
            self._unpublish(page)
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that a prefix is evicted after what follows it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def _unpublish(self, page: int) -> None:
        key = self._key_of.pop(page)
        del self._page_of[key]
        self.scorers.pop(key, None)
