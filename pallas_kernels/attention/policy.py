"""Which attention kernel runs, and over how many blocks a row is split."""

from typing import NamedTuple

from pallas_kernels import mosaic


class Plan(NamedTuple):
    splits: int
    """0 for the prefill kernel."""
    reason: str


def plan(rows: int, groups: int, max_q_len: int, top_k: int | None) -> Plan:
    if "splits" in mosaic.TUNE:
        return Plan(mosaic.TUNE["splits"], "")
    if top_k is None:
        return Plan(int(max_q_len <= 8), "")
    if max_q_len > 32:
        return Plan(0, "prefill kernel")
    splits = 1
    while splits < top_k and 2 * splits * rows * groups <= 2 * mosaic.multiprocessors():
        splits *= 2
    return Plan(min(splits, top_k), "decode kernel")
