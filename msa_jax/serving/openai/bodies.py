"""Reads the body of a request for a chat completion or a completion."""

import dataclasses
import difflib
from collections.abc import Collection, Iterator
from typing import Any

from msa_jax.checks import checked_bool, checked_choice, checked_int, invalid
from msa_jax.engine.host.params import MAX_LOGPROBS, SamplingParams
from msa_jax.frontend.chat.template import Chat
from msa_jax.serving.openai import hints
from msa_jax.serving.openai.hints import checked_object
from msa_jax.serving.openai.objects import MAX_VALUES, check_count, check_depth

CHAT_URL = "/v1/chat/completions"
TEXT_URL = "/v1/completions"
CHAT_OPTIONS = ("tools", "tool_choice", "chat_template_kwargs", "continue_final_message", "allow_special_tokens")
SETTINGS = [field.name for field in dataclasses.fields(SamplingParams)]

_SETTINGS = [name for name in SETTINGS if name not in ("logprobs", "prompt_logprobs")]
_COMMON = [
    *(*_SETTINGS, *hints.IGNORED, *hints.NEUTRAL),
    *("logprobs", "response_format", "stream", "stream_options", "echo", "best_of"),
    *("add_special_tokens", "return_token_ids", "cache_salt"),
]
_KEYS = {
    TEXT_URL: [*_COMMON, "prompt"],
    CHAT_URL: [
        *(*_COMMON, *CHAT_OPTIONS, *hints.FOR_TEMPLATES),
        *("messages", "max_completion_tokens", "top_logprobs", "parallel_tool_calls"),
        *("include_reasoning", "add_generation_prompt"),
    ],
}
_LONGEST_LISTS = {"stop": 1024, "stop_token_ids": 1024, "allowed_token_ids": 2**18}
"""Each sample gets a copy of these, or goes through them."""
_STOP_CHARACTERS = 1024
"""Stop strings are looked for between steps, where they hold up every other request."""
_TEXT_TOKENS = 16
"""OpenAI's default for `max_tokens` in a plain completion."""


