"""Which messages belong together, because a call and its result may not be parted."""

from collections.abc import Sequence
from typing import NamedTuple

from remory.history.messages import RESULT_ROLES, Message, calls_of


class Exchanges(NamedTuple):
    inside: frozenset[int]
    """Positions at which a kept tail may not begin."""
    running_from: int | None
    """The first message of the assistant's last turn whose calls still await a result."""


def find_exchanges(history: Sequence[Message]) -> Exchanges:
    inside: set[int] = set()
    waiting: list[tuple[object, int]] = []
    last_turn = 0
    for at, message in enumerate(history):
        if message["role"] in RESULT_ROLES:
            inside.add(at)
            # The latest match, since agents reuse ids. A result without an id answers the latest call.
            call_id = message.get("tool_call_id")
            if matches := [each for each in waiting if call_id is None or each[0] == call_id]:
                waiting.remove(matches[-1])
                inside.update(range(matches[-1][1] + 1, at))
        elif message["role"] == "assistant":
            if at and history[at - 1]["role"] != "assistant":
                last_turn = at
            waiting += [(call.id, at) for call in calls_of(message)]
    # A call of an earlier turn that was never answered has been given up.
    running_from = next((at for _, at in waiting if at >= last_turn), None)
    if running_from is not None:
        inside.update(range(running_from + 1, len(history)))
    return Exchanges(frozenset(inside), running_from)
