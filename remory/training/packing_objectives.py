"""What training minimises for `packs`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from remory.model.packing.encoder import PackingEncoder
from remory.model.packing.phrases import PHRASE_TOKENS, phrases_of
from remory.model.packing.scorer import describe
from remory.model.packing.slots import Slots
from remory.model.packing.spans import Worth
from remory.model.source import SoftMemory
from remory.model.tokens import Tokens
from remory.training.examples import Example
from remory.training.losses import cross_entropy, lesson_losses, mixed_precision
from remory.training.quizzes import Quiz
from remory.training.student import PrefixCache, read_together
from remory.training.teacher import Lesson

_FADE_PER_REPLY = 0.5
_LONGEST_SKIP = 3000


@dataclass(frozen=True)
class PackingObjectives:
    """Each stage's loss, with a value for each position that is scored."""

    encoder: PackingEncoder
    prefixes: PrefixCache
    opening_ids: list[int]
    """The start of a quiz's prompt."""
    reply_opening_ids: list[int]
    _chosen: dict[tuple[int, int], Slots] = field(default_factory=dict)

    def picking(self, lessons: Sequence[Lesson]) -> Tensor:
        """Return the cross-entropy of the scorer against what the next replies repeated."""
        network = self.encoder.network
        losses = []
        for lesson in lessons:
            example = lesson.example
            described = describe(
                np.array(example.packed_ids), np.array(example.shown_ids), network.table
            )
            scores = network.score(self.encoder.actor, described)
            labels = torch.from_numpy(repeated_tokens(example)).to(scores)
            losses.append(
                functional.binary_cross_entropy_with_logits(scores, labels, reduction="none")
            )
        return torch.cat(losses)

    def reconstruction(self, quizzes: Sequence[Quiz]) -> Tensor:
        """Return Stage I's loss: the cross-entropy of the quotations, which needs no teacher."""
        actor = self.encoder.actor
        layout = self.encoder.config.layout
        before = [*self.opening_ids, *layout.memory_before]
        batch = []
        for quiz, rows in zip(quizzes, self._write([quiz.slots for quiz in quizzes]), strict=True):
            after = [
                *layout.memory_after,
                *self.reply_opening_ids,
                *quiz.text.tolist(),
                *quiz.quotations.tolist(),
            ]
            ids = [*before, *[layout.placeholder] * len(rows), *after]
            batch.append(Tokens(ids, ((len(before), rows),)))

        shape = (len(batch), max(len(tokens) for tokens in batch))
        positions = np.tile(np.arange(shape[1]), (len(batch), 1))
        weights = np.zeros(shape, dtype=np.int64)
        for row, (quiz, tokens) in enumerate(zip(quizzes, batch, strict=True)):
            # In a real context a long prefix comes before the memory, and notes come after it.
            longest_skip = max(0, min(_LONGEST_SKIP, (actor.context_limit - len(tokens)) // 2))
            memory_end = len(before) + len(quiz.slots) + len(layout.memory_after)
            positions[row, len(self.opening_ids) : len(tokens)] += int(longest_skip * quiz.skips[0])
            positions[row, memory_end : len(tokens)] += int(longest_skip * quiz.skips[1])
            # Each token is predicted at the position before it.
            weights[row, len(tokens) - len(quiz.weights) - 1 : len(tokens) - 1] = quiz.weights

        scored = torch.from_numpy(np.flatnonzero(weights))
        targets = np.concatenate([quiz.quotations[quiz.weights > 0] for quiz in quizzes])
        device = self.encoder.network.embedding_mean.device
        # These are sent ahead of the pass, since a copy to a GPU waits for all that it is doing.
        scored_weights = torch.from_numpy(weights[weights > 0]).to(device)
        scored = scored.to(device)
        target_ids = torch.from_numpy(targets).to(device)
        final = actor.read_batch(batch, torch.from_numpy(positions)).flatten(0, 1)
        losses = cross_entropy(actor, final.index_select(0, scored.to(final.device)), target_ids)
        return losses * scored_weights.to(losses)

    def residual(self, lessons: Sequence[Lesson]) -> Tensor:
        """Return Stage II's loss, for the memories and the prompts that the service would make."""
        actor = self.encoder.actor
        examples = [lesson.example for lesson in lessons]
        all_rows = self._write([self._slots(example) for example in examples])
        memories = [
            SoftMemory(example.summary_ids, rows, ()).in_envelopes(self.encoder.config.layout)
            for example, rows in zip(examples, all_rows, strict=True)
        ]
        return lesson_losses(
            actor, read_together(actor, self.prefixes, memories, examples), lessons
        )

    def _slots(self, example: Example) -> Slots:
        """The scorer is trained by now, so each example's choice is made once."""
        key = (
            hash(tuple(example.packed_ids)),
            hash((*example.shown_ids, example.max_soft_tokens)),
        )
        if key not in self._chosen:
            self._chosen[key] = self.encoder.slots_for(
                example.packed_ids, example.shown_ids, example.max_soft_tokens
            )
        return self._chosen[key]

    def _write(self, memories: Sequence[Slots]) -> Sequence[Tensor]:
        """Return each memory's rows. Spans do not affect each other, so one pass writes all."""
        network = self.encoder.network
        with mixed_precision(self.encoder.actor, network.embedding_mean.device):
            rows = network.write(self.encoder.actor, Slots.join(memories))
        return torch.split(rows, [len(slots) for slots in memories])


def repeated_tokens(example: Example) -> Worth:
    """Return the scorer's target for each folded token, from 0 to 1.

    It is 1 in a phrase that the scored reply repeats, and less if only a later reply does.
    """
    phrases = phrases_of(np.array(example.packed_ids))
    worth = np.zeros(len(phrases), dtype=np.float32)
    # What opens a reply is a phrase together with the turn's framing.
    opening = [*example.continuation_ids[1 - PHRASE_TOKENS :], *example.target_ids]
    for age, reply in [(0, opening), *enumerate(example.next_replies)]:
        ends = np.flatnonzero(np.isin(phrases, phrases_of(np.array(reply, dtype=np.int64))))
        for offset in range(PHRASE_TOKENS):
            places = (ends - offset).clip(min=0)
            worth[places] = np.maximum(worth[places], _FADE_PER_REPLY**age)
    return worth
