"""The options of every command that runs an `LLM`."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

import msa_jax
from msa_jax.speculative.drafts import Draft, DSparkDraft, MTPDraft, NGramDraft

DTYPES = "dtype", "index_dtype", "kv_dtype", "activation_dtype"
"""The arguments of `LLM` that decide its memory and its speed, beside the sizes."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions:
    revision: Annotated[str | None, Option(help="A Hub id's branch, tag or commit. [default: main]")] = None
    draft: Annotated[str | None, Option(help="ngram, mtp, dspark, or a draft's folder or Hub id.")] = None
    draft_tokens: Annotated[int | None, Option(help="Tokens to draft a step.")] = None
    draft_revision: Annotated[str | None, Option(help="As --revision, for the draft's Hub id.")] = None
    invariant: Annotated[bool, Option(help="A request's results depend on nothing else, bit for bit.")] = False
    vision: Annotated[bool, Option(help="Load the vision tower, so that chats may hold images.")] = False
    adapter: Annotated[str | None, Option(help="A LoRA adapter's folder or Hub id, in PEFT's format.")] = None
    dtype: Annotated[str, Option(help="bfloat16 or float32.")] = "bfloat16"
    index_dtype: Annotated[str, Option(help="float8_e4m3fn, bfloat16 or float32.")] = "float8_e4m3fn"
    kv_dtype: Annotated[str | None, Option(help="As --index-dtype. [default: --dtype]")] = None
    activation_dtype: Annotated[str | None, Option(help="float8_e4m3fn, for the large quantized products.")] = None
    backend: Annotated[str, Option(help="auto, reference, mosaic, triton or interpret.")] = "auto"
    mesh: Annotated[str | None, Option(help="Spread the model over devices.", metavar="DATAxMODEL")] = None
    offload: Annotated[str, Option(help="auto, or how many layers keep their experts in host memory.")] = "0"
    max_len: Annotated[int | None, Option(help="The most tokens in a prompt and its answer. [default: 32768]")] = None
    num_pages: Annotated[int | None, Option(help="The cache's size. [default: from free memory]")] = None
    max_batch: Annotated[int | None, Option(help="Requests at once. [default: 128; CPU 16]")] = None
    chunk_size: Annotated[int | None, Option(help="Prompt tokens a step. [default: 8192; CPU 1024]")] = None
    decode_steps: Annotated[int | None, Option(help="Decode steps a call. [default: 4 to 16; CPU 1]")] = None
    prefix_caching: Annotated[bool, Option(help="Share the pages of prompts that begin alike.")] = True

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of `LLM`."""
        arguments = dataclasses.asdict(self)
        arguments["draft"] = parse_draft(self.draft, arguments.pop("draft_tokens"), arguments.pop("draft_revision"))
        arguments["mesh"] = None if self.mesh is None else msa_jax.make_mesh(*parse_mesh(self.mesh))
        arguments["offload"] = parse_offload(self.offload)
        return arguments


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of `EngineOptions` in place of the command's keyword argument `engine`."""
    shared = inspect.signature(EngineOptions).parameters
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "engine"]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        engine = EngineOptions(**{name: given.pop(name) for name in shared})
        command(**given, engine=engine)

    parameters = [*own, *shared.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def parse_mesh(text: str) -> tuple[int, int]:
    if not (shape := re.fullmatch(r"([0-9]+)[x×]([0-9]+)", text)):
        raise ValueError(f"--mesh is {text!r}; it must be DATAxMODEL, such as 2x4")
    return int(shape[1]), int(shape[2])


def parse_offload(text: str) -> Any:
    if not re.fullmatch(r"auto|[0-9]{1,6}", text):
        raise ValueError(f"--offload is {text!r}; it must be auto, or a count of layers")
    return text if text == "auto" else int(text)


def parse_draft(name: str | None, num_tokens: int | None, revision: str | None = None) -> Draft | None:
    named: dict[str, type[Draft]] = {"ngram": NGramDraft, "mtp": MTPDraft, "dspark": DSparkDraft}
    if revision is not None and name in (None, *named):
        raise ValueError("--draft-revision needs --draft with a DSpark, a DFlash or an EAGLE3 draft's Hub id")
    length: dict[str, Any] = {} if num_tokens is None else {"num_tokens": num_tokens}
    if name is None:
        if length:
            raise ValueError("--draft-tokens needs --draft")
        return None
    if name in named:
        return named[name](**length)
    from msa_jax.speculative.loading import kind_of_draft

    return kind_of_draft(name, revision)(name, revision=revision, **length)
