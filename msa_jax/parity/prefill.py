"""Holds each part of the model against a recording, on the recording's own input to that part.

Two correct models that run freely drift apart: rounding flips a near tie, another block or expert is read, and every
later layer sees the difference. So choices and arithmetic are judged apart. A choice may differ only between scores
that are nearly equal. Arithmetic is compared with the recorded choices forced, which leaves only rounding.
"""

import dataclasses
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from msa_jax.checks import first_few
from msa_jax.config import ModelConfig
from msa_jax.model.choices import Choices, token_shapes
from msa_jax.model.layer import DecoderLayer
from msa_jax.model.packing import Rows, whole_sequences
from msa_jax.model.transformer import Transformer
from msa_jax.parity import probes
from msa_jax.parity.dump import Recording
from msa_jax.parity.measures import infinite_where_not_finite, overlap, row_errors, tolerance_for
from msa_jax.parity.report import Check, Report
from msa_jax.progress import counted_layers
from msa_jax.weights.layers import EMBEDDING, HEAD, NormAndHead, outline, read_part
from msa_jax.weights.load import Checkpoint

_ATTENTION_STEPS = {
    "projections": ("q_proj", "k_proj", "v_proj"),
    "norms and RoPE": ("q", "k"),
    "attention itself": ("heads",),
    "output": ("attention",),
}
"""The results of each, by the names of a dump."""
_INSIDE_ATTENTION = ("q_proj", "k_proj", "v_proj", "q", "k", "heads")


def judge(
    source: Checkpoint | Transformer, theirs: Recording, backend: pk.Backend = "auto", image: np.ndarray | None = None
) -> Report:
    """Compares a model with a recording of as many layers. Of a checkpoint, it holds one layer at a time.

    `image` is our vectors for one that opens the prompt.
    """
    model, tokens = outline(source), jnp.asarray(theirs.tokens)
    config = model.config
    rows = Rows.of(whole_sequences(np.array([len(tokens)]), 1, len(tokens), config.block_size), len(tokens), config)
    # Two streams run through the whole model: one with the recorded choices, and one with its own.
    replayed = free = read_part(source, EMBEDDING)(tokens)
    if image is not None:  # The tower is judged apart. So only the free stream starts from our vectors.
        replayed = replayed.at[: len(image)].set(theirs.tower[-1].astype(model.dtype))
        free = free.at[: len(image)].set(image)
    walk = _Walk(model, rows, replayed, backend)

    walk.embedding(theirs.layers[0].get("input"))
    for i in counted_layers(config.num_layers, "msa-jax"):
        layer, seen = read_part(source, i), theirs.layers[i]
        # One layer's output is the next one's input, so either stands for both.
        following = theirs.layers[i + 1].get("input") if i + 1 < config.num_layers else None
        output = seen.get("output", following)
        walk.attention(i, layer, seen)
        walk.mlp(i, layer, seen, output, following)
        forced = Choices(seen.get("blocks"), seen.get("experts"))
        unforced = jax.tree.map(lambda ids: np.full_like(ids, -1), forced)  # Unlike None, this shares a compilation.
        replayed = probes.whole_layer(layer, replayed, rows, forced, backend)
        free = probes.whole_layer(layer, free, rows, unforced, backend).block_until_ready()
        del layer  # before the next is read
        if output is not None:
            # The stream has run through two parts a layer, and independent errors add as a root of their number.
            errors = row_errors(replayed, output)
            walk.checks.append(Check.of_values(i, "replayed stream", errors, walk.limit * math.sqrt(2 * i + 2)))

    difference = agreement = None
    if theirs.logits is not None:
        head = read_part(source, HEAD)
        walk.head(head, theirs.logits)
        accumulated = walk.limit * math.sqrt(2 * config.num_layers + 1)
        errors = _last_rows(probes.head(head, replayed), theirs.logits)
        walk.checks.append(Check.of_values(None, "replayed logits", errors, accumulated))
        free = probes.head(head, free)
        logits = np.asarray(free[-len(theirs.logits) :])
        difference = float(np.abs(logits - theirs.logits).max())
        agreement = float((logits.argmax(-1) == theirs.logits.argmax(-1)).mean())
    if not walk.checks:
        raise ValueError(f"{theirs.engine} holds nothing to compare: it needs logits, or a value of a layer that runs")
    walk.require_finite(None, "free run", free)
    for name, values in theirs.left_out.items():
        walk.require_finite(None, name, values)
    return Report(
        dtype=model.dtype.name,
        backend=backend,
        num_tokens=len(tokens),
        transformers_version=_transformers_version(theirs),
        checks=tuple(walk.checks),
        max_logit_difference=difference,
        top_token_agreement=agreement,
        fp8_overlap=walk.fp8_overlap,
        notes=_notes(config, theirs),
        reference=theirs.engine,
        unchecked=tuple(_unchecked(walk, theirs)),
    )


