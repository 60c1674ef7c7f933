"""An example: one reply, what the teacher reads before it, and what the student reads instead."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from remory.history.messages import Message
from remory.training.conversations import Conversation


@dataclass(frozen=True, kw_only=True)
class Example:
    """The token ids of one example. Every other list of ids follows `prefix_ids`."""

    conversation: Conversation
    prefix_ids: list[int]
    shared_length: int = 0
    """How much of the prefix other tasks are likely to share."""
    history_ids: list[int]
    """All that was folded."""
    new_ids: list[int] = field(default_factory=list)
    """What was folded since the conversation's previous example."""
    packed_ids: list[int] = field(default_factory=list)
    """What a network that packs chooses from: all that was folded or shortened."""
    summary_ids: list[int] = field(default_factory=list)
    """Empty in Stage I."""
    max_soft_tokens: int = 0
    continuation_ids: list[int]
    """What the student reads after the memory."""
    teacher_ids: list[int]
    """What the teacher reads: the whole history."""
    target_ids: list[int]
    """The tokens of the reply that are scored."""
    reply_starts: list[int] = field(default_factory=list)
    """Where in `history_ids` the assistant's turns begin, framing included."""
    reply: Message = field(default_factory=dict)
    """The message that the targets are the start of."""
    next_replies: list[list[int]] = field(default_factory=list)
    """The whole text of that reply, and of a few after it."""
    text_only_ids: list[int] = field(default_factory=list)
    """The context that the same budget gives with no soft tokens, if it was asked for."""

    @property
    def shown_ids(self) -> list[int]:
        """All the text that the student reads."""
        return [*self.prefix_ids, *self.summary_ids, *self.continuation_ids]


def take(groups: Iterable[list[Example]], limit: int | None) -> list[list[Example]]:
    """Return the first `limit` examples, still grouped by conversation. No more are drawn."""
    taken: list[list[Example]] = []
    remaining = limit
    for group in groups:
        if not group:
            continue
        taken.append(group[:remaining])
        if remaining is not None:
            remaining -= len(group)
            if remaining <= 0:
                break
    return taken
