"""How much of a prefix other sessions are likely to have too."""

from collections.abc import Sequence
from itertools import takewhile

from remory.context.render import Prefix
from remory.history.messages import SYSTEM_ROLES, Message, Tool


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))


def shared_length(prefix: Prefix, opening: Sequence[Message], tools: list[Tool]) -> int:
    """The ids of the system prompt and tools, up to where the task begins."""
    system = [message for message in opening if message["role"] in SYSTEM_ROLES]
    # Two stand-in tasks, since the real one may begin as either does.
    stand_ins = (prefix.renderer.prefix([*system, {"role": "user", "content": task}], tools) for task in "A?")
    return min(common_length(prefix.ids, each.ids) for each in stand_ins)