@dataclasses.dataclass(frozen=True)
class Body:
    prompts: list[Any]
    """One `Chat`, or any number of strings and lists of token ids."""
    params: SamplingParams
    stream: bool = False
    stream_usage: bool = False
    echo: bool = False
    score_only: bool = False
    """`max_tokens` is 0, which `params` cannot say."""
    one_call: bool = False
    hide_reasoning: bool = False
    template_hints: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Variables for the chat template, if it reads them."""
    return_token_ids: bool = False
    cache_salt: str = ""
    """Only requests with the same one share cached pages."""

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompts[0], Chat)

    @property
    def longest_first(self) -> list[tuple[int, Any]]:
        """The prompts with their indices. In this order, one that is too long shows before the rest are tokenized."""
        return sorted(enumerate(self.prompts), key=lambda pair: 0 if self.is_chat else -len(pair[1]))

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.params.n


def read_body(url: Any, given: Any, defaults: SamplingParams) -> Body:
    """`defaults` has the settings that the body leaves out or sets to null."""
    url = checked_choice("url", url, _KEYS)
    if not isinstance(given, dict):
        raise invalid("the body", given, "a JSON object")
    fields = {key: value for key, value in given.items() if value is not None}
    check_keys(fields, _KEYS[url])
    for key, limit in _LONGEST_LISTS.items():
        if isinstance(fields.get(key), list) and len(fields[key]) > limit:
            raise ValueError(f"{key} has {len(fields[key])} entries; the limit is {limit}")
    check_depth(fields)
    hints.check_neutral(fields, hints.NEUTRAL)
    body = (_chat_body if url == CHAT_URL else _text_body)(fields, _settings(fields), defaults)
    if fields.get("best_of", body.params.n) != body.params.n:
        raise invalid("best_of", fields["best_of"], "equal to n, or left out")
    if not isinstance(salt := fields.get("cache_salt", ""), str) or len(salt) > 1024:
        raise invalid("cache_salt", salt, "a string of up to 1024 characters")
    if (size := sum(map(len, body.params.stop))) > _STOP_CHARACTERS:
        raise ValueError(f"stop has {size} characters in all; the limit is {_STOP_CHARACTERS}")
    stream_options = checked_object("stream_options", fields.get("stream_options", {}))
    return dataclasses.replace(
        body,
        stream=checked_bool("stream", fields.get("stream", False)),
        stream_usage=checked_bool("include_usage", stream_options.get("include_usage") or False),
        return_token_ids=checked_bool("return_token_ids", fields.get("return_token_ids", False)),
        cache_salt=salt,
    )


def check_keys(fields: Collection[str], known: list[str], advice: str = "put your own fields under 'metadata'") -> None:
    """A key that is not known is refused, as it may be a misspelt setting."""
    for key in fields:
        if key not in known:
            near = difflib.get_close_matches(key[:80].strip().lower(), known, n=1)
            hint = f"did you mean {near[0]!r}?" if near else advice
            raise ValueError(f"{key!r:.40} is not a known key; {hint}")


def read_settings(fields: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: whole(fields[name]) for name in names if name in fields}


def _settings(fields: dict[str, Any]) -> dict[str, Any]:
    """For `SamplingParams`, which refuses a few values that OpenAI takes."""
    settings = read_settings(fields, _SETTINGS) | _response_format(fields)
    if isinstance(seed := settings.get("seed"), int) and -(2**63) <= seed < 0:
        settings["seed"] = seed % 2**64
    if type(settings.get("top_p")) is int and settings["top_p"] == 0:
        settings |= {"top_p": 1, "top_k": 1}
    if settings.get("stop") in ("", [""]):
        del settings["stop"]
    return settings


def _chat_body(fields: dict[str, Any], settings: dict[str, Any], defaults: SamplingParams) -> Body:
    if "messages" not in fields:
        raise ValueError("messages is missing")
    hints.check_neutral(fields, {"echo": False, "add_special_tokens": False})
    arguments = ",".join(_arguments_in(fields["messages"])).encode(errors="replace")
    check_count("the JSON of the calls' arguments", arguments, MAX_VALUES)
    if "max_completion_tokens" in fields:
        settings["max_tokens"] = checked_int("max_completion_tokens", whole(fields["max_completion_tokens"]), 1)
    top = checked_int("top_logprobs", whole(fields.get("top_logprobs", 0)), 0, MAX_LOGPROBS)
    if "logprobs" in fields or top:
        settings["logprobs"] = top if checked_bool("logprobs", fields.get("logprobs", False)) else None
    if top and settings["logprobs"] is None:
        raise ValueError("top_logprobs needs logprobs to be true")

    options = {name: fields[name] for name in CHAT_OPTIONS if name in fields}
    checked_object("chat_template_kwargs", options.get("chat_template_kwargs", {}))
    template_hints = hints.template_hints(fields)
    excluded = checked_bool("exclude", fields.get("reasoning", {}).get("exclude") or False)
    continues = checked_bool("continue_final_message", options.get("continue_final_message", False))
    if checked_bool("add_generation_prompt", fields.get("add_generation_prompt", not continues)) == continues:
        raise ValueError("add_generation_prompt must be the opposite of continue_final_message, or be left out")
    return Body(
        [Chat(fields["messages"], **options)],
        dataclasses.replace(defaults, **settings),
        one_call=not checked_bool("parallel_tool_calls", fields.get("parallel_tool_calls", True)),
        hide_reasoning=excluded or not checked_bool("include_reasoning", fields.get("include_reasoning", True)),
        template_hints=template_hints,
    )


def _arguments_in(messages: Any) -> Iterator[str]:
    """They are JSON within strings, so a count of the body's values misses theirs. Nothing has been checked yet."""

    def objects_in(value: Any) -> list[dict[str, Any]]:
        return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []

    for message in objects_in(messages):
        functions = [call.get("function", call) for call in objects_in(message.get("tool_calls"))]
        yield from (each["arguments"] for each in objects_in(functions) if isinstance(each.get("arguments"), str))


def _text_body(fields: dict[str, Any], settings: dict[str, Any], defaults: SamplingParams) -> Body:
    hints.check_neutral(fields, {"add_special_tokens": True})
    echo = checked_bool("echo", fields.get("echo", False))
    settings.setdefault("max_tokens", defaults.max_tokens or _TEXT_TOKENS)
    score_only = checked_int("max_tokens", settings["max_tokens"], 0 if echo else 1) == 0
    if score_only:
        settings["max_tokens"] = 1
    logprobs = fields.get("logprobs", defaults.logprobs)
    settings["logprobs"] = None if logprobs is False else whole(logprobs)
    settings["prompt_logprobs"] = settings["logprobs"] if echo else None
    params = dataclasses.replace(defaults, **settings)
    return Body(_prompts(whole(fields.get("prompt"))), params, echo=echo, score_only=score_only)


def _prompts(given: Any) -> list[Any]:
    is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if is_several else [given]
    for prompt in prompts:
        if not isinstance(prompt, str | list) or (prompt and isinstance(prompt[0], dict)):
            raise invalid("prompt", given, "a string, a list of token ids, or a list of either")
    return prompts


def _response_format(fields: dict[str, Any]) -> dict[str, Any]:
    given = checked_object("response_format", fields.get("response_format", {"type": "text"}))
    kind = checked_choice("response_format's type", given.get("type"), ("text", "json_object", "json_schema"))
    if kind == "text":
        return {}
    if "structured_outputs" in fields:
        raise ValueError("give either response_format or structured_outputs")
    if kind == "json_object":
        return {"structured_outputs": {"json": {"type": "object"}}}
    schema = checked_object("response_format's json_schema", given.get("json_schema")).get("schema")
    return {"structured_outputs": {"json": checked_object("response_format's json_schema.schema", schema)}}


def whole(value: Any) -> Any:
    """A table with gaps turns a column of integers into floats, and they are exported as 8.0."""
    if isinstance(value, list):
        return list(map(whole, value)) if {float, list} & set(map(type, value)) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value
