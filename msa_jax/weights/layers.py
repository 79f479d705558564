"""A checkpoint a part at a time, for a model that the device cannot hold whole."""

import collections
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from flax import nnx

from msa_jax.model import Transformer
from msa_jax.trees import num_bytes
from msa_jax.weights.load import Checkpoint
from msa_jax.weights.parameters import fill, parameters
from msa_jax.weights.placing import as_stored

EMBEDDING, HEAD, TOWER = "embed", "head", "vision"
type Part = int | str
"""A layer's number, or one of the three names above."""


class NormAndHead(nnx.Module):
    """What follows the last layer."""

    def __init__(self, model: Transformer) -> None:
        self.norm = model.norm
        self.vocabulary = model.output_head

    def __call__(self, stream: jax.Array) -> jax.Array:
        """Float32 logits."""
        return self.vocabulary.logits(self.norm(stream))


def outline(source: Checkpoint | Transformer) -> Transformer:
    """A model that tells the config and the dtypes, and may have no weights."""
    return source if isinstance(source, Transformer) else source.model


def part_of(model: Transformer, part: Part) -> Any:
    if isinstance(part, int):
        return model.layers[part]
    return NormAndHead(model) if part == HEAD else getattr(model, part)


def read_part(checkpoint: Checkpoint | Transformer, part: Part) -> Any:
    """That module, with its weights on the device."""
    if isinstance(checkpoint, Transformer):
        return part_of(checkpoint, part)
    names = _names(checkpoint.model, part)
    module = nnx.clone(part_of(checkpoint.model, part))
    arrays = checkpoint.read(names.values(), progress=False)
    checkpoint.check_unchanged()
    fill(module, {name: arrays[whole] for name, whole in names.items()})
    return module


def read_ahead(checkpoint: Checkpoint, parts: Sequence[Part]) -> Generator[Any, None, None]:
    """The modules in turn, each read while the one before is in use. Each is good only until the next is asked for."""
    coming: collections.deque[Future[Any]] = collections.deque()
    # If reading is the slower, a part is asked for before the last has arrived.
    with ThreadPoolExecutor(checkpoint.files.concurrent_reads) as pool:
        for index in range(len(parts)):
            coming.extend([pool.submit(read_part, checkpoint, part) for part in parts[index + len(coming) : index + 2]])
            module = coming.popleft().result()
            yield module
            # The caller's variables still refer to it, and would keep a third part in memory during the next read.
            for array in jax.tree.leaves(module):
                array.delete()


def read_to_host(checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
    """Each parameter as a save holds it, in the order of their names. The device has only one at a time."""
    for name in sorted(checkpoint.specs):
        weight = jax.device_get(as_stored(checkpoint.read([name], progress=False)[name]))
        checkpoint.check_unchanged()
        yield name, weight


def part_bytes(checkpoint: Checkpoint, part: Part) -> int:
    """On the device."""
    names = _names(checkpoint.model, part).values()
    return num_bytes([checkpoint.files.like(checkpoint.specs[name]) for name in names])


def _names(model: Transformer, part: Part) -> dict[str, str]:
    """From the name of each parameter within the part to its name in the model."""
    if part == HEAD:
        return {
            "norm.weight": "norm.weight",
            "vocabulary.weight": f"{EMBEDDING if model.head is None else HEAD}.weight",
        }
    prefix = f"layers.{part}" if isinstance(part, int) else part
    return {name: f"{prefix}.{name}" for name in parameters(part_of(model, part))}
