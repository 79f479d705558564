"""The linear map that every projection goes through, and the vocabulary's matrices."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

import pallas_kernels as pk
from msa_jax.parallel.collectives import exchange, gather, rank, sum_shares
from msa_jax.parallel.mesh import MODEL, Mesh, Share, axis_size
from pallas_kernels.products import linears


def random_weight(shape: tuple[int, ...], dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Param:
    """A weight `[..., out, in]` that keeps the scale of its input."""
    return nnx.Param(jax.random.normal(rngs.params(), shape, dtype) * shape[-1] ** -0.5)


class Linear(nnx.Module):
    """`y = x Wᵀ`, plus a bias if asked, with `W` kept `[out, in]` as checkpoints store it.

    A loader may make `W` a `pk.Quantized`.
    """

    def __init__(
        self, in_features: int, out_features: int, *, bias: bool = False, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.weight = random_weight((out_features, in_features), dtype, rngs)
        self.bias = nnx.Param(jnp.zeros(out_features, dtype)) if bias else None

    def __call__(self, x: jax.Array, out_dtype: DTypeLike | None = None, *, backend: pk.Backend = "auto") -> jax.Array:
        if self.bias is None:
            return self._product(x, out_dtype, backend)
        return (self._product(x, jnp.float32, backend) + self.bias[...]).astype(out_dtype or x.dtype)

    def _product(self, x: jax.Array, out_dtype: DTypeLike | None, backend: pk.Backend) -> jax.Array:
        weight = self.weight.get_value()
        if isinstance(weight, pk.Quantized):
            y = pk.linear(x.reshape(-1, x.shape[-1]), weight, backend=backend)
            return y.reshape(*x.shape[:-1], -1).astype(out_dtype or x.dtype)
        if out_dtype is not None and x.size == x.shape[-1]:
            # For a single row XLA first widens the whole weight. For a head, that takes longer than the rest of a step.
            pair = lax.optimization_barrier(jnp.stack([x, x]))
            return lax.optimization_barrier(self._product(pair, out_dtype, backend))[0]
        # A GPU multiplies float32 as TF32 unless asked, which keeps only ten bits.
        precision = jax.lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
        return jnp.einsum(
            "...i,oi->...o", x.astype(weight.dtype), weight, precision=precision, preferred_element_type=out_dtype
        )


def project(x: jax.Array, projections: Sequence[Linear], *, backend: pk.Backend) -> list[jax.Array]:
    """What each of `projections` makes of the rows `x`. Quantized ones share one launch."""
    weights = [projection.weight.get_value() for projection in projections]
    has_bias = any(projection.bias is not None for projection in projections)
    if has_bias or not all(isinstance(weight, pk.Quantized) for weight in weights):
        return [projection(x, backend=backend) for projection in projections]
    return linears(x, weights, backend=backend)


class Vocabulary(Linear):
    """A row for each token: an embedding, a head, or both. On a mesh, each `model` rank holds a run of the rows."""

    mesh: Mesh | None = None

    def __init__(self, hidden_size: int, size: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(hidden_size, size, dtype=dtype, rngs=rngs)
        self.size = size

    def lookup(self, tokens: jax.Array) -> jax.Array:
        rows = self.weight[...]
        if self.mesh is None:
            return _take_rows(rows, tokens)
        owner, own = jnp.divmod(tokens, len(rows))
        found = _take_rows(rows, own)
        # A share stands in for every rank, since rows of zeros would all go to the same experts.
        if not isinstance(self.mesh, Share):
            found = jnp.where((owner == rank(self.mesh, MODEL))[..., None], found, 0)
        return sum_shares(found, self.mesh)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return gather(self(hidden, jnp.float32), self.mesh, MODEL, dim=-1)[..., : self.size]

    def dealt_logits(self, hidden: jax.Array) -> jax.Array:
        """This rank's run of the rows of `logits`. Rows of zeros fill up the last runs, to make all equally long."""
        logits = self(hidden, jnp.float32)
        if padding := -len(logits) % axis_size(self.mesh, MODEL):
            logits = jnp.concatenate([logits, jnp.zeros_like(logits, shape=(padding, *logits.shape[1:]))])
        return exchange(logits, self.mesh, MODEL)[..., : self.size]

    def likeliest(self, hidden: jax.Array) -> jax.Array:
        """The argmax of `logits`, or -1 where one is not finite. Of each rank's logits only the best travels."""
        logits = self(hidden, jnp.float32)
        ids = rank(self.mesh, MODEL) * logits.shape[-1] + jnp.arange(logits.shape[-1])
        # To argmax and to max, NaN is above every number.
        logits = jnp.where(ids < self.size, jnp.where(jnp.isfinite(logits), logits, jnp.nan), -jnp.inf)
        best = jnp.stack([lax.bitcast_convert_type(logits.max(axis=-1), jnp.int32), ids[0] + logits.argmax(axis=-1)])
        bits, tokens = gather(best[..., None], self.mesh, MODEL, dim=-1)
        values = lax.bitcast_convert_type(bits, jnp.float32)
        winners = values == values.max(axis=-1, keepdims=True)
        return jnp.where(jnp.isnan(values).any(axis=-1), -1, jnp.where(winners, tokens, self.size).min(axis=-1))


@jax.custom_jvp
def _take_rows(rows: jax.Array, ids: jax.Array) -> jax.Array:
    """`rows[ids]`, with its gradient summed in float32. A sum in bfloat16 stops growing after 256 equal terms."""
    return rows[ids]


@_take_rows.defjvp
def _take_rows_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    rows, ids = primals
    return rows[ids], tangents[0].astype(jnp.float32)[ids].astype(rows.dtype)
