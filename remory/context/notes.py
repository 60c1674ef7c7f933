"""The message after the summary: the user's instructions, the ledger, and pointers to images."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from remory.history.media import Media, point_to_media
from remory.history.messages import Message
from remory.history.shorten import archived_at, is_rule, largest_fitting, shorten_users_text
from remory.history.turns import user_words
from remory.ledger.entries import LedgerText

# Shares of the room that the prefix leaves.
ASSURED_INSTRUCTIONS_SHARE = 1 / 6
INSTRUCTIONS_SHARE = 1 / 2
LEDGER_SHARE = 1 / 6
MEDIA_SHARE = 1 / 12

_HEADING = "What the user said earlier, word for word:"
_SHORTEST_CHARACTERS = 200
_WORD = re.compile(r"[^\W\d]+")
_OPENING_WORDS = 4
_MOST_TURNS_WITH_ONE_OPENING = 2

Instruction = tuple[int, str]
"""A message's position, and what the user said in it."""


@dataclass(frozen=True, kw_only=True)
class NotesRoom:
    """The room that a budget has for the notes, in tokens."""

    encode: Callable[[str], list[int]]
    whole: int
    """What the shares are of."""
    spare: int
    """What the tail and the summary leave."""
    framing: int
    """What the notes' message costs besides its text."""
    first_node: int
    """What one node of soft tokens costs, with its envelope."""

    def size(self, text: str | None) -> int:
        return len(self.encode(text or ""))

    def within(self, cap: float) -> Callable[[str], bool]:
        """Return a test of whether a text takes at most `cap` tokens."""
        return lambda text: self.size(text) <= cap


def write_notes(
    history: Sequence[Message],
    folded: range,
    ledger: LedgerText,
    media: Sequence[Media],
    room: NotesRoom,
) -> tuple[str | None, str | None]:
    """Return the instructions, and the ledger with a pointer to the folded images after it.

    Instructions and open failures each have an assured share. They take more than that only as far
    as it leaves room for one node of soft tokens.
    """

    def instructions_within(cap: float) -> str | None:
        return write_instructions(history, folded.start, folded.stop, room.within(cap))

    def ledger_within(cap: float, *, open_only: bool = False) -> str | None:
        return ledger.write(folded.stop, room.within(cap), open_only=open_only)

    # First measure how much of its assured share each would use.
    spare = room.spare - room.framing
    assured_cap = min(room.whole * ASSURED_INSTRUCTIONS_SHARE - room.framing, spare)
    assured_instructions = room.size(instructions_within(assured_cap))
    ledger_cap = room.whole * LEDGER_SHARE
    failures_cap = min(ledger_cap, spare - assured_instructions)
    assured_failures = room.size(ledger_within(failures_cap, open_only=True))

    generous_cap = min(room.whole * INSTRUCTIONS_SHARE, spare - assured_failures - room.first_node)
    instructions = instructions_within(max(assured_instructions, generous_cap))
    spare -= room.size(instructions)

    generous_cap = min(ledger_cap, spare - room.first_node)
    entries = ledger_within(max(assured_failures, generous_cap))
    spare -= room.size(entries) + 1  # One more for the line break after them.

    folded_media = [each for each in media if each.position in folded]
    pointer = point_to_media(folded_media, room.within(min(room.whole * MEDIA_SHARE, spare)))
    ledger_text = "\n".join(part for part in (entries, pointer) if part)
    return instructions, ledger_text or None


def instructions_in(history: Sequence[Message], start: int, end: int) -> list[Instruction]:
    """Return what the user said in the messages from `start` up to `end`."""
    said = ((at, user_words(history, at)) for at in range(start, end))
    return [(at, text) for at, text in said if text.strip()]


def write_instructions(
    history: Sequence[Message], start: int, end: int, fits: Callable[[str], bool]
) -> str | None:
    """List what the user said, word for word, as far as it fits.

    If that is too long, repeats are dropped first, then the middles of long turns, then the oldest
    turns. Rules are dropped last.
    """
    said = instructions_in(history, start, end)
    if not said:
        return None
    num_whole = largest_fitting(len(said), lambda count: fits(_as_list(said[:count], [], None)))
    if num_whole == len(said):
        return _as_list(said, [], None)
    ranked = _most_important_first(said)

    def write(count: int, extra_characters: int) -> str:
        return _as_list(ranked[:count], ranked[count:], _SHORTEST_CHARACTERS + extra_characters)

    count = largest_fitting(len(ranked), lambda count: fits(write(count, 0)))
    if count is None:
        notice = f"[{len(said)} user turns left out]"
        return notice if fits(notice) else None
    longest = max((len(text) for _, text in ranked[:count]), default=0)
    extra_characters = largest_fitting(longest, lambda extra: fits(write(count, extra))) or 0
    return write(count, extra_characters)


def _as_list(kept: list[Instruction], left_out: list[Instruction], keep: int | None) -> str:
    """Write the instructions, oldest first, each shortened to `keep` characters if given."""
    lines = [_HEADING]
    if left_out:
        newest = max(at for at, _ in left_out)
        lines.append(f"[{len(left_out)} left out; see the raw history up to message {newest}]")
    for at, text in sorted(kept):
        shown = text if keep is None else shorten_users_text(text, keep, archived_at(at))
        lines.append(f"- {shown}")
    return "\n".join(lines)


def _most_important_first(said: list[Instruction]) -> list[Instruction]:
    """Drop repeats, and put rules first and chatter last. Otherwise the newest comes first."""
    last_said = {text: at for at, text in said}
    openings = {text: _opening_words(text) for text in last_said}
    uses = Counter(openings[text] for _, text in said)

    def importance(text: str) -> tuple[bool, bool, int]:
        # A turn that opens as many others do is likely chatter.
        is_chatter = uses[openings[text]] > _MOST_TURNS_WITH_ONE_OPENING
        return is_rule(text), not is_chatter, last_said[text]

    return [(last_said[text], text) for text in sorted(last_said, key=importance, reverse=True)]


def _opening_words(text: str) -> tuple[str, ...]:
    words = _WORD.findall(text[:_SHORTEST_CHARACTERS].lower())
    return tuple(words[:_OPENING_WORDS])
