"""A stage of training: its updates, the passes that they are made of, and their learning rate."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from remory.training.muon import Muon
from remory.training.teacher import Lesson

_LONGEST_WARM_UP = 500
_FINAL_SHARE_OF_PEAK = 0.1
_ADAMW_OVER_MUON = 5


@dataclass(frozen=True)
class Pass:
    """Examples that go through the models together."""

    losses: Callable[[], Tensor]
    """Computes a loss for each position that is scored."""
    num_examples: int
    num_tokens: int
    """About how many tokens are read with a gradient."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One part of a run, with its own loss, parameters and optimisers."""

    name: str
    parameters: list[nn.Parameter]
    updates: list[list[Pass]]
    """The passes of each update, over all of the epochs."""
    epochs: int
    validation: list[Pass]
    peak_rate: float
    guard: Sequence[Pass] = ()
    """A second validation, of a skill that the stage must not lose."""
    matrices: Sequence[nn.Parameter] = ()
    """Those of the parameters that Muon trains. AdamW trains the others."""

    @property
    def num_examples(self) -> int:
        return sum(each.num_examples for update in self.updates for each in update) // self.epochs

    def optimizers(self) -> list[tuple[torch.optim.Optimizer, float]]:
        """Return new optimisers, each with its peak rate."""
        # By identity, since `==` on tensors compares their values.
        matrix_ids = {id(matrix) for matrix in self.matrices}
        others = [each for each in self.parameters if id(each) not in matrix_ids]
        adamw = torch.optim.AdamW(others, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.01)
        if not self.matrices:
            return [(adamw, self.peak_rate)]
        return [(adamw, _ADAMW_OVER_MUON * self.peak_rate), (Muon(self.matrices), self.peak_rate)]


def in_passes(
    objective: Callable[[Sequence[Lesson]], Tensor],
    lessons: Sequence[Lesson],
    pass_tokens: int,
    num_processes: int = 1,
) -> list[Pass]:
    """Group lessons of like length into passes of at most `pass_tokens`, padding included."""
    groups: list[list[Lesson]] = []
    for lesson in sorted(lessons, key=_student_length):
        most = min(pass_tokens // _student_length(lesson), math.ceil(len(lessons) / num_processes))
        if not groups or len(groups[-1]) >= most:
            groups.append([])
        groups[-1].append(lesson)
    passes = []
    for group in groups:
        num_tokens = sum(_student_length(each) - len(each.example.prefix_ids) for each in group)
        passes.append(Pass(partial(objective, group), len(group), num_tokens))
    return passes


def plan_updates(
    lessons: Sequence[Lesson], *, min_examples: int, min_targets: int, epochs: int, seed: int
) -> list[list[Lesson]]:
    """Return the lessons of each update, for all of the epochs. Each epoch draws them anew."""
    schedule = []
    for epoch in range(epochs):
        updates: list[list[Lesson]] = [[]]
        for lesson in random.Random(seed + epoch).sample(lessons, len(lessons)):
            update = updates[-1]
            num_targets = sum(len(each.example.target_ids) for each in update)
            if len(update) >= min_examples and num_targets >= min_targets:
                updates.append([])
            updates[-1].append(lesson)
        if len(updates) > 1 and len(updates[-1]) < min_examples:
            too_few = updates.pop()
            updates[-1] += too_few
        schedule += updates
    return schedule


def learning_rate(peak: float, update: int, num_updates: int) -> float:
    """Return an update's rate: a linear warm-up, then a cosine down to a tenth at the last one."""
    warm_up = min(_LONGEST_WARM_UP, num_updates // 10)
    if update < warm_up:
        return peak * (update + 1) / warm_up
    done = (update - warm_up) / max(1, num_updates - 1 - warm_up)
    above_final = (1 - _FINAL_SHARE_OF_PEAK) * (1 + math.cos(math.pi * done)) / 2
    return peak * (_FINAL_SHARE_OF_PEAK + above_final)


def _student_length(lesson: Lesson) -> int:
    example = lesson.example
    parts = (example.prefix_ids, example.summary_ids, example.continuation_ids, example.target_ids)
    return sum(len(ids) for ids in parts) + example.max_soft_tokens
