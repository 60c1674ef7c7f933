"""Training a memory network against a frozen actor. docs/training.md explains the method.

The names in `__all__` are for post-training your own agent on handover notes, and are experimental.
See docs/recall.md.
"""

from remory.handover.rewards import Rollout, handover_note, reward, step_advantages
from remory.handover.segments import split_segments, value_segments

__all__ = [
    "Rollout",
    "handover_note",
    "reward",
    "split_segments",
    "step_advantages",
    "value_segments",
]
