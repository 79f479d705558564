"""One request in OpenAI's format: the engine's requests for it, and its response, whole or in chunks."""

import dataclasses
import hashlib
import json
import time
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msa_jax.checks import PromptTooLong
from msa_jax.engine.host.request import Request
from msa_jax.frontend.chat.calls import ToolCall
from msa_jax.frontend.completion import Completion
from msa_jax.frontend.detokenize import TextStream
from msa_jax.frontend.prompts import naming_prompt
from msa_jax.frontend.requests import Frontend
from msa_jax.serving.openai.bodies import Body
from msa_jax.serving.openai.hints import read_by
from msa_jax.serving.openai.logprobs import Scored, TextLogprobs, chat_logprobs, scored

if TYPE_CHECKING:
    from msa_jax.vision.splicing import BeforeImage

type Json = dict[str, Any]


def error_body(cause: str | Exception, status: int) -> Json:
    kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
    error = {"message": str(cause), "type": kinds.get(status, "invalid_request_error"), "param": None, "code": None}
    if isinstance(cause, ContextLengthExceeded):
        error["code"] = "context_length_exceeded"
    return {"error": error}


class ContextLengthExceeded(ValueError):
    """A `PromptTooLong`, in OpenAI's words. Some clients look for its code, and LiteLLM for those words."""


@dataclasses.dataclass
class _Choice:
    """What has been sent of one choice."""

    request: Request
    started: bool = False
    num_calls: int = 0
    logprobs: TextLogprobs | None = None


