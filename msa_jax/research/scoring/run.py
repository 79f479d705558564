"""Scores prompts with a model that the device cannot hold: all pass through one layer before the next is needed."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, get_args

import jax
import numpy as np
from jax.typing import DTypeLike

import pallas_kernels as pk
from msa_jax.checks import checked_bool, checked_choice, invalid
from msa_jax.engine.device.compiling import use_compile_cache
from msa_jax.engine.host.buckets import checked_sizes
from msa_jax.frontend.codec import Codec, Prompt, as_prompts
from msa_jax.frontend.prompts import EncodedPrompt, PromptEncoder, naming_prompt
from msa_jax.model.choices import Choices
from msa_jax.model.dtypes import CACHE_DTYPES, MODEL_DTYPES, parse_dtype
from msa_jax.progress import progress_bar
from msa_jax.research.scoring.passes import Passes
from msa_jax.research.workspace import Run
from msa_jax.weights.layers import EMBEDDING, HEAD, TOWER, read_ahead, read_part
from msa_jax.weights.load import Checkpoint, load_config
from msa_jax.weights.sources import Source, pin
from msa_jax.weights.tokenizer import load_tokenizer
from msa_jax.weights.writing import claimed_folder

SAVE_SECONDS = 60.0
"""The least time between saves. Writing the activations can take longer than a layer does."""


@dataclasses.dataclass(frozen=True)
class Scored:
    """What `score_by_layers` finds for one prompt."""

    token_ids: list[int]
    logprobs: list[float]
    """Of each token after the first."""
    choices: list[Choices] | None = dataclasses.field(default=None, compare=False, repr=False)
    """If captured, each layer's blocks and experts for every token."""


def score_by_layers(
    source: Source,
    prompts: Prompt | Sequence[Prompt],
    dtype: DTypeLike | None = None,
    index_dtype: DTypeLike | None = None,
    capture: bool = False,
    *,
    folder: Source | None = None,
    kv_dtype: DTypeLike | None = None,
    backend: pk.Backend = "auto",
    vision: bool = False,
    max_len: int | None = None,
    max_batch: int | None = None,
    chunk_size: int | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    progress: bool = True,
) -> list[Scored]:
    """`LLM.score` on one device that holds only two layers. The arguments that are not listed here are `LLM`'s.

    Args:
        capture: Also give each layer's blocks and experts.
        folder: A new or empty one, for the activations. With it, the same call goes on after a kill.
        max_len: The most tokens in a prompt. By default the model's limit.
        progress: Show it on a terminal or in a notebook.
    """
    prompts = as_prompts(prompts)
    scorer = Scorer(
        pin(source, revision),
        dtype=dtype,
        index_dtype=index_dtype,
        kv_dtype=kv_dtype,
        backend=backend,
        vision=vision,
        max_len=max_len,
        max_batch=max_batch,
        chunk_size=chunk_size,
        tokenizer=tokenizer,
    )
    encoded = []
    for index, prompt in enumerate(prompts):
        with naming_prompt(index):
            encoded.append(scorer.encode(prompt, image_folder=Path()))
    bar = progress_bar(shown=checked_bool("progress", progress), total=scorer.config.num_layers, unit=" layers")
    with bar, scorer.scoring(encoded, capture, folder, lambda done: bar.update(done - bar.n)) as results:
        return results


