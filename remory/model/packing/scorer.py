"""Estimating which tokens of the history the agent's next replies will repeat.

Shapes: N tokens, D the actor's width, P the scorer's width, F features.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from remory.model.packing.kinds import Flags, Ids, Kind, in_values
from remory.model.packing.phrases import PHRASE_TOKENS, phrases_of

_PHRASE_LENGTHS = (1, 2, PHRASE_TOKENS)
_LATEST_TOKENS = 128
"""This much of the context's end stands for what the agent is busy with."""
_NUM_FEATURES = 4 * len(_PHRASE_LENGTHS) + len(Kind) + 4
_KERNEL_SIZE = 5
_DILATIONS = (1, 4, 16)


@dataclass(frozen=True)
class Described:
    """The history's tokens as the scorer reads them."""

    ids: Ids
    role_ids: Ids
    """For each token, the one that follows the last control token. It names the turn's role."""
    features: NDArray[np.float32]

    def __getitem__(self, part: slice) -> "Described":
        return Described(self.ids[part], self.role_ids[part], self.features[part])


def describe(history: Ids, shown: Ids, table: Flags) -> Described:
    """Relate each token to the rest of the history, and to the text context, which is `shown`."""
    kinds = table[history]
    places = np.arange(len(history))
    turn_starts = np.maximum.accumulate(np.where(kinds[:, Kind.CONTROL], places, 0))
    later_controls = np.cumsum(kinds[::-1, Kind.CONTROL])[::-1]
    columns = [
        *kinds.T,
        in_values(kinds),
        _log_scale(len(history) - places),
        _log_scale(places - turn_starts),
        _log_scale(later_controls),
    ]
    for length in _PHRASE_LENGTHS:
        phrases = phrases_of(history, length)
        shown_phrases = phrases_of(shown, length)
        _, ages, which, counts = np.unique(
            phrases[::-1], return_index=True, return_inverse=True, return_counts=True
        )
        columns += [
            np.isin(phrases, shown_phrases),
            np.isin(phrases, shown_phrases[-_LATEST_TOKENS:]),
            _log_scale(counts[which][::-1]),
            # How long ago the phrase last occurred.
            _log_scale(ages[which][::-1]),
        ]
    role_ids = history[np.minimum(turn_starts + 1, len(history) - 1)]
    return Described(history, role_ids, np.stack(columns, axis=1, dtype=np.float32))


def _log_scale(counts: Ids) -> NDArray[np.float32]:
    """Map counts to 0..2. Past 4,096 they are alike, so a long history looks like a known one."""
    return np.asarray(np.log2(1 + np.minimum(counts, 4096)) / 6, dtype=np.float32)


class Scorer(nn.Module):
    """A few convolutions over the tokens' embeddings and features."""

    def __init__(self, actor_width: int, width: int) -> None:
        super().__init__()
        self.token = nn.Linear(actor_width, width, bias=False)
        self.role = nn.Linear(actor_width, width, bias=False)
        self.features = nn.Linear(_NUM_FEATURES, width)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(width, width, _KERNEL_SIZE, padding="same", dilation=dilation)
            for dilation in _DILATIONS
        )
        self.score = nn.Linear(width, 1)

    def forward(self, tokens_ND: Tensor, roles_ND: Tensor, features_NF: Tensor) -> Tensor:
        """Return the log-odds that each token is repeated."""
        # Beside hundreds of channels of embedding, the few features would be slow to count.
        embedded_NP = (self.token(tokens_ND) + self.role(roles_ND)) / 4
        hidden_NP = embedded_NP + 4 * self.features(features_NF)
        for convolution in self.convolutions:
            hidden_NP = hidden_NP + convolution(functional.gelu(hidden_NP).T).T
        scores_N: Tensor = self.score(functional.gelu(hidden_NP))[:, 0]
        return scores_N.to(torch.float32)
