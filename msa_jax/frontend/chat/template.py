"""From a chat to token ids, by the checkpoint's own template."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jinja2

from msa_jax.checks import checked_bool, checked_choice, checked_items, invalid
from msa_jax.frontend.chat.calls import NS, check_writable
from msa_jax.frontend.chat.content import ImagePart, for_template, images_in
from msa_jax.frontend.chat.control import ControlTokens
from msa_jax.frontend.chat.history import (
    joined_instructions,
    leading_instructions,
    results_in_order_of_calls,
    with_name_in_content,
)
from msa_jax.frontend.chat.messages import (
    Message,
    allowed_tools,
    checked_messages,
    checked_tools,
    least_size,
    plain,
    schema_of,
)
from msa_jax.frontend.chat.reply import COMMON_TAGS, M3_TAGS, PLAIN, ReplyFormat, Start
from msa_jax.frontend.schemas.normal import tool_schemas

_ROLES = ("system", "user", "assistant", "tool")
_THINKING_MODES = ("adaptive", "enabled", "disabled")
_PROBE = re.compile(r"7391604825(\d+)5284061937")
_QUESTION = {"role": "user", "content": "?"}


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
    form: ReplyFormat = PLAIN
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
        self._is_m3 = NS in self.source or M3_TAGS.closing in self.source
        self._control = ControlTokens(tokenizer, self.source, self._is_m3)
        self._think_tags = M3_TAGS if self._is_m3 else COMMON_TAGS
        self._reasons = self._is_m3 or any(tag in self.source for tag in COMMON_TAGS)

    def encode(
        self,
        chat: Chat,
        tokenize: Callable[[str], Sequence[int]],
        check_size: Callable[[int, int], None],
        takes_images: bool,
    ) -> Encoded:
        """`check_size` is told early how many characters and tokens the chat has at least, and may refuse it."""
        given = checked_items("messages", chat.messages, "messages")
        check_size(0, len(given))
        messages = [self._with_known_role(*pair) for pair in enumerate(checked_messages(given))]
        if not takes_images and any(images_in(message["content"]) for message in messages):
            raise ValueError("it has an image, and no vision tower is loaded; give LLM vision=True, or msa --vision")
        tools = checked_tools(chat.tools)
        form = self._format_of_calls(tools, chat.tool_choice)
        variables = self._variables(chat.chat_template_kwargs)
        check_size(*least_size(messages, [tools, variables]))
        continued: Start | None = None
        field = None
        if checked_bool("continue_final_message", chat.continue_final_message):
            field, continued = self._place_to_continue(messages[-1])
        messages = self._arranged(messages, tools, variables)

        if checked_bool("allow_special_tokens", chat.allow_special_tokens):
            rendered = self._render(messages, tools, variables, field)
            ids = tokenize(rendered)
        else:
            hide = self._control.hide
            rendered = self._render(list(map(self._hidden, messages)), hide(tools), hide(variables), field)
            ids = self._control.tokenize(rendered, tokenize)
        images = [image for message in messages for image in images_in(message["content"])]
        if self._reasons:
            start = continued or self._start_of_reply(rendered)
            is_begun = field is not None and bool(messages[-1][field])
            form = dataclasses.replace(form, start=start, think_tags=self._think_tags, continued=is_begun)
        return Encoded(ids, form, images)

    def _format_of_calls(self, tools: list[dict[str, Any]], tool_choice: Any) -> ReplyFormat:
        required, allowed = allowed_tools(tool_choice, tools)
        if required and not self._is_m3:
            raise ValueError("tool_choice can require a call only of a model that writes calls in M3's format")
        if not self._is_m3:
            return dataclasses.replace(PLAIN, calls_are_text=bool(tools) and tool_choice != "none")
        names = [tool["function"]["name"] for tool in tools]
        for index, name in enumerate(names):
            check_writable(f"tool {index}", name)
        schemas = dict(zip(names, tool_schemas(list(map(schema_of, tools))), strict=True))
        return ReplyFormat("answer", schemas, tool_choice != "none", required, allowed)

    def _arranged(self, messages: list[Message], tools: list[Any], variables: dict[str, Any]) -> list[Message]:
        """The messages as the template must get them to show all that they hold."""
        for index, message in enumerate(messages):
            if message.get("reasoning_content") and not (self._reasons or re.search("reasoning|thinking", self.source)):
                raise ValueError(f"the model's chat template would drop the reasoning of message {index}")
            for call in message.get("tool_calls", ()) if self._is_m3 else ():
                check_writable(f"a call of message {index}", **call["function"])
        if any("name" in message for message in messages) and not self._shows_names:
            messages = list(map(with_name_in_content, messages))
        ordered = results_in_order_of_calls(messages, needs_calls=self._is_m3)
        leading = leading_instructions(messages)
        if len(leading) > 1 and not any("tool_calls" in each for each in leading) and not self._shows(leading):
            ordered[: len(leading)] = joined_instructions(leading)
        if place := self._dropped(ordered, tools, variables, first_index=len(messages) - len(ordered)):
            raise ValueError(f"the model's chat template would drop {place}")
        return ordered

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

    def _place_to_continue(self, final: Message) -> tuple[str, Start]:
        """The field of `final` that the model goes on with, and whether that is reasoning or the answer."""
        if final.get("tool_calls") or images_in(final["content"]):
            raise ValueError("continue_final_message cannot continue a message that has tool_calls or an image")
        if not (self._reasons and (parts := self._unparsed(final))):
            is_cut_off = final.get("reasoning_content") and not final["content"]
            return ("reasoning_content", "reasoning") if is_cut_off else ("content", "answer")
        if "reasoning_content" not in self.source:
            return "content", "answer" if parts.closing else "reasoning"
        # Left in the content, the reasoning would have its spacing changed by the template.
        final.update(content=parts.answer, reasoning_content=parts.reasoning)
        return ("content", "answer") if parts.closing else ("reasoning_content", "reasoning")

    def _start_of_reply(self, rendered: str) -> Start:
        """Only the prompt's very end tells, since M3's instructions hold both tags."""
        end, tags = rendered.rstrip(), self._think_tags
        return "reasoning" if end.endswith(tags.opening) else "answer" if end.endswith(tags.closing) else "undecided"

    def _hidden(self, message: Message) -> Message:
        hide = self._control.hide
        hidden = hide(message) | {"role": message["role"]}
        if parts := self._unparsed(message):
            # The template finds the reasoning by these two tags. Shown any more, it would drop the text between them.
            hidden["content"] = parts.opening + hide(parts.reasoning) + parts.closing + hide(parts.answer)
        return hidden

    def _unparsed(self, message: Message) -> _Unparsed | None:
        if message["role"] != "assistant" or message.get("reasoning_content"):
            return None
        start, end = self._think_tags
        head, closing, answer = message["content"].partition(end)
        opening = head[: head.index(start) + len(start)] if head.lstrip().startswith(start) else ""
        # In a message that says it has no reasoning, a lone closing tag is one that the answer quotes.
        is_unparsed = opening or (closing and "reasoning_content" not in message)
        return _Unparsed(opening, head.removeprefix(opening), closing, answer) if is_unparsed else None

    @functools.cached_property
    def _shows_names(self) -> bool:
        try:
            return _probe(0) in self._render([_QUESTION | {"name": _probe(0)}], [], {}, None)
        except ValueError:
            return False

    def _shows(self, instructions: list[Message]) -> bool:
        try:
            return self._dropped([*instructions, _QUESTION], [], {}) is None
        except ValueError:
            return False

    def _dropped(
        self, messages: list[Message], tools: list[Any], variables: dict[str, Any], first_index: int = 0
    ) -> str | None:
        """Templates skip what they do not expect, and say nothing. So a number is put in each place, and looked for."""
        places: list[str] = []

        def probe(place: str) -> str:
            places.append(place)
            return _probe(len(places) - 1)

        def with_name(wrapped: dict[str, Any], place: str) -> dict[str, Any]:
            return wrapped | {"function": wrapped["function"] | {"name": probe(place)}}

        probes = []
        for index, message in enumerate(messages, first_index):
            change: Message = {}
            if calls := message.get("tool_calls"):
                change["tool_calls"] = [with_name(call, f"the calls of message {index}") for call in calls]
            if message["content"]:
                change["content"] = probe(f"message {index}, whose role is {message['role']!r}")
            probes.append(message | change)
        rendered = self._render(probes, [with_name(tool, "the tools") for tool in tools], variables, None)
        shown = set(_PROBE.findall(rendered))
        return next((place for number, place in enumerate(places) if str(number) not in shown), None)

    def _render(self, messages: list[Message], tools: list[Any], variables: dict[str, Any], continued: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                [_for_template(message, continued) for message in messages],
                tools=tools or None,
                add_generation_prompt=not continued,
                continue_final_message=continued or False,
                tokenize=False,
                **variables,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ValueError(f"the model's chat template refuses it: {error!s:.200}") from error


def _for_template(message: Message, continued: str | None) -> Message:
    shown = message | {"content": for_template(message["content"])}
    if shown.get("reasoning_content") == "" and continued != "reasoning_content":
        del shown["reasoning_content"]  # Or the template would not look for reasoning in the content.
    return shown


def _probe(number: int) -> str:
    return f"7391604825{number}5284061937"
