"""The one ranking: take whatever adds the most for each token, until the room is full."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import count
from typing import NamedTuple

from remory.context.notes.marks import Marks
from remory.context.notes.note import Fragment, Note, Section, sentences
from remory.context.notes.values import values_in

_CHARACTERS_PER_TOKEN = 3.5
_LONE_LINE_SHARE = 0.4
"""The share of its weight that a line has out of its passage, since an edit quotes several."""
_SHORTEST_REPEAT = 16
"""A shorter text, such as `return None`, means something else each time that it occurs."""
_MOSTLY = 0.75
"""A block repeats the context if this share of its lines is there already."""
_REPEAT_FACTOR = 0.05
_BUNDLE_SIZES = (6, 24)
_MOST_MISFITS = 300
"""After this many offers that were too large for the room left, it counts as full."""


class Pick(NamedTuple):
    """Fragments that were picked together."""

    note: Note
    fragments: list[Fragment]
    tokens: int
    priority: float
    """What they added for each token."""
    section_tokens: int = 0
    """The part of `tokens` that is the section's heading, which its first pick pays for."""


class Appraiser:
    """Knows each fragment's tokens and values. Only those that come near the top are tokenised."""

    def __init__(self, count_tokens: Callable[[str], int], worth: Callable[[str], float]) -> None:
        self.count_tokens = count_tokens
        self.worth = cache(worth)
        self._tokens: dict[Fragment, int] = {}
        self._values: dict[Fragment, tuple[str, ...]] = {}

    def tokens(self, fragment: Fragment) -> int:
        if fragment not in self._tokens:
            self._tokens[fragment] = self.count_tokens(fragment.joiner + fragment.text)
        return self._tokens[fragment]

    def values(self, fragment: Fragment) -> tuple[str, ...]:
        if fragment not in self._values:
            # A long history has very many fragments, and a tuple takes the least memory.
            self._values[fragment] = tuple(sorted(values_in(fragment.text)))
        return self._values[fragment]


def rank(
    notes: Sequence[Note],
    room: int,
    appraiser: Appraiser,
    shown: str,
    first: Iterable[Pick],
    in_tail: Iterable[Fragment],
) -> list[Pick]:
    """Return what to keep in `room` tokens, the most needed first.

    `shown` is the text of the rest of the context, which need not be repeated. `first` is taken
    before all else. Fragments `in_tail` count as kept for those that need them.
    """
    selection = _Selection(room, appraiser, shown, in_tail)
    for pick in first:
        selection.take(selection.appraise(pick.note, pick.fragments))

    queue: list[tuple[float, int, Note, list[Fragment]]] = []
    ticket = count()

    def offer(note: Note, groups: list[list[Fragment]]) -> list[tuple[float, list[Fragment]]]:
        """Queue the groups that would add something, and return them with their priorities."""
        queued = []
        for group in groups:
            priority = selection.appraise(note, group, is_estimate=True).priority
            if priority > 0:
                heapq.heappush(queue, (-priority, next(ticket), note, group))
                queued.append((priority, group))
        return queued

    for note in notes:
        queued = offer(note, note.offers)
        offer(note, _bundles(queued))

    num_misfits = 0
    while queue and num_misfits < _MOST_MISFITS:
        _, _, note, group = heapq.heappop(queue)
        # What was picked in the meantime may have made the offer less useful.
        pick = selection.appraise(note, group)
        if pick.priority <= 0:
            continue
        if queue and pick.priority < -queue[0][0]:
            heapq.heappush(queue, (-pick.priority, next(ticket), note, group))
        elif not selection.take(pick):
            num_misfits += 1
        elif note.heading in pick.fragments:
            # With its heading paid for, the rest of the note has become cheaper.
            offer(note, note.offers)
    return selection.picks


def tokens_before(picks: Sequence[Pick], end: int) -> int:
    """Return what the picks from before message `end` take, with their sections' headings."""
    older = [pick for pick in picks if pick.note.position < end]
    sections = {pick.note.section for pick in older}
    headings = sum(pick.section_tokens for pick in picks if pick.note.section in sections)
    return headings + sum(pick.tokens - pick.section_tokens for pick in older)


