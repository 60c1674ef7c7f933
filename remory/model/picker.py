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
    """Scores a block's rows, and starts each slot from one of the best."""

    def __init__(self, config: PickerConfig, feature_width: int, width: int) -> None:
        super().__init__()
        self.config = config
        self.width = width
        self.fc = nn.Linear(feature_width, config.hidden_size, bias=False)
        self.context = nn.Conv1d(
            config.hidden_size, config.hidden_size, config.kernel_size, padding="same"
        )
        self.score = nn.Linear(config.hidden_size, 1)
        # One row for full blocks and one for short ones, whose end is the end of what was folded.
        self.recency = nn.Parameter(torch.zeros(2, _RECENCY_BUCKETS, config.hidden_size))
        self.after_gap = nn.Parameter(torch.zeros(width))
        self.filler = nn.Parameter(torch.zeros(width))

    def scoring_parameters(self) -> list[nn.Parameter]:
        """Return the parameters behind the scores. Picks have no gradient, so these train apart."""
        return [
            *self.fc.parameters(),
            *self.context.parameters(),
            *self.score.parameters(),
            self.recency,
        ]

    def scores(self, hidden_NP: Tensor, allocated_rows: int) -> Tensor:
        """Return the log-odds that each row of one block is worth keeping."""
        rows_from_end_N = torch.arange(len(hidden_NP), 0, -1, device=hidden_NP.device)
        buckets_N = rows_from_end_N.log2().long().clamp(max=_RECENCY_BUCKETS - 1)
        mixed_NP = self.context(functional.gelu(hidden_NP).T).T + hidden_NP
        is_short = len(hidden_NP) < allocated_rows
        mixed_NP = mixed_NP + self.recency[int(is_short), buckets_N]
        scores_N: Tensor = self.score(functional.gelu(mixed_NP))[:, 0]
        return scores_N

    @torch.no_grad()
    def pick(self, hidden_NP: Tensor, count: int, allocated_rows: int) -> Tensor:
        """Return the indices of the best `count` rows, in reading order."""
        chances_N = self.scores(hidden_NP, allocated_rows).float().sigmoid()
        span = self.config.span
        if self.config.whole_spans:
            return _best_spans(chances_N, count, span)
        smooth_N = functional.avg_pool1d(
            chances_N[None], span, stride=1, padding=span // 2, count_include_pad=False
        )[0]
        if len(hidden_NP) < allocated_rows and self.config.recent_rows:
            smooth_N[-self.config.recent_rows :] = torch.inf
        best = smooth_N.argsort(descending=True, stable=True)[:count]
        return best.sort().values

    def forward(self, block: Tensor, num_slots: int, allocated_rows: int) -> tuple[Tensor, Tensor]:
        """Return what each slot starts from, and the embedding that its output is added to.

        If the block has fewer rows than there are slots, the spare slots come first.
        """
        boundaries = [self.width, 2 * self.width]
        source_ND, embeddings_ND, hidden_NP = block.tensor_split(boundaries, dim=-1)
        picks = self.pick(hidden_NP, num_slots, allocated_rows)
        follows_gap = picks.diff(prepend=picks.new_tensor([-1])) > 1
        picked_rows = source_ND[picks] + follows_gap[:, None] * self.after_gap
        num_spare = num_slots - len(picks)
        starts_MD = functional.pad(picked_rows, (0, 0, num_spare, 0))
        anchors_MD = torch.cat([self.filler.expand(num_spare, -1), embeddings_ND[picks]])
        return starts_MD, anchors_MD


def _best_spans(chances_N: Tensor, count: int, span: int) -> Tensor:
    """Pick the best span again and again until `count` rows are picked, and return their indices.

    A span may overlap those before it, and is then worth only its other rows. The last span may be
    cut short.
    """
    is_free_N = torch.ones_like(chances_N, dtype=torch.bool)
    num_left = min(count, len(chances_N))
    while num_left:
        worth_N = (chances_N.nan_to_num() + _LEAST_WORTH) * is_free_N
        worth_by_start = worth_N.unfold(0, min(span, len(worth_N)), 1).sum(dim=1)
        start = int(worth_by_start.argmax())
        picked = start + is_free_N[start : start + span].nonzero()[:num_left, 0]
        is_free_N[picked] = False
        num_left -= len(picked)
    return (~is_free_N).nonzero()[:, 0]
