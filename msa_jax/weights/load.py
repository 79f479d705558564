"""Loads a model from any source, in either format."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable
from typing import Any

from flax import nnx
from jax.typing import DTypeLike

from msa_jax.checks import checked_bool, naming
from msa_jax.config import ModelConfig
from msa_jax.config.keys import key_group
from msa_jax.config.vision import VisionConfig, read_vision_config
from msa_jax.model import Transformer
from msa_jax.model.weights import WeightSpec
from msa_jax.parallel.collectives import Collectives
from msa_jax.parallel.mesh import Mesh, check_mesh
from msa_jax.weights.formats import FormatOf, Formats, declared_formats, spelling_of
from msa_jax.weights.hugging_face import vision_names
from msa_jax.weights.hugging_face.names import count_mtp, spellings
from msa_jax.weights.hugging_face.shards import (
    CONFIG_FILES,
    Shards,
    indexed_names,
    read_config,
    read_keys,
    stored_names,
)
from msa_jax.weights.hugging_face.slabs import Readers, read_weights
from msa_jax.weights.orbax.saved import MANIFEST, Manifest, restore
from msa_jax.weights.parameters import abstract_model, fill, specs
from msa_jax.weights.placing import set_collectives
from msa_jax.weights.sources import Source, pin, read_json, resolve

_EMBEDDING = "embed_tokens.weight"
_HEAD = "lm_head.weight"
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def load_config(source: Source, *, revision: str | None = None) -> ModelConfig:
    """The config of a folder, a Hub id or an embedded name. No weights are read or downloaded."""
    source = pin(source, revision)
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
    vision: bool = False,
    mesh: Mesh | None = None,
    revision: str | None = None,
) -> Transformer:
    """Loads a Hugging Face checkpoint, or one that `save_model` wrote.

    Args:
        source: A folder, a Hub id or "tiny-m3".
        dtype: "float32" or "bfloat16", for activations and weights. Quantized weights stay as they are.
        index_dtype: What index queries and keys are rounded to: either of those, or "float8_e4m3fn".
            It follows `dtype` unless given.
        num_layers: Keep only this many layers, from the first on. The others are neither read nor downloaded.
        mtp: Load the MTP modules that the checkpoint holds. A model cut by `num_layers` never has them.
        vision: Load the vision tower too, which images need.
        mesh: Spread the model over these devices, from `make_mesh`. Each process reads only its own devices' share.
        revision: Of a Hub id: a branch, a tag or a commit. Every file comes from one commit, by default `main`'s.
    """
    source = pin(source, revision)
    mtp = checked_bool("mtp", mtp) and num_layers is None
    vision = checked_bool("vision", vision)
    # A save into the same folder may replace the manifest and delete these weights meanwhile. Then the new ones count.
    while True:
        manifest = read_manifest(source)
        try:
            model = Checkpoint(source, dtype, index_dtype, num_layers, mtp=mtp, vision=vision, mesh=mesh).load()
        except ValueError:
            if read_manifest(source) == manifest:
                raise
        else:
            if read_manifest(source) == manifest:
                return model
            del model


class Checkpoint:
    """A checkpoint whose config and headers are checked. Its arguments are `load_model`'s, with the source pinned."""

    def __init__(
        self,
        source: Source,
        dtype: DTypeLike,
        index_dtype: DTypeLike | None = None,
        num_layers: int | None = None,
        *,
        mtp: bool = False,
        vision: bool = False,
        mesh: Mesh | None = None,
    ) -> None:
        self.source = source
        self.mesh = mesh
        self._readers = Readers()
        self.manifest = read_manifest(source)
        config = self.manifest.config if self.manifest else read_config(resolve(source, CONFIG_FILES))
        if num_layers is not None:
            config = config.first_layers(num_layers)
        check_mesh(mesh, config)
        modules = count_mtp_modules(source) if mtp else 0
        tower = load_vision_config(source) if vision else None
        self.model = abstract_model(config, dtype, index_dtype, modules, tower)
        """Its parameters are only shapes."""
        if self.manifest:
            self.fingerprint = self._fingerprint()
            return
        for download in False, True:  # What the headers rule out is refused before the weights are downloaded.
            self.shards = Shards(source, num_layers, mtp=modules > 0, vision=vision, download=download)
            tensors = self.shards.tensors
            if config.tie_embeddings and _EMBEDDING not in tensors and _HEAD in tensors:
                tensors[_EMBEDDING] = tensors.pop(_HEAD)  # A tied pair may be saved under either name.
            elif config.tie_embeddings and _HEAD in tensors:
                # As in Transformers, a head that is stored counts for more than the config's word that there is none.
                untied = dataclasses.replace(config, tie_embeddings=False)
                self.model = abstract_model(untied, dtype, index_dtype, modules, tower)
            self.stored = self.shards.plan(specs(self.model), config, extras_allowed=True)
            if self.shards.readable:
                break
        self.fingerprint = self._fingerprint()

    @functools.cached_property
    def specs(self) -> dict[str, WeightSpec]:
        return specs(self.model)

    def load(self) -> Transformer:
        model = nnx.clone(self.model)
        fill(model, self.read(self.specs))
        set_collectives(model, Collectives(self.mesh))
        return model

    def read(self, names: Iterable[str], progress: bool = True) -> dict[str, Any]:
        """These parameters, on their devices."""
        wanted = {name: self.specs[name] for name in names}
        if self.manifest:
            return restore(self.source, self.manifest, wanted, self.mesh, progress)
        stored = {name: self.stored[name] for name in wanted}
        return read_weights(stored, self.model.config, self.mesh, progress, self._readers)

    def check_unchanged(self) -> None:
        """A run that reads a layer at a time could otherwise mix two models."""
        if self._fingerprint() != self.fingerprint:
            raise ValueError(f"the files of source='{self.source}' changed while it was being read")

    def _fingerprint(self) -> str:
        """Changes whenever the config or a file of weights is written. To hash the weights would take a whole pass."""
        if self.manifest:
            return self.manifest.weights  # Each save draws a new name, and never writes into an earlier one's folder.
        paths = sorted([self.shards.folder / "config.json", *self.shards.paths])
        stats = [(path.name, path.stat()) for path in paths]
        files = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
        return hashlib.sha256(repr(files).encode()).hexdigest()