def _bundles(offers: list[tuple[float, list[Fragment]]]) -> list[list[Fragment]]:
    """Return a note's best mentions in groups, which share the cost of its heading.

    No one mention can pay for a long path, so a file with many useful ones would otherwise vanish.
    """
    best_first = sorted(offers, key=lambda offer: offer[0], reverse=True)
    mentions = [group[0] for _, group in best_first if group[0].quotes]
    return [mentions[:size] for size in _BUNDLE_SIZES if len(mentions) >= size]


def _is_out_of_its_passage(note: Note, group: list[Fragment]) -> bool:
    """Tell whether a group is a line or two of a longer text. Those of an unread one are news."""
    is_of_a_text = note.style == "lines" and group[0] is not note.heading
    return is_of_a_text and len(group) <= 2 < len(note.body) and not note.is_unread


class _Selection:
    """What has been picked so far, and what the context therefore holds."""

    def __init__(
        self, room: int, appraiser: Appraiser, shown: str, in_tail: Iterable[Fragment]
    ) -> None:
        self.picks: list[Pick] = []
        self._room = room
        self._appraiser = appraiser
        self._kept = set(in_tail)
        self._sections: set[Section] = set()
        self._marks = Marks(self._kept, appraiser.count_tokens)
        self._mention_tokens: Counter[Fragment] = Counter()
        self._values = values_in(shown)
        self._texts = {text.strip() for text in (*shown.splitlines(), *sentences(shown))}

    def appraise(self, note: Note, group: list[Fragment], *, is_estimate: bool = False) -> Pick:
        """Return what picking the group would cost and add."""
        fragments = list(dict.fromkeys(self._missing([note.heading, *group])))
        if not fragments:
            return Pick(note, [], 0, 0.0)
        share = _REPEAT_FACTOR if self._repeats(note, group) else 1
        if _is_out_of_its_passage(note, group):
            share *= _LONE_LINE_SHARE
        tokens = 0.0
        gain = 0.0
        values: list[str] = []
        for fragment in fragments:
            if is_estimate:
                # A line's break and its indentation are one token.
                size = 1 + len(fragment.text.strip()) / _CHARACTERS_PER_TOKEN
            else:
                size = self._appraiser.tokens(fragment)
            # A line takes the place of the mentions that quote it.
            tokens += size - self._mention_tokens[fragment]
            gain += size * fragment.weight * share
            values += self._appraiser.values(fragment)
        new_values = (value for value in dict.fromkeys(values) if value not in self._values)
        gain += sum(map(self._appraiser.worth, new_values))
        tokens += self._marks.tokens(note, group)
        return Pick(note, fragments, round(tokens), gain / max(tokens, 1))

    def take(self, pick: Pick) -> bool:
        """Keep the fragments, unless they do not fit."""
        note = pick.note
        section_tokens = 0
        if note.section not in self._sections:
            section_tokens = self._appraiser.count_tokens(f"\n\n{note.section.value}")
        tokens = pick.tokens + section_tokens
        if tokens > self._room:
            return False
        self._room -= tokens
        self._sections.add(note.section)
        for fragment in pick.fragments:
            self._kept.add(fragment)
            self._texts.add(fragment.text.strip())
            # "changed: a.py" does not say what a.py is for, or how it is run.
            if note.section is not Section.LEDGER or note.is_essential:
                self._values.update(self._appraiser.values(fragment))
            if fragment.quotes:
                self._mention_tokens[fragment.quotes] += self._appraiser.tokens(fragment)
            self._marks.record(note, fragment)
        self.picks.append(pick._replace(tokens=tokens, section_tokens=section_tokens))
        return True

    def _missing(self, fragments: list[Fragment]) -> Iterator[Fragment]:
        """Yield the fragments that are not kept yet, and all that they need."""
        for fragment in fragments:
            needed: Fragment | None = fragment
            while needed is not None and needed not in self._kept:
                yield needed
                needed = needed.needs

    def _repeats(self, note: Note, group: list[Fragment]) -> bool:
        """Tell whether the context already has nearly all of the group's text."""
        # Two records may share a field's text, and a tool that echoes the user is not the user.
        if group[0].is_field or note.section is not Section.STEPS:
            return False
        texts = [fragment.text.strip() for fragment in group]
        if note.is_unread:
            # Here the one line that differs is the news.
            return self._texts.issuperset(texts)
        telling = [text for text in texts if len(text) >= _SHORTEST_REPEAT]
        num_repeats = sum(text in self._texts for text in telling)
        return num_repeats > _MOSTLY * len(telling)