class Exchange:
    def __init__(
        self,
        frontend: Frontend,
        body: Body,
        model: str,
        image_folder: Path | None = None,
        before_image: "BeforeImage | None" = None,
        between_prompts: Callable[[Any, int], None] = lambda prompt, prompt_tokens: None,
    ) -> None:
        """Checks and tokenizes the prompts. Nothing is submitted. Without `image_folder`, no file is read.

        `between_prompts` is given each prompt but the first, and the prompt tokens of all the choices so far.
        Like `before_image`, it may wait or raise.
        """
        self.body = body
        samples: dict[int, list[Request]] = {}
        prompt_tokens = 0
        try:
            for index, prompt in body.longest_first:
                if samples:
                    between_prompts(prompt, prompt_tokens)
                with naming_prompt(index):
                    samples[index] = _requests(frontend, body, prompt, image_folder, before_image)
                prompt_tokens += sum(request.prompt_len for request in samples[index])
        except PromptTooLong as error:
            words = f"This model's maximum context length is {frontend.max_len} tokens"
            raise ContextLengthExceeded(f"{words}: {error}") from None
        self.requests = [request for index in sorted(samples) for request in samples[index]]
        """One for each choice, in their order."""
        self._codec = frontend.codec
        self._token_bytes: Any = None if body.params.logprobs is None else frontend.grammars.token_bytes
        self._choices = [_Choice(request) for request in self.requests]
        kind = "chatcmpl" if body.is_chat else "cmpl"
        self._heading = {"id": f"{kind}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def response(self, completions: list[Completion]) -> Json:
        """From the completions of `requests`."""
        lazy = self.lazy_response(completions)
        return lazy | {"choices": list(lazy["choices"])}

    def lazy_response(self, completions: Iterable[Completion]) -> Json:
        """Its `choices` are an iterator, so that a large response need never be whole."""
        choices = (self._choice(index, completion, "message") for index, completion in enumerate(completions))
        kind = "chat.completion" if self.body.is_chat else "text_completion"
        return self._heading | {"object": kind, "choices": choices, "usage": self.usage()} | self._chat_prompt_ids()

    def chunks(self, index: int, piece: Completion) -> list[Json]:
        """From the next piece of `requests[index]`. No chunk holds both reasoning and a part of the answer."""
        extra = {} if any(choice.started for choice in self._choices) else self._chat_prompt_ids()
        pieces = [piece]
        if piece.reasoning and (piece.text or piece.tool_calls):
            thought = dataclasses.replace(piece, text="", tool_calls=[], finish_reason=None)
            pieces = [thought, dataclasses.replace(piece, reasoning=None, token_ids=[], logprobs=None)]
        first, *rest = (self._chunk([self._choice(index, each, "delta")]) for each in pieces)
        return [first | extra, *rest]

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self.usage()}

    def usage(self) -> Json:
        """So far. A prompt counts once, however many samples it has."""
        firsts = self.requests[:: self.body.params.n]
        prompt_tokens = sum(request.prompt_len for request in firsts)
        completion_tokens = sum(len(request.tokens) - request.prompt_len for request in self.requests)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(request.cached for request in firsts)},
        }

    def _chat_prompt_ids(self) -> Json:
        """As in vLLM, a chat has them once, and a plain completion in each choice."""
        wanted = self.body.return_token_ids and self.body.is_chat
        return {"prompt_token_ids": _prompt_ids(self.requests[0])} if wanted else {}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self.body.is_chat else "text_completion"
        return self._heading | {"object": kind, "choices": choices}

    def _choice(self, index: int, piece: Completion, key: str) -> Json:
        choice = self._choices[index]
        fields = self._chat_fields(choice, piece, key) if self.body.is_chat else self._text_fields(index, piece)
        if self.body.return_token_ids:
            fields["token_ids"] = piece.token_ids
            if not (self.body.is_chat or choice.started):
                fields["prompt_token_ids"] = _prompt_ids(choice.request)
        choice.started = True
        reason = "tool_calls" if piece.finish_reason == "stop" and choice.num_calls else piece.finish_reason
        return {"index": index, **fields, "finish_reason": reason}

    def _chat_fields(self, choice: _Choice, piece: Completion, key: str) -> Json:
        message: Json = {} if choice.started else {"role": "assistant"}
        calls = piece.tool_calls[: 1 - choice.num_calls] if self.body.one_call else piece.tool_calls
        message["content"] = piece.text or (None if calls or choice.started else "")
        if piece.reasoning and not self.body.hide_reasoning:
            # Clients know it by one name or the other.
            message |= {"reasoning": piece.reasoning, "reasoning_content": piece.reasoning}
        if calls:
            message["tool_calls"] = [
                _tool_call(call) | ({"index": number} if key == "delta" else {})
                for number, call in enumerate(calls, start=choice.num_calls)
            ]
            choice.num_calls += len(calls)
        logprobs = None
        if piece.logprobs is not None:
            logprobs = chat_logprobs(scored(piece.token_ids, piece.logprobs, piece.top_logprobs), self._token_bytes)
        return {key: message, "logprobs": logprobs}

    def _text_fields(self, index: int, piece: Completion) -> Json:
        choice, params = self._choices[index], self.body.params
        prompt_ids = [] if choice.started else _prompt_ids(choice.request)
        echoes = self.body.echo and not choice.started
        prompt, text = self.body.prompts[index // params.n], piece.text
        if echoes:
            text = (prompt if isinstance(prompt, str) else self._stream([]).finish(prompt_ids)) + text
        if piece.logprobs is None:
            return {"text": text, "logprobs": None}

        entries = scored(piece.token_ids, piece.logprobs, piece.top_logprobs)
        if echoes:
            rest = scored(prompt_ids[1:], piece.prompt_logprobs, piece.prompt_top_logprobs)
            entries = [Scored(prompt_ids[0], None, {}), *rest, *entries]
        if choice.logprobs is None:
            choice.logprobs = self._text_logprobs(prompt, prompt_ids)
        return {"text": text, "logprobs": choice.logprobs.describe(entries)}

    def _text_logprobs(self, prompt: Any, ids: list[int]) -> TextLogprobs:
        if self.body.echo and isinstance(prompt, str):
            # It is echoed as given, which its tokens need not spell: some are skipped, and its text is normalized.
            return TextLogprobs(self._stream(ids), self._token_bytes, self._codec.token_starts(prompt), len(prompt))
        return TextLogprobs(self._stream([] if self.body.echo else ids), self._token_bytes)

    def _stream(self, after: list[int]) -> TextStream:
        return self._codec.stream(after, skip_special_tokens=self.body.params.skip_special_tokens)


def _requests(
    frontend: Frontend, body: Body, prompt: Any, image_folder: Path | None, before_image: "BeforeImage | None"
) -> list[Request]:
    if variables := read_by(getattr(frontend.codec.tokenizer, "chat_template", ""), body.template_hints):
        prompt = dataclasses.replace(prompt, chat_template_kwargs=variables | (prompt.chat_template_kwargs or {}))
    requests = frontend.requests(
        prompt,
        body.params,
        body.stream,
        score_only=body.score_only,
        image_folder=image_folder,
        before_image=before_image,
    )
    if body.cache_salt:
        salt = hashlib.sha256(body.cache_salt.encode()).digest()
        for request in requests:
            request.namespace += salt
    return requests


def _prompt_ids(request: Request) -> list[int]:
    return request.tokens[: request.prompt_len].tolist()


def _tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
