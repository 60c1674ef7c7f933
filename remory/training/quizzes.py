"""Stage I's examples for a network that packs: text to pack, and quotations from it to complete.

The paper has the actor repeat a passage from its start. An agent needs to look things up instead,
so the quotations come in random order.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from remory.model.packing.kinds import Flags, Ids, Kind, in_values
from remory.model.packing.slots import Slots, deal
from remory.model.packing.spans import piece_bounds

_CUE_TOKENS = 3
"""A quotation's first tokens say where it is from, and are not scored."""
_QUOTATION_TOKENS = 24
_VALUE_WEIGHT = 2
_SPAN_GOES_ON = 0.7
"""The chance that the next piece belongs to the same span."""
_LONGEST_GAP = 8
"""In pieces, between two spans."""
# Some spans are shown as text, so that soft tokens do not learn to drown out the text around them.
# Some are not shown at all, so that they do not make the actor sure of what they lack.
_PACKED, _AS_TEXT, _LEFT_OUT = range(3)
_CHANCES = (0.8, 0.14, 0.06)
_SCRAMBLED_SHARE = 0.5
_MOST_SWAPPED = 0.3


@dataclass(frozen=True)
class Quiz:
    """One example."""

    slots: Slots
    text: Ids
    """What stands as plain text between the soft tokens and the quotations."""
    quotations: Ids
    weights: Ids
    """What each token of the quotations counts for in the loss."""
    skips: tuple[float, float]
    """The positions to leave out before and after the soft tokens, as shares of the most."""


class Quizzes:
    """Draws quizzes from one long text."""

    def __init__(self, text: Ids, table: Flags, ratio: int, separator: list[int]) -> None:
        self.num_tokens = len(text)
        self._text = text
        self._table = table
        self._ratio = ratio
        self._separator = np.array(separator, dtype=np.int64)
        self._bounds = list(piece_bounds(table[text]))
        self._weights = np.where(in_values(table[text]), _VALUE_WEIGHT, 1)
        # Tokens may stand in for each other if they are of the same kinds.
        _, self._classes = np.unique(table @ (1 << np.arange(len(Kind))), return_inverse=True)
        self._by_class = np.argsort(self._classes, kind="stable")
        self._class_sizes = np.bincount(self._classes)
        self._class_starts = np.cumsum(self._class_sizes) - self._class_sizes

    def draw(self, length: int, random: np.random.Generator, *, may_scramble: bool) -> Quiz:
        """Return a quiz on about `length` tokens."""
        spans = self._spans(length, random)
        places = np.concatenate([np.arange(span[0], span[-1]) for span in spans])
        ids = self._text[places]
        if may_scramble and random.random() < _SCRAMBLED_SHARE:
            ids = self._scrambled(ids, random)

        uses = [_PACKED, *random.choice(len(_CHANCES), len(spans) - 1, p=_CHANCES)]
        slots = []
        shown = [ids[:0]]
        quoted = []
        offset = 0
        for span, use in zip(spans, uses, strict=True):
            bounds = [offset + bound - span[0] for bound in span]
            offset = bounds[-1]
            if use == _PACKED:
                slots.append(self._slots(ids, bounds))
            elif use == _AS_TEXT:
                shown.append(ids[bounds[0] : offset])
            count = max(1, round((offset - bounds[0]) / _QUOTATION_TOKENS))
            cuts = [bounds[0] + (offset - bounds[0]) * step // count for step in range(count + 1)]
            quoted += [slice(*pair) for pair in pairwise(cuts)]

        quotations = []
        weights = []
        token_weights = self._weights[places]
        for index in random.permutation(len(quoted)):
            part = quoted[index]
            # The last token is always scored, so that even the shortest quiz has a loss.
            token_weights[part][: min(_CUE_TOKENS, part.stop - part.start - 1)] = 0
            quotations += [self._separator, ids[part]]
            weights += [0 * self._separator, token_weights[part]]
        return Quiz(
            Slots.join(slots),
            np.concatenate(shown),
            np.concatenate(quotations),
            np.concatenate(weights),
            skips=(random.random(), random.random() ** 3),
        )

    def _spans(self, length: int, random: np.random.Generator) -> list[list[int]]:
        """Return spans that lie near each other, each as the bounds of its pieces."""
        num_pieces = len(self._bounds) - 1
        piece = int(random.integers(num_pieces))
        spans = []
        while length > 0:
            span = [self._bounds[piece]]
            for end in self._bounds[piece + 1 : piece + 1 + random.geometric(1 - _SPAN_GOES_ON)]:
                # The last piece is cut short, so that a batch needs little padding.
                span.append(min(end, span[0] + length))
                if span[-1] - span[0] == length:
                    break
            spans.append(span)
            length -= span[-1] - span[0]
            piece = (piece + len(span) + int(random.integers(_LONGEST_GAP))) % num_pieces
        return spans

    def _slots(self, ids: Ids, bounds: list[int]) -> Slots:
        """Deal a span piece by piece, as a compaction does."""
        pieces = [deal(ids[start:end], self._table, self._ratio) for start, end in pairwise(bounds)]
        joined = Slots.join(pieces).ids
        return Slots(joined, np.arange(len(joined)) == 0)

    def _scrambled(self, ids: Ids, random: np.random.Generator) -> Ids:
        """Swap some words for others throughout, so that the data cannot be learned by heart.

        It also brings in the tokens that the data lacks.
        """
        distinct, which = np.unique(ids, return_inverse=True)
        classes = self._classes[distinct]
        others = self._by_class[
            self._class_starts[classes] + random.integers(self._class_sizes[classes])
        ]
        is_swapped = random.random(len(distinct)) < random.uniform(0, _MOST_SWAPPED)
        is_swapped &= self._table[distinct, Kind.ALPHANUMERIC]
        return np.where(is_swapped, others, distinct)[which]
