"""The shapes that are timed, and the least time that an H100 could take for them."""

import dataclasses

import numpy as np

K = 1024
PAGE, DIM, HEADS, TOP_K = 128, 128, 16, 16
POOL_PAGES = 65536

# The best rates measured on an H100 80GB HBM3, per microsecond.
BYTES = 3.13e6
FP8_FLOPS = 1487e6
BF16_FLOPS = 790e6


@dataclasses.dataclass(frozen=True)
class Case:
    q_len: int
    contexts: tuple[int, ...]
    """One for each request."""
    groups: int = 4
    skewed: bool = False
    """Whether attention gets a selection like real text's, and not the one that random keys give."""

    @property
    def decode(self) -> bool:
        return self.q_len <= 32

    @property
    def rows(self) -> int:
        return self.q_len * len(self.contexts)

    @property
    def width(self) -> int:
        return -(-max(self.contexts) // PAGE)

    @property
    def calls(self) -> int:
        """In one timed program, each with a page table of its own, so that no call finds its pages in L2."""
        return 32 if self.decode else 2

    def skewed_selection(self) -> np.ndarray:
        """Every row takes the first block, and most of the blocks that the rest of its 64-token stretch takes."""
        rng, block, out = np.random.default_rng(0), np.arange(self.width), []
        for context in self.contexts:
            for start in range(context - self.q_len, context, 64):
                own = np.arange(start, min(start + 64, context))[:, None, None] // PAGE
                shape = (len(own), self.groups, self.width)
                scores = rng.normal(size=shape[1:]) + 0.15 * rng.standard_normal(shape, np.float32)
                scores = np.where((block == 0) | (block == own), np.inf, np.where(block < own, scores, -np.inf))
                out.append(np.sort(np.argpartition(-scores, TOP_K)[..., :TOP_K]))
        return np.concatenate(out).astype(np.int32)

    def floor(self, kv_bytes: int = 1) -> float:
        """Microseconds: the bytes read in decode, the arithmetic in prefill."""
        positions = [t for context in self.contexts for t in range(context - self.q_len, context)]
        if self.decode:
            pages = sum(min(t // PAGE + 1, TOP_K) for t in positions) * self.groups
            return (sum(self.contexts) * DIM + pages * 2 * PAGE * DIM * kv_bytes) / BYTES
        scored = sum(t + 1 for t in positions)
        attended = sum(min(t // PAGE, TOP_K - 1) * PAGE + t % PAGE + 1 for t in positions)
        return self.groups * DIM * (2 * scored / FP8_FLOPS + 4 * HEADS * attended / BF16_FLOPS)


CASES = {
    "D1": Case(1, (8 * K,)),
    "D2": Case(1, (K * K,)),
    "D3": Case(1, (128 * K,) * 8),
    "D4": Case(1, (128 * K,) * 32),
    "D5": Case(1, (8 * K,) * 128),
    "D6": Case(4, (128 * K,) * 32),
    "D7": Case(4, (200064,) * 16, groups=1),
    "D8": Case(4, (8 * K,) * 4),
    "P1": Case(8 * K, (8 * K,)),
    "P2": Case(8 * K, (128 * K,)),
    "P3": Case(8 * K, (512 * K,)),
    "P4": Case(K, (32 * K,) * 8),
    "P5": Case(8 * K, (K * K,)),
    "ragged": Case(1, (512 * K,) + (4 * K,) * 31),
    "skewed decode": Case(4, (128 * K,) * 32, skewed=True),
    "skewed prefill": Case(8 * K, (128 * K,), skewed=True),
}
