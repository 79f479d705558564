"""One request in OpenAI's format: the engine's requests for it, and its response, whole or in chunks."""

import dataclasses
import json
import time
import uuid
from pathlib import Path
from typing import Any

from msa_jax.engine.host.request import Request
from msa_jax.frontend.chat.calls import ToolCall
from msa_jax.frontend.completion import Completion
from msa_jax.frontend.detokenize import TextStream
from msa_jax.frontend.requests import Frontend, naming_prompt
from msa_jax.serving.openai.bodies import Body
from msa_jax.serving.openai.logprobs import Scored, TextLogprobs, chat_logprobs, scored

type Json = dict[str, Any]


def error_body(message: str, status: int) -> Json:
    kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
    return {
        "error": {"message": message, "type": kinds.get(status, "invalid_request_error"), "param": None, "code": None}
    }


@dataclasses.dataclass
class _Choice:
    """What has been sent of one choice."""

    request: Request
    started: bool = False
    num_tokens: int = 0
    num_calls: int = 0
    logprobs: TextLogprobs | None = None


class Exchange:
    def __init__(self, frontend: Frontend, body: Body, model: str, image_folder: Path | None = None) -> None:
        """Checks and tokenizes the prompts. Nothing is submitted. Without `image_folder`, no file is read."""
        self.body = body
        self.requests: list[Request] = []
        """One for each choice, in their order."""
        for index, prompt in enumerate(body.prompts):
            with naming_prompt(index):
                self.requests += frontend.requests(
                    prompt, body.params, body.stream, score_only=body.score_only, image_folder=image_folder
                )
        self._codec = frontend.codec
        self._token_bytes: Any = None if body.params.logprobs is None else frontend.grammars.token_bytes
        self._choices = [_Choice(request) for request in self.requests]
        kind = "chatcmpl" if body.is_chat else "cmpl"
        self._heading = {"id": f"{kind}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def response(self, completions: list[Completion]) -> Json:
        """From the completions of `requests`."""
        choices = [self._choice(index, completion, "message") for index, completion in enumerate(completions)]
        kind = "chat.completion" if self.body.is_chat else "text_completion"
        return self._heading | {"object": kind, "choices": choices, "usage": self._usage()}

    def chunk(self, index: int, piece: Completion) -> Json:
        """From the next piece of `requests[index]`."""
        return self._chunk([self._choice(index, piece, "delta")])

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self.body.is_chat else "text_completion"
        return self._heading | {"object": kind, "choices": choices}

    def _choice(self, index: int, piece: Completion, key: str) -> Json:
        choice = self._choices[index]
        fields = self._chat_fields(choice, piece, key) if self.body.is_chat else self._text_fields(index, piece)
        choice.started = True
        choice.num_tokens += len(piece.token_ids)
        reason = "tool_calls" if piece.finish_reason == "stop" and choice.num_calls else piece.finish_reason
        return {"index": index, **fields, "finish_reason": reason}

    def _chat_fields(self, choice: _Choice, piece: Completion, key: str) -> Json:
        message: Json = {} if choice.started else {"role": "assistant"}
        calls = piece.tool_calls[: 1 - choice.num_calls] if self.body.one_call else piece.tool_calls
        message["content"] = piece.text or (None if calls or choice.started else "")
        if piece.reasoning:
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
        prompt_ids = [] if choice.started else choice.request.tokens[: choice.request.prompt_len].tolist()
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

    def _usage(self) -> Json:
        """A prompt counts once, however many samples it has."""
        firsts = self.requests[:: self.body.params.n]
        prompt_tokens = sum(request.prompt_len for request in firsts)
        completion_tokens = sum(choice.num_tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(request.cached for request in firsts)},
        }


def _tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
