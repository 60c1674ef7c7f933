"""What a picker learns to keep: how the assistant began its latest turns, and failing that the latest text."""

import torch
from torch import Tensor

from remory.training.examples import Example

_FADE_PER_TURN = 0.7
_WORTH_OF_LATEST_TEXT = 0.25
# A picker finds a turn a token or two late, which would cut its framing.
_LEAD_TOKENS = 2


def worth_of_tokens(example: Example, span: int) -> Tensor:
    """From 0 to 1 for each folded token. A span runs on past a short turn, into the result of its call."""
    worth = torch.zeros(len(example.history_ids))
    worth[-span:] = _WORTH_OF_LATEST_TEXT
    for age, reply_start in enumerate(reversed(example.reply_starts)):
        start = max(0, reply_start - min(_LEAD_TOKENS, span // 8))
        worth[start : start + span].clamp_(min=_FADE_PER_TURN**age)
    return worth
