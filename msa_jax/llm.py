"""Prompts in, completions out."""

import contextlib
import functools
import gc
import importlib.util
import math
import operator
import secrets
import warnings
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, get_args

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

import pallas_kernels as pk
from msa_jax.checks import checked_bool, checked_choice, checked_int, checked_items
from msa_jax.engine.device.budget import budget, engine_sizes
from msa_jax.engine.device.compiling import use_compile_cache
from msa_jax.engine.device.memory import free_bytes
from msa_jax.engine.device.offloading import Asked, plan_offload, sizes_for_loaded
from msa_jax.engine.device.rehearsal import Rehearsal, compiles_ahead, give_loaded_shapes, rehearse
from msa_jax.engine.device.runner import Runner
from msa_jax.engine.host.buckets import checked_sizes
from msa_jax.engine.host.params import SamplingParams
from msa_jax.engine.host.request import Request
from msa_jax.engine.loop import Engine
from msa_jax.frontend.chat.template import Chat
from msa_jax.frontend.codec import Codec, Prompt, as_prompts
from msa_jax.frontend.completion import Completion
from msa_jax.frontend.prompts import naming_prompt
from msa_jax.frontend.requests import Frontend
from msa_jax.model import Transformer
from msa_jax.model.choices import Forced
from msa_jax.model.dtypes import CACHE_DTYPES, MODEL_DTYPES, parse_dtype
from msa_jax.model.invariance import invariant_options, made_invariant
from msa_jax.parallel.mesh import Mesh, check_mesh, default_device, from_each_process
from msa_jax.progress import progress_bar, showing
from msa_jax.speculative.drafts import Draft, MTPDraft, NGramDraft, for_target
from msa_jax.speculative.loading import check_draft, load_drafter
from msa_jax.trees import num_bytes
from msa_jax.vision.encoder import warm_tower
from msa_jax.weights import load_config, load_model, load_tokenizer
from msa_jax.weights.adapters.lora import with_factors
from msa_jax.weights.adapters.peft import read_adapter
from msa_jax.weights.folding import asks_for_fp8, fold_weights, foldable
from msa_jax.weights.generation import load_generation_config
from msa_jax.weights.load import as_loaded, load_vision_config, stored_formats
from msa_jax.weights.offload import Offload, checked_offload, num_offloaded
from msa_jax.weights.parameters import abstract_model
from msa_jax.weights.placing import shard_model
from msa_jax.weights.sources import Source, pin


class _Copy:
    """What an `LLM` runs in place of a user's model that must be put on a mesh, folded for FP8, or both."""

    def __init__(self, original: Transformer, mesh: Mesh | None, in_fp8: bool) -> None:
        self._original, self._mesh, self._in_fp8 = original, mesh, in_fp8
        self._copied = jax.tree.leaves(nnx.state(original))
        self.model = self._made_anew()

    def follow(self) -> None:
        """The original may have been trained."""
        leaves = jax.tree.leaves(nnx.state(self._original))
        if not all(map(operator.is_, leaves, self._copied)):
            nnx.update(self.model, nnx.state(self._made_anew()))
            self._copied = leaves

    def _made_anew(self) -> Transformer:
        model = nnx.clone(self._original) if self._mesh is None else shard_model(self._original, self._mesh)
        return fold_weights(model) if self._in_fp8 else model


