"""One compaction with a `packs` checkpoint.

The worker sends the whole folded history each time, and the spans are chosen anew from it. So an
old fact is never compressed twice, and can move into the soft tokens when the notes drop it.
"""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from remory.errors import BudgetError
from remory.model.actor import Actor, BeforeStep
from remory.model.checkpoint import Checkpoint
from remory.model.encoder import Encoding
from remory.model.loading import check_fit
from remory.model.packing.network import PackingNetwork
from remory.model.packing.slots import Slots
from remory.model.source import SoftMemory, check_ids, check_inputs


class PackingEncoder:
    """Packs what the text context lacks of a history."""

    def __init__(self, actor: Actor, checkpoint: Checkpoint) -> None:
        check_fit(checkpoint.config, actor)
        assert isinstance(checkpoint.network, PackingNetwork)
        self.actor = actor
        self.config = checkpoint.config
        self.network = checkpoint.network

    def paced(self, before_step: BeforeStep, shrinkage: int = 1) -> "PackingEncoder":
        """Return one caller's view of the models, with steps `shrinkage` times smaller."""
        encoder = copy.copy(self)
        encoder.actor = self.actor.paced(before_step, shrinkage)
        return encoder

    @torch.inference_mode()
    def encode(
        self,
        prefix_ids: Sequence[int],
        history_ids: Sequence[int],
        summary_ids: Sequence[int],
        *,
        continuation_ids: Sequence[int] = (),
        previous: SoftMemory | None = None,
        branches: Sequence[SoftMemory] = (),
        max_soft_tokens: int | None = None,
    ) -> Encoding:
        """Pack `history_ids`. `continuation_ids` are the notes and turns that follow the memory.

        `previous` and `branches` are memories whose text is not at hand. Their latest rows are
        carried over as they are, and each has an equal claim with the history.
        """
        memories = [previous, *branches] if previous else list(branches)
        check_ids("the prefix", prefix_ids, self.actor)
        check_ids("the summary", summary_ids, self.actor)
        check_inputs(self.config, self.actor, history_ids, memories, branches)
        room = self._whole_nodes(max_soft_tokens)
        claim = room // (len(memories) + bool(history_ids))
        carried = [
            memory.rows[len(memory.rows) - min(claim, len(memory.rows)) :] for memory in memories
        ]
        num_carried = sum(len(rows) for rows in carried)

        shown_ids = [*prefix_ids, *summary_ids, *continuation_ids]
        slots = self.slots_for(history_ids, shown_ids, room, num_carried)
        written = self.network.write(self.actor, slots)
        rows: Tensor = torch.cat([*(each.to(written) for each in carried), written])
        return Encoding(
            memory=SoftMemory(summary_ids, rows, (1,) * (len(rows) // self.config.node_rows)),
            source_tokens=len(history_ids) + sum(len(memory.rows) for memory in memories),
        )

    def slots_for(
        self, history_ids: Sequence[int], shown_ids: Sequence[int], room: int, num_carried: int = 0
    ) -> Slots:
        """Choose the slots, and put empty ones before them until the memory is whole nodes."""
        ratio = self.config.network.ratio
        slots = Slots.empty(0, ratio)
        if history_ids:
            slots = self.network.choose(self.actor, history_ids, shown_ids, room - num_carried)
        num_used = num_carried + len(slots)
        num_nodes = max(1, math.ceil(num_used / self.config.node_rows))
        return Slots.join([Slots.empty(num_nodes * self.config.node_rows - num_used, ratio), slots])

    def _whole_nodes(self, max_soft_tokens: int | None) -> int:
        room = min(self.config.memory_budget, max_soft_tokens or self.config.memory_budget)
        if room < self.config.node_rows:
            raise BudgetError(f"a memory needs room for {self.config.node_rows} soft tokens")
        return room - room % self.config.node_rows
