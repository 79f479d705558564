"""Keys that clients send out of habit, or for another server's sake."""

import json
import re
from typing import Any

from msa_jax.checks import checked_bool, checked_choice, invalid

IGNORED = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "session_id"),
    *("priority", "prediction", "reasoning_split", "usage", "keep_alive", "cache_control", "cache_prompt"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
"""Whatever their values, they cannot change a result."""
NEUTRAL: dict[str, Any] = {
    "modalities": ["text"],
    "suffix": "",
    "functions": [],
    "function_call": "none",
    "bad_words": [],
    "use_beam_search": False,
    "length_penalty": 1,
    "include_stop_str_in_output": False,
    "return_tokens_as_token_ids": False,
    "mask_sensitive_info": False,
    "extra_body": {},
}
"""Each asks for something that is not implemented, unless it has this value."""
FOR_TEMPLATES = ("thinking", "enable_thinking", "reasoning", "reasoning_effort", "verbosity")


def check_neutral(fields: dict[str, Any], neutral: dict[str, Any]) -> None:
    for key, value in neutral.items():
        if fields.get(key, value) != value:
            raise invalid(key, fields[key], f"{json.dumps(value)}, or left out")


def template_hints(fields: dict[str, Any]) -> dict[str, Any]:
    """What a body says about reasoning and verbosity, under each name that some chat template knows it by."""
    reasoning = checked_object("reasoning", fields.get("reasoning", {}))
    hints = {"reasoning_effort": fields.get("reasoning_effort", reasoning.get("effort"))}
    hints["verbosity"] = fields.get("verbosity")
    for name, value in hints.items():
        if not isinstance(value, str | int | None):
            raise invalid(name, value, "a string")
    mode = hints["thinking_mode"] = _thinking_mode(fields, reasoning, hints["reasoning_effort"])
    hints["enable_thinking"] = {"enabled": True, "disabled": False}.get(mode or "")
    return {name: value for name, value in hints.items() if value is not None}


def read_by(template: Any, hints: dict[str, Any]) -> dict[str, Any]:
    """Those of `hints` that a chat template has a use for."""
    return {name: value for name, value in hints.items() if re.search(rf"\b{name}\b", str(template))}


def checked_object(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise invalid(name, value, "a JSON object")
    return value


def _thinking_mode(fields: dict[str, Any], reasoning: dict[str, Any], effort: Any) -> str | None:
    """In M3's words. The most explicit key counts: MiniMax's, then Qwen's or OpenRouter's, then OpenAI's."""
    if "thinking" in fields:
        kind = checked_object("thinking", fields["thinking"]).get("type")
        return checked_choice("thinking's type", kind, ("adaptive", "enabled", "disabled"))
    for name, switch in ("enable_thinking", fields.get("enable_thinking")), ("enabled", reasoning.get("enabled")):
        if switch is not None:
            return "enabled" if checked_bool(name, switch) else "disabled"
    return "disabled" if effort == "none" else None