def stored_formats(source: Source) -> FormatOf:
    """Each parameter's quantized format, or None. It serves to size a model, so no weights are read or downloaded."""
    if manifest := read_manifest(source):
        quantized = manifest.quantized
        return lambda weight: quantized.get(weight.name)
    folder = resolve(source, CONFIG_FILES)
    config, declared = read_config(folder), declared_formats(read_keys(folder))
    if declared == Formats() or not (names := indexed_names(source)):
        return declared.of

    # A config may exempt any weight by a pattern, and the index shows the outcome.
    def by_name(weight: WeightSpec) -> str | None:
        ways = spellings(weight.name, weight.shape, config) if weight.quantizable else []
        found = (spelling_of(next(iter(pieces)), names) for pieces in ways)
        return next((spelling.format for spelling in found if spelling), None)

    return by_name


def count_mtp_modules(source: Source) -> int:
    """How many MTP modules the checkpoint holds weights for, whatever its config declares."""
    manifest = read_manifest(source)
    return manifest.mtp_modules if manifest else count_mtp(stored_names(source))


def has_tower(source: Source) -> bool:
    """Whether the checkpoint holds a vision tower's weights, whatever its config declares."""
    if manifest := read_manifest(source):
        return manifest.vision is not None
    return any(name.startswith(vision_names.PREFIXES) for name in stored_names(source))


def load_vision_config(source: Source) -> VisionConfig:
    if not has_tower(source):
        raise ValueError(f"source='{source}' holds no vision tower, so it cannot take images")
    if (manifest := read_manifest(source)) and manifest.vision:
        return manifest.vision
    folder = resolve(source, [*CONFIG_FILES, *_PROCESSOR_FILES])
    whole, own = (read_json(folder / name) if (folder / name).exists() else {} for name in _PROCESSOR_FILES)
    with naming(f"the vision tower of {folder}"):
        return read_vision_config(read_json(folder / "config.json"), key_group(whole, "image_processor") or own)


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
    tensors = Shards(source, num_layers, download=False).tensors
    embedding = tensors.get(_EMBEDDING) or tensors.get(_HEAD)
    return "bfloat16" if embedding and embedding.dtype == "BF16" else "float32"
