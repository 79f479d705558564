"""How long a step takes on a mesh, from its bytes, its arithmetic and its collectives.

The shares of the card's rates below are fitted to the steps in `benchmarks/`, and a test holds the model to those.
It is for the Mosaic kernels, with even routing and no draft.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from msa_jax.bench.cards import Card
from msa_jax.bench.charges import charge
from msa_jax.config import ModelConfig
from msa_jax.engine.host.buckets import Bucket
from msa_jax.parallel.collectives import Collective
from msa_jax.trees import num_bytes
from msa_jax.weights.formats import FormatOf, in_format
from msa_jax.weights.parameters import abstract_model, specs
from pallas_kernels.products.folded import can_fold

ITEMSIZE = 2
"""Activations are in BF16."""
_LAYER_SECONDS = 28e-6
"""A layer's launches take this long whatever they do."""
_DATA_SECONDS, _PROMPT_SECONDS = 20e-6, 60e-6
"""A layer's further ones with several `data` ranks, and with a prompt."""
_CALL_SECONDS, _TOKEN_SECONDS = 1e-3, 40e-6
"""What the host spends on a call, and on each token that it collects."""
_READING = 0.9
"""The share of the card's bandwidth that a kernel reaches."""
_COMMON, _EXPERTS, _ATTENTION = 0.65, 0.85, 0.35
"""The same of its arithmetic."""
_WIDENED = 4.4e12
"""The weights a second that the experts' products widen to BF16, however fast the memory is."""
_ROW_PASSES = 11
"""How often a layer's norms read or write a row of the stream."""
_FP8_TIME = 0.63
"""Of a product's arithmetic in FP8, against BF16. It is fitted to the layers in docs/kernels.md."""
_ROUNDING_SECONDS, _ROUNDING_PASSES = 4e-6, 3
"""What rounding the tokens to FP8 adds to a layer's launches, and to its passes over a row."""


class Weights(NamedTuple):
    number: float = 0
    num_bytes: float = 0
    in_fp8: float = 0
    """How many of them are multiplied in FP8."""

    @property
    def flops(self) -> float:
        """For one row that passes through them all, counted as the FLOPs in BF16 that take as long."""
        return 2 * (self.number - self.in_fp8 + _FP8_TIME * self.in_fp8)


class Work(NamedTuple):
    """The live rows of a step on each `data` rank. They may be means."""

    decoders: float = 0
    context: float = 0
    """The tokens that each of them has."""
    prompt_tokens: float = 0
    position: float = 0
    """Of those, in their prompts."""


