"""The message after the summary: the user's instructions, the ledger, and where folded images are."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from remory.history.media import Media, point_to_media
from remory.history.messages import Message
from remory.history.shorten import archived_at, is_rule, largest_fitting, shorten_users_text
from remory.history.turns import user_words

_HEADING = "What the user said earlier, word for word:"
_SHORTEST_CHARACTERS = 200
_WORD = re.compile(r"[^\W\d]+")
_OPENING_WORDS = 4


def instructions_in(history: Sequence[Message], start: int, end: int) -> list[tuple[int, str]]:
    return [(at, text) for at in range(start, end) if (text := user_words(history, at)).strip()]


def write_instructions(history: Sequence[Message], start: int, end: int, fits: Callable[[str], bool]) -> str | None:
    """Over the cap, repeats go first, then the middles of long turns, then the oldest turns. Rules go last."""
    said = instructions_in(history, start, end)
    if not said:
        return None
    if largest_fitting(len(said), lambda count: fits(_write(said[:count], [], None))) == len(said):
        return _write(said, [], None)
    by_worth = _by_worth(said)

    def write(count: int, extra_characters: int) -> str:
        return _write(by_worth[:count], by_worth[count:], _SHORTEST_CHARACTERS + extra_characters)

    count = largest_fitting(len(by_worth), lambda count: fits(write(count, 0)))
    if count is None:
        notice = f"[{len(said)} user turns left out]"
        return notice if fits(notice) else None
    longest = max((len(text) for _, text in by_worth[:count]), default=0)
    return write(count, largest_fitting(longest, lambda extra: fits(write(count, extra))) or 0)


def _write(kept: list[tuple[int, str]], left_out: list[tuple[int, str]], keep: int | None) -> str:
    lines = [_HEADING]
    if left_out:
        lines.append(f"[{len(left_out)} left out; see the raw history up to message {max(left_out)[0]}]")
    lines += [
        f"- {text if keep is None else shorten_users_text(text, keep, archived_at(at))}" for at, text in sorted(kept)
    ]
    return "\n".join(lines)


def _by_worth(said: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Rules first, then the newest. A turn that opens as many others do is likely chatter."""
    last_said = {text: at for at, text in said}
    openings = {text: tuple(_WORD.findall(text[:_SHORTEST_CHARACTERS].lower())[:_OPENING_WORDS]) for text in last_said}
    uses = Counter(openings[text] for _, text in said)
    worth = {text: (is_rule(text), uses[openings[text]] <= 2, at) for text, at in last_said.items()}
    return [(last_said[text], text) for text in sorted(worth, key=worth.__getitem__, reverse=True)]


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
