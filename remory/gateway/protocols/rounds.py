"""Making one reply of several, when the model calls tools that the agent is not to see."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from remory.history.formats.fields import Record, child, children, optional, tag
from remory.history.messages import Call

Answered = Sequence[tuple[Call, str]]


class Rounds(ABC):
    """A round is one reply of the upstream's. It comes whole, or event by event."""

    def __init__(self, hidden_tools: Collection[str]) -> None:
        self._hidden_tools = hidden_tools

    @abstractmethod
    def take(self, event: Record) -> list[Record]:
        """Return the events that the agent can be sent now."""

    @abstractmethod
    def take_whole(self, reply: Record) -> None: ...

    @abstractmethod
    def lookups(self) -> list[Call]:
        """Return the round's hidden calls, or none if the agent has to answer a call first."""

    @abstractmethod
    def next_round(self, answered: Answered) -> list[Record]:
        """Begin another round, and return what to add to the request's history for it."""

    @abstractmethod
    def ending(self) -> list[Record]:
        """Return the stream's last events."""

    @abstractmethod
    def whole(self) -> Record:
        """Return the reply that all rounds make together."""


class BlockRounds(Rounds):
    """For protocols whose replies are numbered blocks, each a thought, a text or a call.

    A thought waits for the block that it leads to, since providers refuse a history that has it
    without that block.
    """

    blocks_field: str
    index_field: str
    opening_events: tuple[str, ...]
    closing_events: tuple[str, ...]
    thought_types: tuple[str, ...]

    def __init__(self, hidden_tools: Collection[str]) -> None:
        super().__init__(hidden_tools)
        self._earlier_shown: list[Record] = []
        self._earlier_output_tokens = 0
        self._is_first_round = True
        self._reset()

    def _reset(self) -> None:
        self._reply: Record = {}
        self._blocks: dict[int, Record] = {}
        self._shown: dict[int, int] = {}
        """The index that the agent sees, by the upstream's."""
        self._waiting: dict[int, list[Record]] = {}
        self._closing: list[Record] = []

    @abstractmethod
    def _assemble(self, block: Record | None, event: Record) -> Record:
        """Return the block with this event applied to it. A block's first event begins it."""

    @abstractmethod
    def _call_in(self, block: Record) -> Call | None:
        """Return the call that a block is, if the caller of the API is to run it."""

    def take(self, event: Record) -> list[Record]:
        index = optional(event, self.index_field, int)
        if index is None:
            if tag(event) in self.closing_events:
                self._closing.append(event)
                return []
            return [event] if self._is_first_round or tag(event) not in self.opening_events else []

        is_new = index not in self._blocks
        self._blocks[index] = self._assemble(self._blocks.get(index), event)
        released = self._place(index) if is_new else []
        if index in self._waiting:
            self._waiting[index].append(event)
        return released + self._renumbered([event])

    def take_whole(self, reply: Record) -> None:
        self._reply = reply
        for index, block in enumerate(children(reply, self.blocks_field)):
            self._blocks[index] = block
            self._place(index)

    def lookups(self) -> list[Call]:
        calls = self._calls()
        return calls if all(call.name in self._hidden_tools for call in calls) else []

    def whole(self) -> Record:
        self._release_last_thoughts()
        return self._joined(self._reply)

    def _end_round(self, usage: Record) -> list[Record]:
        """Return all of the round's blocks."""
        blocks = list(self._blocks.values())
        self._earlier_shown = self._shown_blocks()
        self._earlier_output_tokens += optional(usage, "output_tokens", int) or 0
        self._is_first_round = False
        self._reset()
        return blocks

    def _joined(self, reply: Record) -> Record:
        """Return the last round's reply as that of all rounds."""
        return self._with_all_output(reply) | {self.blocks_field: self._shown_blocks()}

    def _with_all_output(self, holder: Record) -> Record:
        """Count every round's output. Agents take the input for a length, so it is not summed."""
        usage: dict[str, Any] = dict(child(holder, "usage"))
        for name in usage.keys() & {"output_tokens", "total_tokens"}:
            usage[name] = (optional(usage, name, int) or 0) + self._earlier_output_tokens
        return holder | {"usage": usage} if usage else holder

    def _calls(self) -> list[Call]:
        return [call for call in map(self._call_in, self._blocks.values()) if call]

    def _release_last_thoughts(self) -> list[Record]:
        led_to_lookup = any(call.name in self._hidden_tools for call in self._calls())
        return [] if led_to_lookup else self._release()

    def _place(self, index: int) -> list[Record]:
        """Decide whether a new block is shown, and return the events that waited for it."""
        block = self._blocks[index]
        call = self._call_in(block)
        if call and call.name in self._hidden_tools:
            return []
        self._waiting[index] = []
        return [] if tag(block) in self.thought_types else self._release()

    def _release(self) -> list[Record]:
        events = []
        for index, waiting in self._waiting.items():
            self._shown[index] = len(self._earlier_shown) + len(self._shown)
            events += waiting
        self._waiting = {}
        return self._renumbered(events)

    def _renumbered(self, events: list[Record]) -> list[Record]:
        name = self.index_field
        return [
            each | {name: self._shown[each[name]]} for each in events if each[name] in self._shown
        ]

    def _shown_blocks(self) -> list[Record]:
        return self._earlier_shown + [self._blocks[index] for index in self._shown]
