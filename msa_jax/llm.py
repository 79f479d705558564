"""Prompts in, completions out."""

import contextlib
import dataclasses
import uuid
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, get_args

import jax
from jax.typing import DTypeLike

import pallas_kernels as pk
from msa_jax.budget import budget
from msa_jax.engine.buckets import checked_sizes
from msa_jax.engine.loop import Engine
from msa_jax.engine.memory import free_bytes
from msa_jax.engine.request import Request, SamplingParams, checked_int
from msa_jax.engine.runner import Runner, use_compile_cache
from msa_jax.engine.tape import Tape
from msa_jax.model import Transformer
from msa_jax.model.choices import Choices, Forced, from_table, to_table
from msa_jax.model.dtypes import CACHE_DTYPES, MODEL_DTYPES, parse_dtype
from msa_jax.model.forcing import by_sequence
from msa_jax.sharding import Mesh, check_mesh, from_each_process
from msa_jax.speculative.drafts import Draft, MTPDraft
from msa_jax.text import Codec, Prompt, TextStream, as_prompts, cut_at_stop
from msa_jax.weights import load_config, load_model, load_tokenizer
from msa_jax.weights.drafts import check_draft, load_drafter
from msa_jax.weights.load import stored_formats
from msa_jax.weights.placing import shard_model
from msa_jax.weights.sources import Source


@dataclasses.dataclass(frozen=True)
class Completion:
    """One sample for one prompt. From `LLM.stream`, only the new tokens, text, log-probabilities and choices."""

    token_ids: list[int]
    text: str
    """Without special tokens or a stop string. It is empty if the model has no tokenizer."""
    finish_reason: str | None
    """Either "stop", with the stopping token included, or "length". It is None while a stream goes on."""
    _: dataclasses.KW_ONLY
    prompt_index: int
    sample_index: int
    logprobs: list[float] | None
    """Under the model's own distribution, before temperature, top-k and top-p."""
    top_logprobs: list[dict[int, float]] | None
    prompt_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens came from the prefix cache."""
    drafted_tokens: int
    accepted_tokens: int
    choices: list[Choices] | None = dataclasses.field(default=None, compare=False, repr=False)
    """If captured, each layer's blocks and experts for the prompt and all tokens but the last, which never runs."""


