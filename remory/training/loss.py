"""The paper's loss: reverse KL over the whole vocabulary, weighted towards a reply's first tokens.

Shapes: T targets, D width, V vocabulary.
"""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from remory.model.actor import Actor

POSITIONS_AT_ONCE = 128


def position_weights(count: int) -> Tensor:
    weights_T = 1 + (1 + torch.arange(count) / 64).rsqrt()
    return weights_T / weights_T.mean()


def log_probabilities(actor: Actor, final_TD: Tensor) -> Tensor:
    return actor.logits_of(final_TD).float().log_softmax(dim=-1)


def divergence(one_TV: Tensor, other_TV: Tensor) -> Tensor:
    """KL(one || other) at each position, from log-probabilities."""
    return (one_TV.exp() * (one_TV - other_TV)).sum(dim=-1)


def reverse_kl(actor: Actor, student_TD: Tensor, teacher_TD: Tensor) -> Tensor:
    """KL(student || teacher) for each target. Logits exist for one slice at a time, in the backward pass too."""

    def of_slice(student: Tensor, teacher: Tensor) -> Tensor:
        return divergence(log_probabilities(actor, student), log_probabilities(actor, teacher))

    if len(student_TD) <= POSITIONS_AT_ONCE:
        return of_slice(student_TD, teacher_TD)
    slices = zip(student_TD.split(POSITIONS_AT_ONCE), teacher_TD.split(POSITIONS_AT_ONCE), strict=True)
    return torch.cat([checkpoint(of_slice, *pair, use_reentrant=False) for pair in slices])
