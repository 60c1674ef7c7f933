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

_NO_RESULT = "[No result: this call was interrupted.]"
_BRIDGES = {"assistant": "(Noted; continuing.)", "user": "(Continue from here.)"}


class Placed(NamedTuple):
    message: Message
    sources: tuple[int, ...] = ()
    """The indices of the messages that it was made from."""


def is_filler(message: Message) -> bool:
    """Whether repair made it up. Such a message is never part of the raw history."""
    made_up = _NO_RESULT if message["role"] in RESULT_ROLES else _BRIDGES.get(message["role"])
    return made_up is not None and message.get("content") == made_up and not calls_of(message)


def repair_prefix(messages: Sequence[Message], *, alternates: bool) -> list[Placed]:
    """One system message, first."""
    placed = [Placed(without_annotations(message), (at,)) for at, message in enumerate(messages)]
    system = [each for each in placed if each.message["role"] in SYSTEM_ROLES]
    others = [each for each in placed if each.message["role"] not in SYSTEM_ROLES]
    if len(system) > 1:
        merged = {"role": "system", "content": "\n\n".join(text_of(each.message) for each in system)}
        system = [Placed(merged, tuple(each.sources[0] for each in system))]
    return system + (alternate(others, "assistant") if alternates else others)


def repair_tail(messages: Sequence[Message], *, alternates: bool) -> list[Placed]:
    """Each call is followed by its result, or is last and still running. Repairing twice changes nothing."""
    sources = [at for at, message in enumerate(messages) if not is_filler(message)]
    real = [messages[at] for at in sources]
    by_call: dict[int, list[Exchange]] = defaultdict(list)
    for exchange in native_exchanges(real):
        by_call[exchange.call_at].append(exchange)
    answers = {exchange.result_at for exchanges in by_call.values() for exchange in exchanges}
    # A stray result after a call turns into a user turn, and the call is then no longer last.
    waits_from = next((at for at, each in by_call.items() if any(exchange.is_running for exchange in each)), None)
    placed: list[Placed] = []
    running: list[Placed] = []
    for at, message in enumerate(real):
        if at in answers:
            continue
        group = running if at == waits_from else placed
        group.append(Placed(_as_turn(flags_as_text(message)), (sources[at],)))
        for result_at in sorted(each.result_at for each in by_call[at] if each.result_at is not None):
            group.append(Placed(flags_as_text(real[result_at]), (sources[result_at],)))
        group += [Placed(_stub(each, message)) for each in by_call[at] if not each.result and not each.is_running]
    return alternate(placed + running, "user") if alternates else placed + running


def alternate(placed: Sequence[Placed], last_role: str) -> list[Placed]:
    """For templates that demand user and assistant in strict turns. They leave calls and results out of the count."""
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
    if message["role"] in RESULT_ROLES:
        return {"role": "user", "content": f"<tool_response>\n{text_of(message)}\n</tool_response>"}
    return {**message, "role": "user"} if message["role"] in SYSTEM_ROLES else message


def _stub(exchange: Exchange, caller: Message) -> Message:
    if not caller.get("tool_calls"):
        return {"role": "function", "name": exchange.call.name, "content": _NO_RESULT}
    return {"role": "tool", "tool_call_id": exchange.call.id, "content": _NO_RESULT}
