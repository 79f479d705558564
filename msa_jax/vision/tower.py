"""The vision tower: a transformer over one image's patches, then the projector and the merger."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

import pallas_kernels as pk
from msa_jax.config.vision import VisionConfig
from msa_jax.model.linear import Linear


class LayerNorm(nnx.Module):
    def __init__(self, config: VisionConfig) -> None:
        self.eps = config.norm_eps
        self.weight = nnx.Param(jnp.ones(config.hidden_size, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(config.hidden_size, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = (wide - wide.mean(axis=-1, keepdims=True)) * jax.lax.rsqrt(wide.var(axis=-1, keepdims=True) + self.eps)
        return (normed * self.weight[...] + self.bias[...]).astype(x.dtype)


class GeluMLP(nnx.Module):
    def __init__(self, in_features: int, width: int, out_features: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.first = Linear(in_features, width, bias=True, dtype=dtype, rngs=rngs)
        self.second = Linear(width, out_features, bias=True, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.second(jax.nn.gelu(self.first(x, jnp.float32), approximate=False).astype(x.dtype))


class PatchEmbedding(nnx.Module):
    """From 8-bit patches `[N, 3, side, side]` to float32 `[N, hidden]`."""

    def __init__(self, config: VisionConfig, *, rngs: nnx.Rngs) -> None:
        self.settings = config
        patch = (3, config.frames_per_patch, config.patch_size, config.patch_size)
        weight = jax.random.normal(rngs.params(), (config.hidden_size, *patch), jnp.float32)
        self.weight = nnx.Param(weight * np.prod(patch) ** -0.5)

    def __call__(self, patches: jax.Array) -> jax.Array:
        mean, deviation = np.array([self.settings.mean, self.settings.deviation], np.float32)[..., None, None]
        values = (patches.astype(jnp.float32) / 255 - mean) / deviation
        # The weight is made for video. An image is the same in every frame, so the frames' weights add up.
        return jnp.einsum("ncyx,ocyx->no", values, self.weight[...].sum(axis=2), precision="highest")


class PatchAttention(nnx.Module):
    """Every patch reads every live patch, with RoPE by row and column."""

    def __init__(self, config: VisionConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.num_heads = config.num_heads
        size = config.hidden_size
        self.q_proj = Linear(size, size, bias=True, dtype=dtype, rngs=rngs)
        self.k_proj = Linear(size, size, bias=True, dtype=dtype, rngs=rngs)
        self.v_proj = Linear(size, size, bias=True, dtype=dtype, rngs=rngs)
        self.out_proj = Linear(size, size, bias=True, dtype=dtype, rngs=rngs)

    def __call__(
        self, x: jax.Array, cos: jax.Array, sin: jax.Array, length: jax.Array, *, backend: pk.BackendLike = "auto"
    ) -> jax.Array:
        heads = (len(x), self.num_heads, -1)
        q = _rotate(self.q_proj(x).reshape(heads), cos, sin)
        k = _rotate(self.k_proj(x).reshape(heads), cos, sin)
        v = self.v_proj(x).reshape(heads)
        implementation: Any = "cudnn" if _suits_cudnn(q, pk.Options.of(backend)) else "xla"
        with jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else None):
            out = jax.nn.dot_product_attention(
                q, k, v, key_value_seq_lengths=length[None], implementation=implementation
            )
        return self.out_proj(out.reshape(x.shape))


class TowerLayer(nnx.Module):
    def __init__(self, config: VisionConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.attention_norm = LayerNorm(config)
        self.attention = PatchAttention(config, dtype=dtype, rngs=rngs)
        self.mlp_norm = LayerNorm(config)
        self.mlp = GeluMLP(config.hidden_size, config.mlp_width, config.hidden_size, dtype=dtype, rngs=rngs)

    def __call__(
        self, x: jax.Array, cos: jax.Array, sin: jax.Array, length: jax.Array, *, backend: pk.BackendLike = "auto"
    ) -> jax.Array:
        x += self.attention(self.attention_norm(x), cos, sin, length, backend=backend)
        return x + self.mlp(self.mlp_norm(x))


class VisionTower(nnx.Module):
    """Turns one image into vectors of the text model's `out_features`.

    `layers` is one `TowerLayer` whose parameters have a leading axis for the layers, so it is compiled once. The norms
    and the patch embedding stay in float32.
    """

    def __init__(self, config: VisionConfig, out_features: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.settings = config  # Not `config`, which `Transformer.reconfigured` sets in every module that has one.
        self.dtype = jnp.dtype(dtype)
        self.embed = PatchEmbedding(config, rngs=rngs)
        self.embed_norm = LayerNorm(config)
        keys = jax.random.split(rngs.params(), config.num_layers)
        self.layers = jax.vmap(lambda key: TowerLayer(config, dtype=dtype, rngs=nnx.Rngs(key)))(keys)
        width, merged = config.projector_width, config.merge_size**2 * out_features
        self.projector = GeluMLP(config.hidden_size, width, out_features, dtype=dtype, rngs=rngs)
        self.merger = GeluMLP(merged, width, out_features, dtype=dtype, rngs=rngs)

    def __call__(
        self, patches: jax.Array, places: jax.Array, num_tokens: jax.Array, *, backend: pk.BackendLike = "auto"
    ) -> jax.Array:
        """`[T, out_features]`, with zeros after the first `num_tokens`.

        Args:
            patches: uint8 `[T, P, 3, side, side]`: the `P` patches that are merged into each token.
            places: `[T, P, 2]`: each patch's row and column.
        """
        length = jnp.asarray(num_tokens * patches.shape[1], jnp.int32)
        cos, sin = self.rope(places)
        x = self.embed_patches(patches)
        x, _ = jax.lax.scan(lambda x, layer: (layer(x, cos, sin, length, backend=backend), None), x, self.layers)
        return jnp.where(jnp.arange(len(patches))[:, None] < num_tokens, self.to_tokens(x), 0)

    def embed_patches(self, patches: jax.Array) -> jax.Array:
        return self.embed_norm(self.embed(patches.reshape(-1, *patches.shape[2:]))).astype(self.dtype)

    def rope(self, places: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Cosines and sines `[T·P, 1, 3F]`: `F` angles each for the frame, which is 0 here, the row and the column."""
        count = self.settings.hidden_size // self.settings.num_heads // 6
        frequencies = (self.settings.rope_theta ** -(np.arange(count) / count)).astype(np.float32)
        coordinates = jnp.pad(places.reshape(-1, 2), ((0, 0), (1, 0)))
        angles = (coordinates[..., None] * frequencies).reshape(len(coordinates), 1, 3 * count)
        return jnp.cos(angles), jnp.sin(angles)

    def to_tokens(self, x: jax.Array) -> jax.Array:
        """From the last layer's `[T·P, hidden]` to `[T, out_features]`."""
        return self.merger(self.projector(x).reshape(len(x) // self.settings.merge_size**2, -1))


def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Of `A` angles, the i-th turns channels `i` and `A + i`. M3's heads have 80, so the last two stay as they are."""
    first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(x.dtype)


def _suits_cudnn(q: jax.Array, options: pk.Options) -> bool:
    """Its flash attention takes 16-bit heads of up to 128 channels, in steps of 8, from Ampere on."""
    is_ampere_or_later = options.device.compute_capability >= (8,)
    return is_ampere_or_later and q.dtype == jnp.bfloat16 and q.shape[-1] in range(8, 129, 8)
