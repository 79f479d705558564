"""Arranges checked messages so that a template shows each in its right place."""

import itertools
from typing import Any

from msa_jax.frontend.chat.content import joined
from msa_jax.frontend.chat.messages import Message

_INSTRUCTION_ROLES = ("root", "system", "developer")


def leading_instructions(messages: list[Message]) -> list[Message]:
    return list(itertools.takewhile(lambda message: message["role"] in _INSTRUCTION_ROLES, messages))


def joined_instructions(instructions: list[Message]) -> list[Message]:
    """M3's `root` messages as one, and then the others as one."""
    roots = [message for message in instructions if message["role"] == "root"]
    others = [message for message in instructions if message["role"] != "root"]
    result = []
    for group in filter(None, (roots, others)):
        contents = [piece for message in group if message["content"] for piece in ("\n\n", message["content"])]
        result.append(group[0] | {"content": joined(contents[1:])})
    return result


def with_name_in_content(message: Message) -> Message:
    """For a template that shows no `name`. An assistant's is the model itself, and a tool's stands in its call."""
    if not message.get("name") or message["role"] in ("assistant", "tool"):
        return message
    return message | {"content": joined([f"{message['name']}: ", message["content"]])}


def results_in_order_of_calls(messages: list[Message], needs_calls: bool) -> list[Message]:
    """Most templates show no ids, so that order alone pairs a result with its call.

    Results may stand by themselves only in a chat without calls, and not if the template `needs_calls`.
    """
    needs_calls = needs_calls or any("tool_calls" in message for message in messages)
    ordered: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results and ordered and "tool_calls" in ordered[-1]:
            run = _paired(len(ordered) - 1, ordered[-1]["tool_calls"], run)
        elif are_results and needs_calls:
            raise ValueError(
                f"message {len(ordered)} is a tool's result, but does not follow a message with tool_calls"
            )
        ordered += run
    return ordered


def _paired(index: int, calls: list[dict[str, Any]], results: list[Message]) -> list[Message]:
    """`results` in the order of the `calls` of message `index`. Those without an id take the places that are left."""
    places: dict[str, list[int]] = {}
    for place, call in reversed(list(enumerate(calls))):
        if call.get("id"):
            places.setdefault(str(call["id"]), []).append(place)
    placed, unplaced = {}, []
    for number, result in enumerate(results, index + 1):
        identity = result.get("tool_call_id")
        if not (identity and places):
            unplaced.append(result)
        elif places.get(str(identity)):
            placed[places[str(identity)].pop()] = result
        else:
            problem = "has a result already" if str(identity) in places else f"is not among those of message {index}"
            raise ValueError(f"message {number} is the result of the call {identity!r:.60}, which {problem}")
    if len(results) != len(calls):
        raise ValueError(
            f"message {index} has {len(calls)} tool_calls, and {len(results)} results follow; each needs one"
        )
    others = iter(unplaced)
    return [placed[place] if place in placed else next(others) for place in range(len(calls))]