class LLM:
    """A model with a paged cache, ready to generate for many prompts at once.

    Args:
        source: A folder, a Hub id, "tiny-m3" or a loaded model.
        dtype: "bfloat16", the default, or "float32". A loaded model keeps its own.
        index_dtype: Of the index keys: either of those, or "float8_e4m3fn", the default. A loaded model's default is
            its own.
        kv_dtype: Of K and V, with the same choices. It follows `dtype` unless given.
        backend: Which kernels run.
        max_len: The most tokens in a prompt and its completion. By default 32,768, or the model's limit if lower.
        num_pages: The size of the cache. By default it follows from free memory.
        mesh: The devices to spread the model over, from `make_mesh`. A loaded model's default is its own. `num_pages`,
            `max_batch` and `chunk_size` then count for each `data` rank.
        draft: An `NGramDraft`, `Eagle3Draft` or `MTPDraft`, for speculative decoding.
        max_batch: The most requests that run at once. By default 128, or 16 on a CPU.
        chunk_size: The most prompt tokens in one step. By default 8,192, or 1,024 on a CPU.
        prefix_caching: Whether prompts that begin alike share those pages.
        tokenizer: A Transformers tokenizer, in place of the checkpoint's.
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
        mesh: Mesh | None = None,
        draft: Draft | None = None,
        max_batch: int | None = None,
        chunk_size: int | None = None,
        prefix_caching: bool = True,
        tokenizer: Any = None,
    ) -> None:
        # Loading can take many minutes, so all that can be checked is checked first.
        config = source.config if isinstance(source, Transformer) else load_config(source)
        sizes = checked_sizes(config, max_len, max_batch, chunk_size, cpu=jax.default_backend() == "cpu")
        check_mesh(mesh, config)
        if backend not in get_args(pk.Backend):
            raise ValueError(f"backend is {backend!r}; it must be one of {', '.join(get_args(pk.Backend))}")
        if num_pages is not None:
            num_pages = checked_int("num_pages", num_pages, 1)
        if kv_dtype is not None:
            kv_dtype = parse_dtype("kv_dtype", kv_dtype, CACHE_DTYPES)
        check_draft(draft, source, config)

        use_compile_cache()
        if isinstance(source, Transformer):
            if dtype is not None and parse_dtype("dtype", dtype, MODEL_DTYPES) != source.dtype:
                raise ValueError(f"dtype is {dtype!r}, but the model was loaded in {source.dtype}")
            if source.mesh is not None and mesh not in (None, source.mesh):
                raise ValueError(f"mesh is {mesh}, but the model was loaded onto {source.mesh}")
            self.model = shard_model(source, mesh) if mesh is not None and source.mesh is None else source
        else:
            dtype, index_dtype, mtp = dtype or "bfloat16", index_dtype or "float8_e4m3fn", isinstance(draft, MTPDraft)
            dtypes: dict[str, Any] = {"dtype": dtype, "index_dtype": index_dtype, "kv_dtype": kv_dtype}
            needs = budget(
                config, stored_formats(source), sizes, mesh, mtp_modules=mtp * config.num_mtp_modules, **dtypes
            )
            needs.check(free_bytes(jax.local_devices()[0], mesh), num_pages)
            tokenizer = load_tokenizer(source) if tokenizer is None else tokenizer
            self.model = load_model(source, dtype, index_dtype, mtp=mtp, mesh=mesh)
        drafter = None if draft is None else load_drafter(draft, self.model)
        if drafter is not None:
            sizes = dataclasses.replace(sizes, draft_len=drafter.num_tokens, lookahead=drafter.lookahead)
        runner = Runner(
            self.model, drafter, sizes, num_pages=num_pages, kv_dtype=kv_dtype, index_dtype=index_dtype, backend=backend
        )
        self.tokenizer = tokenizer
        self.num_pages = runner.num_pages
        self.max_len = min(sizes.max_len, self.num_pages * sizes.page_size - sizes.reserve)
        """The limit in force, which is lower than the one asked for if the pool is smaller."""
        if self.max_len < 2:
            raise ValueError(f"num_pages is {self.num_pages}; the shortest request needs {sizes.pages_for(2)}")
        self._limit = f"max_len {self.max_len}" if self.max_len == sizes.max_len else f"num_pages {self.num_pages}"
        self._engine = Engine(runner)
        self._codec = Codec(tokenizer, config.vocab_size)
        self._prefix_caching = prefix_caching

    def warmup(self) -> None:
        """Compile every bucket and sampler now, so that no later call compiles anything."""
        self._engine.warmup()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        capture: bool = False,
        forced: Forced | None = None,
    ) -> list[Completion]:
        """Continue strings, chats or lists of token ids, with one `params` for all or one for each.

        The completions are in the prompts' order, `n` for each. With `capture` they hold their `choices`. `forced`
        dictates blocks and experts: it is a list with such choices or None for each prompt, or what
        `Transformer.capture` returns.
        """
        requests = self._prepare(prompts, params, capture, forced, stream=False)
        for _ in self._engine.run(requests):
            pass
        return [self._completion(request, index) for request, index in requests.items()]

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

    def score(self, prompts: Prompt | Sequence[Prompt], *, forced: Forced | None = None) -> list[list[float]]:
        """For each prompt, the log-probability of each token after the first."""
        requests = []
        for index, prompt in enumerate(as_prompts(prompts)):
            with _naming_prompt(index):
                tokens = self._codec.encode(prompt, self.max_len, f"set by {self._limit}")
            requests.append(Request(tokens, SamplingParams(), scoring=True, namespace=self._namespace()))
        self._give_tapes([[request] for request in requests], False, forced)
        self._check_processes_agree(requests)
        for _ in self._engine.run(requests):
            pass
        return [request.logprobs for request in requests]

    def _prepare(
        self, prompts: Any, params: Any, capture: bool, forced: Forced | None, stream: bool
    ) -> dict[Request, int]:
        """Every request and the index of its prompt. Nothing runs unless all are sound."""
        prompts, params = as_prompts(prompts), SamplingParams() if params is None else params
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(item, SamplingParams) for item in each):
            raise ValueError(f"params is {params!r:.80}; give one SamplingParams, or {len(prompts)}: one a prompt")
        samples = []
        for index, (prompt, item) in enumerate(zip(prompts, each, strict=True)):
            with _naming_prompt(index):
                samples.append(self._samples(prompt, item, stream))
        self._give_tapes(samples, capture, forced)
        requests = {request: index for index, group in enumerate(samples) for request in group}
        self._check_processes_agree(requests)
        return requests

    def _give_tapes(self, samples: list[list[Request]], capture: bool, forced: Forced | None) -> None:
        """`samples` holds each prompt's requests. Those that neither capture nor are forced get no tape."""
        if not isinstance(capture, bool):
            raise ValueError(f"capture is {capture!r:.80}; it must be True or False")
        config, lengths = self.model.config, [group[0].final_len for group in samples]
        each = [None] * len(samples) if forced is None else by_sequence(forced, config, lengths)
        for group, layers in zip(samples, each, strict=True):
            if capture or layers:
                length = max(map(len, jax.tree.leaves(layers)), default=0)
                table = to_table(layers or [Choices()] * config.num_layers, config, length)
                for request in group:
                    request.tape = Tape(table, recording=capture)

    def _check_processes_agree(self, requests: Iterable[Request]) -> None:
        """Each process plans every step for itself, so with other requests they would hang, or mix their results."""
        if jax.process_count() > 1:
            asked = [(r.tokens, r.params, r.tape and r.tape.digest()) for r in requests]
            digest = zlib.crc32(repr(asked).encode())
            if len(set(from_each_process(digest, self.model.mesh))) > 1:
                raise ValueError("prompts, params or choices differ between processes; all must pass the same")

    def _samples(self, prompt: Prompt, params: SamplingParams, stream: bool = False) -> list[Request]:
        config = self.model.config
        if params.stop:
            self._codec.require_tokenizer("stop")
        if (token := max(params.stop_token_ids, default=0)) >= config.vocab_size:
            raise ValueError(f"stop_token_ids holds {token}; ids are integers from 0 to {config.vocab_size - 1}")
        tokens = self._codec.encode(prompt, self.max_len - 1, f"as {self._limit} must hold a new token too")
        eos = getattr(self.tokenizer, "eos_token_id", None)
        namespace = self._namespace()
        return [
            Request(
                tokens,
                params,
                max_len=self.max_len,
                sample=sample,
                eos_token_ids=config.eos_token_ids or ([] if eos is None else [eos]),
                text=TextStream(self._codec, params.stop) if stream or params.stop else None,
                namespace=namespace,
            )
            for sample in range(params.n)
        ]

    def _namespace(self) -> bytes:
        """Without prefix caching, the samples of one prompt still share its pages."""
        return b"" if self._prefix_caching else uuid.uuid4().bytes

    def _completion(self, request: Request, prompt_index: int, skip: int = 0, skip_text: int = 0) -> Completion:
        """What the request has produced, less its first `skip` tokens and `skip_text` characters."""
        if request.finish_reason or request.text is None:
            text = cut_at_stop(self._codec.decode(request.tokens[request.prompt_len :]), request.params.stop)
        else:
            text = request.text.settled()
        wanted, choices = request.params.logprobs is not None, None
        if request.tape and request.tape.recording:
            table = request.tape.read(skip and request.prompt_len + skip - 1, len(request.tokens) - 1)
            choices = from_table(table, self.model.config)
        return Completion(
            request.tokens[request.prompt_len + skip :].tolist(),
            text[skip_text:],
            request.finish_reason,
            prompt_index=prompt_index,
            sample_index=request.sample,
            logprobs=request.logprobs[skip:] if wanted else None,
            top_logprobs=request.top_logprobs[skip:] if wanted else None,
            prompt_tokens=request.prompt_len,
            cached_tokens=request.cached,
            drafted_tokens=request.drafted,
            accepted_tokens=request.accepted,
            choices=choices,
        )

    def _pieces(self, requests: dict[Request, int]) -> Generator[Completion, None, None]:
        sent = dict.fromkeys(requests, (0, 0))
        with contextlib.closing(self._engine.run(requests)) as steps:
            for advanced in steps:
                # All are taken before any is yielded, since the reader may run the engine further.
                with self._engine.lock:
                    pieces = {r: self._completion(r, requests[r], *sent[r]) for r in advanced}
                for request, piece in pieces.items():
                    sent[request] = sent[request][0] + len(piece.token_ids), sent[request][1] + len(piece.text)
                    if piece.token_ids:
                        yield piece


@contextlib.contextmanager
def _naming_prompt(index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"prompt {index}: {error}") from None