@dataclasses.dataclass(frozen=True)
class Costs:
    config: ModelConfig
    card: Card
    data: int
    model: int
    common: Weights
    """In the whole model's layers: those that every token passes through."""
    experts: Weights
    kv_itemsize: int
    index_itemsize: int

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        format_of: FormatOf,
        card: Card,
        shape: tuple[int, int],
        kv_dtype: DTypeLike,
        index_dtype: DTypeLike,
        in_fp8: bool = False,
    ) -> "Costs":
        def total(is_experts: bool) -> Weights:
            own = [spec for spec in in_layers if spec.is_experts == is_experts]
            stored = [in_format(spec, format_of(spec)) for spec in own]
            folded = [weight for weight in stored if in_fp8 and can_fold(weight, weight.shape)]
            return Weights(_count(stored), num_bytes(stored), _count(folded))

        every = specs(abstract_model(config, "bfloat16", index_dtype))
        in_layers = [spec for name, spec in every.items() if name.startswith("layers.")]
        itemsizes = jnp.dtype(kv_dtype).itemsize, jnp.dtype(index_dtype).itemsize
        return cls(config, card, *shape, total(False), total(True), *itemsizes)

    def step(self, bucket: Bucket, work: Work) -> float:
        """Seconds on the node. The host works on one call while the devices run the next."""
        host = _CALL_SECONDS / bucket.steps + self.data * work.decoders * _TOKEN_SECONDS
        return max(self.share(bucket, work) + self.collectives(bucket), host)

    def share(self, bucket: Bucket, work: Work) -> float:
        """Seconds on one device, without the collectives."""
        config, rows = self.config, bucket.num_rows
        each = _LAYER_SECONDS + (self.data > 1) * _DATA_SECONDS + bool(bucket.chunk) * _PROMPT_SECONDS
        rounds = bool(self.common.in_fp8 or self.experts.in_fp8)
        each, passes = each + rounds * _ROUNDING_SECONDS, _ROW_PASSES + rounds * _ROUNDING_PASSES
        # The projections and the norms take the padding too. Only live rows go to an expert, or attend.
        common = self._kernel(self.common.num_bytes / self.model, rows * self.common.flops / self.model / _COMMON)
        norms = self._kernel(config.num_layers * passes * rows * config.hidden_size * ITEMSIZE)
        head = config.vocab_size * config.hidden_size / self.model
        head = self._kernel(head * ITEMSIZE, 2 * bucket.num_requests * head / _COMMON)
        return (
            config.num_layers * each
            + common
            + norms
            + head
            + self._experts(bucket, work)
            + self.attention(bucket, work)
        )

    def collectives(self, bucket: Bucket) -> float:
        """Seconds, as `msa bench` charges them."""
        config, stream = self.config, bucket.num_rows * self.config.hidden_size * ITEMSIZE
        gathered = stream // ITEMSIZE if self.experts.in_fp8 else stream
        sent = [
            (2 * config.num_layers + 1, Collective("sum", self.model, stream)),
            (2 * bucket.dealt * sum(config.sparse_layers), Collective("sum", self.model, 0)),
            (sum(config.moe_layers), Collective("gather", self.data, gathered)),
            (sum(config.moe_layers), Collective("scatter", self.data, self.data * stream)),
        ]
        return sum(count * charge([each]).as_compiled for count, each in sent if each.ranks > 1) / 1e3

    def _experts(self, bucket: Bucket, work: Work) -> float:
        """A step reads each expert that any row chooses: nearly all of them, whether it has 100 rows or 10,000."""
        config, devices = self.config, self.data * self.model
        if not self.experts.number:
            return 0
        rows, chosen = self.data * (work.decoders + work.prompt_tokens), config.experts_per_token / config.num_experts
        reached = 1 - (1 - chosen) ** rows
        flops = rows * chosen * self.experts.flops / devices
        # A device reads back the results of its own experts, and writes a sum for every rank's rows.
        combined = rows * config.experts_per_token / self.data + self.data * bucket.num_rows
        combining = self._kernel(sum(config.moe_layers) * combined * config.hidden_size * ITEMSIZE)
        reading = max(self._kernel(self.experts.num_bytes), self.experts.number / _WIDENED) * reached / devices
        return math.hypot(reading, self._kernel(flops=flops / _EXPERTS)) + combining

    def attention(self, bucket: Bucket, work: Work) -> float:
        """Decoding is bound by the pages that it reads, and a prompt by its arithmetic."""
        config, groups = self.config, max(self.config.num_kv_heads / self.model, 1)
        sparse = sum(config.sparse_layers)

        def attended(context: float) -> float:
            """Tokens, summed over the layers."""
            return sparse * min(context, config.top_k * config.block_size) + (config.num_layers - sparse) * context

        selecting = math.ceil(work.decoders / self.model) if bucket.dealt else work.decoders
        index_keys = selecting * sparse * work.context * config.index_dim * self.index_itemsize
        pages = work.decoders * attended(work.context) * 2 * groups * config.head_dim * self.kv_itemsize
        scores = sparse * work.position * 2 * groups * config.index_dim * self.index_itemsize / 2
        heads = attended(work.position) * 4 * config.num_heads / self.model * config.head_dim / _ATTENTION
        return self._kernel(index_keys + pages) + self._kernel(flops=work.prompt_tokens * (scores + heads))

    def _kernel(self, num_bytes: float = 0, flops: float = 0) -> float:
        """Reading and multiplying overlap, though not wholly where they take about as long."""
        return math.hypot(num_bytes / self.card.bandwidth / _READING, flops / self.card.flops)


def _count(weights: list[Any]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)
