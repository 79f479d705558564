"""How many pages fit."""

import os
from collections.abc import Callable
from typing import Any

import jax

from msa_jax.config import ModelConfig
from msa_jax.engine.buckets import Sizes
from msa_jax.engine.step import SCORE_ROWS
from msa_jax.model import Transformer


def workspace_bytes(config: ModelConfig, sizes: Sizes, itemsize: int) -> int:
    """An estimate of what the largest step needs beside the weights and the pages."""
    # Sparse prefill keeps a partial output for each block that a row selects, and a score for each that it might.
    partial_outputs = 17 * config.num_heads * config.head_dim * itemsize
    block_scores = config.num_kv_heads * sizes.table_width * 4
    activations = 32 * config.hidden_size * itemsize
    prefill = (sizes.chunk_size + 64 * sizes.prefill_requests) * (partial_outputs + block_scores + activations)
    # The logits of two steps are alive at once, beside the sampler's temporaries.
    logits = 4 * config.vocab_size * max(4 * sizes.max_batch * (sizes.draft_len + 1), 2 * SCORE_ROWS)
    return prefill + logits


def pool_pages(
    allocate: Callable[[int], Any], model: Transformer, sizes: Sizes, device: Any, wanted: int | None
) -> int:
    """`wanted` pages if they fit. By default, what free memory holds, up to what a full batch can use."""

    def size(num_pages: int) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(lambda: allocate(num_pages))))

    page = size(2) - size(1)
    if stats := device.memory_stats():
        free = stats["bytes_limit"] - stats["bytes_in_use"]
        # An allocator cannot hand out every last byte, so a default leaves some room.
        default = (int(0.95 * free) - workspace_bytes(model.config, sizes, model.dtype.itemsize)) // page
    else:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        # Other programs need the host's memory too.
        default = min(2 * (sizes.table_width + sizes.max_batch), free // 4 // page)
    if wanted is not None and wanted * page > free:
        raise ValueError(f"num_pages is {wanted}; the {free / 2**30:.1f} GiB of free memory hold {free // page} pages")
    if wanted is None and default < 1:
        raise ValueError(
            f"the {free / 2**30:.1f} GiB left beside the weights do not hold a cache and the workspace for chunk_size "
            f"{sizes.chunk_size} and max_batch {sizes.max_batch}; lower them, or raise XLA_PYTHON_CLIENT_MEM_FRACTION"
        )
    return wanted or min(default, sizes.max_batch * sizes.table_width)
