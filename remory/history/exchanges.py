"""Pairing each tool call with its result. Such a pair is an exchange."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from remory.history.messages import RESULT_ROLES, Call, Message, calls_of, text_of
from remory.history.turns import calls_in_text, origin_of

_MOST_MESSAGES_WAITED = 8
"""After this many messages, an unanswered call is no longer expected to get its result."""
_TOOL_RESPONSE = re.compile(r"<tool_response>(.*?)(?:</tool_response>|\Z)", re.DOTALL)


@dataclass
class Exchange:
    """A call and its result, if it has one, each with its position in the history."""

    call: Call
    call_at: int
    result: Message | None = None
    result_at: int | None = None
    is_running: bool = False
    """A call that has no result and is not running was interrupted."""


def native_exchanges(history: Sequence[Message]) -> list[Exchange]:
    """Pair the calls in `tool_calls` or `function_call` with their results.

    Agents reuse ids and leave them out, so a result answers the latest message that waits for it.
    """
    exchanges = []
    by_id: dict[str, _WaitingCalls] = defaultdict(_WaitingCalls)
    without_id = by_id[""]
    all_calls = _WaitingCalls()
    for at, message in enumerate(history):
        if message["role"] == "assistant":
            for call in calls_of(message):
                exchange = Exchange(call, at)
                exchanges.append(exchange)
                by_id[call.id or ""].add(exchange)
                all_calls.add(exchange)
        elif message["role"] in RESULT_ROLES:
            call_id = message.get("tool_call_id")
            candidates = by_id[call_id] if call_id else all_calls
            answered = candidates.pop() or without_id.pop()
            if answered:
                answered.result = message
                answered.result_at = at

    # A call may still be running if nothing but results has followed it.
    last_turn = len(history) - 1
    while last_turn >= 0 and history[last_turn]["role"] in RESULT_ROLES:
        last_turn -= 1
    for exchange in exchanges:
        exchange.is_running = exchange.result is None and exchange.call_at == last_turn
    return exchanges


def all_exchanges(history: Sequence[Message]) -> list[Exchange]:
    """Return native calls and calls written as text, in the order that they were made."""
    exchanges = [*native_exchanges(history), *_text_exchanges(history)]
    return sorted(exchanges, key=lambda exchange: exchange.call_at)


def uncuttable_positions(history: Sequence[Message]) -> set[int]:
    """Return the messages before which a cut would part a call from its result."""
    positions = {at for at, message in enumerate(history) if message["role"] in RESULT_ROLES}
    # An observation belongs with the reply or the native result just before it.
    observations = {
        at
        for at in range(1, len(history))
        if origin_of(history, at) == "observation"
        and (history[at - 1]["role"] == "assistant" or at - 1 in positions)
    }
    positions |= observations

    next_turn = _next_assistant_turns(history)
    covered_to = 0
    for exchange in native_exchanges(history):
        stop = len(history) if exchange.result_at is None else exchange.result_at
        is_interrupted = exchange.result is None and not exchange.is_running
        if is_interrupted and stop - exchange.call_at > _MOST_MESSAGES_WAITED:
            continue
        # A result that comes after the assistant has gone on stands alone. Otherwise one slow
        # call would tie together all the messages in between.
        if stop <= next_turn[exchange.call_at]:
            positions.update(range(max(covered_to, exchange.call_at + 1), stop))
            covered_to = max(covered_to, stop)
    return positions


class _WaitingCalls:
    """Calls that await a result: the latest message's first, and within a message in order."""

    def __init__(self) -> None:
        self._by_message: list[deque[Exchange]] = []

    def add(self, exchange: Exchange) -> None:
        if not self._by_message or self._by_message[-1][0].call_at != exchange.call_at:
            self._by_message.append(deque())
        self._by_message[-1].append(exchange)

    def pop(self) -> Exchange | None:
        """Take the next call, passing over those that have been answered in the meantime."""
        while self._by_message:
            exchange = self._by_message[-1].popleft()
            if not self._by_message[-1]:
                self._by_message.pop()
            if exchange.result is None:
                return exchange
        return None


def _next_assistant_turns(history: Sequence[Message]) -> dict[int, int]:
    """Map each position to where the assistant next starts to speak, or to the history's end."""
    next_turns = {}
    next_turn = len(history)
    for at in reversed(range(len(history))):
        next_turns[at] = next_turn
        if at and history[at]["role"] == "assistant" and history[at - 1]["role"] != "assistant":
            next_turn = at
    return next_turns


def _text_exchanges(history: Sequence[Message]) -> Iterator[Exchange]:
    """Pair the calls that replies write as text with the observations that follow them."""
    agent_runs_its_text = False
    for at, message in enumerate(history):
        if message["role"] != "assistant" or calls_of(message):
            continue
        results = _observations_after(history, at)
        if results:
            for index, call in enumerate(calls_in_text(text_of(message))):
                agent_runs_its_text = True
                result, result_at = results[min(index, len(results) - 1)]
                yield Exchange(call, at, result, result_at)
        elif agent_runs_its_text and at == len(history) - 1:
            for call in calls_in_text(text_of(message)):
                yield Exchange(call, at, is_running=True)


def _observations_after(history: Sequence[Message], reply_at: int) -> list[tuple[Message, int]]:
    """Return the results that follow a reply and name no call, each with its position."""
    results = []
    for at in range(reply_at + 1, len(history)):
        if origin_of(history, at) != "observation":
            break
        if not history[at].get("tool_call_id"):
            results += [(result, at) for result in _split_results(history[at])]
    return results


def _split_results(observation: Message) -> list[Message]:
    """Split a user turn that holds the results of several calls."""
    responses = _TOOL_RESPONSE.findall(text_of(observation))
    if len(responses) <= 1:
        return [observation]
    return [{"role": "user", "content": text} for text in responses]
