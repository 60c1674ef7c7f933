"""Trying a chat template on a small history, so that one that cannot work fails at start-up."""

from remory.context.render import Renderer
from remory.errors import InvalidInputError
from remory.history.messages import Message, Tool

_TOOLS: list[Tool] = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "description": "Finds a record.",
            "parameters": {"type": "object", "properties": {}},
        },
    }
]
_CALL = {"id": "call12345", "type": "function", "function": {"name": "look_up", "arguments": "{}"}}
_OPENING: list[Message] = [
    {"role": "system", "content": "the system prompt"},
    {"role": "user", "content": "the task"},
]
_LATER: list[Message] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": "the results of calls"},
    {"role": "assistant", "content": "the replies"},
    {"role": "user", "content": "later requests"},
]


def check_template(renderer: Renderer) -> None:
    """Raise `InvalidInputError` unless the template can write all that a context holds."""
    prefix = renderer.prefix(_OPENING, _TOOLS)
    prompt = renderer.decode(prefix.ids + prefix.ids_after(_LATER, for_reply=True))
    lost = [each["content"] for each in (*_OPENING, *_LATER) if each["content"] not in prompt]
    if lost:
        raise InvalidInputError(f"the actor's chat template leaves out {', '.join(lost)}")
    # The envelope of a summary is a user's turn right after the task.
    renderer.derive_layout()
