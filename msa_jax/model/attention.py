"""Grouped-query attention over a paged cache: dense, and MiniMax Sparse Attention (MSA)."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

import pallas_kernels as pk
from msa_jax.checks import invalid
from msa_jax.config import ModelConfig
from msa_jax.model.choices import overruled
from msa_jax.model.dtypes import MODEL_DTYPES, cache_dtype, parse_dtype
from msa_jax.model.linear import Linear, project
from msa_jax.model.norm import RMSNorm
from msa_jax.model.packing import Rows, pack, unpack, whole_sequences
from msa_jax.model.selector import Selector
from msa_jax.parallel.collectives import sum_shares
from msa_jax.parallel.mesh import Mesh, local_heads


def check_config_and_rngs(config: ModelConfig, rngs: nnx.Rngs) -> None:
    if not isinstance(config, ModelConfig):
        raise invalid("config", config, "a ModelConfig; to open a checkpoint, use load_model")
    if not hasattr(rngs, "params"):
        raise invalid("rngs", rngs, "an nnx.Rngs with a params or a default stream, such as nnx.Rngs(0)")


class Attention(nnx.Module):
    """Dense causal attention. One projection yields the query heads, then the key heads, then the value heads."""

    mesh: Mesh | None = None

    def __init__(self, config: ModelConfig, *, dtype: DTypeLike = "float32", rngs: nnx.Rngs) -> None:
        check_config_and_rngs(config, rngs)
        self.config = config
        self.dtype = parse_dtype("dtype", dtype, MODEL_DTYPES)
        heads = config.num_heads + 2 * config.num_kv_heads
        self.qkv = Linear(
            config.hidden_size, heads * config.head_dim, bias=config.qkv_bias, dtype=self.dtype, rngs=rngs
        )
        self.out = Linear(config.num_heads * config.head_dim, config.hidden_size, dtype=self.dtype, rngs=rngs)
        self.q_norm = RMSNorm(config.head_dim, config) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_dim, config) if config.qk_norm else None

    def __call__(self, x: jax.Array, lengths: ArrayLike, *, backend: pk.Backend = "auto") -> jax.Array:
        """Attends within each sequence of a right-padded batch: `[B, T, hidden]` and `[B]` to `[B, T, hidden]`.

        It keeps no cache, gives zeros in the padding, and is differentiable.
        """
        if x.ndim != 3 or x.shape[-1] != self.config.hidden_size:
            raise ValueError(f"x has shape {x.shape}; it must be [batch, tokens, {self.config.hidden_size}]")
        if self.mesh is not None:
            raise ValueError("this attention is part of a sharded model; call the model, or load it with no mesh")
        batch, width, _ = x.shape
        spans = whole_sequences(lengths, batch, width, self.config.block_size)
        rows = Rows.of(spans, batch * width, self.config)
        cache = self.init_cache(spans.page_table.size)
        out, _, _ = self.forward(pack(jnp.asarray(x), spans), cache, rows, backend=backend)
        return unpack(out, spans)

    def init_cache(
        self, num_pages: int, kv_dtype: DTypeLike | None = None, index_dtype: DTypeLike | None = None
    ) -> pk.Cache:
        return self._pages(num_pages, kv_dtype, 0, self.dtype)

    def forward(
        self,
        x: jax.Array,
        cache: pk.Cache,
        rows: Rows,
        *,
        blocks: jax.Array | None = None,
        backend: pk.Backend = "auto",
    ) -> tuple[jax.Array, pk.Cache, jax.Array | None]:
        """Appends the packed rows `x` to the cache and attends. Returns the output, the cache and the blocks read."""
        if blocks is not None:
            raise ValueError("blocks must be None in a dense layer, which reads every block")
        q, _, cache = self.append(x, cache, rows, backend=backend)
        heads = pk.dense_attention(q, cache, rows.spans, backend=backend)
        return self._output(heads, backend), cache, None

    def append(
        self, x: jax.Array, cache: pk.Cache, rows: Rows, *, backend: pk.Backend = "auto"
    ) -> tuple[jax.Array, jax.Array | None, pk.Cache]:
        """Projects, normalises and rotates `x`, and caches its keys and values. Returns q, index q and the cache."""
        for name, (setting, size) in self._cache_sizes().items():
            if getattr(cache, name) != size:
                raise ValueError(
                    f"the cache's {name} is {getattr(cache, name)}, but the model's {setting} is {size}; "
                    "make the cache with the model's init_cache"
                )
        qkv, index_qk = self._project(x, backend)
        # The kernel adds the norms' offset to their weights, which would otherwise take a launch each.
        gains = pk.Gains(*(None if norm is None else norm.weight[...] for norm in self._head_norms()))
        return pk.rotate_and_append(
            cache,
            qkv.reshape(len(x), -1, self.config.head_dim),
            index_qk,
            rows.spans,
            rope=rows.rope,
            gains=gains,
            gain_offset=self.config.norm_offset,
            eps=self.config.norm_eps,
            backend=backend,
        )

    def _output(self, heads: jax.Array, backend: pk.Backend) -> jax.Array:
        return sum_shares(self.out(heads.reshape(len(heads), -1), backend=backend), self.mesh)

    def _project(self, x: jax.Array, backend: pk.Backend) -> tuple[jax.Array, jax.Array | None]:
        """The main heads, end to end, and the index heads."""
        return self.qkv(x, backend=backend), None

    def _head_norms(self) -> list[RMSNorm | None]:
        """In the order of `pk.Gains`."""
        return [self.q_norm, self.k_norm]

    def _cache_sizes(self) -> dict[str, tuple[str, int]]:
        """For each size of a cache that the kernels go by, the setting that it must equal, and that setting's value."""
        groups = local_heads(self.config, self.mesh).num_kv_heads
        return {"num_kv_heads": ("num_kv_heads", groups), "head_dim": ("head_dim", self.config.head_dim)}

    def _pages(self, num_pages: int, kv_dtype: DTypeLike | None, index_dim: int, index_dtype: DTypeLike) -> pk.Cache:
        return pk.init_cache(
            num_pages,
            num_kv_heads=local_heads(self.config, self.mesh).num_kv_heads,
            head_dim=self.config.head_dim,
            index_dim=index_dim,
            page_size=self.config.block_size,
            kv_dtype=cache_dtype("kv_dtype", kv_dtype, self.dtype),
            index_dtype=index_dtype,
        )


