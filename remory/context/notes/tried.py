"""Notes of the ledger's entries, and of where the folded images are."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from remory.context.notes.note import Fragment, Note, Section, fading
from remory.history.media import Media
from remory.history.shorten import one_line
from remory.ledger.entries import Entry

# The weight of the newest entry of each kind. Each older one has less.
_WEIGHTS = {
    "running": 400.0,
    "once_only": 300.0,
    "open": 200.0,
    "unconfirmed": 10.0,
    "changed": 20.0,
    "visited": 6.0,
    "mended": 0.5,
}
_ESSENTIAL = ("running", "once_only", "open")
_NUM_UNABRIDGED = 4
_BRIEF_REASON = 100
_MEDIA = 3.0


def ledger_notes(entries: Sequence[Entry], ages: Sequence[int]) -> list[Note]:
    """Return a note for each entry, as it stands at the end of the history."""
    notes = []
    num_newer: Counter[str] = Counter()
    for entry in reversed(entries):
        kind = _kind_of(entry)
        rank = num_newer[kind]
        num_newer[kind] += 1
        weight = _WEIGHTS[kind] * fading(rank, 1.5) ** 1.5
        if kind == "open":
            # What failed again and again is what the agent is most likely to repeat.
            weight *= min(entry.count, 4) * fading(ages[entry.position], 100)
        elif kind not in _ESSENTIAL:
            weight *= fading(ages[entry.position], 20)
        if rank >= _NUM_UNABRIDGED and entry.is_open:
            entry = replace(entry, reason=one_line(entry.reason, _BRIEF_REASON))
        line = Fragment(f"- {entry}", weight)
        note = Note(
            section=Section.LEDGER,
            position=entry.first_position,
            heading=line,
            offers=[[line]],
            is_essential=kind in _ESSENTIAL,
        )
        notes.append(note)
    return notes[::-1]


def media_notes(media: Sequence[Media], ages: Sequence[int]) -> Iterator[Note]:
    for each in media:
        weight = _MEDIA * fading(ages[each.position], 10)
        line = Fragment(f"[{each.kind} #{each.position}] is in the raw history", weight)
        yield Note(section=Section.STEPS, position=each.position, heading=line, offers=[[line]])


def _kind_of(entry: Entry) -> str:
    if entry.status == "running":
        return "running"
    if entry.is_open:
        return "open"
    if entry.is_once_only:
        return "once_only"
    if entry.is_mended or entry.is_cleared_failure:
        return "mended"
    if entry.status == "unconfirmed":
        return "unconfirmed"
    return "visited" if entry.kind == "url" else "changed"
