"""Digests of the model, the options and the tokenizer, for a job's stamp. Stored jobs hold them, so none may change."""

import dataclasses
import hashlib
import json
from typing import Any

from msa_jax.engine.host.params import SamplingParams
from msa_jax.llm import LLM
from msa_jax.model import Transformer
from msa_jax.model.adapter import has_adapter
from msa_jax.weights.adapters.lora import factors_of
from msa_jax.weights.checksums import checksums
from msa_jax.weights.folding import activation_dtype_of


def model_digest(llm: LLM) -> str:
    """Follows the weights, not their path, so a job may resume on another machine. A draft changes no result."""
    model = llm.model
    tower = model.vision and changed_fields(model.vision.settings)
    return digest_of([checksums(model), llm.engine.cache_dtypes, changed_fields(model.config), tower, *additions(llm)])


def additions(llm: LLM) -> list[Any]:
    """What else a model's digest holds. Each counts only where it is used, so that a job without it still resumes."""
    adapter = _adapter_digests(llm.model) if has_adapter(llm.model) else None
    invariance = "invariant" if llm.model.invariant else None
    return [x for x in (adapter, activation_dtype_of(llm.model), invariance) if x is not None]


def _adapter_digests(model: Transformer) -> dict[str, Any]:
    """The checksums count its arrays, but know neither their places nor the alphas."""
    factors = factors_of(model).items()
    return {name: [hashlib.sha256(a.tobytes() + b.tobytes()).hexdigest(), alpha] for name, (a, b, alpha) in factors}


def settings_digest(llm: LLM, defaults: SamplingParams, shard: range | None, **fields: Any) -> str:
    """`fields` count as further changed fields of `defaults`."""
    bounds = [] if shard is None else [shard.start, shard.stop]
    return digest_of([changed_fields(defaults) | fields, llm.engine.sizes.max_len, *bounds])


def tokenizer_digest(tokenizer: Any) -> str:
    """Of all in a Transformers tokenizer that decides a prompt's ids and a completion's text."""
    parts = []
    if tokenizer is not None:
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else tokenizer.get_vocab()
        parts = [rules, tokenizer.chat_template, tokenizer.special_tokens_map]
    return digest_of(parts)


def changed_fields(settings: Any) -> dict[str, Any]:
    """Only those that differ from their defaults, so that a field added in a later release leaves a digest alone."""
    values = dataclasses.asdict(settings)
    return {f.name: values[f.name] for f in dataclasses.fields(settings) if values[f.name] != f.default}


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
