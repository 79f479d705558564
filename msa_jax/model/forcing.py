"""Checks the choices that a user forces. The kernels skip a bad id and count a repeated one twice, without a word."""

import operator
import reprlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from msa_jax.checks import checked_int, invalid
from msa_jax.config import ModelConfig
from msa_jax.model.choices import Choices, Forced, filled, token_shapes


def by_sequence(forced: Forced, config: ModelConfig, lengths: Sequence[int | None]) -> list[list[Choices] | None]:
    """Each sequence's checked choices, with `top_k` columns of blocks. What lies past its length is dropped.

    Ids are checked unless they are traced, or their sequence's length is None, which stands for a traced one.
    """
    sequences = _sequences(forced, config, len(lengths))
    return [
        None if layers is None else _checked(layers, config, length, index)
        for index, (layers, length) in enumerate(zip(sequences, lengths, strict=True))
    ]


def as_batch(forced: Any, config: ModelConfig, lengths: jax.Array, width: int) -> list[Choices]:
    """The checked choices of a right-padded batch, `[batch, width, ...]`."""
    is_traced = isinstance(lengths, jax.core.Tracer)
    if is_traced and _are_layers(forced):  # No id can be checked, so the batch need not be taken apart.
        layers = [_full_width(layer, config) for layer in _shaped(forced, config, "forced", len(lengths))]
        return jax.tree.map(lambda ids: filled(ids[:, :width], width, 1), layers)
    known = [None] * len(lengths) if is_traced else np.asarray(lengths).tolist()
    return _stacked(by_sequence(forced, config, known), config, width, jnp)


def pad_choices(choices: Sequence[Sequence[Choices] | None], config: ModelConfig, width: int) -> list[Choices]:
    """Sequences' own choices, such as each `Completion.choices`, as one checked batch `[B, width, ...]` for `forced=`.

    Its shapes depend only on B, `config` and `width`, so a jitted function that takes it compiles once, however long
    the sequences are. Where a sequence has no choices, it holds -1, which leaves them to the model.
    """
    width = checked_int("width", width, 1)
    if not isinstance(config, ModelConfig):
        raise invalid("config", config, "a ModelConfig, such as model.config")
    if not _is_list(choices) or not choices or _are_layers(choices):
        raise invalid("choices", choices, "a list with each sequence's choices or None, such as [completion.choices]")
    none = [Choices(*(shape and np.zeros((0, *shape), np.int32) for shape in layer)) for layer in token_shapes(config)]
    stacked = _stacked([*by_sequence(choices, config, [width] * len(choices)), none], config, width, np)
    return jax.tree.map(lambda ids: ids[:-1], stacked)


def _stacked(sequences: Sequence[list[Choices] | None], config: ModelConfig, width: int, xp: Any) -> list[Choices]:
    """A field is None only if it is None in every sequence."""

    def stack(*arrays: Any) -> Any:
        if (some := next((ids for ids in arrays if ids is not None), None)) is None:
            return None
        return xp.stack([filled((some[:0] if ids is None else ids)[:width], width, 0) for ids in arrays])

    by_layer = zip(*(layers or [Choices()] * config.num_layers for layers in sequences), strict=True)
    return [Choices(*map(stack, *layer)) for layer in by_layer]


def _full_width(layer: Choices, config: ModelConfig) -> Choices:
    """In int32, with `top_k` columns of blocks."""
    blocks, experts = jax.tree.map(lambda ids: ids.astype(np.int32), layer)
    return Choices(None if blocks is None else filled(blocks, config.top_k, -1), experts)


def _sequences(forced: Any, config: ModelConfig, batch: int) -> Sequence[Any]:
    if not _is_list(forced) or (not _are_layers(forced) and not all(x is None or _are_layers(x) for x in forced)):
        raise ValueError(
            f"forced is {reprlib.repr(forced)}; it must be a list with one Choices a layer, or one such list or None "
            "for each sequence"
        )
    if not _are_layers(forced):
        if len(forced) != batch:
            raise ValueError(f"forced has choices for {len(forced)} sequences; it needs them, or None, for {batch}")
        return [None if layers is None else _shaped(layers, config, f"forced[{b}]") for b, layers in enumerate(forced)]
    layers = _shaped(forced, config, "forced", batch)
    return [jax.tree.map(operator.itemgetter(b), layers) for b in range(batch)]


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and not isinstance(value, Choices)


