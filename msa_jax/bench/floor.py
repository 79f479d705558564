"""The least that a step must read or multiply, and the time that takes."""

from typing import NamedTuple

import jax

from msa_jax.bench.random_model import Size
from msa_jax.model import Transformer
from msa_jax.parallel.mesh import DATA


class Rates(NamedTuple):
    """The best that were measured, a second."""

    num_bytes: float
    flops: float


RATES = {"NVIDIA H100 80GB HBM3": Rates(3.13e12, 790e12)}


def decode_bytes(
    model: Transformer, sizes: dict[str, Size], caches: tuple, requests: int, width: int, context: int
) -> float:
    """One device's weights, with the experts that even routing reaches, and the pages read. A draft is not counted."""
    config = model.config
    rows = model.collectives.size(DATA) * requests * width
    reached = 1 - (1 - config.experts_per_token / config.num_experts) ** rows
    head = sizes.get("head.weight", sizes["embed.weight"]).num_bytes
    common, experts = _layers(sizes, "num_bytes")
    a_request = 0
    for cache in caches:
        kv = 2 * cache.num_kv_heads * cache.head_dim * cache.kv_dtype.itemsize
        if cache.index_dim:
            a_request += context * cache.index_dim * cache.index_dtype.itemsize
            a_request += min(context, width * config.top_k * config.block_size) * kv
        else:
            a_request += context * kv
    return head + common + reached * experts + requests * a_request


def prefill_flops(model: Transformer, sizes: dict[str, Size], tokens: int) -> float:
    """Of one device's products with weights. Attention is not counted."""
    common, experts = _layers(sizes, "num_weights")
    chosen = model.collectives.size(DATA) * model.config.experts_per_token / model.config.num_experts
    return 2 * tokens * (common + chosen * experts)


def milliseconds(num_bytes: float = 0, flops: float = 0) -> float | None:
    """None on a device whose rates are not known."""
    rates = RATES.get(jax.devices()[0].device_kind)
    return None if rates is None else 1e3 * max(num_bytes / rates.num_bytes, flops / rates.flops)


def _layers(sizes: dict[str, Size], field: str) -> tuple[int, int]:
    """What every token passes through, and the routed experts."""
    amounts = {name: getattr(size, field) for name, size in sizes.items() if name.startswith("layers.")}
    experts = sum(amount for name, amount in amounts.items() if sizes[name].is_experts)
    return sum(amounts.values()) - experts, experts
