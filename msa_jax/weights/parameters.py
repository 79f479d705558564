"""A model's parameters as a flat dictionary, keyed by dotted path."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flax import nnx
from jax.typing import DTypeLike

from msa_jax.config import ModelConfig
from msa_jax.config.vision import VisionConfig
from msa_jax.model import Transformer
from msa_jax.model.layer import DecoderLayer, MTPModule
from msa_jax.model.weights import WeightSpec
from msa_jax.vision.tower import VisionTower


def abstract_model(
    config: ModelConfig,
    dtype: DTypeLike,
    index_dtype: DTypeLike | None = None,
    mtp_modules: int = 0,
    vision: VisionConfig | None = None,
) -> Transformer:
    """A model whose parameters are only shapes and dtypes. It takes no memory.

    Tracing a layer's initializers is slow, so one layer of each kind is built, and the rest are copies.
    """
    kinds = list(zip(config.sparse_layers, config.moe_layers, strict=True))
    distinct = sorted(set(kinds))

    def build() -> Transformer:
        model = Transformer(config.first_layers(1), dtype=dtype, index_dtype=index_dtype, rngs=nnx.Rngs(0))
        options: dict[str, Any] = {"dtype": model.dtype, "index_dtype": model.index_dtype, "rngs": nnx.Rngs(0)}
        model.config = config
        model.layers = nnx.List(DecoderLayer(config, sparse=sparse, moe=moe, **options) for sparse, moe in distinct)
        model.mtp = nnx.List(MTPModule(config, **options) for _ in range(mtp_modules))
        if vision is not None:
            model.vision = VisionTower(vision, config.hidden_size, dtype=model.dtype, rngs=nnx.Rngs(0))
        return model

    model = nnx.eval_shape(build)
    model.layers = nnx.List(nnx.clone(model.layers[distinct.index(kind)]) for kind in kinds)
    return model


def abstract_like(model: Transformer, **settings: Any) -> Transformer:
    """The `abstract_model` with the config, dtypes, MTP modules and tower of `model`. `settings` change the config."""
    config, vision = dataclasses.replace(model.config, **settings), getattr(model.vision, "settings", None)
    return abstract_model(config, model.dtype, model.index_dtype, len(model.mtp), vision)


def parameters(model: nnx.Module) -> dict[str, Any]:
    return {name: variable.get_value() for name, variable in variables(model).items()}


def specs(model: nnx.Module) -> dict[str, WeightSpec]:
    """Of a model that is neither quantized nor on a mesh, such as an `abstract_model`."""
    return {name: WeightSpec.of(name, variable) for name, variable in variables(model).items()}


def fill(model: nnx.Module, arrays: Mapping[str, Any]) -> None:
    """Gives every parameter of `model` its array, or its `pk.Quantized`."""
    for name, variable in variables(model).items():
        variable.set_value(arrays[name])


def variables(model: nnx.Module) -> dict[str, nnx.Param]:
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)}
