"""From a chat to token ids, by the checkpoint's own template."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jinja2

from msa_jax.checks import checked_bool, checked_choice, invalid
from msa_jax.frontend.chat.calls import NS
from msa_jax.frontend.chat.content import ImagePart, for_template, images_in, num_characters
from msa_jax.frontend.chat.control import ControlTokens
from msa_jax.frontend.chat.messages import (
    Message,
    checked_messages,
    checked_tools,
    plain,
    required_tools,
    results_in_order_of_calls,
)
from msa_jax.frontend.chat.reply import END_THINK, THINK, ReplyFormat, Start

_ROLES = ("system", "user", "assistant", "tool")
_THINKING_MODES = ("adaptive", "enabled", "disabled")
_PROBE = re.compile(r"7391604825(\d+)5284061937")


@dataclasses.dataclass(frozen=True)
class Chat:
    """A conversation and the options for its template, as a caller gave them."""

    messages: Any
    tools: Any = None
    chat_template_kwargs: Any = None
    continue_final_message: Any = False
    allow_special_tokens: Any = False
    tool_choice: Any = "auto"


class Encoded(NamedTuple):
    ids: Any
    form: ReplyFormat | None = None
    """The format of the reply, unless that is plain text."""
    images: Sequence[ImagePart] = ()
    """In the order of their placeholders in `ids`."""


class _Unparsed(NamedTuple):
    """The content of a reply that still holds its reasoning, in four parts. Each may be empty."""

    opening: str
    reasoning: str
    closing: str
    answer: str


class Template:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise ValueError("it is a chat, and this model has no chat template; use text or token ids")
        self._tokenizer = tokenizer
        self.source = str(tokenizer.chat_template)
        self._control = ControlTokens(tokenizer, self.source)
        self._is_m3 = NS in self.source or END_THINK in self.source
        self._think_tags = (THINK, END_THINK) if self._is_m3 else ("<think>", "</think>")

    def encode(
        self,
        chat: Chat,
        tokenize: Callable[[str], Sequence[int]],
        check_size: Callable[[int], None],
        takes_images: bool,
    ) -> Encoded:
        """`check_size` is first told how many characters the messages hold, and may refuse them."""
        messages = [self._with_known_role(*pair) for pair in enumerate(checked_messages(chat.messages))]
        check_size(sum(num_characters(message["content"]) for message in messages))
        if not takes_images and any(images_in(message["content"]) for message in messages):
            raise ValueError("it has an image, and no vision tower is loaded; give LLM vision=True, or msa --vision")
        tools = checked_tools(chat.tools)
        must_call = required_tools(chat.tool_choice, tools)
        if must_call and not self._is_m3:
            raise ValueError("tool_choice can require a call only of a model that writes calls in M3's format")
        variables = self._variables(chat.chat_template_kwargs)
        continued = None
        if checked_bool("continue_final_message", chat.continue_final_message):
            continued = self._field_to_continue(messages[-1])
        self._check_nothing_is_dropped(messages, tools, variables)
        if self._is_m3:
            messages = results_in_order_of_calls(messages)

        if checked_bool("allow_special_tokens", chat.allow_special_tokens):
            rendered = self._render(messages, tools, variables, continued)
            ids = tokenize(rendered)
        else:
            hide = self._control.hide
            rendered = self._render(list(map(self._hidden, messages)), hide(tools), hide(variables), continued)
            ids = self._control.tokenize(rendered, tokenize)
        images = [image for message in messages for image in images_in(message["content"])]
        if not self._is_m3:
            return Encoded(ids, None, images)
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        form = ReplyFormat(_start_of_reply(rendered, continued), schemas, chat.tool_choice != "none", must_call)
        return Encoded(ids, form, images)

    def _with_known_role(self, index: int, message: Message) -> Message:
        role = message["role"]
        if role in _ROLES or (role.isidentifier() and re.search(f"""['"]{role}['"]""", self.source)):
            return message
        if role == "developer":
            return message | {"role": "system"}
        raise ValueError(f"message {index} has the role {role!r:.40}; the usual ones are {', '.join(_ROLES)}")

    def _variables(self, given: Any) -> dict[str, Any]:
        variables = {} if given is None else plain("chat_template_kwargs", given)
        if not isinstance(variables, dict):
            raise invalid("chat_template_kwargs", given, "a dict")
        reserved = {"messages", "conversations", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        for name in variables:
            if name in reserved or name not in re.findall(r"\w+", self.source):
                hint = "; M3 has thinking_mode" if self._is_m3 else ""
                raise ValueError(f"chat_template_kwargs has {name!r:.40}, which is no option of this template{hint}")
        if self._is_m3 and "thinking_mode" in variables:
            checked_choice("thinking_mode", variables["thinking_mode"], _THINKING_MODES)
        return variables

    def _field_to_continue(self, final: Message) -> str:
        """M3's reasoning is moved out of the content, of which the template would otherwise change the spacing."""
        if final.get("tool_calls") or images_in(final["content"]):
            raise ValueError("continue_final_message cannot continue a message that has tool_calls or an image")
        if self._is_m3 and (parts := self._unparsed(final)):
            final.update(content=parts.answer, reasoning_content=parts.reasoning)
            return "content" if parts.closing else "reasoning_content"
        return "content"

    def _hidden(self, message: Message) -> Message:
        hide = self._control.hide
        hidden = hide(message) | {"role": message["role"]}
        if parts := self._unparsed(message):
            # The template finds the reasoning by these two tags. Shown any more, it would drop the text between them.
            hidden["content"] = parts.opening + hide(parts.reasoning) + parts.closing + hide(parts.answer)
        return hidden

    def _unparsed(self, message: Message) -> _Unparsed | None:
        if message["role"] != "assistant" or "reasoning_content" in message:
            return None
        start, end = self._think_tags
        head, closing, answer = message["content"].partition(end)
        opening = head[: head.index(start) + len(start)] if head.lstrip().startswith(start) else ""
        return _Unparsed(opening, head.removeprefix(opening), closing, answer) if opening or closing else None

    def _check_nothing_is_dropped(self, messages: list[Message], tools: list[Any], variables: dict[str, Any]) -> None:
        """Templates skip what they do not expect, and say nothing. So a number is put in each place, and looked for."""
        places: list[str] = []

        def probe(place: str) -> str:
            places.append(place)
            return f"7391604825{len(places) - 1}5284061937"

        def with_name(wrapped: dict[str, Any], place: str) -> dict[str, Any]:
            return wrapped | {"function": wrapped["function"] | {"name": probe(place)}}

        probes = []
        for index, message in enumerate(messages):
            if calls := message.get("tool_calls"):
                change: Message = {"tool_calls": [with_name(call, f"the calls of message {index}") for call in calls]}
            elif message["content"]:
                change = {"content": probe(f"message {index}, whose role is {message['role']!r}")}
            else:
                change = {}
            probes.append(message | change)
        rendered = self._render(probes, [with_name(tool, "the tools") for tool in tools], variables, None)
        shown = set(_PROBE.findall(rendered))
        for number, place in enumerate(places):
            if str(number) not in shown:
                raise ValueError(f"the model's chat template would drop {place}")

    def _render(self, messages: list[Message], tools: list[Any], variables: dict[str, Any], continued: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                [message | {"content": for_template(message["content"])} for message in messages],
                tools=tools or None,
                add_generation_prompt=not continued,
                continue_final_message=continued or False,
                tokenize=False,
                **variables,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ValueError(f"the model's chat template refuses it: {error!s:.200}") from error


def _start_of_reply(rendered: str, continued: str | None) -> Start:
    """Only the prompt's very end tells, since M3's instructions hold both tags."""
    if continued:
        return "answer" if continued == "content" else "reasoning"
    end = rendered.rstrip()
    return "reasoning" if end.endswith(THINK) else "answer" if end.endswith(END_THINK) else "undecided"
