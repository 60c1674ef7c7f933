"""Making kept messages into a conversation that APIs and chat templates accept."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from remory.history.exchanges import Exchange, native_exchanges
from remory.history.messages import (
    RESULT_ROLES,
    SYSTEM_ROLES,
    Message,
    calls_of,
    flags_as_text,
    text_of,
    without_annotations,
)
from remory.history.signatures import signatures_as_fields

_NO_RESULT = "[No result: this call was interrupted.]"
_BRIDGES = {"assistant": "(Noted; continuing.)", "user": "(Continue from here.)"}
"""By role, the text of a turn that is put between two turns of the other role."""


class Placed(NamedTuple):
    """A message of the repaired conversation, and where it came from."""

    message: Message
    sources: tuple[int, ...] = ()
    """The indices of the messages that it was made from. A filler has none."""


def is_filler(message: Message) -> bool:
    """Return whether repair made the message up. A filler is never part of the raw history."""
    made_up = _NO_RESULT if message["role"] in RESULT_ROLES else _BRIDGES.get(message["role"])
    return made_up is not None and message.get("content") == made_up and not calls_of(message)


def repair_prefix(messages: Sequence[Message], *, alternates: bool) -> list[Placed]:
    """Merge the system messages into one, and put it first."""
    placed = [Placed(without_annotations(message), (at,)) for at, message in enumerate(messages)]
    system = [each for each in placed if each.message["role"] in SYSTEM_ROLES]
    others = [each for each in placed if each.message["role"] not in SYSTEM_ROLES]
    if len(system) > 1:
        text = "\n\n".join(text_of(each.message) for each in system)
        sources = tuple(each.sources[0] for each in system)
        system = [Placed({"role": "system", "content": text}, sources)]
    if alternates:
        others = alternate(others, "assistant")
    return system + others


def repair_tail(messages: Sequence[Message], *, alternates: bool) -> list[Placed]:
    """Put each result straight after its call, and calls that are still running last.

    An interrupted call gets a stub for a result, and a result with no call becomes a user turn.
    Repairing twice changes nothing.
    """
    sources = [at for at, message in enumerate(messages) if not is_filler(message)]
    real = [messages[at] for at in sources]
    exchanges = native_exchanges(real)
    by_caller: dict[int, list[Exchange]] = defaultdict(list)
    for exchange in exchanges:
        by_caller[exchange.call_at].append(exchange)
    paired_results = {exchange.result_at for exchange in exchanges}
    # A stray result after a running call turns into a user turn, so the call must be moved to
    # stay last.
    running_at = next((exchange.call_at for exchange in exchanges if exchange.is_running), None)

    settled: list[Placed] = []
    running: list[Placed] = []
    for at, message in enumerate(real):
        if at in paired_results:
            continue
        group = running if at == running_at else settled
        turn = _as_turn(flags_as_text(signatures_as_fields(message)))
        group.append(Placed(turn, (sources[at],)))
        results = [each.result_at for each in by_caller[at] if each.result_at is not None]
        for result_at in sorted(results):
            group.append(Placed(flags_as_text(real[result_at]), (sources[result_at],)))
        for exchange in by_caller[at]:
            if not exchange.result and not exchange.is_running:
                group.append(Placed(_stub_result(exchange, message)))
    placed = settled + running
    return alternate(placed, "user") if alternates else placed


def alternate(placed: Sequence[Placed], last_role: str) -> list[Placed]:
    """Put a filler between two turns of one role, for templates that demand strict turns.

    `last_role` is that of the turn before them. Such templates do not count calls and results.
    """
    bridged = []
    for each in placed:
        role = each.message["role"]
        if role == last_role:
            last_role = "user" if role == "assistant" else "assistant"
            bridged.append(Placed({"role": last_role, "content": _BRIDGES[last_role]}))
        if role in _BRIDGES and not calls_of(each.message):
            last_role = role
        bridged.append(each)
    return bridged


def _as_turn(message: Message) -> Message:
    """Make a user turn of a stray result or of a late system message."""
    if message["role"] in RESULT_ROLES:
        return {"role": "user", "content": f"<tool_response>\n{text_of(message)}\n</tool_response>"}
    if message["role"] in SYSTEM_ROLES:
        return {**message, "role": "user"}
    return message


def _stub_result(exchange: Exchange, caller: Message) -> Message:
    if not caller.get("tool_calls"):
        return {"role": "function", "name": exchange.call.name, "content": _NO_RESULT}
    return {"role": "tool", "tool_call_id": exchange.call.id, "content": _NO_RESULT}
