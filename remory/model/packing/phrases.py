"""Recognising runs of tokens that occur more than once."""

import numpy as np
from numpy.typing import NDArray

from remory.model.packing.kinds import Ids

PHRASE_TOKENS = 4
"""A token counts as repeated if it and those before it, this many in all, are."""

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def phrases_of(ids: Ids, length: int = PHRASE_TOKENS) -> NDArray[np.uint64]:
    """Return a hash of the `length` tokens that end at each position."""
    # Zero stands for what lies before the text.
    padded = np.concatenate([np.zeros(length - 1, dtype=np.int64), ids + 1]).astype(np.uint64)
    hashes = np.zeros(len(ids), dtype=np.uint64)
    for offset in range(length):
        hashes = hashes * _MULTIPLIER + padded[offset : offset + len(ids)]
    return hashes
