"""Another engine's values for one prompt, in memory and as a safetensors file. docs/parity.md defines the format."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from msa_jax.checks import naming
from msa_jax.config import ModelConfig
from msa_jax.model.packing import check_tokens
from msa_jax.weights.sources import unreadable
from msa_jax.weights.writing import write_atomically

FORMAT_VERSION = 1
CHOICES = ("blocks", "experts")


@dataclasses.dataclass(frozen=True)
class Recording:
    """Values are widened to float32, and ids are int32. Any of them but `tokens` may be missing."""

    tokens: np.ndarray
    layers: list[dict[str, np.ndarray]]
    """For each layer that ran, by the names of `layer_shapes`."""
    logits: np.ndarray | None
    """Of all tokens, or of the last few."""
    dtype: str
    """What the engine computed in."""
    engine: str
    rotary_dim: int | None = None
    tower: Sequence[np.ndarray] = ()
    """Of an image that opens the prompt: the stream before each of the tower's layers and after all, then the vectors.
    A dump has none."""
    decoded: bool = False
    """Whether the engine was handed the values of quantized weights."""
    left_out: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """The values that follow the layers that are compared, by their names in a dump."""

    def first_layers(self, count: int) -> "Recording":
        """The logits follow the last layer, so they go with it."""
        if count > len(self.layers):
            raise ValueError(f"the model has {count} layers, and the reference only {len(self.layers)}")
        if count == len(self.layers):
            return self
        later = {f"layers.{i}.{name}": x for i in range(count, len(self.layers)) for name, x in self.layers[i].items()}
        later |= {} if self.logits is None else {"logits": self.logits}
        return dataclasses.replace(self, layers=self.layers[:count], logits=None, left_out=later)


def layer_shapes(config: ModelConfig, layer: int) -> dict[str, tuple[int, ...]]:
    """What a layer may record for each token, in the order of the forward pass."""
    stream = (config.hidden_size,)
    queries = (config.num_heads, config.head_dim)
    keys = (config.num_kv_heads, config.head_dim)
    shapes = {"input": stream, "q_proj": queries, "k_proj": keys, "v_proj": keys, "q": queries, "k": keys}
    if config.sparse_layers[layer]:
        shapes["blocks"] = (config.num_kv_heads, config.top_k)
    shapes |= {"heads": queries, "attention": stream, "middle": stream}
    if config.moe_layers[layer]:
        shapes["experts"] = (config.experts_per_token,)
    return shapes | {"mlp": stream, "output": stream}


def write_dump(recording: Recording, path: Path) -> None:
    tensors = {f"layers.{i}.{name}": x for i, layer in enumerate(recording.layers) for name, x in layer.items()}
    tensors["tokens"] = recording.tokens
    if recording.logits is not None:
        tensors["logits"] = recording.logits
    stored = {
        name: np.ascontiguousarray(x, jnp.dtype(recording.dtype) if x.dtype == np.float32 else np.int32)
        for name, x in tensors.items()
    }
    metadata = {"format_version": FORMAT_VERSION, "engine": recording.engine, "num_layers": len(recording.layers)}
    if recording.rotary_dim is not None:
        metadata["rotary_dim"] = recording.rotary_dim
    write_atomically(path, safetensors.numpy.save(stored, {key: str(value) for key, value in metadata.items()}))


def read_dump(path: str | os.PathLike[str], config: ModelConfig) -> Recording:
    """The dump at `path`, checked against the model that it is to be compared with."""
    path = Path(path).expanduser()
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.offset_keys()}
    except (OSError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise unreadable(path, error) from error
    with naming(str(path)):
        return _recording(tensors, metadata, config, path.name)


def _recording(tensors: dict[str, np.ndarray], metadata: dict[str, str], config: ModelConfig, name: str) -> Recording:
    if (version := metadata.get("format_version", str(FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise ValueError(f"its format_version is {version}; this release of msa-jax reads {FORMAT_VERSION}")
    if "tokens" not in tensors:
        raise ValueError("it has no tensor named tokens, so it is no parity dump")
    is_narrow = any(jnp.issubdtype(x.dtype, jnp.floating) and x.itemsize < 4 for x in tensors.values())
    tokens = tensors.pop("tokens")
    tokens = _shaped("tokens", tokens, (tokens.size,), ids=True)
    if not 1 <= len(tokens) <= config.max_positions:
        raise ValueError(f"it has {len(tokens)} tokens; the model takes from 1 to {config.max_positions}")
    check_tokens(tokens, config)
    if (logits := tensors.pop("logits", None)) is not None:
        rows = min(max(logits.size // config.vocab_size, 1), len(tokens))
        logits = _shaped("logits", logits, (rows, config.vocab_size), ids=False)

    layers: list[dict[str, np.ndarray]] = [{} for _ in range(_count(metadata, "num_layers") or config.num_layers)]
    for key, tensor in tensors.items():
        match = re.fullmatch(r"layers\.(0|[1-9][0-9]*)\.(\w+)", key)
        if match is None or int(match[1]) >= len(layers):
            raise ValueError(f"{key} is not tokens, logits or layers.N.NAME with N below {len(layers)}")
        layer, part = int(match[1]), match[2]
        if layer >= config.num_layers:  # The model does not tell its shape, and it is never compared.
            layers[layer][part] = tensor
            continue
        shapes = layer_shapes(config, layer)
        if part not in shapes:
            raise ValueError(f"{key} is unknown; layer {layer} may have {', '.join(shapes)}")
        shape = (len(tokens), *shapes[part])
        if part == "blocks" and tensor.ndim > 0:  # A short prompt has fewer than top_k blocks to list.
            shape = (*shape[:-1], min(tensor.shape[-1], config.top_k))
        layers[layer][part] = _shaped(key, tensor, shape, ids=part in CHOICES)
    dtype = "bfloat16" if is_narrow else "float32"
    return Recording(tokens, layers, logits, dtype, metadata.get("engine", name), _count(metadata, "rotary_dim"))


def _count(metadata: dict[str, str], key: str) -> int | None:
    if key in metadata and not re.fullmatch(r"[1-9][0-9]{0,3}", metadata[key]):
        raise ValueError(f"its {key} is {metadata[key]!r}; it must be an integer from 1 to 9999")
    return int(metadata[key]) if key in metadata else None


def _shaped(name: str, tensor: np.ndarray, shape: tuple[int, ...], *, ids: bool) -> np.ndarray:
    """Engines save a batch axis of 1 or none, and heads apart or side by side. Any other layout is a mistake."""
    layouts = {shape, (shape[0], math.prod(shape[1:]))} if len(shape) > 1 else {shape}
    if shape[0] == 1:
        layouts.add(shape[1:])
    fits = tensor.shape in layouts | {(1, *layout) for layout in layouts}
    if not fits or not jnp.issubdtype(tensor.dtype, jnp.integer if ids else jnp.floating):
        kind = "integers" if ids else "floating-point numbers"
        raise ValueError(f"{name} is {tensor.dtype}{list(tensor.shape)}; it must be {kind} of shape {list(shape)}")
    if ids and tensor.itemsize > 4 and (wrapped := tensor[tensor != tensor.astype(np.int32)]).size:
        raise ValueError(f"{name} holds the id {wrapped[0]}, which is out of range")
    return tensor.reshape(shape).astype(np.int32 if ids else np.float32)
