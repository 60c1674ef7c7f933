"""Pairing each call with its result."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from remory.history.messages import RESULT_ROLES, Call, Message, calls_of, text_of
from remory.history.turns import calls_in_text, origin_of

_MOST_WAITED = 8
"""Messages after which an unanswered call no longer holds the tail for its result."""
_RESPONSE = re.compile(r"<tool_response>(.*?)(?:</tool_response>|\Z)", re.DOTALL)


@dataclass
class Exchange:
    call: Call
    call_at: int
    result: Message | None = None
    result_at: int | None = None
    is_running: bool = False
    """Without a result, a call that is not running was interrupted."""


def native_exchanges(history: Sequence[Message]) -> list[Exchange]:
    """Agents reuse ids and leave them out, so a result answers the latest message that waits for it."""
    exchanges: list[Exchange] = []
    waiting: dict[str | None, list[deque[Exchange]]] = defaultdict(list)
    for at, message in enumerate(history):
        if message["role"] == "assistant":
            for call in calls_of(message):
                exchanges.append(exchange := Exchange(call, at))
                for stack in (waiting[key] for key in {call.id or "", None}):
                    if not stack or stack[-1][0].call_at != at:
                        stack.append(deque())
                    stack[-1].append(exchange)
        elif message["role"] in RESULT_ROLES:
            key = message.get("tool_call_id") or None
            if answered := _next_waiting(waiting[key]) or _next_waiting(waiting[""]):
                answered.result, answered.result_at = message, at
    last = next((at for at in reversed(range(len(history))) if history[at]["role"] not in RESULT_ROLES), None)
    for exchange in exchanges:
        exchange.is_running = exchange.result is None and exchange.call_at == last
    return exchanges


def all_exchanges(history: Sequence[Message]) -> list[Exchange]:
    """Calls written as text too, in the order that they were made."""
    return sorted([*native_exchanges(history), *_text_exchanges(history)], key=lambda exchange: exchange.call_at)


def uncuttable_positions(history: Sequence[Message]) -> set[int]:
    """Where a kept tail may not begin, because that would part a call from its result."""
    positions = {at for at, message in enumerate(history) if message["role"] in RESULT_ROLES}
    positions |= {
        at
        for at in range(1, len(history))
        if origin_of(history, at) == "observation" and (history[at - 1]["role"] == "assistant" or at - 1 in positions)
    }
    # A result that comes after the assistant has gone on is on its own, or one slow call would pin all between.
    turn_ends, end = {}, len(history)
    for at in reversed(range(len(history))):
        turn_ends[at] = end
        if at and history[at]["role"] == "assistant" != history[at - 1]["role"]:
            end = at
    done = 0
    for exchange in native_exchanges(history):
        stop = len(history) if exchange.result_at is None else exchange.result_at
        is_given_up = exchange.result is None and not exchange.is_running and stop - exchange.call_at > _MOST_WAITED
        if stop <= turn_ends[exchange.call_at] and not is_given_up:
            positions.update(range(max(done, exchange.call_at + 1), stop))
            done = max(done, stop)
    return positions


def _next_waiting(stack: list[deque[Exchange]]) -> Exchange | None:
    while stack:
        exchange = stack[-1].popleft()
        if not stack[-1]:
            stack.pop()
        if exchange.result is None:
            return exchange
    return None


def _text_exchanges(history: Sequence[Message]) -> Iterator[Exchange]:
    runs_its_text = False
    for at, message in enumerate(history):
        if message["role"] != "assistant" or calls_of(message):
            continue
        answers = takewhile(lambda after: origin_of(history, after) == "observation", range(at + 1, len(history)))
        results = [
            (part, after) for after in answers if _has_no_call(history[after]) for part in _parts(history[after])
        ]
        if results:
            for index, call in enumerate(calls_in_text(text_of(message))):
                runs_its_text = True
                yield Exchange(call, at, *results[min(index, len(results) - 1)])
        elif runs_its_text and at == len(history) - 1:
            yield from (Exchange(call, at, is_running=True) for call in calls_in_text(text_of(message)))


def _has_no_call(result: Message) -> bool:
    return not result.get("tool_call_id")


def _parts(observation: Message) -> list[Message]:
    """One user turn may hold the results of several calls."""
    responses = _RESPONSE.findall(text_of(observation))
    return [{"role": "user", "content": text} for text in responses] if len(responses) > 1 else [observation]