class LLM:
    """A model with a paged cache, ready to generate for many prompts at once.

    Args:
        source: A folder, a Hub id, "tiny-m3" or a loaded model.
        dtype: "bfloat16", the default, or "float32". A loaded model keeps its own.
        index_dtype: Of the index keys: either of those, or "float8_e4m3fn", the default. A loaded model's default is
            its own.
        kv_dtype: Of K and V, with the same choices. It follows `dtype` unless given.
        activation_dtype: "float8_e4m3fn" does the quantized products in that, at some cost in accuracy. It rewrites
            their weights, or a copy of a loaded model's, and the `model` of such an `LLM` stays so.
        backend: Which kernels run.
        max_len: The most tokens in a prompt and its completion. By default 32,768, or the model's limit if lower.
        num_pages: The size of the cache. By default it follows from free memory.
        mesh: The devices to spread the model over, from `make_mesh`. A loaded model's default is its own. `num_pages`,
            `max_batch` and `chunk_size` then count for each `data` rank.
        offload: How many layers keep their routed experts in host memory, or "auto" for as few as must. That raises the
            defaults of `max_batch` and `chunk_size`. A loaded model keeps its own.
        draft: A `DSparkDraft`, `Eagle3Draft`, `NGramDraft` or `MTPDraft`, for speculative decoding.
        invariant: Have a request's results depend on nothing but the request, bit for bit, in `model`'s own calls too.
            It needs a Hopper GPU. The `model` of such an `LLM` stays so.
        vision: Load the vision tower too, so that chats may hold images. A loaded model keeps its own, if it has one.
        max_batch: The most requests that run at once. By default 128, or 16 on a CPU.
        chunk_size: The most prompt tokens in one step. By default 8,192, or 1,024 on a CPU.
        decode_steps: The decode steps in one call to the device. By default 4 to 16, by the batch, or 1 on a CPU.
        prefix_caching: Whether prompts that begin alike share those pages.
        adapter: The folder or Hub id of a LoRA adapter in PEFT's format. `self.model` has it, and may be trained on.
        tokenizer: A Transformers tokenizer, in place of the checkpoint's.
        revision: Of a Hub id: a branch, a tag or a commit. Every file comes from one commit, by default `main`'s.
    """

    def __init__(
        self,
        source: Source | Transformer = "tiny-m3",
        dtype: DTypeLike | None = None,
        index_dtype: DTypeLike | None = None,
        kv_dtype: DTypeLike | None = None,
        backend: pk.Backend = "auto",
        max_len: int | None = None,
        num_pages: int | None = None,
        *,
        activation_dtype: DTypeLike | None = None,
        mesh: Mesh | None = None,
        offload: Offload = 0,
        draft: Draft | None = None,
        invariant: bool = False,
        vision: bool = False,
        max_batch: int | None = None,
        chunk_size: int | None = None,
        decode_steps: int | None = None,
        prefix_caching: bool = True,
        adapter: Source | None = None,
        tokenizer: Any = None,
        revision: str | None = None,
    ) -> None:
        # Loading can take many minutes, so all that can be checked is checked first.
        if not isinstance(source, Transformer):
            source = pin(source, revision)
        elif revision is not None:
            raise ValueError(f"revision is {revision!r}, but the model is already loaded")
        config = source.config if isinstance(source, Transformer) else load_config(source)
        generation = {} if isinstance(source, Transformer) else load_generation_config(source)
        cpu = jax.default_backend() == "cpu"
        sizes = checked_sizes(config, max_len, max_batch, chunk_size, cpu=cpu, decode_steps=decode_steps)
        check_mesh(mesh, config)
        options = pk.Options.of(checked_choice("backend", backend, get_args(pk.Backend)))
        in_fp8 = asks_for_fp8(activation_dtype, options)
        prefix_caching = checked_bool("prefix_caching", prefix_caching)
        codec = Codec(tokenizer, config.vocab_size)
        if num_pages is not None:
            num_pages = checked_int("num_pages", num_pages, 1)
        offload, asked = checked_offload(offload, config), Asked(max_batch, chunk_size, num_pages, cpu)
        if kv_dtype is not None:
            kv_dtype = parse_dtype("kv_dtype", kv_dtype, CACHE_DTYPES)
        draft = for_target(draft, source)
        check_draft(draft, source, config)
        if checked_bool("vision", vision) and not importlib.util.find_spec("PIL"):
            raise ValueError('images need Pillow: pip install "msa-jax[images]"')
        has_tower = vision or getattr(source, "vision", None) is not None
        factors = {} if adapter is None else read_adapter(adapter, config, vision=has_tower)
        fixed_order = None
        if checked_bool("invariant", invariant) or getattr(source, "invariant", None):
            own_dtype = parse_dtype("dtype", dtype or getattr(source, "dtype", "bfloat16"), MODEL_DTYPES)
            fixed_order = invariant_options(options, own_dtype, vision=has_tower)

        def make_runner(kind: type[Runner], model: Transformer, num_pages: int | None) -> Runner:
            model = model if fixed_order is None else made_invariant(model, fixed_order)
            drafter = None if draft is None else load_drafter(draft, model)
            own = engine_sizes(sizes, model, drafter)
            return kind(
                model, drafter, own, num_pages=num_pages, kv_dtype=kv_dtype, index_dtype=index_dtype, options=options
            )

        rehearsal = None
        self._copy: _Copy | None = None
        if isinstance(source, Transformer):
            if dtype is not None and parse_dtype("dtype", dtype, MODEL_DTYPES) != source.dtype:
                raise ValueError(f"dtype is {dtype!r}, but the model was loaded in {source.dtype}")
            if source.mesh is not None and mesh not in (None, source.mesh):
                raise ValueError(f"mesh is {mesh}, but the model was loaded onto {source.mesh}")
            if vision and source.vision is None:
                raise ValueError("vision is True, but the model was loaded without; give load_model vision=True")
            if offload not in (0, "auto", count := num_offloaded(source)):
                raise ValueError(f"offload is {offload}, but the model was loaded with offload={count}")
            self.model = source = with_factors(source, factors) if factors else source
            new_mesh = mesh if source.mesh is None else None
            if new_mesh is not None or (in_fp8 and foldable(source)):
                self._copy = _Copy(source, new_mesh, in_fp8)
                self.model = self._copy.model
            sizes = sizes_for_loaded(self.model, sizes, asked)
        else:
            dtype, index_dtype, mtp = dtype or "bfloat16", index_dtype or "float8_e4m3fn", isinstance(draft, MTPDraft)
            dtypes: dict[str, Any] = {"dtype": dtype, "index_dtype": index_dtype, "kv_dtype": kv_dtype}
            dtypes["activation_dtype"] = activation_dtype
            tower = load_vision_config(source) if vision else None
            formats, available = stored_formats(source), free_bytes(default_device(), mesh)
            budget_for = functools.partial(budget, config, formats, mesh=mesh, draft=draft, vision=tower, **dtypes)
            offload, _, sizes, needs = plan_offload(offload, sizes, asked, budget_for, available)
            needs.check(available, num_pages)
            # A draft with weights of its own says what its programs take only once it is loaded.
            if compiles_ahead(options, needs.weights) and isinstance(draft, NGramDraft | MTPDraft | None):
                shapes = abstract_model(config, dtype, index_dtype, config.num_mtp_modules * mtp, tower)
                give_loaded_shapes(shapes, formats, mesh, offload)
                shapes = as_loaded(fold_weights(shapes) if in_fp8 else shapes, source, factors)
                rehearsal = rehearse(
                    functools.partial(make_runner, Rehearsal, shapes), num_pages, needs.pages(available)
                )
            if tokenizer is None:
                codec = Codec(load_tokenizer(source), config.vocab_size)
            self.model = load_model(source, dtype, index_dtype, mtp=mtp, vision=vision, mesh=mesh, offload=offload)
            self.model = as_loaded(fold_weights(self.model) if in_fp8 else self.model, source, factors)
        if self.model.vision is not None:
            use_compile_cache()  # For the tower.
        runner = make_runner(Runner, self.model, num_pages)
        del rehearsal  # The runner has taken over its programs.
        self.model, sizes = runner.model, runner.sizes
        self.tokenizer = codec.tokenizer
        self.num_pages = runner.num_pages
        self.max_len = min(sizes.max_len, self.num_pages * sizes.page_size - sizes.reserve)
        """The limit in force, which is lower than the one asked for if the pool is smaller."""
        if self.max_len < 2:
            raise ValueError(f"num_pages is {self.num_pages}; the shortest request needs {sizes.pages_for(2)}")
        limit = f"max_len {self.max_len}" if self.max_len == sizes.max_len else f"num_pages {self.num_pages}"
        self.engine = Engine(runner, compiles_ahead=compiles_ahead(options, num_bytes(runner.weights)))
        entropy = self._shared_entropy()
        self.frontend = Frontend(
            self.model.config, codec, self.max_len, limit, prefix_caching, generation, entropy, self.model.vision
        )
        """With `engine`, what batch jobs and the server build on. Neither is a stable interface."""

    def warmup(self, *, capture: bool = False) -> None:
        """Compile now, so that no later call does. That includes `capture` and `forced` only if `capture` is set."""
        capture = checked_bool("capture", capture)
        self._take_weights()
        self.engine.warmup(self.frontend.warmup(), embeds=self.model.vision is not None, tapes=capture)
        if self.model.vision is not None:
            warm_tower(self.model.vision)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        capture: bool = False,
        forced: Forced | None = None,
        progress: bool = True,
    ) -> list[Completion]:
        """Continue strings, chats or lists of token ids, with one `params` for all or one for each.

        The completions are in the prompts' order, `n` for each. With `capture` they hold their `choices`. `forced`
        dictates blocks and experts: it is a list with such choices or None for each prompt, or what
        `Transformer.capture` returns. A call that takes a while shows its `progress` on a terminal or in a notebook.
        """
        requests = self._prepare(prompts, params, capture, forced, stream=False)
        self._run(requests, progress)
        return [self.frontend.completion(request, index) for request, index in requests.items()]

    def chat(
        self,
        messages: Sequence[Any],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        *,
        tool_choice: str | Mapping[str, Any] = "auto",
        allow_special_tokens: bool = False,
        progress: bool = True,
    ) -> list[Completion]:
        """Reply to one chat or a list of them. M3's replies are split into `reasoning`, `text` and `tool_calls`.

        Without `params`, the checkpoint's `generation_config.json` decides. What a message spells out is never a
        special token, unless `allow_special_tokens` says so.
        """
        self.engine.check_open()
        items = checked_items("messages", messages, "messages, or of chats")
        chats = [
            Chat(chat, tools, chat_template_kwargs, continue_final_message, allow_special_tokens, tool_choice)
            for chat in (items if not items or isinstance(items[0], list | tuple | np.ndarray) else [items])
        ]
        return self.generate(chats, self.frontend.default_params() if params is None else params, progress=progress)

    def stream(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        capture: bool = False,
        forced: Forced | None = None,
    ) -> Iterator[Completion]:
        """`generate`, piece by piece. A sample's pieces join up to its completion. Stop reading to cancel the rest."""
        return self._pieces(self._prepare(prompts, params, capture, forced, stream=True))

    def score(
        self, prompts: Prompt | Sequence[Prompt], *, forced: Forced | None = None, progress: bool = True
    ) -> list[list[float]]:
        """For each prompt, the log-probability of each token after the first. A prompt that fails ends in NaNs."""
        self._take_weights()
        requests = {}
        for index, prompt in enumerate(as_prompts(prompts)):
            with naming_prompt(index):
                requests[self.frontend.scoring_request(prompt, image_folder=Path())] = index
        self.frontend.give_tapes([[request] for request in requests], False, forced)
        self._check_processes_agree(requests)
        self._run(requests, progress)
        return [r.prompt_logprobs + [math.nan] * (r.prompt_len - 1 - len(r.prompt_logprobs)) for r in requests]

    def close(self) -> None:
        """Free the cache and the programs, and let go of the model. A call that is under way raises `ValueError`.

        The weights are freed too, unless something else holds the model.
        """
        if not self.engine.closed:
            self.engine.close()
            del self.model, self.frontend
            self._copy = None
            gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(
        self, prompts: Any, params: Any, capture: bool, forced: Forced | None, stream: bool
    ) -> dict[Request, int]:
        """Every request and the index of its prompt. Nothing runs unless all are sound."""
        prompts, params = as_prompts(prompts), SamplingParams() if params is None else params
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(item, SamplingParams) for item in each):
            raise ValueError(f"params is {params!r:.80}; give one SamplingParams, or {len(prompts)}: one a prompt")
        self._take_weights()
        samples = []
        for index, (prompt, item) in enumerate(zip(prompts, each, strict=True)):
            with naming_prompt(index):
                samples.append(self.frontend.requests(prompt, item, stream, image_folder=Path()))
        self.frontend.give_tapes(samples, checked_bool("capture", capture), forced)
        requests = {request: index for index, group in enumerate(samples) for request in group}
        self._check_processes_agree(requests)
        return requests

    def _take_weights(self) -> None:
        """The model may have been trained since the last call. What the old weights cached is then of no use."""
        with self.engine.lock:
            self.engine.check_open()
            if self._copy is not None:
                self._copy.follow()
            if self.engine.runner.take_weights():
                self.frontend.forget_prefixes()

    def _run(self, requests: dict[Request, int], progress: bool) -> None:
        """Run requests to their ends. Each comes with the index of its prompt."""
        start = self.engine.num_generated
        bar = progress_bar(shown=checked_bool("progress", progress), total=len(requests), unit=" requests")
        with bar, showing(progress), contextlib.closing(self.engine.run(requests)) as steps:
            for advanced in steps:
                bar.set_postfix_str(f"{self.engine.num_generated - start:,} new tokens", refresh=False)
                bar.update(sum(request.finish_reason is not None for request in advanced))
        if failed := [request for request in requests if request.error]:
            first = f"prompt {requests[failed[0]]}: {failed[0].error}"
            warnings.warn(f"{len(failed)} of {len(requests)} requests failed; {first}", RuntimeWarning, stacklevel=3)

    def _shared_entropy(self) -> int:
        """All processes must draw the same seeds."""
        return from_each_process(secrets.randbits(63), self.model.mesh)[0]

    def _check_processes_agree(self, requests: Iterable[Request]) -> None:
        """Each process plans every step for itself, so with other requests they would hang, or mix their results."""
        if jax.process_count() > 1:
            asked = [(r.tokens, r.params, r.tape and r.tape.digest(), [x.key for x in r.embedded]) for r in requests]
            digest = zlib.crc32(repr(asked).encode())
            if len(set(from_each_process(digest, self.model.mesh))) > 1:
                self.frontend.reseed(self._shared_entropy())  # They may have drawn different numbers of seeds.
                raise ValueError("prompts, params or choices differ between processes; all must pass the same")

    def _pieces(self, requests: dict[Request, int]) -> Generator[Completion, None, None]:
        ended = set[Request]()
        with contextlib.closing(self.engine.run(requests)) as steps:
            for advanced in steps:
                # All are taken before any is yielded, since the reader may run the engine further.
                with self.engine.lock:
                    pieces = [self.frontend.piece(r, requests[r]) for r in advanced if r not in ended]
                    ended.update(request for request in advanced if request.finish_reason)
                yield from (piece for piece in pieces if piece.token_ids or piece.finish_reason)
