"""Dealing a span's tokens into slots. Each slot becomes one soft token."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import add

import numpy as np

from remory.model.packing.kinds import Flags, Ids, Kind

NO_TOKEN = -1
"""Fills the places that a slot does not use."""


@dataclass(frozen=True)
class Slots:
    """Slots in reading order."""

    ids: Ids
    """A row for each slot, with `ratio` places."""
    opens_span: Flags
    """Whether a slot's text does not follow on from that of the slot before."""

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def join(cls, parts: Sequence["Slots"]) -> "Slots":
        ids = np.concatenate([part.ids for part in parts])
        return cls(ids, np.concatenate([part.opens_span for part in parts]))

    @classmethod
    def empty(cls, count: int, ratio: int) -> "Slots":
        return cls(np.full((count, ratio), NO_TOKEN), np.ones(count, dtype=bool))


def token_loads(kinds: Flags, ratio: int) -> Ids:
    """Return what each token takes of each of a slot's capacities, which are all twice `ratio`.

    So a slot holds at most `ratio` tokens, of which two may be exact and one may be rare. The actor
    mixes up the order of more digits than two, and reads two rare tokens as a blend of them.
    """
    of_places = np.full(len(kinds), 2)
    of_exact = ratio * kinds[:, Kind.EXACT]
    of_rare = 2 * ratio * ~kinds[:, Kind.COMMON]
    return np.stack([of_places, of_exact, of_rare], axis=1)


def deal(span: Ids, table: Flags, ratio: int) -> Slots:
    """Fill one slot after another with a span's tokens. `table` has the vocabulary's kinds."""
    rows: list[list[int]] = []
    held: list[int] = []
    for token, load in zip(span.tolist(), token_loads(table[span], ratio).tolist(), strict=True):
        held = list(map(add, held, load))
        if not rows or max(held) > 2 * ratio:
            rows.append([])
            held = load
        rows[-1].append(token)
    padded = [row + [NO_TOKEN] * (ratio - len(row)) for row in rows]
    return Slots(np.array(padded, dtype=np.int64), np.arange(len(rows)) == 0)
