"""The message after the summary: the user's instructions, the ledger, and where folded images are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from remory.context.instructions import write_instructions
from remory.history.media import Media, point_to_media
from remory.history.messages import Message

# Shares of the room that the prefix leaves.
ASSURED_INSTRUCTIONS_SHARE = 1 / 6
INSTRUCTIONS_SHARE = 1 / 2
LEDGER_SHARE = 1 / 6
MEDIA_SHARE = 1 / 12


class LedgerWriter(Protocol):
    def write(self, end: int, fits: Callable[[str], bool], *, open_only: bool = False) -> str | None:
        """The ledger for a fold that stops at `end`, as much of it as fits."""


@dataclass(frozen=True, kw_only=True)
class NotesRoom:
    encode: Callable[[str], list[int]]
    whole: int
    """What the shares are of."""
    spare: int
    """What the tail and the summary leave."""
    framing: int
    first_node: int

    def size(self, text: str | None) -> int:
        return len(self.encode(text or ""))

    def within(self, cap: float) -> Callable[[str], bool]:
        return lambda text: self.size(text) <= cap


def write_notes(
    history: Sequence[Message], folded: range, ledger: LedgerWriter, media: Sequence[Media], room: NotesRoom
) -> tuple[str | None, str | None]:
    """Instructions and open failures each have an assured share. Beyond it they leave room for one node."""

    def instructions_within(cap: float) -> str | None:
        return write_instructions(history, folded.start, folded.stop, room.within(cap))

    spare, ledger_cap = room.spare - room.framing, room.whole * LEDGER_SHARE
    assured = room.size(instructions_within(min(room.whole * ASSURED_INSTRUCTIONS_SHARE - room.framing, spare)))
    failures = room.size(ledger.write(folded.stop, room.within(min(ledger_cap, spare - assured)), open_only=True))

    generous = min(room.whole * INSTRUCTIONS_SHARE, spare - failures - room.first_node)
    instructions = instructions_within(max(assured, generous))
    spare -= room.size(instructions)
    tried = ledger.write(folded.stop, room.within(max(failures, min(ledger_cap, spare - room.first_node))))
    spare -= room.size(tried) + 1
    folded_media = [each for each in media if each.position in folded]
    pointer = point_to_media(folded_media, room.within(min(room.whole * MEDIA_SHARE, spare)))
    return instructions, "\n".join(filter(None, [tried, pointer])) or None
