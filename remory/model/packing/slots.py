"""Dealing a span's tokens into slots. Each slot becomes one soft token."""

from collections.abc import Sequence
from dataclasses import dataclass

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


def token_sizes(kinds: Flags, ratio: int) -> Ids:
    """Return the room that each token takes, where a slot has `ratio`.

    Only common tokens share a slot. Among hundreds of slots, the actor cannot copy a digit or a
    rare word out of one that holds anything else.
    """
    return np.where(kinds[:, Kind.COMMON] & ~kinds[:, Kind.EXACT], 1, ratio)


def deal(span: Ids, table: Flags, ratio: int) -> Slots:
    """Fill one slot after another with a span's tokens. `table` has the vocabulary's kinds."""
    rows: list[list[int]] = []
    free = 0
    for token, size in zip(span.tolist(), token_sizes(table[span], ratio).tolist(), strict=True):
        if size > free:
            rows.append([])
            free = ratio
        rows[-1].append(token)
        free -= size
    padded = [row + [NO_TOKEN] * (ratio - len(row)) for row in rows]
    return Slots(np.array(padded, dtype=np.int64), np.arange(len(rows)) == 0)
