"""One layer's pages of K, V and index keys."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.checks import check_at_least, check_type, checked_ids, checked_positive
from pallas_kernels.options import BackendLike, Options

FP8 = jnp.dtype(jnp.float8_e4m3fn)
FP8_MAX = 448.0
BF16 = jnp.dtype(jnp.bfloat16)
_DTYPES = (jnp.dtype(jnp.float32), BF16, FP8)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """A pytree made by `init_cache`. Its memory layout is private: read it with `read_pages`."""

    _k: jax.Array
    """[pages, groups, page_size, head_dim]: one group's page is one contiguous copy."""
    _v: jax.Array
    _index: jax.Array | None
    """[pages, page_size, index_dim], or None in a dense layer."""
    k_scale: float = dataclasses.field(metadata={"static": True})
    v_scale: float = dataclasses.field(metadata={"static": True})

    @property
    def num_pages(self) -> int:
        return self._k.shape[0]

    @property
    def num_kv_heads(self) -> int:
        return self._k.shape[1]

    @property
    def page_size(self) -> int:
        return self._k.shape[2]

    @property
    def head_dim(self) -> int:
        return self._k.shape[3]

    @property
    def index_dim(self) -> int:
        return 0 if self._index is None else self._index.shape[2]

    @property
    def kv_dtype(self) -> jnp.dtype:
        return element_dtype(self._k)

    @property
    def index_dtype(self) -> jnp.dtype | None:
        return None if self._index is None else element_dtype(self._index)


def init_cache(
    num_pages: int,
    num_kv_heads: int = 4,
    head_dim: int = 128,
    index_dim: int = 128,
    page_size: int = 128,
    kv_dtype: DTypeLike = jnp.bfloat16,
    index_dtype: DTypeLike = jnp.float8_e4m3fn,
    *,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    backend: BackendLike = "auto",
) -> Cache:
    """A zeroed cache for one layer. `index_dim=0` leaves out the index keys, for a dense layer.

    K and V are stored divided by `k_scale` and `v_scale`, which fit them into E4M3's range. Index keys have no scale.
    Any back end can use the cache. `backend` matters only as `Options` for another device than the default one.
    """
    op = "init_cache"
    check_at_least(op, 1, num_pages=num_pages, num_kv_heads=num_kv_heads, head_dim=head_dim, page_size=page_size)
    check_at_least(op, 0, index_dim=index_dim)
    for name, dtype in (("kv_dtype", kv_dtype), ("index_dtype", index_dtype)):
        if not any(known == dtype for known in _DTYPES):
            raise ValueError(f"{op}: {name} is {dtype}; it must be one of {', '.join(map(str, _DTYPES))}")
    k_scale = checked_positive(op, "k_scale", k_scale)
    v_scale = checked_positive(op, "v_scale", v_scale)
    on_cpu = Options.of(backend).platform == "cpu"

    def pool(dtype: DTypeLike, *shape: int) -> jax.Array:
        # To scatter into an E4M3 array, XLA's CPU back end widens and copies all of it. Bytes it updates in place.
        return jnp.zeros((num_pages, *shape), jnp.uint8 if dtype == FP8 and on_cpu else dtype)

    k, v = (pool(kv_dtype, num_kv_heads, page_size, head_dim) for _ in range(2))
    return Cache(k, v, pool(index_dtype, page_size, index_dim) if index_dim else None, k_scale, v_scale)


def read_pages(cache: Cache, page_ids: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    """K and V as `[n, page_size, groups, head_dim]` and index keys as `[n, page_size, index_dim]`.

    They are as stored: multiply K and V by the cache's scales for their values. An id outside the pool reads zeros.
    """
    check_type("read_pages", "cache", cache, Cache)
    ids = checked_ids("read_pages", "page_ids", page_ids)
    k, v = (take_pages(pool, ids).swapaxes(-2, -3) for pool in (cache._k, cache._v))
    index = jnp.zeros((*ids.shape, cache.page_size, 0)) if cache._index is None else take_pages(cache._index, ids)
    return k, v, index


def copy_pages(cache: Cache, sources: ArrayLike, targets: ArrayLike) -> Cache:
    """Copy page `sources[i]`, index keys included, to `targets[i]`. A pair with an id outside the pool is skipped.

    A scalar source goes to every target. No two sources may have one target.
    """
    op = "copy_pages"
    check_type(op, "cache", cache, Cache)
    sources = checked_ids(op, "sources", sources)
    targets = checked_ids(op, "targets", targets)
    if sources.shape not in (targets.shape, ()):
        raise ValueError(f"{op}: sources has shape {list(sources.shape)}; it must be targets', {list(targets.shape)}")
    if not isinstance(sources, jax.core.Tracer) and not isinstance(targets, jax.core.Tracer):
        _check_one_source_each(np.broadcast_to(sources, targets.shape), np.asarray(targets), cache.num_pages)
    targets = jnp.where(in_pool(sources, cache.num_pages) & (targets >= 0), targets, cache.num_pages)
    return jax.tree.map(lambda pool: pool.at[targets].set(pool[sources], mode="drop"), cache)


def _check_one_source_each(sources: np.ndarray, targets: np.ndarray, num_pages: int) -> None:
    source_of: dict[int, int] = {}
    for source, target in zip(sources.ravel().tolist(), targets.ravel().tolist(), strict=True):
        if 0 <= source < num_pages and 0 <= target < num_pages and source_of.setdefault(target, source) != source:
            raise ValueError(f"copy_pages: targets holds {target} for both source {source_of[target]} and {source}")


def index_pool(op: str, cache: Cache) -> jax.Array:
    check_type(op, "cache", cache, Cache)
    if cache._index is None:
        raise ValueError(f"{op}: the cache has no index keys; its index_dim is 0")
    return cache._index


def element_dtype(pool: jax.Array) -> jnp.dtype:
    return FP8 if pool.dtype == jnp.uint8 else pool.dtype


def typed(pool: jax.Array) -> jax.Array:
    """A pool, or a part of one, as the numbers that it holds."""
    return pool.view(element_dtype(pool))


def in_pool(page: jax.Array, num_pages: int) -> jax.Array:
    return (page >= 0) & (page < num_pages)


def take_pages(pool: jax.Array, ids: jax.Array, *inner: jax.Array) -> jax.Array:
    """`pool[ids, *inner]`, with zeros where JAX would wrap or clamp an id."""
    return typed(pool.at[jnp.where(ids < 0, len(pool), ids), *inner].get(mode="fill", fill_value=0))


def round_to(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Round to nearest even, saturating in E4M3, where a plain cast gives NaN."""
    if x.dtype == dtype:
        return x
    if dtype == FP8:
        x = jnp.clip(x, -FP8_MAX, FP8_MAX)
    # Without the barriers XLA merges this cast with its neighbours, and so skips a rounding.
    return lax.optimization_barrier(lax.optimization_barrier(x).astype(dtype))
