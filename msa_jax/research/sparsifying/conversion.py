"""Turns a dense checkpoint into a sparse one, a layer at a time.

With the backbone frozen and attending densely, no indexer affects another's data. So every sequence passes through a
layer once, that layer's indexer trains on the stored result, and only one layer's activations are ever kept. The
layers are read as for `score_by_layers`, so the device holds two of them.
"""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable, Sequence

import jax
import numpy as np
from flax import nnx

from msa_jax.checks import checked_items
from msa_jax.config import ModelConfig
from msa_jax.model.layer import DecoderLayer
from msa_jax.model.packing import check_tokens
from msa_jax.model.vocabulary import Embedding
from msa_jax.research.layerwise import run_layer
from msa_jax.research.sparsifying.corpus import cut_sequences, read_texts
from msa_jax.research.sparsifying.fitting import fit_indexer
from msa_jax.research.sparsifying.graft import initial_indexer, with_indexer, with_indexers
from msa_jax.research.sparsifying.recipe import Recipe
from msa_jax.research.sparsifying.retrieval import with_records
from msa_jax.research.workspace import Arrays, Workspace
from msa_jax.weights.layers import EMBEDDING, read_ahead, read_part, read_to_host
from msa_jax.weights.load import Checkpoint, load_config, reader_for
from msa_jax.weights.orbax.saved import check_destination, companion_files, save_with_files
from msa_jax.weights.parameters import fill
from msa_jax.weights.sources import Source, pin
from msa_jax.weights.tokenizer import load_tokenizer
from msa_jax.weights.writing import claimed_folder


def sparsify(
    source: Source,
    folder: Source,
    texts: Source | Sequence[Source],
    *,
    length: int | None = None,
    sequences: int = 16,
    steps: int = 200,
    queries: int = 128,
    learning_rate: float = 0.05,
    seed: int = 0,
    top_k: int = 16,
    block_size: int = 128,
    local_blocks: int = 1,
    init_blocks: int = 1,
    index_dim: int = 128,
    retrieval: float = 0.0,
    revision: str | None = None,
    report: Callable[[str], object] = lambda line: None,
) -> None:
    """Adds an indexer to every layer of a dense model, trains it with the backbone frozen, and saves the result.

    Called again with the same arguments, it goes on from the last finished layer, to the same weights.

    Args:
        source: A dense checkpoint with a tokenizer: a folder or a Hub id.
        folder: Where the model goes, for `load_model` and `LLM`.
        texts: UTF-8 text files.
        length: Tokens in a training sequence. By default 8,192, or the model's limit if lower.
        sequences: The most sequences to take, spread evenly over the text.
        steps: Of the optimizer, for each layer.
        queries: How many tokens of one sequence a step learns from.
        learning_rate: Adam's peak step, as a share of a weight's root mean square.
        seed: Chooses the queries and the records.
        top_k: Blocks that a token reads. Like the next three, `Transformer.reconfigured` can change it later.
        block_size: Tokens in a block.
        local_blocks: How many of the last blocks are always read.
        init_blocks: How many of the first blocks are always read. A dense model parks spare attention on token 0.
        index_dim: The width of an index head.
        retrieval: The share of each sequence to fill with made-up records that recur, which teach looking things up.
        revision: A branch, a tag or a commit, if `source` is a Hub id.
        report: Called with a line of progress for each layer.
    """
    source = pin(source, revision)
    destination, dense_config = check_destination(folder), load_config(source)
    recipe = Recipe(
        length=min(8192, dense_config.max_positions) if length is None else length,
        sequences=sequences,
        steps=steps,
        queries=queries,
        learning_rate=learning_rate,
        seed=seed,
        top_k=top_k,
        block_size=block_size,
        local_blocks=local_blocks,
        init_blocks=init_blocks,
        index_dim=index_dim,
        retrieval=retrieval,
    )
    config = recipe.applied_to(dense_config)
    text = read_texts([texts] if isinstance(texts, str | os.PathLike) else checked_items("texts", texts, "paths"))
    if (tokenizer := load_tokenizer(source)) is None:
        raise ValueError(f"source='{source}' has no tokenizer, which training on text needs")
    tokens = cut_sequences(text, tokenizer, recipe.length, recipe.sequences)
    if recipe.retrieval:
        rng = np.random.default_rng(recipe.seed)
        tokens = np.array([with_records(sequence, tokenizer, recipe.retrieval, rng) for sequence in tokens])
    check_tokens(tokens, config)

    with claimed_folder("folder", destination):
        workspace = Workspace(destination)
        workspace.require(**dataclasses.asdict(recipe), text=_digest(text.encode()))
        if not recipe.retrieval and workspace.began_with_another("tokenizer", _digest(tokens.tobytes())):
            # Release 0.1 let the tokenizer's class split the text. A run that it began goes on with those tokens.
            tokens = cut_sequences(text, load_tokenizer(source, by_class=True), recipe.length, recipe.sequences)
        workspace.require(tokenizer=_digest(tokens.tobytes()))
        dense = Checkpoint(source, reader_for(source).dtype())
        workspace.require(model=_model_digest(dense))
        if not workspace.saved:
            # The headers settle whether the head is tied, so the config is taken again.
            config = recipe.applied_to(dense.model.config)
            _train(dense, config, tokens, recipe, workspace, report)
            indexers = [workspace.indexer(layer) for layer in range(config.num_layers)]
            on_host = nnx.clone(dense.model)
            fill(on_host, dict(read_to_host(dense)))
            save_with_files(with_indexers(on_host, config, indexers), destination, companion_files(source))
        workspace.tidy()


