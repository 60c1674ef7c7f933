"""Counting how often an agent makes a call again, and how often that call fails again."""

import json
from collections import defaultdict
from collections.abc import Sequence

from pydantic import BaseModel

from remory.history.exchanges import Exchange, all_exchanges
from remory.history.messages import Message, parse_arguments
from remory.ledger.actions import actions_of
from remory.ledger.outcomes import outcome_of


class Repeats(BaseModel, frozen=True):
    """The tool calls of one stretch of a history. A repeat need not be waste: tests are rerun."""

    calls: int = 0
    repeated_calls: int = 0
    """Those with the name and arguments of any earlier call, also of one before the stretch."""
    repeated_failures: int = 0
    """Those repeats that failed, as the same call had the last time."""


def count_repeats(history: Sequence[Message], start: int) -> Repeats:
    """Count the calls that were made from message `start` on."""
    last: dict[str, Exchange] = {}
    counts: dict[str, int] = defaultdict(int)
    for exchange in all_exchanges(history):
        key = _identity(exchange)
        earlier = last.get(key)
        last[key] = exchange
        if exchange.call_at < start:
            continue
        counts["calls"] += 1
        if earlier is not None:
            counts["repeated_calls"] += 1
            counts["repeated_failures"] += _has_failed(exchange) and _has_failed(earlier)
    return Repeats(**counts)


def _identity(exchange: Exchange) -> str:
    call = exchange.call
    return json.dumps(
        [call.name, parse_arguments(call.arguments) or call.arguments], sort_keys=True
    )


def _has_failed(exchange: Exchange) -> bool:
    if exchange.result is None:
        return False
    return outcome_of(actions_of(exchange.call)[0], exchange.result).status == "failed"
