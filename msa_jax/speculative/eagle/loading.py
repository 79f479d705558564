"""Reads an EAGLE3 draft's config and weights, as its several trainers save them."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from msa_jax.checks import naming
from msa_jax.config import ModelConfig
from msa_jax.model import Transformer
from msa_jax.speculative.drafter import DraftLoader
from msa_jax.speculative.drafts import Eagle3Draft
from msa_jax.speculative.eagle.drafter import Eagle3Config, Eagle3Drafter
from msa_jax.weights.hugging_face.names import Pieces, Shape, spellings
from msa_jax.weights.hugging_face.shards import Shards
from msa_jax.weights.hugging_face.slabs import read_weights
from msa_jax.weights.parameters import fill, specs
from msa_jax.weights.sources import Source, pin, read_json, resolve

_EAGLE_NAMES = {
    "embed_norm.weight": "layers.0.input_layernorm.weight",
    "hidden_norm.weight": "layers.0.hidden_norm.weight",
}


class Eagle3Loader(DraftLoader[Eagle3Draft]):
    def check(self, target: Source | Transformer, config: ModelConfig) -> None:
        _read_eagle_config(self._pinned(), config)

    def abstract(self, model: Transformer) -> Eagle3Drafter:
        """The draft is taken to bring an embedding, as the published ones do."""
        return _abstract_eagle(_read_eagle_config(self._pinned(), model.config), self.draft, model)

    def load(self, model: Transformer) -> Eagle3Drafter:
        source = self._pinned()
        config, shards = _read_eagle_config(source, model.config), Shards(source)
        target_ids = _target_ids(shards, config)
        config = dataclasses.replace(
            config,
            fc_norm=config.fc_norm or "fc_norm.0.weight" in shards.tensors,
            own_embedding="embed_tokens.weight" in shards.tensors
            or config.layer.hidden_size != config.target_hidden_size,
        )
        drafter = _abstract_eagle(config, self.draft, model)
        fill(drafter, read_weights(shards.plan(specs(drafter), config.layer, _eagle_spellings), config.layer))
        drafter.target_ids.set_value(jnp.asarray(target_ids, jnp.int32))
        # The published drafts carry a copy of the target's embedding, which is 2.3 GiB.
        if drafter.embed is not None and jnp.array_equal(drafter.embed.weight[...], model.embed.weight[...]):
            drafter.embed = None
        return drafter

    def _pinned(self) -> Source:
        return pin(self.draft.source, self.draft.revision)


def _abstract_eagle(config: Eagle3Config, draft: Eagle3Draft, model: Transformer) -> Eagle3Drafter:
    return nnx.eval_shape(lambda: Eagle3Drafter(config, draft.num_tokens, dtype=model.dtype, rngs=nnx.Rngs(0)))


def _read_eagle_config(source: Source, target: ModelConfig) -> Eagle3Config:
    path = resolve(source, ["config.json"]) / "config.json"
    keys = read_json(path)
    with naming(str(path)):
        return _eagle_config(keys | (keys.get("eagle_config") or {}), target)


def _eagle_config(keys: dict[str, Any], target: ModelConfig) -> Eagle3Config:
    if "eagle3" not in str(keys.get("architectures")).lower() and "draft_vocab_size" not in keys:
        raise ValueError(f"architectures={keys.get('architectures')} is not an EAGLE3 draft (LlamaForCausalLMEagle3)")
    layer = dataclasses.replace(ModelConfig.from_hugging_face(keys), block_size=target.block_size)
    required = {
        "num_hidden_layers": 1,
        "vocab_size": target.vocab_size,
        "norm_before_residual": False,
        "norm_before_fc": False,
        "use_aux_hidden_state": True,
    }
    for name, value in required.items():
        if keys.get(name) not in (None, value):
            raise ValueError(f"{name}={keys[name]!r}; for this target it must be {value}")
    if (width := keys.get("target_hidden_size") or layer.hidden_size) != target.hidden_size:
        raise ValueError(f"the draft reads a target with hidden_size={width}; this one has {target.hidden_size}")
    depth = target.num_layers
    taps = keys.get("eagle_aux_hidden_state_layer_ids") or [2, depth // 2, depth - 3]
    if not isinstance(taps, list) or not all(type(tap) is int and 0 <= tap <= depth for tap in taps):
        raise ValueError(f"eagle_aux_hidden_state_layer_ids={taps!r}; for this target they must be from 0 to {depth}")
    # Some trainers name the layers whose outputs they read, from 1 on. Others name the layers that these enter.
    if taps[0] == 1 and max(taps) < depth and keys.get("eagle_aux_hidden_state_layer_ids"):
        taps = [tap + 1 for tap in taps]
    draft_vocab = keys.get("draft_vocab_size") or target.vocab_size
    return Eagle3Config(
        layer, tuple(taps), width, draft_vocab, bool(keys.get("fc_norm")), bool(keys.get("norm_output"))
    )


def _target_ids(shards: Shards, config: Eagle3Config) -> np.ndarray:
    """The target's id for each of the draft's. `d2t` holds their differences; its inverse `t2d` serves training."""
    size, vocab_size = config.draft_vocab_size, config.layer.vocab_size
    if "d2t" not in shards.tensors and size != vocab_size:
        raise ValueError(f"{shards.folder} has draft_vocab_size={size}, not {vocab_size}, and no d2t to map it")
    offsets = shards.tensors.pop("d2t").read() if "d2t" in shards.tensors else np.zeros(size, int)
    shards.tensors.pop("t2d", None)
    if offsets.shape != (size,) or not np.isin(np.arange(size) + offsets, np.arange(vocab_size)).all():
        raise ValueError(f"d2t in {shards.folder} must hold {size} offsets that lead to ids below {vocab_size}")
    return np.arange(size) + offsets


def _eagle_spellings(parameter: str, shape: Shape, config: ModelConfig) -> list[Pieces]:
    if parameter.startswith("fc") or parameter in _EAGLE_NAMES:
        ways = [{_EAGLE_NAMES.get(parameter, parameter): shape}]
    else:
        in_layer = parameter.startswith(("attention", "mlp"))
        ways = spellings(f"layers.0.{parameter}" if in_layer else parameter, shape, config)
    return ways + [{name.replace("layers.0.", "midlayer."): size for name, size in way.items()} for way in ways]
