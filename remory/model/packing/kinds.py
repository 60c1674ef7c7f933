"""What packing needs to know of each token: how it is spelled, and whether it is common.

A checkpoint stores this for the whole vocabulary, so that the network needs no tokenizer.
"""

from collections.abc import Collection, Sequence
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ids = NDArray[np.int64]
Flags = NDArray[np.bool_]

_LEAST_VALUE_TOKENS = 3


class Kind(IntEnum):
    """The columns of a table that has a row for each token."""

    EXACT = 0
    """A digit, or a piece of a code in capitals. Nothing around it helps the actor to guess it."""
    STARTS_WORD = 1
    ENDS_LINE = 2
    ALPHANUMERIC = 3
    CONTROL = 4
    """A token of the chat template, such as the start of a turn."""
    COMMON = 5
    """Among the most frequent in the training text, so the writer has met it beside the others."""


def kinds_table(
    spellings: Sequence[str], control_ids: Collection[int], common_ids: Collection[int]
) -> Tensor:
    """Return the table for a vocabulary whose tokens are spelled like this, in order."""
    rows = []
    for token, text in enumerate(spellings):
        is_control = token in control_ids
        is_exact = any(character.isdigit() for character in text) or text.isupper()
        row = {
            Kind.EXACT: is_exact and not is_control,
            Kind.STARTS_WORD: text[:1].isspace() or is_control,
            Kind.ENDS_LINE: "\n" in text,
            Kind.ALPHANUMERIC: any(character.isalnum() for character in text) and not is_control,
            Kind.CONTROL: is_control,
            Kind.COMMON: token in common_ids,
        }
        rows.append([row[kind] for kind in Kind])
    return torch.tensor(rows, dtype=torch.float32)


def in_values(kinds: Flags) -> Flags:
    """Tell which tokens of a text belong to a value, such as an id, a path or an amount.

    `kinds` has the table's row for each of them. The tokenizer was built to keep common words
    whole, so a value shows as a word that falls into many pieces.
    """
    follows_line = np.roll(kinds[:, Kind.ENDS_LINE], 1)
    words = np.cumsum(kinds[:, Kind.STARTS_WORD] | follows_line)
    num_pieces = np.bincount(words, weights=kinds[:, Kind.ALPHANUMERIC])
    return np.asarray(num_pieces[words] >= _LEAST_VALUE_TOKENS)
