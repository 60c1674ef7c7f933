"""How long a prompt is, without the model's tokenizer, and what to compact it to."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from remory.caching import SharedCache
from remory.history.estimate import estimate_tokens
from remory.history.media import TOKENS_PER_MEDIA_PART
from remory.history.messages import (
    MEDIA_PARTS,
    Message,
    Tool,
    calls_of,
    map_strings,
    reasoning_of,
    text_of,
)
from remory.history.turns import split_system
from remory.store.records import Span

_ASSUMED_ROOM = 32_768
_LARGEST_REPLY_SHARE = 1 / 2
_THRESHOLD_SHARE = 3 / 4
"""Of the room that the reply, the system prompt and the tools leave."""
_BUDGET_SHARE = 2 / 3
"""Of the threshold's part of that room."""
_LARGEST_FIXED_SHARE = 0.8
"""The estimate of the system prompt and tools may err high, so it is not believed beyond this."""
_LARGEST_BUDGET_SHARE = 0.9
_MOST_CHARACTERS_PER_TOKEN = 6
_TOKENS_PER_MESSAGE = 8
_SHORTEST_REMEMBERED = 200
_ESTIMATES: SharedCache[int] = SharedCache(50_000)
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


class Size(NamedTuple):
    """Bounds on a prompt's tokens.

    `most` begins a compaction, which is cheap to be wrong about. Only `least` makes an agent wait.
    """

    least: int
    most: int

    @property
    def likely(self) -> int:
        return (self.least + self.most) // 2

    def plus(self, tokens: int) -> "Size":
        return Size(self.least + tokens, self.most + tokens)


class Count(NamedTuple):
    """The length of an earlier prompt, as a worker or the model's server counted it."""

    history: Span
    version: int | None
    tokens: int


def estimate(messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Size:
    """Bound a prompt's size. Templates may omit tools and reasoning, so only `most` has them."""
    num_characters = 0
    most = 0
    for message in messages:
        calls = calls_of(message)
        shown = text_of(message) + "".join(call.name + call.arguments for call in calls)
        num_characters += len(shown)
        most += _most_tokens(shown) + _most_tokens(reasoning_of(message))
        most += (1 + len(calls)) * _TOKENS_PER_MESSAGE
        most += _num_media_parts(message) * TOKENS_PER_MEDIA_PART
    for tool in tools:
        most += _most_tokens(json.dumps(tool, ensure_ascii=False)) + _TOKENS_PER_MESSAGE
    return Size(num_characters // _MOST_CHARACTERS_PER_TOKEN, most)


def fixed_tokens(history: Sequence[Message], tools: Sequence[Tool]) -> Size:
    """Estimate what no compaction can shorten: the system prompt and the tools.

    A character counts as one token at most, which holds for a model that is made for its script.
    """
    system, _ = split_system(history)
    narrowed = map_strings([system, list(tools)], partial(_NOT_ASCII.sub, "."))
    return estimate(*narrowed)


def believed_fixed(fixed: int, ceiling: int) -> int:
    return min(fixed, int(ceiling * _LARGEST_FIXED_SHARE))


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The user's choices. What is left out follows from the room in the model's context."""

    threshold: int | None = None
    budget: int | None = None
    wait_s: float = 300

    def room(self, context_tokens: int | None, reply_tokens: int) -> int:
        """Return the tokens that a prompt may take."""
        if context_tokens is None:
            return max(_ASSUMED_ROOM, self.threshold or 0, 2 * (self.budget or 0))
        # Many agents allow a reply nearly the whole context, and never get one so long.
        return context_tokens - min(reply_tokens, int(context_tokens * _LARGEST_REPLY_SHARE))

    def threshold_and_budget(self, room: int, fixed: int) -> tuple[int, int]:
        """Return the size past which to compact, and the size to compact to.

        A context fills its budget, so that stays well below the threshold. Otherwise each
        compaction would call for the next.
        """
        ceiling = min(self.threshold or room, room)
        fixed = believed_fixed(fixed, ceiling)
        if self.threshold:
            threshold = ceiling
        else:
            usual = fixed + (room - fixed) * _THRESHOLD_SHARE
            above_budget = (self.budget + room) / 2 if self.budget else 0
            threshold = min(int(max(usual, above_budget)), room)

        if not self.budget:
            return threshold, int(fixed + (threshold - fixed) * _BUDGET_SHARE)
        return threshold, min(self.budget, int(threshold * _LARGEST_BUDGET_SHARE))


def _most_tokens(text: str) -> int:
    """Each call of an agent repeats nearly all of the last one's texts, so long ones are kept."""
    if len(text) < _SHORTEST_REMEMBERED:
        return estimate_tokens(text)
    key = (len(text), hash(text))
    tokens = _ESTIMATES.get(key)
    if tokens is None:
        tokens = estimate_tokens(text)
        _ESTIMATES.put(key, tokens)
    return tokens


def _num_media_parts(message: Message) -> int:
    content = message.get("content")
    if not isinstance(content, list):
        return 0
    return sum(part["type"] in MEDIA_PARTS for part in content)
