"""What a turn is, beyond its role: the user's words, a result, or text that a program put in."""

import re
from collections.abc import Sequence

from remory.history.messages import RESULT_ROLES, SYSTEM_ROLES, Message, calls_of, text_of

_MOST_GREETINGS = 2
# Agents without native tool calls hand results back as user turns.
_OBSERVATION = re.compile(r"\s*(<returncode>|<tool_response>|<tool_result>|observation:|execution result of)", re.I)


def is_result(message: Message) -> bool:
    return message["role"] in RESULT_ROLES or (message["role"] == "user" and bool(_OBSERVATION.match(text_of(message))))


def is_instruction(message: Message) -> bool:
    return message["role"] in (*SYSTEM_ROLES, "user") and not is_result(message)


def prefix_length(messages: Sequence[Message]) -> int:
    """The system prompt and the first task, with any greeting in between."""
    greetings = 0
    for position, message in enumerate(messages):
        if message["role"] == "user":
            return position + 1
        greetings += message["role"] == "assistant"
        if calls_of(message) or message["role"] in RESULT_ROLES or greetings > _MOST_GREETINGS:
            break
    return next((i for i, message in enumerate(messages) if message["role"] not in SYSTEM_ROLES), len(messages))
