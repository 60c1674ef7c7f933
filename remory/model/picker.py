"""Picks the source tokens that a node's slots start from. It is not part of the published network.

Shapes: N source rows, M slots, D width, P the picker's width.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from remory.model.config import PickerConfig

_RECENCY_BUCKETS = 12
# So that a span with a free row always beats one without.
_LEAST_WORTH = 1e-6


class Picker(nn.Module):
    def __init__(self, config: PickerConfig, feature_width: int, width: int) -> None:
        super().__init__()
        self.config, self.width = config, width
        self.fc = nn.Linear(feature_width, config.hidden_size, bias=False)
        self.context = nn.Conv1d(config.hidden_size, config.hidden_size, config.kernel_size, padding="same")
        self.score = nn.Linear(config.hidden_size, 1)
        # One row for full blocks and one for short ones, whose end is the end of what was folded.
        self.recency = nn.Parameter(torch.zeros(2, _RECENCY_BUCKETS, config.hidden_size))
        self.after_gap = nn.Parameter(torch.zeros(width))
        self.filler = nn.Parameter(torch.zeros(width))

    def scoring_parameters(self) -> list[nn.Parameter]:
        """Picks have no gradient, so these are trained on their own."""
        return [*self.fc.parameters(), *self.context.parameters(), *self.score.parameters(), self.recency]

    def scores(self, hidden_NP: Tensor, allocated_rows: int) -> Tensor:
        """Log-odds that each row of one block is worth keeping."""
        rows_from_end_N = torch.arange(len(hidden_NP), 0, -1, device=hidden_NP.device)
        buckets_N = rows_from_end_N.log2().long().clamp(max=_RECENCY_BUCKETS - 1)
        mixed_NP = self.context(functional.gelu(hidden_NP).T).T + hidden_NP
        mixed_NP = mixed_NP + self.recency[int(len(hidden_NP) < allocated_rows), buckets_N]
        scores_N: Tensor = self.score(functional.gelu(mixed_NP))[:, 0]
        return scores_N

    @torch.no_grad()
    def pick(self, hidden_NP: Tensor, count: int, allocated_rows: int) -> Tensor:
        """The best rows' indices, in reading order."""
        chances_1N, span = self.scores(hidden_NP, allocated_rows).float().sigmoid()[None], self.config.span
        if self.config.whole_spans:
            return _best_spans(chances_1N[0], count, span)
        smooth_N = functional.avg_pool1d(chances_1N, span, stride=1, padding=span // 2, count_include_pad=False)[0]
        if len(hidden_NP) < allocated_rows and self.config.recent_rows:
            smooth_N[-self.config.recent_rows :] = torch.inf
        return smooth_N.argsort(descending=True, stable=True)[:count].sort().values

    def forward(self, block: Tensor, num_slots: int, allocated_rows: int) -> tuple[Tensor, Tensor]:
        """What each slot starts from, and the embedding that its output is added to. Spare slots come first."""
        source_ND, embeddings_ND, hidden_NP = block.tensor_split([self.width, 2 * self.width], dim=-1)
        picks = self.pick(hidden_NP, num_slots, allocated_rows)
        follows_gap = picks.diff(prepend=picks.new_tensor([-1])) > 1
        spare = num_slots - len(picks)
        starts_MD = functional.pad(source_ND[picks] + follows_gap[:, None] * self.after_gap, (0, 0, spare, 0))
        return starts_MD, torch.cat([self.filler.expand(spare, -1), embeddings_ND[picks]])


def _best_spans(chances_N: Tensor, count: int, span: int) -> Tensor:
    """A span may overlap those before it, and is then worth only its other rows. The last may be cut short."""
    is_free_N, left = torch.ones_like(chances_N, dtype=torch.bool), min(count, len(chances_N))
    while left:
        worth_N = (chances_N.nan_to_num() + _LEAST_WORTH) * is_free_N
        start = int(worth_N.unfold(0, min(span, len(worth_N)), 1).sum(dim=1).argmax())
        picked = start + is_free_N[start : start + span].nonzero()[:left, 0]
        is_free_N[picked], left = False, left - len(picked)
    return (~is_free_N).nonzero()[:, 0]
