"""Root-mean-square normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx

from msa_jax.config import ModelConfig


class RMSNorm(nnx.Module):
    """Normalises the last axis in float32 and multiplies by `config.norm_offset + weight`."""

    def __init__(self, features: int, config: ModelConfig) -> None:
        self.eps = config.norm_eps
        self.offset = config.norm_offset
        self.weight = nnx.Param(jnp.full(features, 1 - self.offset, jnp.float32))

    @property
    def gain(self) -> jax.Array:
        return self.offset + self.weight[...]

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * scale * self.gain).astype(x.dtype)
