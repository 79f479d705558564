"""Holds each part of the model against Transformers, on Transformers' own inputs to that part.

Two correct models that run freely drift apart: rounding flips a near tie, another block or expert is read, and every
later layer sees the difference. So choices and arithmetic are judged apart. A choice may differ only between scores
that are nearly equal. Arithmetic is compared with Transformers' choices forced, which leaves only rounding.
"""

import math
from collections.abc import Sequence
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import pallas_kernels as pk
from msa_jax.config import ModelConfig
from msa_jax.model.choices import Choices
from msa_jax.model.packing import Rows, check_tokens, whole_sequences
from msa_jax.model.transformer import Transformer
from msa_jax.parity import probes
from msa_jax.parity.measures import choice_gaps, overlap, row_errors, tolerance_for
from msa_jax.parity.recording import Recording, record
from msa_jax.parity.report import Check, Report
from msa_jax.weights.formats import NVFP4, declared_formats
from msa_jax.weights.hugging_face import CONFIG_FILES
from msa_jax.weights.load import load_config, load_model, read_manifest
from msa_jax.weights.sources import Source, read_json, resolve


def compare(
    source: Source,
    tokens: int | Sequence[int] | None = None,
    *,
    dtype: DTypeLike = "float32",
    backend: pk.Backend = "auto",
    num_layers: int | None = None,
    seed: int = 0,
) -> Report:
    """Runs a Hugging Face checkpoint through Transformers and through msa-jax.

    Args:
        source: A folder, a Hub id or "tiny-m3".
        tokens: The prompt's token ids, or how many to draw at random from `seed`. By default 4,096 are drawn, or as
            many as the model takes.
        dtype: "float32" or "bfloat16", on both sides.
        backend: The kernels' back end on this side.
        num_layers: Compare only this many layers, from the first on.
    """
    if read_manifest(source):
        raise ValueError(f"source='{source}' is an Orbax checkpoint, which Transformers cannot read; give the original")
    if NVFP4 in declared_formats(read_json(resolve(source, CONFIG_FILES) / "config.json")):
        raise ValueError(f"source='{source}' holds NVFP4 weights, which Transformers cannot read; give BF16 or MXFP8")
    if backend not in get_args(pk.Backend):
        raise ValueError(f"backend={backend!r} must be one of {', '.join(get_args(pk.Backend))}")
    prompt = _prompt(tokens, load_config(source), seed)
    model = load_model(source, dtype=dtype, num_layers=num_layers)
    return judge(model, record(source, prompt, model.dtype.name, num_layers), backend)


def judge(model: Transformer, theirs: Recording, backend: pk.Backend = "auto") -> Report:
    """Compares `model` with a recording of Transformers."""
    config, tokens = model.config, jnp.asarray(theirs.tokens)
    kinds = [("blocks" in seen, "experts" in seen) for seen in theirs.layers]
    if kinds != list(zip(config.sparse_layers, config.moe_layers, strict=True)):
        raise ValueError("Transformers finds other kinds of layer in this config; give layer_types and mlp_layer_types")
    limit = tolerance_for(model.dtype.name, len(tokens))
    spans = whole_sequences(np.array([len(tokens)]), 1, len(tokens), config.block_size)
    rows = Rows.of(spans, len(tokens), config)
    forced = [Choices(seen.get("blocks"), seen.get("experts")) for seen in theirs.layers]
    streams, replayed_logits = probes.whole_model(model, tokens, spans, forced, backend)
    first_to_choose = config.top_k * config.block_size  # Earlier tokens read every block that they can see.

    checks = [_values(None, "embedding", streams[0], theirs.layers[0]["input"], limit)]
    fp8_overlap = {}
    for i, (layer, seen, (blocks, experts)) in enumerate(zip(model.layers, theirs.layers, forced, strict=True)):
        x, middle = (jnp.asarray(seen[name], model.dtype) for name in ("input", "middle"))
        if config.sparse_layers[i]:
            chosen, scores, in_fp8 = jax.device_get(probes.selection(layer, x, rows, backend))
            checks.append(_sets(i, "blocks", chosen, seen["blocks"], scores, limit))
            if len(tokens) > first_to_choose:
                fp8_overlap[i] = overlap(chosen[first_to_choose:], in_fp8[first_to_choose:])
        out = probes.attention(layer, x, rows, blocks, backend)
        check = _values(i, "attention", out, seen["attention"], limit)
        if check.faults and model.dtype == jnp.bfloat16:
            # Trained heads can have large logits, which magnify rounding. So measure what one rounding does here, with
            # no kernel and no Transformers involved. The two sides make up to 16 between them, which add as a root.
            unit = row_errors(*jax.device_get(probes.attention_rounded_once(layer, x, rows, blocks))).max()
            if np.isfinite(unit):
                check = _values(i, "attention", out, seen["attention"], max(limit, 4 * float(unit)))
        checks.append(check)
        if config.moe_layers[i]:
            chosen, scores = jax.device_get(probes.routing(layer, middle))
            checks.append(_sets(i, "experts", chosen, seen["experts"], scores, limit))
        checks.append(_values(i, "mlp", probes.mlp(layer, middle, rows, experts, backend), seen["mlp"], limit))
        # The stream has run through two parts a layer, and independent errors add as a root of their number.
        checks.append(_values(i, "replayed stream", streams[i + 1], seen["output"], limit * math.sqrt(2 * i + 2)))
    last = jnp.asarray(theirs.layers[-1]["output"], model.dtype)
    checks.append(_values(None, "head", probes.head(model, last), theirs.logits, limit))
    accumulated = limit * math.sqrt(2 * config.num_layers + 1)
    checks.append(_values(None, "replayed logits", replayed_logits, theirs.logits, accumulated))

    free = jax.tree.map(lambda ids: np.full_like(ids, -1), forced)  # Unlike None, this needs no second compilation.
    logits = np.asarray(probes.whole_model(model, tokens, spans, free, backend)[1])
    return Report(
        dtype=model.dtype.name,
        backend=backend,
        num_tokens=len(tokens),
        transformers_version=theirs.version,
        checks=tuple(checks),
        max_logit_difference=float(np.abs(logits - theirs.logits).max()),
        top_token_agreement=float((logits.argmax(-1) == theirs.logits.argmax(-1)).mean()),
        fp8_overlap=fp8_overlap,
        notes=_notes(config, theirs),
    )


