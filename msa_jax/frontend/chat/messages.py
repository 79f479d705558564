"""Messages and tools as OpenAI's clients write them, checked and put into the one form that chat templates read."""

import dataclasses
import enum
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msa_jax.checks import checked_items, invalid
from msa_jax.frontend.chat.content import checked_content, images_in, joined, num_characters

MAX_MESSAGES = 20_000
MAX_DEPTH = 64
MAX_TOOL_VALUES = 100_000
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "reasoning_details")
_CHECKED_KEYS = ("role", "tool_calls", *_REASONING_KEYS)

type Message = dict[str, Any]


def plain(
    name: str, value: Any, depth: int = 0, *, strict: bool = True, tool_values: Iterator[int] | None = None
) -> Any:
    """A copy of `value` in JSON's types. A client's reply objects and `ToolCall`s become dicts.

    What JSON lacks is an error if `strict`, and otherwise becomes its text. `tool_values` counts towards their limit.
    """
    if tool_values and next(tool_values) > MAX_TOOL_VALUES:
        raise ValueError(f"the tools hold more than {MAX_TOOL_VALUES} JSON values")
    if depth > MAX_DEPTH:
        raise ValueError(f"{name} is nested more than {MAX_DEPTH} deep")
    if isinstance(value, type):
        pass  # A class has the methods below too, unbound.
    elif hasattr(value, "model_dump"):
        value = value.model_dump()
    elif dataclasses.is_dataclass(value):
        value = vars(value)
    elif isinstance(value, enum.Enum):
        value = value.value
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {
            str(key): plain(name, item, depth + 1, strict=strict, tool_values=tool_values)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [plain(name, item, depth + 1, strict=strict, tool_values=tool_values) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    if strict:
        raise ValueError(f"{name} holds a {type(value).__name__}; it may hold only what JSON can")
    return str(value)


def checked_messages(items: Sequence[Any]) -> list[Message]:
    """Each has a `Content` as `content`, any reasoning as `reasoning_content`, and dicts as its calls' arguments.

    `reasoning_content` is empty where the caller says that there was none, and missing where the caller says nothing.
    """
    if not items:
        raise ValueError("messages is empty; a chat needs at least 1")
    if len(items) > MAX_MESSAGES:
        raise ValueError(f"there are {len(items)} messages; the limit is {MAX_MESSAGES}")
    return [_message(f"message {index}", item) for index, item in enumerate(items)]


def least_size(messages: list[Message], options: list[Any]) -> tuple[int, int]:
    """The characters of a chat's strings, and a token for each message and each value of a call or an option."""
    characters = sum(num_characters(each["content"]) + len(each.get("reasoning_content", "")) for each in messages)
    tokens = len(messages)
    waiting = [*options, *(call["function"] for each in messages for call in each.get("tool_calls", ()))]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            characters += sum(map(len, value))
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
        elif value is not None:
            characters += len(value) if isinstance(value, str) else 1
            tokens += 1
    return characters, tokens


def checked_tools(tools: Any) -> list[dict[str, Any]]:
    """Each is `{"type": "function", "function": {...}}`, which a bare function is wrapped in."""
    checked = []
    count = itertools.count(1)
    for index, tool in enumerate(() if tools is None else checked_items("tools", tools, "tools")):
        name = f"tool {index}"
        function = _function(name, plain(name, tool, tool_values=count))
        if not isinstance(function.get("parameters") or {}, dict):
            raise invalid(f"{name}'s parameters", function["parameters"], "a JSON schema")
        checked.append({"type": "function", "function": function})
    return checked


def schema_of(tool: dict[str, Any]) -> Any:
    """Of a checked tool's arguments, under OpenAI's key, Anthropic's or MCP's."""
    return next(filter(None, map(tool["function"].get, ("parameters", "input_schema", "inputSchema"))), None)


def allowed_tools(tool_choice: Any, tools: list[dict[str, Any]]) -> tuple[bool, tuple[str, ...] | None]:
    """Whether `tool_choice` demands a call, and the names of the tools to which it limits calls, if it does."""
    if not (isinstance(tool_choice, dict) and tool_choice.get("type") == "allowed_tools"):
        required = _required_tools(tool_choice, tools)
        return bool(required), required or None
    given = tool_choice.get("allowed_tools", tool_choice)  # OpenAI's two interfaces differ in this.
    if not isinstance(given, dict) or given.get("mode") not in ("auto", "required"):
        raise invalid("tool_choice's allowed_tools", given, '{"mode": "auto" or "required", "tools": [...]}')
    listed = checked_items("tool_choice's tools", given.get("tools"), "tools")
    names = tuple(dict.fromkeys(_function("a tool in tool_choice", tool)["name"] for tool in listed))
    if not set(names) <= {tool["function"]["name"] for tool in tools}:
        raise ValueError("tool_choice allows a tool that is not among the tools")
    if given["mode"] == "required" and not names:
        raise ValueError("tool_choice requires a call, and allows no tool")
    return given["mode"] == "required", names


def _required_tools(tool_choice: Any, tools: list[dict[str, Any]]) -> tuple[str, ...]:
    """The names of the tools of which `tool_choice` demands one."""
    if tool_choice in ("auto", "none"):
        return ()
    if tool_choice != "required" and not isinstance(tool_choice, dict):
        raise invalid("tool_choice", tool_choice, '"auto", "none", "required" or one of the tools')
    names = [tool["function"]["name"] for tool in tools]
    if tool_choice != "required":
        names = [name for name in names if name == _function("tool_choice", tool_choice)["name"]]
    if not names:
        raise ValueError("tool_choice requires a tool that is not among the tools")
    return tuple(names)


def _message(name: str, given: Any) -> Message:
    if isinstance(given, Mapping):
        # The content may hold images, and the caller's own keys anything, such as a time.
        fields = {
            str(key): value if key == "content" else plain(name, value, 1, strict=key in _CHECKED_KEYS)
            for key, value in given.items()
        }
    else:
        fields = plain(name, given)
    if not isinstance(fields, dict) or not isinstance(fields.get("role"), str):
        raise invalid(name, given, 'an object with a "role" string and "content"')
    message = {key: value for key, value in fields.items() if value is not None}
    if "function_call" in message:
        raise ValueError(f"{name} has function_call, which tool_calls has replaced")

    if message.get("images"):
        raise ValueError(f"{name} has images, which the model would not see; give them as parts of its content")
    if "audio" in message:
        raise ValueError(f"{name} has audio, which is not supported")
    if reasoning := _reasoning(name, [message.pop(key) for key in _REASONING_KEYS if key in message]):
        if message["role"] != "assistant":
            raise ValueError(f"{name} has reasoning, which only an assistant's message can")
        message["reasoning_content"] = reasoning
    elif message["role"] == "assistant" and any(key in fields for key in _REASONING_KEYS):
        message["reasoning_content"] = ""
    refusal = message.pop("refusal", "")
    if calls := message.pop("tool_calls", None):
        calls = checked_items(f"{name}'s tool_calls", calls, "calls")
        message["tool_calls"] = [_call(f"{name}, call {index}", call) for index, call in enumerate(calls)]

    may_be_null = message["role"] in ("assistant", "tool") and "content" in fields
    if "content" not in message and not (calls or reasoning or refusal or may_be_null):
        raise invalid(name, given, 'an object with a "role" string and "content"')
    message["content"] = checked_content(name, message.get("content", ""))
    if refusal:
        parts = [message["content"], "\n\n"] if message["content"] else []
        message["content"] = joined([*parts, checked_content(name, refusal)])
    if message["role"] == "assistant" and images_in(message["content"]):
        raise ValueError(f"{name} is the assistant's, and cannot hold an image")
    return message


def _reasoning(name: str, spellings: list[Any]) -> str:
    """Clients send it under one key or several. MiniMax's own service gives a list of objects with a `text`."""
    texts = set()
    for given in filter(None, spellings):
        if isinstance(given, list) and all(isinstance(part, dict) for part in given):
            given = "".join(str(part.get("text") or "") for part in given)
        if not isinstance(given, str):
            raise invalid(f"{name}'s reasoning", given, "a string")
        texts.add(given)
    longest = max(texts, key=len, default="")
    if any(text not in longest for text in texts):
        raise ValueError(f"{name} has different reasoning under two keys")
    return longest


def _call(name: str, call: Any) -> dict[str, Any]:
    function = _function(name, call)
    for key in ("args", "parameters", "input"):  # LangChain's, Llama's and Anthropic's
        if function.get(key) and not function.get("arguments"):
            raise ValueError(f"{name} has {key!r}, which would be lost; call it 'arguments'")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = {} if arguments == "null" else plain(name, json.loads(arguments))
        except (json.JSONDecodeError, RecursionError):
            raise invalid(f"{name}: arguments", arguments, "a JSON object") from None
    if not isinstance(arguments, dict):
        raise invalid(f"{name}: arguments", arguments, "a JSON object")
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _function(name: str, wrapped: Any) -> dict[str, Any]:
    function = wrapped.get("function", wrapped) if isinstance(wrapped, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise invalid(name, wrapped, '{"type": "function", "function": {"name": ..., ...}}')
    if wrapped.get("type", "function") != "function":
        raise invalid(f"{name}'s type", wrapped["type"], '"function"')
    return function
