"""All that the devices of a mesh say to each other. With no mesh, or along an axis of one device, it is nothing.

Every collective goes through this module, so that a `Share` can leave them out and `count` can list them.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, jaxprs_in_params

from msa_jax.parallel.mesh import MODEL, Mesh, Share, axis_size

_MARK = "collective "


def rank(mesh: Mesh | None, axes: str | tuple[str, ...]) -> Any:
    """This device's index along `axes`. A share is the first device."""
    return 0 if mesh is None or isinstance(mesh, Share) else lax.axis_index(axes)


def expert_rank(mesh: Mesh | None, axes: tuple[str, ...], chosen: jax.Array, num_experts: int) -> Any:
    """`rank` along the axes that deal out the experts.

    A layer takes as long as its fullest device, so a share plays the rank that the `chosen` ids give the most work:
    the most experts to read, or with many rows, the most tiles of 128.
    """
    count = math.prod(axis_size(mesh, axis) for axis in axes)
    if count == 1:
        return 0
    if not isinstance(mesh, Share):
        return rank(mesh, axes)
    loads = (chosen.reshape(-1, 1) == jnp.arange(num_experts)).sum(axis=0)
    return (-(-loads // 128)).reshape(count, -1).sum(axis=1).argmax()


def sum_shares(x: jax.Array, mesh: Mesh | None) -> jax.Array:
    """Adds up the partial results of the `model` axis."""
    if axis_size(mesh, MODEL) == 1:
        return x
    x = _marked("sum", x, mesh)
    return x if isinstance(mesh, Share) else lax.psum(x, MODEL)


def gather(x: jax.Array, mesh: Mesh | None, axis: str, dim: int = 0, *, ids_below: int | None = None) -> jax.Array:
    """Every rank's `x`, joined along `dim`.

    A share makes up the other ranks' parts from its own. Where they are ids, `ids_below` lets it make them differ:
    equal tokens, like equal experts, would leave it less to read than a real device has.
    """
    count, dim = axis_size(mesh, axis), dim % x.ndim
    if count == 1:
        return x
    x = _marked("gather", x, mesh)
    if not isinstance(mesh, Share):
        return lax.all_gather(x, axis, axis=dim, tiled=True)
    if ids_below is None:
        return jnp.concatenate([x] * count, dim)
    return jnp.concatenate(
        [jnp.where(x < 0, x, (x + i * (ids_below // count + 1)) % ids_below) for i in range(count)], dim
    )


def scatter_sums(x: jax.Array, mesh: Mesh | None, axis: str) -> jax.Array:
    """Adds up every rank's `x`, and leaves each rank its run of the rows."""
    count = axis_size(mesh, axis)
    if count == 1:
        return x
    x = _marked("scatter", x, mesh)
    return x[: len(x) // count] if isinstance(mesh, Share) else lax.psum_scatter(x, axis, tiled=True)


def exchange(x: jax.Array, mesh: Mesh | None, axis: str) -> jax.Array:
    """From all rows of a rank's run of the columns, to all columns of its run of the rows."""
    count = axis_size(mesh, axis)
    if count == 1:
        return x
    x = _marked("exchange", x, mesh)
    if isinstance(mesh, Share):
        return jnp.concatenate([x[: len(x) // count]] * count, axis=-1)
    return lax.all_to_all(x, axis, split_axis=0, concat_axis=x.ndim - 1, tiled=True)


def _marked(kind: str, x: jax.Array, mesh: Mesh | None) -> jax.Array:
    x = checkpoint_name(x, _MARK + kind)
    # XLA fuses nothing across a collective, so it must not across one that is left out.
    return lax.optimization_barrier(x) if isinstance(mesh, Share) else x


class Collective(NamedTuple):
    kind: str
    num_bytes: int
    """What this device puts in."""


def count(jaxpr: Jaxpr) -> Iterator[Collective]:
    """The collectives of a traced program, whether they run or are left out. A loop's body counts once."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "name" and equation.params["name"].startswith(_MARK):
            value: Any = equation.invars[0].aval
            yield Collective(equation.params["name"].removeprefix(_MARK), value.size * value.dtype.itemsize)
        for inner in jaxprs_in_params(equation.params):
            yield from count(inner)
