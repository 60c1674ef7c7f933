"""Choosing the spans of the history to pack: those that add the most for each slot."""

import heapq
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from remory.model.packing.kinds import Flags, Ids, Kind
from remory.model.packing.phrases import phrases_of
from remory.model.packing.slots import Slots, deal, token_sizes

Worth = NDArray[np.float32]

# The history is cut into pieces, at the ends of lines where it can be. The actor copies badly from
# shorter ones, and would complete a value that was cut with an ending of its own.
_SHORTEST_PIECE = 10
_USUAL_PIECE = 40
_LONGEST_PIECE = 96
_REPEAT_SHARE = 0.15
"""What is left of a token's worth if the context has its phrase already."""
_NEIGHBOUR_BONUS = 1.25
"""A piece counts for more beside a chosen one, since unbroken text is easier to read."""


def choose_slots(
    history: Ids, shown: Ids, worth: Worth, table: Flags, ratio: int, room: int
) -> Slots:
    """Return at most `room` slots, in the history's order. `worth` has a figure for each token."""
    choice = _Choice(history, shown, worth, table, ratio)
    queue = [(-priority, piece) for piece, priority in enumerate(choice.first_priorities())]
    heapq.heapify(queue)
    num_misfits = 0
    # Near the end only short pieces fit, and a long history has too many to try them all.
    while queue and num_misfits < 64 and choice.num_slots < room:
        _, piece = heapq.heappop(queue)
        if piece in choice.chosen:
            continue
        # What was chosen in the meantime may have made the piece less useful.
        priority = choice.priority(piece)
        if queue and priority < -queue[0][0]:
            heapq.heappush(queue, (-priority, piece))
        elif choice.take(piece, room):
            for neighbour in choice.free_neighbours(piece):
                heapq.heappush(queue, (-choice.priority(neighbour), neighbour))
        else:
            num_misfits += 1
    return choice.slots()


class _Choice:
    """The pieces that are chosen so far, and the phrases that the context therefore holds."""

    def __init__(self, history: Ids, shown: Ids, worth: Worth, table: Flags, ratio: int) -> None:
        self._history = history
        self._worth = worth
        self._table = table
        self._ratio = ratio
        self._bounds = list(piece_bounds(table[history]))
        distinct, self._phrases = np.unique(phrases_of(history), return_inverse=True)
        self._is_held = np.isin(distinct, phrases_of(shown))
        self._sizes = np.add.reduceat(token_sizes(table[history], ratio), self._bounds[:-1])
        self.chosen: dict[int, Slots] = {}
        self.num_slots = 0

    def first_priorities(self) -> list[float]:
        """Return every piece's priority while nothing is chosen, or a little more."""
        gains = self._worth * np.where(self._is_held[self._phrases], _REPEAT_SHARE, 1)
        return list(np.add.reduceat(gains, self._bounds[:-1]) / self._sizes)

    def priority(self, piece: int) -> float:
        part = self._part(piece)
        phrases = self._phrases[part]
        is_new = np.zeros(len(phrases), dtype=bool)
        is_new[np.unique(phrases, return_index=True)[1]] = True
        is_new &= ~self._is_held[phrases]
        gain = float(self._worth[part] @ np.where(is_new, 1, _REPEAT_SHARE))
        if piece - 1 in self.chosen or piece + 1 in self.chosen:
            gain *= _NEIGHBOUR_BONUS
        return gain / int(self._sizes[piece])

    def take(self, piece: int, room: int) -> bool:
        """Choose the piece, unless it does not fit."""
        slots = deal(self._history[self._part(piece)], self._table, self._ratio)
        if self.num_slots + len(slots) > room:
            return False
        self.chosen[piece] = slots
        self.num_slots += len(slots)
        self._is_held[self._phrases[self._part(piece)]] = True
        return True

    def free_neighbours(self, piece: int) -> list[int]:
        neighbours = [each for each in (piece - 1, piece + 1) if 0 <= each < len(self._sizes)]
        return [each for each in neighbours if each not in self.chosen]

    def slots(self) -> Slots:
        parts = [Slots.empty(0, self._ratio)]
        for piece, slots in sorted(self.chosen.items()):
            follows_on = piece - 1 in self.chosen
            parts.append(Slots(slots.ids, slots.opens_span & (not follows_on)))
        return Slots.join(parts)

    def _part(self, piece: int) -> slice:
        return slice(self._bounds[piece], self._bounds[piece + 1])


def piece_bounds(kinds: Flags) -> Iterator[int]:
    """Yield where each piece starts, and last the length of the text."""
    follows_line = np.roll(kinds[:, Kind.ENDS_LINE], 1)
    is_boundary = follows_line | kinds[:, Kind.STARTS_WORD]
    boundaries = [*(np.flatnonzero(is_boundary[1:]) + 1).tolist(), len(kinds)]
    start = 0
    yield start
    for end in boundaries:
        # Text without spaces, such as Chinese or packed JSON, has to be cut somewhere.
        while end - start > _LONGEST_PIECE:
            start += _USUAL_PIECE
            yield start
        is_last = end == len(kinds)
        if is_last or end - start >= (_SHORTEST_PIECE if follows_line[end] else _USUAL_PIECE):
            start = end
            yield start
