"""A run's lengths in tokens, and the places at which to cut it."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from remory.context.render import Renderer
from remory.context.template import ASSISTANT_FILLER
from remory.evaluation.needs import Needs, find_needs, readable_text
from remory.hashing import hash_json
from remory.history.exchanges import all_exchanges, uncuttable_positions
from remory.history.messages import Message
from remory.history.turns import prefix_length
from remory.training.conversations import Conversation

FEWEST_ROOMS = 2
MOST_ROOMS = 12
NEXT_ACTIONS = 5
EARLIER_COMPACTIONS = 4


@dataclass(frozen=True, kw_only=True)
class Cut:
    """A place where the history is compacted, just before the assistant's turn."""

    position: int
    earlier: list[int]
    """Where four earlier compactions are made. It is empty if the run has too few turns."""
    needs: Needs


class Run:
    """A conversation with its token counts. Nothing in it is counted twice."""

    def __init__(self, conversation: Conversation, renderer: Renderer) -> None:
        self.task = conversation.task
        self.messages = conversation.messages
        self.tools = conversation.tools
        self.renderer = renderer
        self.start = prefix_length(self.messages)
        self.opening = self.messages[: self.start]
        prefix = renderer.prefix(self.opening, self.tools)
        self.prefix_tokens = len(prefix.ids)
        self._framing = len(prefix.ids_after([ASSISTANT_FILLER]))
        self._framing -= len(renderer.encode(ASSISTANT_FILLER["content"]))
        self._text_tokens: dict[str, int] = {}
        self._context_tokens: dict[str, int] = {}
        self._exchanges = all_exchanges(self.messages)

    def tokens_of(self, message: Message) -> int:
        """Return about what a message adds to a prompt. `room_used` gives the exact total."""
        turn = self.renderer.template.as_turn(message)
        calls = [json.dumps(call["function"]) for call in turn.get("tool_calls", ())]
        text = "\n".join([turn["content"], *calls])
        if text not in self._text_tokens:
            self._text_tokens[text] = len(self.renderer.encode(text))
        return self._text_tokens[text] + self._framing

    def room_used(self, context: Sequence[Message]) -> int:
        """Return how much longer than the run's prefix the context is, as a prompt for a reply."""
        key = hash_json(context)
        if key not in self._context_tokens:
            start = prefix_length(context)
            tokens = self.renderer.prompt_length(context[:start], context[start:], self.tools)
            self._context_tokens[key] = tokens
        return self._context_tokens[key] - self.prefix_tokens

    def turns(self, most_tokens: float = float("inf")) -> dict[int, int]:
        """Map each assistant turn that actions still follow to its distance from the prefix."""
        last_action_at = max((exchange.call_at for exchange in self._exchanges), default=0)
        uncuttable = uncuttable_positions(self.messages)
        lengths = accumulate(map(self.tokens_of, self.messages[self.start : last_action_at]))
        turns = {}
        for position, tokens in enumerate(lengths, self.start + 1):
            if tokens > most_tokens:
                break
            if self.messages[position]["role"] == "assistant" and position not in uncuttable:
                turns[position] = tokens
        return turns

    def needs_at(self, position: int) -> Needs:
        actions = [each.call for each in self._exchanges if each.call_at >= position]
        prefix = readable_text(self.opening) + json.dumps(self.tools, ensure_ascii=False)
        history = readable_text(self.messages[self.start : position])
        return find_needs(actions[:NEXT_ACTIONS], prefix, history)


def find_cuts(run: Run, room: int) -> list[Cut]:
    """Return a cut for each room's length of the run, but for those after which nothing is needed.

    The middle turn of each length is taken, since the first tends to follow a long result.
    """
    turns = run.turns(MOST_ROOMS * room)
    by_rooms = defaultdict(list)
    for position, tokens in turns.items():
        if tokens >= FEWEST_ROOMS * room:
            by_rooms[tokens // room].append(position)
    overflowing = [position for position, tokens in turns.items() if tokens > room]

    cuts = []
    for positions in by_rooms.values():
        position = positions[len(positions) // 2]
        earlier = _spread_out(overflowing[: overflowing.index(position)])
        cuts.append(Cut(position=position, earlier=earlier, needs=run.needs_at(position)))
    return [cut for cut in cuts if cut.needs]


def _spread_out(positions: list[int]) -> list[int]:
    if len(positions) < EARLIER_COMPACTIONS:
        return []
    step = len(positions) / EARLIER_COMPACTIONS
    return [positions[int(number * step)] for number in range(EARLIER_COMPACTIONS)]
