"""The shapes that are timed, and the least time that an H100 could take for them."""

import dataclasses

import numpy as np

K = 1024
PAGE, DIM, HEADS, TOP_K = 128, 128, 16, 16
POOL_PAGES = 65536
OVERLAP = 0.996
"""The correlation at which 4 neighbouring tokens choose about 22 distinct blocks, as is reported of the real model."""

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
    heads: int = HEADS
    """In a group."""
    correlation: float = 0
    """Of each index query with the one before it."""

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

    def index_queries(self) -> np.ndarray:
        """`[rows, groups, DIM]`, unit-normal."""
        rows = np.random.default_rng(0).standard_normal((self.rows, self.groups, DIM), np.float32)
        for t in range(1, self.rows):
            rows[t] = self.correlation * rows[t - 1] + (1 - self.correlation**2) ** 0.5 * rows[t]
        return rows

    def floor(self, kv_bytes: int = 1) -> float:
        """Microseconds: the bytes read in decode, the arithmetic in prefill."""
        positions = [t for context in self.contexts for t in range(context - self.q_len, context)]
        if self.decode:
            pages = sum(min(t // PAGE + 1, TOP_K) for t in positions) * self.groups
            return (sum(self.contexts) * DIM + pages * 2 * PAGE * DIM * kv_bytes) / BYTES
        scored = sum(t + 1 for t in positions)
        attended = sum(min(t // PAGE, TOP_K - 1) * PAGE + t % PAGE + 1 for t in positions)
        return self.groups * DIM * (2 * scored / FP8_FLOPS + 4 * self.heads * attended / BF16_FLOPS)


# A name gives the kind of step, then requests x context. A request has one token in "decode" and four in "verify", and
# the requests of a "prefill" share 8,192 tokens. A case that names its heads has one group, as a device on a mesh does.
DECODE = {
    "decode-1x8K": Case(1, (8 * K,)),
    "decode-1x1M": Case(1, (K * K,)),
    "decode-8x128K": Case(1, (128 * K,) * 8),
    "decode-32x128K": Case(1, (128 * K,) * 32),
    "decode-128x8K": Case(1, (8 * K,) * 128),
    "verify-4x8K": Case(4, (8 * K,) * 4),
    "verify-32x128K": Case(4, (128 * K,) * 32),
    "verify-16x195K-16heads": Case(4, (200064,) * 16, groups=1),
}
PREFILL = {
    "prefill-1x8K": Case(8 * K, (8 * K,)),
    "prefill-1x128K": Case(8 * K, (128 * K,)),
    "prefill-1x512K": Case(8 * K, (512 * K,)),
    "prefill-1x1M": Case(8 * K, (K * K,)),
    "prefill-8x32K": Case(K, (32 * K,) * 8),
}


def _overlapping(cases: dict[str, Case], but: str = "") -> dict[str, Case]:
    return {f"{name}-overlap": dataclasses.replace(cases[name], correlation=OVERLAP) for name in cases if name != but}


OVERLAPPING_PREFILL = _overlapping(PREFILL, but="prefill-1x512K")
# One device's share of M3, on a mesh of eight or of four.
_SHARE_PREFILL = {
    "prefill-1x8K-8heads": Case(8 * K, (8 * K,), groups=1, heads=8),
    "prefill-1x128K-8heads": Case(8 * K, (128 * K,), groups=1, heads=8),
    "prefill-1x128K-16heads": Case(8 * K, (128 * K,), groups=1),
}
_CHUNKS = {
    "chunk256-32K-8heads": Case(256, (32 * K,), groups=1, heads=8),
    "chunk1K-8K-8heads": Case(K, (8 * K,), groups=1, heads=8),
    "chunk1K-128K-8heads": Case(K, (128 * K,), groups=1, heads=8),
    "chunk4K-32K-8heads": Case(4 * K, (32 * K,), groups=1, heads=8),
    "chunk512-128K-16heads": Case(512, (128 * K,), groups=1),
    "chunk2K-32K-16heads": Case(2 * K, (32 * K,), groups=1),
    "chunk256-8K-32heads": Case(256, (8 * K,), groups=2),
    "chunk4K-128K-32heads": Case(4 * K, (128 * K,), groups=2),
}
CHUNKS = _CHUNKS | _overlapping(_CHUNKS)
"""The smaller chunks of one prompt that a device gets on a mesh."""
OTHERS = {
    "decode-1x512K+31x4K": Case(1, (512 * K,) + (4 * K,) * 31),
    "decode-1x8K-8heads": Case(1, (8 * K,), groups=1, heads=8),
    "decode-64x8K-8heads": Case(1, (8 * K,) * 64, groups=1, heads=8),
    **_overlapping({name: DECODE[name] for name in ("verify-4x8K", "verify-32x128K")}),
    **_SHARE_PREFILL,
    **_overlapping(_SHARE_PREFILL),
    # At this correlation, prefill's two kernels cost the same.
    "prefill-1x128K-crossover": Case(8 * K, (128 * K,), correlation=0.97),
}
CASES = DECODE | PREFILL | OVERLAPPING_PREFILL | CHUNKS | OTHERS