def _train(
    dense: Checkpoint,
    config: ModelConfig,
    tokens: np.ndarray,
    recipe: Recipe,
    workspace: Workspace,
    report: Callable[[str], object],
) -> None:
    """The layers that `workspace` does not list yet."""
    workspace.begin()
    numbers = range(len(workspace.losses), config.num_layers)
    report(f"{'Resuming' if numbers.start else 'Training'} on {len(tokens)} sequences of {recipe.length} tokens")
    if numbers.start == 0:
        _embed(read_part(dense, EMBEDDING), tokens, _stream(0, config, dense.model.dtype, recipe, workspace))
    with contextlib.closing(read_ahead(dense, numbers)) as layers:
        for number, layer in zip(numbers, layers, strict=True):
            _train_layer(layer, config, number, len(tokens), recipe, workspace)
            kl = workspace.losses[number]
            report(f"Layer {number + 1} of {config.num_layers}: KL {kl['first']:.3f} to {kl['last']:.3f}")


def _stream(number: int, config: ModelConfig, dtype: np.dtype, recipe: Recipe, workspace: Workspace) -> Arrays:
    return Arrays(workspace.work / f"stream-{number}", (recipe.length, config.hidden_size), dtype)


def _embed(vocabulary: Embedding, tokens: np.ndarray, stream: Arrays) -> None:
    with stream.writing() as write:
        for sequence in tokens:
            write(vocabulary(sequence))


def _train_layer(
    layer: DecoderLayer, config: ModelConfig, number: int, num_sequences: int, recipe: Recipe, workspace: Workspace
) -> None:
    dtype = layer.attention.dtype
    entering, leaving = (_stream(n, config, dtype, recipe, workspace) for n in (number, number + 1))
    keys = Arrays(workspace.work / "keys", (recipe.length, config.num_kv_heads, config.head_dim), dtype)
    with leaving.writing() as write_stream, keys.writing() as write_keys:
        for index in range(num_sequences):
            stream, k = run_layer(layer, entering[index])
            write_stream(stream)
            write_keys(k)

    start = initial_indexer(layer.attention, config, recipe.length, recipe.seed)
    indexer, losses = fit_indexer(
        layer.attention_norm,
        with_indexer(layer.attention, config, start),
        start,
        lambda index: (entering[index], keys[index]),
        num_sequences,
        recipe,
        np.random.default_rng([recipe.seed, number]),
    )
    if not np.isfinite(losses).all():
        raise ValueError(f"layer {number}'s loss is not finite: the model overflows, or learning_rate is too high")
    tail = losses[-max(len(losses) // 10, 1) :]
    workspace.finish_layer(indexer, {"first": float(losses[0]), "last": float(tail.mean())})
    entering.path.unlink()


def _model_digest(checkpoint: Checkpoint) -> str:
    """Follows the weights and the positions' encoding, not their path."""
    config = checkpoint.model.config
    parts = [_digest(array.tobytes()) for _, weight in read_to_host(checkpoint) for array in jax.tree.leaves(weight)]
    settings = [config.rope_theta, config.rotary_dim, config.norm_eps, config.num_heads]
    scaling = [] if config.rope_scaling is None else [dataclasses.astuple(config.rope_scaling)]
    return _digest(repr([parts, *settings, *scaling]).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
