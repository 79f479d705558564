"""What a user asks of a completion."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from msa_jax.checks import SEED_MAX, checked_bool, checked_float, checked_int, checked_items, invalid, naming

MAX_LOGPROBS = 20
MAX_SAMPLES = 1024
MAX_GRAMMAR_CHARACTERS = 65536


@dataclasses.dataclass(frozen=True)
class SamplingParams:
    """How to continue one prompt.

    The logits get `logit_bias` first, then the penalties, the temperature, `top_k`, `top_p` and `min_p`.
    """

    max_tokens: int | None = 64
    """None goes on to `max_len`."""
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    """0 or -1 keeps every token."""
    top_p: float = 1.0
    seed: int | None = None
    """The same seed, prompt and settings give the same sample. None draws a fresh one for each prompt."""
    stop_token_ids: Sequence[int] = ()
    """These end a completion as the model's own end-of-sequence tokens do."""
    _: dataclasses.KW_ONLY
    stop: Sequence[str] = ()
    """Strings that end a completion. Its text stops just before them."""
    ignore_eos: bool = False
    n: int = 1
    """The number of samples."""
    logprobs: int | None = None
    """Report each token's log-probability, and those of this many of the likeliest tokens."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""
    presence_penalty: float = 0.0
    """Taken from the logit of each token that the completion holds."""
    frequency_penalty: float = 0.0
    """The same, once for each time that it holds the token."""
    repetition_penalty: float = 1.0
    """Divides the positive logits, and multiplies the negative ones, of the prompt's and the completion's tokens."""
    min_p: float = 0.0
    """Drops the tokens whose probability is below this share of the likeliest one's."""
    logit_bias: Mapping[int, float] | None = dataclasses.field(default=None, hash=False)
    min_tokens: int = 0
    """No stop token is sampled, and no stop string counts, until the completion has this many tokens."""
    allowed_token_ids: Sequence[int] | None = None
    skip_special_tokens: bool = True
    structured_outputs: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)
    """`{"json": schema}`, `{"regex": pattern}` or `{"choice": [strings]}`, which the answer then follows."""

    def __post_init__(self) -> None:
        def optional_int(name: str, low: int, high: int) -> int | None:
            value = getattr(self, name)
            return None if value is None else checked_int(name, value, low, high)

        max_tokens = optional_int("max_tokens", 1, 2**31 - 1)
        allowed = self.allowed_token_ids
        checked = {
            "max_tokens": max_tokens,
            "temperature": checked_float("temperature", self.temperature, 0, 1e6),
            "top_k": max(checked_int("top_k", self.top_k, -1), 0),
            "top_p": checked_float("top_p", self.top_p, 0, 1, above=True),
            "seed": optional_int("seed", 0, SEED_MAX),
            "stop_token_ids": _token_ids("stop_token_ids", () if self.stop_token_ids is None else self.stop_token_ids),
            "stop": _stop_strings(self.stop),
            "ignore_eos": checked_bool("ignore_eos", self.ignore_eos),
            "n": checked_int("n", self.n, 1, MAX_SAMPLES),
            "logprobs": optional_int("logprobs", 0, MAX_LOGPROBS),
            "prompt_logprobs": optional_int("prompt_logprobs", 0, MAX_LOGPROBS),
            "presence_penalty": checked_float("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": checked_float("frequency_penalty", self.frequency_penalty, -2, 2),
            "repetition_penalty": checked_float("repetition_penalty", self.repetition_penalty, 1e-3, 1e3),
            "min_p": checked_float("min_p", self.min_p, 0, 1),
            "logit_bias": _biases(self.logit_bias),
            "min_tokens": checked_int("min_tokens", self.min_tokens, 0, max_tokens or 2**31 - 1),
            "allowed_token_ids": None if allowed is None else _token_ids("allowed_token_ids", allowed),
            "skip_special_tokens": checked_bool("skip_special_tokens", self.skip_special_tokens),
            "structured_outputs": _structure(self.structured_outputs),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.allowed_token_ids == ():
            raise invalid("allowed_token_ids", allowed, "None, or hold at least 1 id")
        for name in ("ignore_eos", "min_tokens", "allowed_token_ids"):
            if self.structured_outputs and getattr(self, name):
                raise ValueError(f"{name} does not go with structured_outputs, as they could leave no token to choose")


def checkpoint_params(generation_config: Mapping[str, Any]) -> SamplingParams:
    """The settings in a `generation_config.json`. For the rest they are OpenAI's defaults."""
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    given = {name: generation_config[name] for name in names if generation_config.get(name) is not None}
    settings: dict[str, Any] = {"temperature": 1.0} | given
    if generation_config.get("do_sample") is False:
        settings["temperature"] = 0.0
    with naming("generation_config.json"):
        return SamplingParams(generation_config.get("max_new_tokens"), **settings)


def _token_ids(name: str, given: Any) -> tuple[int, ...]:
    return tuple(checked_int(f"an id in {name}", token, 0) for token in checked_items(name, given, "token ids"))


def _stop_strings(given: Any) -> tuple[str, ...]:
    stop = () if given is None else (given,) if isinstance(given, str) else checked_items("stop", given, "strings")
    if not all(isinstance(string, str) and string for string in stop):
        raise invalid("stop", given, "only strings that are not empty")
    return stop


def _biases(given: Any) -> dict[int, float] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise invalid("logit_bias", given, "a dict from token id to number")
    biases = {}
    for key, bias in given.items():
        # JSON's keys are strings.
        is_spelled = isinstance(key, str) and key.isdecimal() and len(key) <= 10
        token = checked_int("an id in logit_bias", int(key) if is_spelled else key, 0)
        biases[token] = checked_float(f"logit_bias[{token}]", bias, -1e9, 1e9)
    return biases or None


def _structure(given: Any) -> dict[str, Any] | None:
    """A copy in JSON's types. Whether it makes a sound grammar shows only with a tokenizer."""
    if given is None:
        return None
    rule = '{"json": schema}, {"regex": pattern} or {"choice": [strings]}'
    if not isinstance(given, Mapping) or len(given) != 1:
        raise invalid("structured_outputs", given, rule)
    ((kind, value),) = given.items()
    try:
        text = value if kind == "json" and isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        value = json.loads(text) if len(text) <= MAX_GRAMMAR_CHARACTERS else None
    except (TypeError, ValueError, RecursionError):
        raise ValueError(f"structured_outputs[{kind!r:.20}] is not JSON, or is nested too deeply") from None
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"structured_outputs has {len(text)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}")
    is_sound = {
        "json": isinstance(value, dict),
        "regex": isinstance(value, str),
        "choice": isinstance(value, list) and value and all(isinstance(option, str) for option in value),
    }
    if not is_sound.get(kind):
        raise invalid("structured_outputs", given, rule)
    return {kind: value}
