"""The weights of a `packs` checkpoint: a scorer, a writer, and facts about the vocabulary."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from remory.model.actor import Actor
from remory.model.config import PackerConfig
from remory.model.packing.kinds import Flags, Ids, Kind, in_values
from remory.model.packing.scorer import Described, Scorer, describe
from remory.model.packing.slots import NO_TOKEN, Slots
from remory.model.packing.spans import choose_slots
from remory.model.packing.writer import Writer

_RECENT_HALF_LIFE = 256
_TOKENS_AT_ONCE = 8192
SCORED_PER_TOKEN_READ = 256
"""Scoring this many tokens takes no longer than the actor's reading one."""


class PackingNetwork(nn.Module):
    """Its methods take the actor for the sake of its embeddings."""

    kinds: Tensor
    embedding_mean: Tensor
    embedding_deviation: Tensor

    def __init__(self, config: PackerConfig) -> None:
        super().__init__()
        self.config = config
        self.scorer = Scorer(config.width, config.scorer_size)
        self.writer = Writer(config)
        self.register_buffer("kinds", torch.zeros(config.vocabulary_size, len(Kind)))
        self.register_buffer("embedding_mean", torch.zeros(config.width))
        self.register_buffer("embedding_deviation", torch.ones(()))

    @cached_property
    def table(self) -> Flags:
        """The kinds of each token of the vocabulary."""
        return self.kinds.bool().cpu().numpy()

    @torch.no_grad()
    def choose(
        self, actor: Actor, history_ids: Sequence[int], shown_ids: Sequence[int], room: int
    ) -> Slots:
        """Return at most `room` slots with what the text context, `shown_ids`, most lacks."""
        history = np.array(history_ids, dtype=np.int64)
        shown = np.array(shown_ids, dtype=np.int64)
        described = describe(history, shown, self.table)
        chances = []
        for start in range(0, len(history), _TOKENS_AT_ONCE):
            actor.before_step(_TOKENS_AT_ONCE // SCORED_PER_TOKEN_READ, 0)
            scores = self.score(actor, described[start : start + _TOKENS_AT_ONCE])
            chances.append(scores.sigmoid().cpu().numpy())
        worth = np.concatenate(chances)
        # The scorer knows what is quoted soon. But a value may be needed at any later time, and
        # the latest turns shape a reply that quotes none of them.
        worth += self.config.value_worth * in_values(self.table[history])
        ages = np.arange(len(history))[::-1]
        worth += self.config.recent_worth * 0.5 ** (ages / _RECENT_HALF_LIFE)
        return choose_slots(history, shown, worth, self.table, self.config.ratio, room)

    def score(self, actor: Actor, described: Described) -> Tensor:
        """Return the log-odds that the next replies repeat each token."""
        scores: Tensor = self.scorer(
            self._standardised(actor, described.ids),
            self._standardised(actor, described.role_ids),
            torch.from_numpy(described.features).to(self.embedding_mean),
        )
        return scores

    def write(self, actor: Actor, slots: Slots) -> Tensor:
        """Return the soft tokens of the slots."""
        device = self.embedding_mean.device
        is_used = torch.from_numpy(slots.ids != NO_TOKEN).to(device)
        counts = is_used.sum(dim=1)
        ids = slots.ids.clip(min=0)
        tokens = self._standardised(actor, ids) * is_used[..., None]
        opens_span = torch.from_numpy(slots.opens_span).to(device)
        written = self.writer(tokens, counts, opens_span)
        rows = self.embedding_mean + self.embedding_deviation * written
        # The actor copies a token best from its own embedding, whatever a writer would make of it.
        own = actor.embeddings_of(torch.from_numpy(ids[:, 0])).to(rows)
        return torch.where((counts == 1)[:, None], own, rows)

    def _standardised(self, actor: Actor, ids: Ids) -> Tensor:
        embeddings = actor.embeddings_of(torch.from_numpy(ids)).to(self.embedding_mean)
        return (embeddings - self.embedding_mean) / self.embedding_deviation
