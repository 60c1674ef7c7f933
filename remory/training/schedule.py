"""Which examples make each update, in which order, and at what learning rate."""

import math
import random
from collections.abc import Sequence

from remory.training.teacher import Lesson

_LONGEST_WARM_UP = 500
_FLOOR = 0.1


def plan_updates(
    lessons: Sequence[Lesson], *, min_examples: int, min_targets: int, epochs: int, seed: int
) -> list[list[Lesson]]:
    """Packed once by context length, so that an update's examples cost about the same; each epoch shuffles them."""
    updates: list[list[Lesson]] = [[]]
    for lesson in sorted(lessons, key=lambda each: len(each.example.prefix_ids) + len(each.example.teacher_ids)):
        if (
            len(updates[-1]) >= min_examples
            and sum(len(each.example.target_ids) for each in updates[-1]) >= min_targets
        ):
            updates.append([])
        updates[-1].append(lesson)
    if len(updates) > 1 and len(updates[-1]) < min_examples:
        tail = updates.pop()
        updates[-1] += tail
    return [update for epoch in range(epochs) for update in random.Random(seed + epoch).sample(updates, len(updates))]


def learning_rate(peak: float, update: int, num_updates: int) -> float:
    """Linear warm-up, then a cosine down to a tenth at the last update."""
    warm_up = min(_LONGEST_WARM_UP, num_updates // 10)
    if update < warm_up:
        return peak * (update + 1) / warm_up
    done = (update - warm_up) / max(1, num_updates - 1 - warm_up)
    return peak * (_FLOOR + (1 - _FLOOR) * (1 + math.cos(math.pi * done)) / 2)
