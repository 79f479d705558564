"""Trains one layer's indexer on that layer's cached activations: the paper's warm-up, with the backbone frozen."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from msa_jax.functional import agreement
from msa_jax.model import SparseAttention
from msa_jax.model.norm import RMSNorm
from msa_jax.research import heads
from msa_jax.research.layerwise import compiled
from msa_jax.research.sparsifying.graft import Indexer
from msa_jax.research.sparsifying.recipe import Recipe


def fit_indexer(
    norm: RMSNorm,
    attention: SparseAttention,
    indexer: Indexer,
    activations: Callable[[int], tuple[np.ndarray, np.ndarray]],
    num_sequences: int,
    recipe: Recipe,
    rng: np.random.Generator,
) -> tuple[Indexer, np.ndarray]:
    """The trained weights and each step's loss. `activations` gives a sequence's incoming stream and its keys."""
    indexer = compiled(_calibrated)(indexer, norm, attention, activations(0)[0])
    state, losses = _optimizer(recipe).init(indexer), []
    train = compiled(_step, static_argnames="recipe")
    for step in range(recipe.steps):
        # A query in the first block has nothing to choose from.
        positions = rng.integers(recipe.block_size, recipe.length, (1, recipe.queries), np.int32)
        stream, k = activations(step % num_sequences)
        indexer, state, loss = train(indexer, state, norm, attention, stream, k, positions, recipe)
        losses.append(float(loss))
    return jax.device_get(indexer), np.array(losses)


def _calibrated(indexer: Indexer, norm: RMSNorm, attention: SparseAttention, stream: jax.Array) -> Indexer:
    """Gains that undo the index norms on average, so that the first scores are as large as the attention's logits."""
    config = attention.config
    squares = jnp.square(norm(stream).astype(jnp.float32) @ indexer["index_qk"].T)
    sizes = jnp.sqrt(squares[:, : -config.index_dim].mean() * squares[:, -config.index_dim :].mean())
    gain = jnp.full(config.index_dim, jnp.sqrt(sizes * (config.index_dim / config.head_dim) ** 0.5), jnp.float32)
    return indexer | dict.fromkeys(("index_q_norm", "index_k_norm"), gain - config.norm_offset)


def _optimizer(recipe: Recipe) -> optax.GradientTransformation:
    """Adam, with steps relative to each weight's size, which differs widely between layers and between models."""

    def rate(step: jax.Array) -> jax.Array:
        rise, fall = 20 * (step + 1) / recipe.steps, 2 * (1 - step / recipe.steps)
        return recipe.learning_rate * jnp.minimum(jnp.minimum(rise, fall), 1)

    return optax.chain(
        optax.scale_by_adam(b2=0.95), optax.scale_by_param_block_rms(), optax.scale_by_learning_rate(rate)
    )


def _step(
    indexer: Indexer,
    state: Any,
    norm: RMSNorm,
    attention: SparseAttention,
    stream: jax.Array,
    k: jax.Array,
    positions: jax.Array,
    recipe: Recipe,
) -> tuple[Indexer, Any, jax.Array]:
    x = norm(stream)[None]
    asking = x[:, positions[0]]

    def divergence(indexer: Indexer) -> jax.Array:
        trained = nnx.clone(attention)
        for part, weight in indexer.items():
            getattr(trained, part).weight.set_value(weight)
        q, index_q = heads.query_heads(trained, asking, positions), heads.index_queries(trained, asking, positions)
        keys = agreement.Keys(k[None], heads.index_keys(trained, x, jnp.arange(len(stream))[None]))
        return agreement.divergence(agreement.Queries(positions, q, index_q, None), keys, recipe.block_size)

    loss, gradient = jax.value_and_grad(divergence)(indexer)
    updates, state = _optimizer(recipe).update(gradient, state, indexer)
    return optax.apply_updates(indexer, updates), state, loss
