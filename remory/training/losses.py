"""Losses over the actor's whole vocabulary.

The paper's is reverse KL, weighted towards a reply's first tokens.
Shapes: T targets, D width, V vocabulary.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from remory.model.actor import Actor
from remory.training.teacher import Lesson

POSITIONS_AT_ONCE = 128
"""On a CPU, logits are computed for at most this many targets at a time."""
_LOGITS_AT_ONCE_ON_GPU = 2**28


def lesson_losses(actor: Actor, student_TD: Tensor, lessons: Sequence[Lesson]) -> Tensor:
    """Return the paper's loss for each target of the lessons, from the student's final states."""
    teacher_TD = torch.cat([lesson.final_states() for lesson in lessons])
    weights_T = torch.cat([position_weights(len(each.example.target_ids)) for each in lessons])
    losses_T = reverse_kl(actor, student_TD, teacher_TD)
    return losses_T * weights_T.to(losses_T)


def reverse_kl(actor: Actor, student_TD: Tensor, teacher_TD: Tensor) -> Tensor:
    """Return KL(student || teacher) for each target, from their final states."""

    def of_slice(student: Tensor, teacher: Tensor) -> Tensor:
        return divergence(log_probabilities(actor, student), log_probabilities(actor, teacher))

    return _in_slices(actor, of_slice, student_TD, teacher_TD)


def cross_entropy(actor: Actor, final_TD: Tensor, targets_T: Tensor) -> Tensor:
    def of_slice(final: Tensor, targets: Tensor) -> Tensor:
        logits = actor.logits_of(final).float()
        return functional.cross_entropy(logits, targets.to(logits.device), reduction="none")

    return _in_slices(actor, of_slice, final_TD, targets_T)


def _in_slices(
    actor: Actor, loss: Callable[[Tensor, Tensor], Tensor], final_TD: Tensor, targets: Tensor
) -> Tensor:
    """Let logits exist for one slice of the targets at a time, in the backward pass too."""
    size = POSITIONS_AT_ONCE if final_TD.is_cpu else _LOGITS_AT_ONCE_ON_GPU // actor.vocabulary_size
    if len(final_TD) <= size:
        return loss(final_TD, targets)
    slices = zip(final_TD.split(size), targets.split(size), strict=True)
    return torch.cat([checkpoint(loss, *pair, use_reentrant=False) for pair in slices])


def mixed_precision(actor: Actor, device: torch.device) -> torch.autocast:
    """Compute in bfloat16 beside an actor that does. The network's weights stay in float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=actor.dtype == torch.bfloat16)


def divergence(one_TV: Tensor, other_TV: Tensor) -> Tensor:
    """Return KL(one || other) at each position, from log-probabilities."""
    return (one_TV.exp() * (one_TV - other_TV)).sum(dim=-1)


def log_probabilities(actor: Actor, final_TD: Tensor) -> Tensor:
    return actor.logits_of(final_TD).float().log_softmax(dim=-1)


def position_weights(count: int) -> Tensor:
    """Return the paper's weight for each of a reply's tokens. Their mean is 1."""
    weights_T = 1 + (1 + torch.arange(count) / 64).rsqrt()
    return weights_T / weights_T.mean()
