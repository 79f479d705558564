"""Loads a model from any source, in either format."""

import dataclasses

from jax.typing import DTypeLike

from msa_jax.config import ModelConfig
from msa_jax.model import Transformer
from msa_jax.weights.hugging_face import CONFIG_FILES, Shards, read_config, stored_mtp_modules
from msa_jax.weights.parameters import abstract_model, fill, parameters
from msa_jax.weights.saved import MANIFEST, Manifest, restore
from msa_jax.weights.sources import Source, resolve


def load_config(source: Source) -> ModelConfig:
    """The config of a folder, a Hub id or an embedded name. No weights are read or downloaded."""
    if manifest := read_manifest(source):
        return manifest.config
    return read_config(resolve(source, CONFIG_FILES))


def load_model(
    source: Source,
    dtype: DTypeLike = "float32",
    index_dtype: DTypeLike | None = None,
    num_layers: int | None = None,
    *,
    mtp: bool = True,
) -> Transformer:
    """Loads a Hugging Face checkpoint, or one that `save_model` wrote.

    Args:
        source: A folder, a Hub id or "tiny-m3".
        dtype: "float32" or "bfloat16", for weights and activations.
        index_dtype: What index queries and keys are rounded to: either of those, or "float8_e4m3fn".
            It follows `dtype` unless given.
        num_layers: Keep only this many layers, from the first on. The others are neither read nor downloaded.
        mtp: Load the MTP modules that the checkpoint holds. A model cut by `num_layers` never has them.
    """
    config = load_config(source)
    if num_layers is not None:
        config = config.first_layers(num_layers)
    modules = count_mtp_modules(source) if mtp and num_layers is None else 0
    model = abstract_model(config, dtype, index_dtype, modules)
    if manifest := read_manifest(source):
        fill(model, restore(source, manifest, parameters(model)))
        return model
    shards = Shards(source, num_layers, mtp=modules > 0)
    if config.tie_embeddings and "lm_head.weight" in shards.shapes:
        # As in Transformers, a head that is stored counts for more than the config's word that there is none.
        model = abstract_model(dataclasses.replace(config, tie_embeddings=False), dtype, index_dtype, modules)
    fill(model, shards.read(parameters(model), config))
    return model


def count_mtp_modules(source: Source) -> int:
    """How many MTP modules the checkpoint holds weights for, whatever its config declares."""
    manifest = read_manifest(source)
    return manifest.mtp_modules if manifest else stored_mtp_modules(source)


def read_manifest(source: Source) -> Manifest | None:
    """The manifest of a checkpoint that `save_model` wrote, or None for a Hugging Face one."""
    folder = resolve(source, [MANIFEST, *CONFIG_FILES])
    if (folder / MANIFEST).exists():
        return Manifest.read(folder)
    if not (folder / "config.json").exists():
        raise ValueError(f"source='{source}' holds no checkpoint: it has neither config.json nor {MANIFEST}")
    return None


def stored_dtype(source: Source, num_layers: int | None = None) -> str:
    """The narrowest model dtype that holds the checkpoint's embedding exactly."""
    if manifest := read_manifest(source):
        return manifest.dtype
    return "bfloat16" if Shards(source, num_layers).dtypes.get("embed_tokens.weight") == "BF16" else "float32"
