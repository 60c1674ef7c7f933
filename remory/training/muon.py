"""Muon: momentum whose update to each matrix is made orthogonal.

It trains a writer in a quarter of the updates that AdamW needs. torch has it too, but always
computes in bfloat16, which takes up to thirty times as long on a CPU that only emulates that.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95
_WEIGHT_DECAY = 0.01
# The published coefficients of the iteration that brings all singular values near to 1.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2


class Muon(torch.optim.Optimizer):
    """Its updates are as large as AdamW's, so the two take learning rates on one scale."""

    def __init__(self, matrices: Iterable[nn.Parameter]) -> None:
        super().__init__(matrices, {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for matrix in group["params"]:
            if matrix.grad is None:
                continue
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            ahead = matrix.grad.lerp(momentum, _MOMENTUM)
            size = _ADAMW_UPDATE_RMS * max(matrix.shape) ** 0.5
            matrix.mul_(1 - group["lr"] * _WEIGHT_DECAY)
            matrix.sub_(_orthogonalised(ahead), alpha=group["lr"] * size)


def _orthogonalised(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    x = matrix if matrix.is_cpu else matrix.bfloat16()
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(
            x, torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR
        )
    return x
