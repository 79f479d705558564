"""What a user gets back."""

import dataclasses

from msa_jax.frontend.chat.calls import ToolCall
from msa_jax.model.choices import Choices


@dataclasses.dataclass(frozen=True)
class Completion:
    """One sample for one prompt. From `LLM.stream`, only the new tokens, text, log-probabilities and choices."""

    token_ids: list[int]
    text: str
    """Without a stop string, and from `LLM.chat` the answer alone. It is empty if the model has no tokenizer."""
    finish_reason: str | None
    """Either "stop", with the stopping token included, "length" or "error". It is None while a stream goes on."""
    _: dataclasses.KW_ONLY
    prompt_index: int
    sample_index: int
    logprobs: list[float] | None
    """Under the model's own distribution, before penalties, temperature and filters."""
    top_logprobs: list[dict[int, float]] | None
    prompt_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens came from the prefix cache."""
    drafted_tokens: int
    accepted_tokens: int
    choices: list[Choices] | None = dataclasses.field(default=None, compare=False, repr=False)
    """If captured, each layer's blocks and experts for the prompt and all tokens but the last, which never runs."""
    error: str | None = None
    """Why it failed. The tokens before the failure stand."""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
    prompt_logprobs: list[float] | None = None
    """For each of the prompt's tokens after the first, as are the next two. A stream has them in its first piece."""
    prompt_top_logprobs: list[dict[int, float]] | None = None
    prompt_is_greedy: list[bool] | None = None
    """Whether the token was the likeliest."""
