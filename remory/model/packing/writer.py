"""Writing a slot's tokens into one soft token.

Shapes: M slots, R places in a slot, D the actor's width, H the writer's width.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from remory.model.config import PackerConfig
from remory.model.layers import Norm

_FIRST_WEIGHT = 0.8


class Writer(nn.Module):
    """Makes each soft token from its own tokens and those near them in its span.

    It starts as a weighted sum of a slot's embeddings, which the actor can half read already.
    Since it sees nothing far away, a memory may be longer than those that trained it.
    """

    def __init__(self, config: PackerConfig) -> None:
        super().__init__()
        ratio, width, hidden = config.ratio, config.width, config.hidden_size
        counts = torch.arange(ratio + 1).clamp(min=1)
        self.token_weights = nn.Parameter(_FIRST_WEIGHT * counts.rsqrt()[:, None].repeat(1, ratio))
        """By the number of tokens in the slot, and by place."""
        self.linear = nn.Linear(ratio * width, width, bias=False)
        # It also reads the token before the slot and the token after.
        self.into_hidden = nn.Linear((ratio + 2) * width, hidden, bias=False)
        self.count_embedding = nn.Parameter(torch.zeros(ratio + 1, hidden))
        self.blocks = nn.ModuleList(_Block(config) for _ in range(config.num_layers))
        self.from_hidden = nn.Linear(hidden, width, bias=False)
        self.gain = nn.Parameter(torch.ones(width))
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.from_hidden.weight)

    def forward(self, tokens_MRD: Tensor, counts_M: Tensor, opens_span_M: Tensor) -> Tensor:
        """Return a row for each slot. Embeddings are standardised, and zero in unused places."""
        last_tokens_MD = tokens_MRD[torch.arange(len(counts_M)), (counts_M - 1).clamp(min=0)]
        own = tokens_MRD.flatten(1)
        before_MD = _of_previous(last_tokens_MD, opens_span_M)
        after_MD = _of_next(tokens_MRD[:, 0], opens_span_M)
        hidden_MH = self.into_hidden(torch.cat([before_MD, own, after_MD], dim=-1))
        hidden_MH = hidden_MH + functional.embedding(counts_M, self.count_embedding)
        for block in self.blocks:
            hidden_MH = hidden_MH + block(hidden_MH, opens_span_M)
        weights_MR = functional.embedding(counts_M, self.token_weights)
        summed_MD = (weights_MR[..., None] * tokens_MRD).sum(dim=1)
        rows_MD: Tensor = self.gain * (summed_MD + self.linear(own) + self.from_hidden(hidden_MH))
        return rows_MD


class _Block(nn.Module):
    """A gated MLP over a slot, mixed with the slots on both sides."""

    def __init__(self, config: PackerConfig) -> None:
        super().__init__()
        self.norm = Norm(config.hidden_size)
        self.neighbour_weights = nn.Parameter(torch.zeros(2, config.hidden_size))
        self.gate_proj = nn.Linear(config.hidden_size, config.mlp_width, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.mlp_width, bias=False)
        self.down_proj = nn.Linear(config.mlp_width, config.hidden_size, bias=False)

    def forward(self, hidden_MH: Tensor, opens_span_M: Tensor) -> Tensor:
        x_MH = self.norm(hidden_MH)
        from_previous_MH = self.neighbour_weights[0] * _of_previous(x_MH, opens_span_M)
        from_next_MH = self.neighbour_weights[1] * _of_next(x_MH, opens_span_M)
        x_MH = x_MH + from_previous_MH + from_next_MH
        change_MH: Tensor = self.down_proj(
            functional.silu(self.gate_proj(x_MH)) * self.up_proj(x_MH)
        )
        return change_MH


def _of_previous(x: Tensor, opens_span_M: Tensor) -> Tensor:
    """Give each slot the row of the slot before, or zeros at a span's start."""
    return x.roll(1, dims=0).masked_fill(opens_span_M[:, None], 0)


def _of_next(x: Tensor, opens_span_M: Tensor) -> Tensor:
    # The first slot opens a span, so the last one gets zeros too.
    return x.masked_fill(opens_span_M[:, None], 0).roll(-1, dims=0)