class Scorer:
    """`score_by_layers` in two steps, so that `msa score` can encode the prompts and write the results itself."""

    def __init__(
        self,
        source: Source,
        *,
        dtype: DTypeLike | None = None,
        index_dtype: DTypeLike | None = None,
        kv_dtype: DTypeLike | None = None,
        backend: pk.Backend = "auto",
        vision: bool = False,
        max_len: int | None = None,
        max_batch: int | None = None,
        chunk_size: int | None = None,
        tokenizer: Any = None,
    ) -> None:
        self.config = config = load_config(source)
        max_len = config.max_positions if max_len is None else max_len
        self.sizes = checked_sizes(config, max_len, max_batch, chunk_size, cpu=jax.default_backend() == "cpu")
        self.backend = checked_choice("backend", backend, get_args(pk.Backend))
        dtype = parse_dtype("dtype", dtype or "bfloat16", MODEL_DTYPES)
        index_dtype = parse_dtype("index_dtype", index_dtype or "float8_e4m3fn", CACHE_DTYPES)
        self.kv_dtype = parse_dtype("kv_dtype", kv_dtype or dtype, CACHE_DTYPES)
        codec = Codec(load_tokenizer(source) if tokenizer is None else tokenizer, config.vocab_size)
        # Opening may download it, so that waits until the prompts are checked.
        vision = checked_bool("vision", vision)
        self.checkpoint = functools.cache(lambda: Checkpoint(source, dtype, index_dtype, vision=vision))
        use_compile_cache()
        tower = read_part(self.checkpoint(), TOWER) if vision else None
        self._encoder = PromptEncoder(codec, self.sizes.max_len, f"max_len {self.sizes.max_len}", tower)

    def encode(self, prompt: Prompt, image_folder: Path | None = None) -> EncodedPrompt:
        """The paths of images start from `image_folder`. Without one, no file is read."""
        return self._encoder.encode(prompt, score_only=True, image_folder=image_folder)

    @contextlib.contextmanager
    def scoring(
        self, prompts: Sequence[EncodedPrompt], capture: bool, folder: Source | None, on_layer: Callable[[int], object]
    ) -> Iterator[list[Scored]]:
        """Yields the results. Until the block ends without an error, `folder` keeps what it takes to resume.

        `on_layer` is told how many layers are done: at the start, and after each.
        """
        capture = checked_bool("capture", capture)
        if folder is not None and (not isinstance(folder, str | os.PathLike) or folder == ""):
            raise invalid("folder", folder, "a path")
        if not prompts:
            yield []
            return
        with contextlib.ExitStack() as stack:
            path = Path(folder or stack.enter_context(tempfile.TemporaryDirectory(prefix="msa-score-"))).expanduser()
            stack.enter_context(claimed_folder("folder", path))
            run = Run(path, "score", "run")
            if not run.layers:  # Nothing is saved, so this try may have other settings than the last.
                run.forget()
            passes = Passes(self.checkpoint(), prompts, self.sizes, self.kv_dtype, self.backend, capture, run.work)
            model = passes.model
            run.require(
                model=self.checkpoint().fingerprint,
                input=_digest(prompts),
                precision=repr([model.dtype.name, model.index_dtype.name, self.kv_dtype.name]),
                capture=capture,
                chunk_size=self.sizes.chunk_size,
                max_batch=self.sizes.max_batch,
            )
            try:
                logprobs = self._run(passes, run, folder is not None, on_layer)
            except BaseException:
                if not run.layers:
                    run.forget()
                raise
            yield _by_prompt(prompts, logprobs, passes.choices() if capture else None)
            run.forget()

    def _run(self, passes: Passes, run: Run, saves: bool, on_layer: Callable[[int], object]) -> np.ndarray:
        first, count = len(run.layers), self.config.num_layers
        run.begin()
        on_layer(first)
        parts = [*([] if first else [EMBEDDING]), *range(first, count), HEAD]
        with contextlib.closing(read_ahead(self.checkpoint(), parts)) as modules:
            stream = passes.stream(first) if first else passes.embed(next(modules))
            saved_at = monotonic()
            for number in range(first, count):
                stream = passes.layer(next(modules), number, stream)
                if saves and monotonic() - saved_at >= SAVE_SECONDS:
                    passes.save(stream, range(len(run.layers), number + 1))
                    run.layers.extend({} for _ in range(len(run.layers), number + 1))
                    run.commit()
                    saved_at = monotonic()
                passes.remove_streams(but={len(run.layers) or number + 1, number + 1})
                on_layer(number + 1)
            return passes.logprobs(next(modules), stream)


def _digest(prompts: Sequence[EncodedPrompt]) -> str:
    digest = hashlib.sha256()
    for prompt in prompts:
        digest.update(repr([len(prompt.tokens), [image.key for image in prompt.embedded]]).encode())
        digest.update(prompt.tokens)
    return digest.hexdigest()


def _by_prompt(prompts: Sequence[EncodedPrompt], logprobs: np.ndarray, choices: list[Choices] | None) -> list[Scored]:
    results, end = [], 0
    for prompt in prompts:
        start, end = end, end + len(prompt.tokens)
        own = jax.tree.map(lambda ids, rows=slice(start, end): ids[rows], choices)
        results.append(Scored(prompt.tokens.tolist(), logprobs[start : end - 1].tolist(), own))
    return results