def _prompt(tokens: int | Sequence[int] | None, config: ModelConfig, seed: int) -> np.ndarray:
    if tokens is None:
        tokens = min(4096, config.max_positions)
    count = tokens if isinstance(tokens, int) else len(tokens)
    if not 1 <= count <= config.max_positions:
        raise ValueError(f"tokens asks for {count} tokens; the model takes from 1 to {config.max_positions}")
    if seed < 0:
        raise ValueError(f"seed={seed} must be at least 0")
    ids = (
        np.random.default_rng(seed).integers(config.vocab_size, size=count)
        if isinstance(tokens, int)
        else np.asarray(tokens)
    )
    if ids.ndim != 1 or not np.issubdtype(ids.dtype, np.integer):
        raise ValueError(f"tokens is {ids.dtype}{list(ids.shape)}; it must be a count or one list of token ids")
    check_tokens(ids, config)
    return ids.astype(np.int32)


def _values(layer: int | None, part: str, ours: jax.Array, theirs: np.ndarray, limit: float) -> Check:
    errors = row_errors(np.asarray(ours), theirs)
    return Check(layer, part, float(errors.max()), limit, int((errors > limit).sum()), _first_token(errors > limit))


def _sets(layer: int, part: str, ours: np.ndarray, theirs: np.ndarray, scores: np.ndarray, limit: float) -> Check:
    differs, gaps = choice_gaps(ours, theirs, scores)
    wrong = gaps > limit
    return Check(
        layer,
        part,
        float(gaps.max()),
        limit,
        faults=int(wrong.sum()),
        token=_first_token(wrong if wrong.any() else differs),
        agreement=float(1 - differs.mean()),
        near_ties=int((differs & ~wrong).sum()),
    )


def _first_token(marked: np.ndarray) -> int | None:
    return int(np.argwhere(marked)[0, 0]) if marked.any() else None


def _notes(config: ModelConfig, theirs: Recording) -> tuple[str, ...]:
    """What the reader needs to know before trusting the verdict."""
    notes = []
    if theirs.rotary_dim != config.rotary_dim:
        notes.append(
            f"Transformers rotates {theirs.rotary_dim} channels and msa-jax {config.rotary_dim}: Transformers ignores "
            "rotary_dim. Set partial_rotary_factor in the config as well."
        )
    if any(config.sparse_layers):
        if config.init_blocks:
            notes.append(f"Transformers ignores sparse_init_block={config.init_blocks}, so it selects other blocks.")
        if len(theirs.tokens) <= (reach := config.top_k * config.block_size):
            notes.append(f"Up to {reach} tokens every block is selected, so this run does not test the selection.")
    return tuple(notes)
