"""One line of a job, in this project's format or in OpenAI's: the requests that it makes, and its record."""

import dataclasses
import uuid
from pathlib import Path
from typing import Any

from msa_jax.checks import checked_choice
from msa_jax.engine.host.params import MAX_SAMPLES, SamplingParams
from msa_jax.engine.host.request import Request
from msa_jax.frontend.chat.template import Chat
from msa_jax.frontend.completion import Completion
from msa_jax.frontend.requests import Frontend
from msa_jax.serving.jobs.inputs import PROMPTS
from msa_jax.serving.openai.bodies import CHAT_OPTIONS, SETTINGS, check_keys, read_body, read_settings, whole
from msa_jax.serving.openai.exchange import Exchange, error_body
from msa_jax.serving.openai.objects import check_depth

type Record = dict[str, Any]


class OwnLine:
    def __init__(self, number: int) -> None:
        self.heading: Record = {"id": number, "line": number}
        self.is_chat = False
        self.options: dict[str, Any] = {}
        """Those of `LLM.chat` that the line has."""

    def read(self, fields: dict[str, Any], frontend: Frontend, defaults: SamplingParams, folder: Path) -> list[Request]:
        prompt, settings = self.read_prompt(fields), read_settings(fields, SETTINGS)
        params = dataclasses.replace(defaults, **settings) if settings else defaults
        self._requests = frontend.requests(prompt, params, image_folder=folder)
        return self._requests

    def read_prompt(self, fields: dict[str, Any]) -> Any:
        # Even an error's record holds these two.
        self.heading["id"] = _identifier("id", fields.get("id", self.heading["line"]))
        if "metadata" in fields:
            check_depth({"metadata": fields["metadata"]})
            self.heading["metadata"] = fields["metadata"]
        check_depth(fields)
        check_keys(fields, ["id", "metadata", *PROMPTS, *SETTINGS, *CHAT_OPTIONS])
        return self._prompt(fields)

    def result(self, samples: list[Completion]) -> Record:
        return self.heading | _joined(list(map(self.sample_record, samples, self._requests)))

    def sample_record(self, sample: Completion, request: Request) -> Record:
        record = _sample_fields(sample)
        if self.is_chat:
            calls = [vars(call) for call in sample.tool_calls]
            record |= {"answer": sample.text, "reasoning": sample.reasoning, "tool_calls": calls}
        return record

    def failure(self, cause: str | ValueError, status: int) -> Record:
        return self.heading | {"error": str(cause)}

    def _prompt(self, fields: dict[str, Any]) -> Any:
        kinds = [key for key in PROMPTS if key in fields]
        if len(kinds) != 1:
            found = " and ".join(kinds) or "none"
            raise ValueError(f"a line needs one of prompt, messages and token_ids; it has {found}")
        kind, prompt = kinds[0], whole(fields[kinds[0]])
        if not isinstance(prompt, str if kind == "prompt" else list) or (
            prompt and isinstance(prompt[0], dict) != (kind == "messages")
        ):
            raise ValueError(f"{kind} is {prompt!r:.40}; it must be {PROMPTS[kind]}")
        options = {name: fields[name] for name in CHAT_OPTIONS if name in fields}
        if options and kind != "messages":
            raise ValueError(f"{next(iter(options))} goes with messages, not with {kind}")
        self.is_chat, self.options = kind == "messages", options
        return Chat(prompt, **options) if kind == "messages" else prompt


def as_record(samples: list[Completion]) -> Record:
    """The fields of one prompt's samples, or why one failed."""
    if error := next((sample.error for sample in samples if sample.error), None):
        return {"error": error}
    return _joined([_sample_fields(sample) for sample in samples])


def _joined(records: list[Record]) -> Record:
    """The first sample's fields, and where there are more, all of them under "samples"."""
    return records[0] | ({"samples": records} if len(records) > 1 else {})


def _sample_fields(sample: Completion) -> Record:
    names = ["text", "token_ids", "finish_reason", "prompt_tokens"]
    if sample.logprobs is not None:
        names += ["logprobs", "top_logprobs"]
    if sample.prompt_logprobs is not None:
        names += ["prompt_logprobs", "prompt_top_logprobs", "prompt_is_greedy"]
    if sample.drafted_tokens:
        names += ["drafted_tokens", "accepted_tokens"]
    return {name: getattr(sample, name) for name in names}


class OpenAILine:
    def __init__(self, number: int, model_name: str) -> None:
        self.heading: Record = {"id": f"batch_req_{uuid.uuid4().hex}", "custom_id": None, "line": number}
        self._model_name = model_name

    def read(self, fields: dict[str, Any], frontend: Frontend, defaults: SamplingParams, folder: Path) -> list[Request]:
        if "custom_id" not in fields:
            raise ValueError("custom_id is missing; the file's first line is in OpenAI's format, so all must be")
        self.heading["custom_id"] = _identifier("custom_id", fields["custom_id"])
        check_keys(fields, ["custom_id", "method", "url", "body"], "a line holds custom_id, method, url and body")
        checked_choice("method", fields.get("method", "POST"), ["POST"])
        body = read_body(fields.get("url"), fields.get("body"), defaults)
        if body.stream:
            raise ValueError("stream is true; a batch cannot stream")
        if body.num_choices > MAX_SAMPLES:
            raise ValueError(f"it asks for {body.num_choices} choices; the limit is {MAX_SAMPLES}")
        self._exchange = Exchange(frontend, body, self._model_name, image_folder=folder)
        return self._exchange.requests

    def result(self, choices: list[Completion]) -> Record:
        return self._record(200, self._exchange.response(choices)) | {"error": None}

    def failure(self, cause: str | ValueError, status: int) -> Record:
        """Some readers look for the cause in the response, and some beside it."""
        body = error_body(cause, status)
        code = body["error"]["code"] or body["error"]["type"]
        return self._record(status, body) | {"error": {"code": code, "message": str(cause)}}

    def _record(self, status: int, body: Record) -> Record:
        response = {"status_code": status, "request_id": f"req_{uuid.uuid4().hex}", "body": body}
        return self.heading | {"response": response}


def _identifier(name: str, given: Any) -> str | int:
    check_depth({name: given})
    if type(identifier := whole(given)) not in (str, int):
        raise ValueError(f"{name} is {given!r:.40}; it must be a string or an integer")
    return identifier
