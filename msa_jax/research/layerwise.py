"""One whole sequence through one layer. Layers of a kind share a compilation, however deep the model is."""

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from msa_jax.model.packing import Rows, whole_sequences
from msa_jax.model.transformer import DecoderLayer


@jax.jit
def run_layer(layer: DecoderLayer, stream: jax.Array) -> tuple[jax.Array, jax.Array]:
    """From the stream `[T, hidden]` that enters the layer: the one that leaves it, and its keys `[T, G, D]`."""
    config, length = layer.attention.config, len(stream)
    spans = whole_sequences(jnp.array([length]), 1, length, config.block_size)
    cache = layer.attention.init_cache(spans.page_table.size)
    stream, cache, _ = layer(stream, cache, Rows.of(spans, length, config))
    pages, _, _ = pk.read_pages(cache, spans.page_table[0])
    return stream, pages.reshape(-1, *pages.shape[2:])[:length]
