"""Root-mean-square normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from msa_jax.config import ModelConfig
from msa_jax.model.fusion import fusable
from pallas_kernels.norm import add_and_norm
from pallas_kernels.norm.reference import rms_norm


@fusable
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
        return rms_norm(x, self.gain, self.eps)

    def of_sum(self, x: jax.Array, update: jax.Array, *, backend: pk.BackendLike) -> tuple[jax.Array, jax.Array]:
        """The rows `x + update` and their norm, in one launch."""
        return add_and_norm(x, update, self.weight[...], offset=self.offset, eps=self.eps, backend=backend)