def _are_layers(value: Any) -> bool:
    return _is_list(value) and len(value) > 0 and all(isinstance(layer, Choices) for layer in value)


def _shaped(layers: Sequence[Choices], config: ModelConfig, name: str, batch: int | None = None) -> list[Choices]:
    """`layers` as arrays of the right shapes: NumPy's, unless they are traced."""
    if len(layers) != config.num_layers:
        raise ValueError(f"{name} has {len(layers)} Choices; it needs one for each of the {config.num_layers} layers")
    leading = [] if batch is None else [batch]

    def array(layer: int, field: str, ids: Any, shape: tuple[int, ...] | None) -> Any:
        if ids is None:
            return None
        where = f"{name}[{layer}].{field}"
        if shape is None:
            raise ValueError(f"{where} must be None, since layer {layer} chooses no {field}")
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(ids))
        try:
            ids = jnp.asarray(ids) if traced else np.asarray(ids)
        except (TypeError, ValueError):
            raise ValueError(f"{where} is {reprlib.repr(ids)}; it must be an array of integers") from None
        given, outer = list(ids.shape), [*leading, *shape[:-1]]
        fits = len(given) == len(outer) + 2 and given[: len(leading)] + given[len(leading) + 1 : -1] == outer
        fits = fits and (1 <= given[-1] <= shape[-1] if field == "blocks" else given[-1] == shape[-1])
        if not fits or not jnp.issubdtype(ids.dtype, jnp.signedinteger):
            last = f"at most top_k={shape[-1]}" if field == "blocks" else shape[-1]
            wanted = ", ".join(map(str, [*leading, "tokens", *shape[:-1], last]))
            hint = "; put one sequence's choices in a list" if leading and len(given) == len(shape) + 1 else ""
            raise ValueError(f"{where} is {ids.dtype}{given}; it must be signed integers of shape [{wanted}]{hint}")
        return ids

    return [
        Choices(*(array(i, *entry) for entry in zip(Choices._fields, layer, shapes, strict=True)))
        for i, (layer, shapes) in enumerate(zip(layers, token_shapes(config), strict=True))
    ]


def _checked(layers: Sequence[Choices], config: ModelConfig, length: int | None, sequence: int) -> list[Choices]:
    layers = jax.tree.map(lambda ids: ids[:length], layers)
    for i, layer in enumerate(layers):
        for field, ids in layer._asdict().items():
            if length is not None and isinstance(ids, np.ndarray):
                _check_ids(ids, field, config, f"sequence {sequence}, layer {i}")
    return [_full_width(layer, config) for layer in layers]


def _check_ids(ids: np.ndarray, field: str, config: ModelConfig, where: str) -> None:
    """A token of M3 has 3,876 ids, and NumPy is slow along a short axis. So only the sort works row by row."""
    rising = np.sort(ids, axis=-1)
    lowest, highest = rising[..., 0], rising[..., -1]
    if field == "blocks":
        last = np.arange(len(ids)) // config.block_size
        outside = (lowest < -1) | (highest > last[:, None])
    else:
        last = np.full(len(ids), config.num_experts - 1)
        outside = (lowest < -1) | (highest > last) | ((lowest < 0) & (highest >= 0))
    flat, repeats = rising.ravel(), np.zeros(ids.shape, bool)
    repeats.ravel()[1:] = (flat[1:] == flat[:-1]) & (flat[1:] >= 0)
    repeats[..., 0] = False
    if outside.any() or repeats.any():
        row = token, *group = tuple(np.argwhere(outside | repeats.any(axis=-1))[0])
        rule = f"each must be -1 or lie between 0 and {last[token]}, the token's own block"
        rule = rule if group else f"they must all lie between 0 and {last[token]}, or all be -1"
        raise ValueError(
            f"forced has the {field} {ids[row].tolist()} for {where}, token {token}"
            f"{f', group {group[0]}' if group else ''}; {rule if outside[row] else 'none may repeat'}"
        )