class _Walk:
    """Follows the residual stream through the model, and takes the recorded one wherever there is one.

    Where there is none it goes on with its own. The next check then answers for the parts passed in between too.
    """

    def __init__(self, model: Transformer, rows: Rows, embedding: jax.Array, backend: pk.Backend) -> None:
        self.model = model
        self.rows = rows
        self.backend = backend
        self.stream = embedding
        self.limit = tolerance_for(model.dtype.name, len(embedding))
        self.unrecorded: list[str] = []
        """The parts that the stream has passed since it was last the recorded one."""
        self.uncovered: list[str] = []
        """Those of them that no check of values has followed yet."""
        self.uncompared: list[str] = []
        """Recorded values that the model has no counterpart of."""
        self.checks: list[Check] = []
        self.fp8_overlap: dict[int, float] = {}

    def embedding(self, recorded: np.ndarray | None) -> None:
        if recorded is None:
            self._pass("embedding")
        else:
            self._add(Check.of_values(None, "embedding", row_errors(self.stream, recorded), self.limit))

    def attention(self, i: int, layer: DecoderLayer, seen: dict[str, np.ndarray]) -> None:
        config = self.model.config
        if "input" in seen:
            self._take(seen["input"])
        x, blocks = self.stream, seen.get("blocks")
        if blocks is not None:
            chosen, scores, in_fp8 = jax.device_get(probes.selection(layer, x, self.rows, self.backend))
            self._add(Check.of_choices(i, "blocks", chosen, blocks, scores, self._limit()))
            first_to_choose = config.top_k * config.block_size  # Earlier tokens read every block that they can see.
            if len(x) > first_to_choose:
                self.fp8_overlap[i] = overlap(chosen[first_to_choose:], in_fp8[first_to_choose:])
        update = probes.attention(layer, x, self.rows, blocks, self.backend)
        whole = _errors(x, update, seen.get("attention"), seen.get("middle"))
        steps = self._attention_steps(i, layer, seen) | _residual_sum(x, seen.get("attention"), seen.get("middle"))
        limit = self._limit()
        # Trained heads can have large logits, which magnify rounding.
        magnified = [errors for errors in (whole, steps.get("attention itself")) if errors is not None]
        if self.model.dtype == jnp.bfloat16 and any(errors.max() > limit for errors in magnified):
            limit = max(limit, self._rounding_limit(layer, blocks))
        limits = {"attention itself": limit}
        checks = {
            name: Check.of_values(i, "attention", e, limits.get(name, self._limit())) for name, e in steps.items()
        }
        if whole is not None:
            self._add(Check.of_values(i, "attention", whole, limit).with_steps(checks))
        elif checks:
            self._add(max(checks.values(), key=lambda check: check.error).with_steps(checks))
        self._advance(f"layer {i}, attention", update, seen.get("attention"), seen.get("middle"))

    def mlp(
        self,
        i: int,
        layer: DecoderLayer,
        seen: dict[str, np.ndarray],
        output: np.ndarray | None,
        following: np.ndarray | None,
    ) -> None:
        """`following` is the next layer's input."""
        x, experts = self.stream, seen.get("experts")
        if experts is not None:
            chosen, scores = jax.device_get(probes.routing(layer, x, self.backend))
            self._add(Check.of_choices(i, "experts", chosen, experts, scores, self._limit()))
        update = probes.mlp(layer, x, self.rows, experts, self.backend)
        errors = _errors(x, update, seen.get("mlp"), output)
        if errors is not None:
            steps = _residual_sum(x, seen.get("mlp"), output)
            if following is not None and "output" in seen:
                steps["next input"] = row_errors(seen["output"], following)
            checks = {name: Check.of_values(i, "mlp", each, self._limit()) for name, each in steps.items()}
            self._add(Check.of_values(i, "mlp", errors, self._limit()).with_steps(checks))
        self._advance(f"layer {i}, mlp", update, seen.get("mlp"), output)

    def head(self, head: NormAndHead, logits: np.ndarray) -> None:
        errors = _last_rows(probes.head(head, self.stream), logits)
        self._add(Check.of_values(None, "head", errors, self._limit()))

    def require_finite(self, layer: int | None, part: str, values: jax.Array | np.ndarray) -> None:
        """For what is compared with nothing. It leaves a check only if that fails."""
        errors = infinite_where_not_finite(values)
        if errors.any():
            self.checks.append(dataclasses.replace(Check.of_values(layer, part, errors, 0), step="not finite"))

    def _attention_steps(self, i: int, layer: DecoderLayer, seen: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Each token's error, in each step of attention whose result is recorded."""
        inside = {name: seen[name] for name in _INSIDE_ATTENTION if name in seen}
        if not probes.has_standard_steps(layer):
            for name, values in inside.items():
                self.uncompared.append(f"layers.{i}.{name}")
                self.require_finite(i, name, values)
            return {}
        if not inside:
            return {}
        blocks = {"blocks": seen["blocks"]} if "blocks" in seen else {}
        ours = probes.attention_steps(layer, self.stream, inside | blocks, self.rows, self.backend)
        compared = seen.keys() if "heads" in seen else inside.keys()  # Else the last step is more than one projection.
        steps = {}
        for step, names in _ATTENTION_STEPS.items():
            if errors := [row_errors(_flat(ours[name]), _flat(seen[name])) for name in names if name in compared]:
                steps[step] = np.max(errors, axis=0)
        return steps

    def _rounding_limit(self, layer: DecoderLayer, blocks: np.ndarray | None) -> float:
        """From what one rounding does here, with no kernel and no other engine involved.

        The two sides round up to 16 times, and such errors add as a root of their number.
        """
        unit = row_errors(*jax.device_get(probes.attention_rounded_once(layer, self.stream, self.rows, blocks))).max()
        return 4 * float(unit) if np.isfinite(unit) else 0

    def _advance(self, place: str, ours: jax.Array, update: np.ndarray | None, stream: np.ndarray | None) -> None:
        if stream is not None:
            self._take(stream)
        elif update is not None:
            self.stream += jnp.asarray(update, self.model.dtype)
        else:
            self.stream += ours
            self._pass(place)

    def _pass(self, place: str) -> None:
        self.unrecorded.append(place)
        self.uncovered.append(place)

    def _take(self, stream: np.ndarray) -> None:
        self.stream = jnp.asarray(stream, self.model.dtype)
        self.unrecorded = []

    def _limit(self) -> float:
        return self.limit * math.sqrt(len(self.unrecorded) + 1)

    def _add(self, check: Check) -> None:
        if check.agreement is None:
            self.uncovered = []
        self.checks.append(dataclasses.replace(check, since=self.unrecorded[0] if self.unrecorded else None))


def _errors(x: jax.Array, ours: jax.Array, update: np.ndarray | None, stream: np.ndarray | None) -> np.ndarray | None:
    """Of what a part adds to `x` or, if only that is recorded, of the sum."""
    if update is not None:
        return row_errors(ours, update)
    return None if stream is None else row_errors(x + ours, stream)


def _residual_sum(x: jax.Array, update: np.ndarray | None, stream: np.ndarray | None) -> dict[str, np.ndarray]:
    """Where both are recorded, the stream must be `x` plus the update."""
    if update is None or stream is None:
        return {}
    return {"residual sum": row_errors(np.asarray(x, np.float32) + update, stream)}


def _last_rows(ours: jax.Array, theirs: np.ndarray) -> np.ndarray:
    """An error for each of our rows, which is 0 for the early ones that are not recorded."""
    return np.pad(row_errors(ours[-len(theirs) :], theirs), (len(ours) - len(theirs), 0))


def _flat(heads: jax.Array | np.ndarray) -> np.ndarray:
    return np.asarray(heads, np.float32).reshape(len(heads), -1)


def _transformers_version(theirs: Recording) -> str | None:
    name, _, version = theirs.engine.partition(" ")
    return version if name == "Transformers" else None


def _unchecked(walk: _Walk, theirs: Recording) -> Iterable[str]:
    if theirs.logits is None:
        start = f"all from {walk.uncovered[0]} on" if walk.uncovered else "the head"
        yield f"{start}, since the reference has no later value to compare"
    if walk.uncompared:
        yield f"values inside attention that is overridden ({first_few(walk.uncompared)})"
    if theirs.left_out:
        yield f"values that follow the compared layers ({first_few(list(theirs.left_out))})"
    # An output of zeros has an error of 1.
    if wide := [check.place.partition(", token")[0] for check in walk.checks if check.limit >= 1]:
        yield f"parts whose limit is too wide to show a fault ({first_few(wide)}); compare in float32"


def _notes(config: ModelConfig, theirs: Recording) -> tuple[str, ...]:
    """What the reader needs to know before trusting the verdict."""
    notes = []
    if _transformers_version(theirs):
        if theirs.rotary_dim not in (None, config.rotary_dim):
            notes.append(
                f"Transformers rotates {theirs.rotary_dim} channels and msa-jax {config.rotary_dim}: Transformers "
                "ignores rotary_dim. Set partial_rotary_factor in the config as well."
            )
        if any(config.sparse_layers) and config.init_blocks:
            notes.append(f"Transformers ignores sparse_init_block={config.init_blocks}, so it selects other blocks.")
    if theirs.decoded:
        notes.append("Transformers cannot read this quantized format. It got msa-jax's decoding, which is not checked.")
    reach = config.top_k * config.block_size
    if any(config.sparse_layers) and len(theirs.tokens) <= reach:
        notes.append(f"Up to {reach} tokens every block is selected, so this run does not test the selection.")
    for field in Choices._fields:
        chooses = [getattr(shapes, field) is not None for shapes in token_shapes(config)]
        missing = [i for i, seen in enumerate(theirs.layers) if chooses[i] and field not in seen]
        if missing and (field == "experts" or len(theirs.tokens) > reach):
            notes.append(
                f"The reference lacks the {field} of {len(missing)} layers, from layer {missing[0]} on, so a near tie "
                "there can look like a fault."
            )
    return tuple(notes)
