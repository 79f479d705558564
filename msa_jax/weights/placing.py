"""Puts parameters on a mesh as `parallel.placement` says, and takes them off it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

import pallas_kernels as pk
from msa_jax.config import ModelConfig
from msa_jax.model import Transformer
from msa_jax.model.mlp import MoE
from msa_jax.model.offload import host_arrays, on_device
from msa_jax.model.vocabulary import Vocabulary
from msa_jax.model.weights import WeightSpec, axes_of
from msa_jax.parallel.collectives import Collectives
from msa_jax.parallel.mesh import MODEL, Mesh, check_mesh, planned_mesh
from msa_jax.parallel.placement import Axes, Placement, placement
from msa_jax.weights.formats import FormatOf, format_of, in_format
from msa_jax.weights.offload import Footprint, to_host
from msa_jax.weights.parameters import fill, specs, variables
from pallas_kernels.products.folded import Folded, can_fold, fold
from pallas_kernels.products.packed import Packed, can_pack
from pallas_kernels.products.quantized import GROUPS


def checked_placement(name: str, axes: Axes, weight: Any, config: ModelConfig, mesh: Mesh) -> Placement:
    where, ranks = placement(axes, config, mesh), mesh.shape[MODEL]
    if (format := format_of(weight)) and where.spec == P(None, MODEL) and weight.shape[1] // ranks % GROUPS[format]:
        raise ValueError(
            f"mesh has model={ranks}, which leaves each device {weight.shape[1] // ranks} columns of {name}; "
            f"{format} needs a multiple of {GROUPS[format]}"
        )
    return where


def placed_like(like: Any, where: Placement, mesh: Mesh) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(where.stored_shape(like.shape), like.dtype, sharding=where.sharding(mesh, like.ndim))


def footprint(model: Transformer, formats: FormatOf, mesh: Mesh | None, folded: bool = False) -> Footprint:
    """Of an `abstract_model`, once it is loaded in these formats onto `mesh`, and if asked, folded for FP8."""
    layout = mesh or planned_mesh(1, 1)

    def placed(weight: WeightSpec) -> Any:
        stored = in_format(weight, formats(weight))
        where = checked_placement(weight.name, weight.axes, stored, model.config, layout)
        shapes = jax.tree.map(lambda x: placed_like(x, where, layout), stored)
        folds = folded and can_fold(shapes, own_shape(shapes, where, layout))
        return on_each_part(fold, shapes, where, layout) if folds else shapes

    return Footprint.of((weight, placed(weight)) for weight in specs(model).values())


def place(x: Any, where: Placement, mesh: Mesh) -> Any:
    """One whole array, or only its shape, as it lies on the mesh."""
    target = placed_like(x, where, mesh)
    if isinstance(x, jax.ShapeDtypeStruct):
        return target
    if where.order is None:
        return jax.device_put(x, target.sharding)
    return _take(where.axis, target.sharding)(jax.device_put(x, where.unordered().sharding(mesh, x.ndim)), where.order)


@functools.cache
def _take(axis: int, sharding: NamedSharding) -> Callable[[jax.Array, np.ndarray], jax.Array]:
    return jax.jit(lambda x, order: x.take(order, axis, mode="clip"), out_shardings=sharding)


def unplace(x: jax.Array, where: Placement) -> Any:
    """The inverse of `place`. The order is restored on the host, since the devices may be full."""
    return x if where.order is None else np.asarray(x).take(np.unique(where.order, return_index=True)[1], where.axis)


def is_packed(weight: Any, dtype: DTypeLike, own_shape: tuple[int, ...]) -> bool:
    """Whether a model in `dtype` keeps `weight` packed for the kernels, where each device has `own_shape` of it."""
    return isinstance(weight, pk.Quantized) and dtype == jnp.bfloat16 and can_pack(own_shape)


def for_kernels(weight: Any, dtype: DTypeLike, where: Placement, mesh: Mesh | None) -> Any:
    """A placed weight, packed if `is_packed`. Called weight by weight, it leaves only one in both forms at a time."""
    packs = is_packed(weight, dtype, own_shape(weight, where, mesh))
    return on_each_part(pk.pack, weight, where, mesh) if packs else weight


def own_shape(weight: Any, where: Placement, mesh: Mesh | None) -> tuple[int, ...]:
    """Of each device's part."""
    return weight.shape if mesh is None else where.sharding(mesh, len(weight.shape)).shard_shape(weight.shape)


def on_each_part(lay_out: Callable[..., Any], weight: Any, where: Placement, mesh: Mesh | None, *settings: Any) -> Any:
    """A placed weight, or its shapes, in another layout. On a mesh, `lay_out` gets a device's part and `settings`."""
    if not isinstance(jax.tree.leaves(weight)[0], jax.ShapeDtypeStruct):
        return lay_out(weight) if mesh is None else _on_each_part(lay_out, weight, mesh, where.spec, settings)
    shapes = jax.eval_shape(lay_out, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weight))
    return shapes if mesh is None else jax.tree.map(lambda x: placed_like(x, Placement(where.spec), mesh), shapes)


@jax.jit(static_argnums=(0, 2, 3, 4))
def _on_each_part(lay_out: Callable[..., Any], weight: Any, mesh: Mesh, spec: P, settings: tuple) -> Any:
    def specs(arrays: Any) -> Any:
        return jax.tree.map(lambda x: P(*tuple(spec)[: x.ndim]), arrays)

    layout = {"in_specs": (specs(weight),), "out_specs": specs(jax.eval_shape(lay_out, weight))}
    return jax.shard_map(lambda part: lay_out(part, *settings), mesh=mesh, check_vma=False, **layout)(weight)


def as_stored(weight: Any) -> Any:
    """The inverse of `for_kernels` and `to_host`. The result is NumPy's, since the devices may be full."""
    if isinstance(weight, Packed | Folded):
        return jax.device_get(on_device(weight).unpack())
    return jax.device_get(on_device(weight)) if host_arrays(weight) else weight


def set_collectives(model: Transformer, collectives: Collectives) -> None:
    """Tells the modules of the mesh over which their weights are cut."""
    model.set_attributes(collectives=collectives, raise_if_not_found=False)


def _check_axes_are_named(model: Transformer) -> None:
    """These modules take their weights to be cut, so one that was left whole would count several times."""
    for path, module in nnx.iter_modules(model):
        if not isinstance(module, MoE | Vocabulary):
            continue
        for name in ("gate_up", "down") if isinstance(module, MoE) else ("weight",):
            if not axes_of(getattr(module, name)):
                raise ValueError(
                    f"{'.'.join(map(str, (*path, name)))} was replaced by a Param that does not name its axes, so it "
                    "cannot be put on a mesh; keep the model's own Param, and give it the new array with set_value"
                )


def shard_model(model: Transformer, mesh: Mesh) -> Transformer:
    """A copy of an unsharded model, loaded or abstract, on `mesh`."""
    check_mesh(mesh, model.config)
    _check_axes_are_named(model)
    arrays = {}
    for name, variable in variables(model).items():
        weight = variable.get_value()
        where = checked_placement(name, axes_of(variable), weight, model.config, mesh)
        placed = jax.tree.map(functools.partial(place, where=where, mesh=mesh), as_stored(weight))
        arrays[name] = for_kernels(placed, model.dtype, where, mesh)
        if host_arrays(weight):
            arrays[name] = to_host(arrays[name])
    sharded = nnx.clone(model)
    fill(sharded, arrays)
    set_collectives(sharded, Collectives(mesh))
    return sharded