class SparseAttention(Attention):
    """MiniMax Sparse Attention: each token reads only `config.top_k` blocks of keys, chosen anew for each KV group.

    A small index branch makes the choice. It has one query head a group and one key head in all, and scores a block
    by the largest dot product in it. Only the attention settings of `config` matter here:

        attention = SparseAttention(ModelConfig(hidden_size=512, num_heads=16, num_kv_heads=1), rngs=nnx.Rngs(0))
        y = attention(x, lengths)

    Index queries and keys are rounded to `index_dtype`, which follows `dtype` unless given.
    """

    selector: Selector | None = None

    def __init__(
        self, config: ModelConfig, *, dtype: DTypeLike = "float32", index_dtype: DTypeLike | None = None, rngs: nnx.Rngs
    ) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        self.index_dtype = cache_dtype("index_dtype", index_dtype, self.dtype)
        heads = config.num_kv_heads + 1
        self.index_qk = Linear(config.hidden_size, heads * config.index_dim, dtype=self.dtype, rngs=rngs)
        self.index_q_norm = RMSNorm(config.index_dim, config)
        self.index_k_norm = RMSNorm(config.index_dim, config)

    def init_cache(
        self, num_pages: int, kv_dtype: DTypeLike | None = None, index_dtype: DTypeLike | None = None
    ) -> pk.Cache:
        index_dtype = cache_dtype("index_dtype", index_dtype, self.index_dtype)
        return self._pages(num_pages, kv_dtype, self.config.index_dim, index_dtype)

    def forward(
        self,
        x: jax.Array,
        cache: pk.Cache,
        rows: Rows,
        *,
        blocks: jax.Array | None = None,
        backend: pk.Backend = "auto",
    ) -> tuple[jax.Array, pk.Cache, jax.Array | None]:
        """As `Attention.forward`. Given `blocks`, int32 `[T, G, top_k]`, it reads those, except in rows of -1."""
        if self.config.attend_densely:
            return super().forward(x, cache, rows, blocks=blocks, backend=backend)
        q, index_q, cache = self.append(x, cache, rows, backend=backend)
        assert index_q is not None
        if self.selector is None:
            chosen = self.select(index_q, cache, rows, backend=backend)
        else:
            chosen = self.selector(q, index_q, cache, rows.spans, self.config)
        blocks = overruled(chosen, blocks)
        heads = pk.sparse_attention(q, cache, blocks, rows.spans, backend=backend)
        return self._output(heads, backend), cache, blocks

    def select(self, index_q: jax.Array, cache: pk.Cache, rows: Rows, *, backend: pk.Backend = "auto") -> jax.Array:
        """The blocks that each row and group reads: int32 `[T, G, top_k]`, rising, then -1."""
        return pk.select_blocks(
            index_q,
            cache,
            rows.spans,
            top_k=self.config.top_k,
            local_blocks=self.config.local_blocks,
            init_blocks=self.config.init_blocks,
            backend=backend,
        )

    def _project(self, x: jax.Array, backend: pk.Backend) -> tuple[jax.Array, jax.Array]:
        qkv, index_qk = project(x, [self.qkv, self.index_qk], backend=backend)
        return qkv, index_qk.reshape(len(x), -1, self.config.index_dim)

    def _head_norms(self) -> list[RMSNorm | None]:
        return [self.q_norm, self.k_norm, self.index_q_norm, self.index_k_norm]

    def _cache_sizes(self) -> dict[str, tuple[str, int]]:
        sizes = super()._cache_sizes() | {"index_dim": ("index_dim", self.config.index_dim)}
        # A page is a block. Only dense attention gives the same result on pages of any size.
        return sizes if self.config.attend_densely else sizes | {"page_size": ("block_size", self.config.block_size)}
