"""How long a prompt is, without the model's tokenizer, and what to compact it to."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from remory.history.estimate import estimate_tokens
from remory.history.messages import MEDIA_PARTS, SYSTEM_ROLES, Message, Tool, calls_of, text_of
from remory.store.records import Span

_ASSUMED_ROOM = 32_768
_LARGEST_REPLY_SHARE = 1 / 2
# Of the room that the reply, the system prompt and the tools leave; and of the threshold's part of that.
_THRESHOLD_SHARE = 3 / 4
_BUDGET_SHARE = 2 / 3
# The estimate of the fixed part errs high, so it is not believed beyond this.
_LARGEST_FIXED_SHARE = 0.8
_LARGEST_BUDGET_SHARE = 0.9
_MOST_CHARACTERS_PER_TOKEN = 6
_TOKENS_PER_MESSAGE = 8
_TOKENS_PER_MEDIA_PART = 1000


class Size(NamedTuple):
    """In tokens. `most` begins a compaction, which is cheap to be wrong about. Only `least` makes an agent wait."""

    least: int
    most: int

    def plus(self, tokens: int) -> "Size":
        return Size(self.least + tokens, self.most + tokens)


class Count(NamedTuple):
    """The length of an earlier prompt, as a worker or the model's server counted it."""

    history: Span
    version: int | None
    tokens: int


def estimate(messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Size:
    """Templates may leave out tools and reasoning, so those add to `most` alone."""
    shown = [
        text_of(message) + "".join(call.name + call.arguments for call in calls_of(message)) for message in messages
    ]
    thoughts = [str(message.get("reasoning_content") or message.get("reasoning") or "") for message in messages]
    parts = [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]
    num_framed = len(messages) + sum(len(calls_of(message)) for message in messages) + len(tools)
    most = sum(map(estimate_tokens, [*shown, *thoughts, *(json.dumps(tool, ensure_ascii=False) for tool in tools)]))
    most += num_framed * _TOKENS_PER_MESSAGE + sum(_TOKENS_PER_MEDIA_PART for p in parts if p["type"] in MEDIA_PARTS)
    return Size(sum(map(len, shown)) // _MOST_CHARACTERS_PER_TOKEN, most)


def fixed_tokens(history: Sequence[Message], tools: Sequence[Tool]) -> int:
    """What no compaction can shorten."""
    end = next((at for at, message in enumerate(history) if message["role"] not in SYSTEM_ROLES), len(history))
    return estimate(history[:end], tools).most


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The user's choices. What is left out follows from the room in the model's context."""

    threshold: int | None = None
    budget: int | None = None
    wait_s: float = 300

    def room(self, context_tokens: int | None, reply_tokens: int) -> int:
        """For the prompt. Many agents allow a reply nearly the whole context, and never get one so long."""
        if context_tokens is None:
            return max(_ASSUMED_ROOM, self.threshold or 0, 2 * (self.budget or 0))
        return context_tokens - min(reply_tokens, int(context_tokens * _LARGEST_REPLY_SHARE))

    def threshold_and_budget(self, room: int, fixed: int) -> tuple[int, int]:
        """The budget stays below the threshold, or each compaction would call for the next."""
        ceiling = min(self.threshold or room, room)
        fixed = min(fixed, int(ceiling * _LARGEST_FIXED_SHARE))
        usual = max(fixed + (room - fixed) * _THRESHOLD_SHARE, (self.budget or 0) / _LARGEST_BUDGET_SHARE)
        threshold = ceiling if self.threshold else min(int(usual), room)
        if self.budget:
            return threshold, self.budget if self.budget < threshold else int(threshold * _LARGEST_BUDGET_SHARE)
        return threshold, int(fixed + (threshold - fixed) * _BUDGET_SHARE)
