"""Which folded tokens the assistant goes on to use. That is what a picker learns to keep."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from remory.training.examples import Example

_RUN = 3


def reuse_labels(source_ids: Sequence[int], example: Example) -> Tensor:
    """From 0 to 1 for each token: whether a later turn repeats a run of it that the context would otherwise lack."""
    wanted: Counter[tuple[int, ...]] = Counter()
    for distance, turn in enumerate(example.later_turns):
        wanted.update(dict.fromkeys(_runs(turn), 2 / (2 + distance)))
    # Not the tail: the network never sees it, and it may be folded in its turn.
    known = {*_runs(example.prefix_ids), *_runs(example.summary_ids)}
    labels = [0.0] * len(source_ids)
    for start, run in enumerate(_runs(source_ids)):
        # One copy is enough, and the first is the one that a causal actor's states can tell from the rest.
        if run in wanted and run not in known:
            known.add(run)
            labels[start : start + _RUN] = [max(label, min(1, wanted[run])) for label in labels[start : start + _RUN]]
    return torch.tensor(labels)


def _runs(ids: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return (tuple(ids[start : start + _RUN]) for start in range(len(ids) - _RUN + 1))
