"""What training minimises for `picks`, `q1` and `q2`, which read the actor's features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from remory.model.encoder import Encoder
from remory.model.source import SoftMemory
from remory.model.tokens import Tokens
from remory.training.examples import Example
from remory.training.losses import lesson_losses, mixed_precision
from remory.training.student import PrefixCache, read_together
from remory.training.teacher import Lesson

_FADE_PER_TURN = 0.7
_WORTH_OF_LATEST_TEXT = 0.25
# A picker finds a turn a token or two late, which would cut its framing.
_LEAD_TOKENS = 2


@dataclass(frozen=True)
class Objectives:
    """Each stage's loss for some lessons, with a value for each position that is scored."""

    encoder: Encoder
    prefixes: PrefixCache

    def picking(self, lessons: Sequence[Lesson]) -> Tensor:
        """Return the cross-entropy of the picker's scores against the tokens' worth.

        The actor does not run.
        """
        return torch.cat([self._picking(lesson) for lesson in lessons])

    def warm_up(self, lessons: Sequence[Lesson]) -> Tensor:
        """Return how far each soft token is from a blend of its own tokens' embeddings.

        The paper starts from a pretrained drafter. Random weights give rows that the actor cannot
        read at all, so its gradient says little. It can half read a blend, and need not run here.
        """
        actor = self.encoder.actor
        ratio = self.encoder.config.network.ratio
        losses = []
        for lesson in lessons:
            rows = self._passage_rows(lesson).float()
            embeddings = actor.embed(Tokens(lesson.example.history_ids)).to(rows)
            mean = self._mean_embedding.to(rows)
            # Slots past the passage's end are taught the mean, which says nothing.
            num_missing = len(rows) * ratio - len(embeddings)
            centred = functional.pad(embeddings - mean, (0, 0, 0, num_missing))
            blends = mean + centred.unflatten(0, (-1, ratio)).sum(dim=1) / math.sqrt(ratio)
            size = self.encoder.network.output_embedding_rms
            losses.append(((rows - blends) / size).square().mean(dim=1))
        return torch.cat(losses)

    def reconstruction(self, lessons: Sequence[Lesson]) -> Tensor:
        """Return Stage I's loss, for memories of whole passages with no summary and no depth."""
        return self._loss([self._passage_memory(lesson) for lesson in lessons], lessons)

    def residual(self, lessons: Sequence[Lesson]) -> Tensor:
        """Return Stage II's loss, for the memories and the prompts that the service would make."""
        return self._loss([self.memory(lesson) for lesson in lessons], lessons)

    def memory(self, lesson: Lesson) -> Tokens:
        """Return the summary and the soft tokens, in their envelopes."""
        example = lesson.example
        prefix = self.prefixes.state_of(example)
        with torch.no_grad():
            summary_states = self.encoder.summary_states(prefix.fork(), example.summary_ids)
        with self._mixed_precision():
            rows = self.encoder.encode_features(
                self._features(lesson), summary_states, prefix, example.max_soft_tokens
            )
        return SoftMemory(example.summary_ids, rows, ()).in_envelopes(self.encoder.config.layout)

    def _picking(self, lesson: Lesson) -> Tensor:
        picker = self.encoder.network.picker
        assert picker, "only a network with a picker has this stage"
        size = self.encoder.config.block_tokens
        node_rows = self.encoder.config.node_rows
        worth = worth_of_tokens(lesson.example, picker.config.span).to(picker.filler)
        with self._mixed_precision():
            hidden = picker.fc(lesson.taps().to(picker.filler))
            # Here a block is the indices of its rows.
            blocks = list(torch.arange(len(hidden), device=hidden.device).split(size))
            if len(blocks) > 1:
                # The leaves' picks, side by side, stand in for what a parent reads.
                picks = [block[picker.pick(hidden[block], node_rows, size)] for block in blocks]
                blocks.append(torch.cat(picks)[-size:])
            scores = torch.cat([picker.scores(hidden[block], size) for block in blocks]).float()
        labels = worth[torch.cat(blocks)].float()
        return functional.binary_cross_entropy_with_logits(scores, labels, reduction="none")

    @cached_property
    def _mean_embedding(self) -> Tensor:
        return self.encoder.actor.sample_embeddings().mean(dim=0)

    def _passage_memory(self, lesson: Lesson) -> Tokens:
        rows = self._passage_rows(lesson)
        return Tokens([self.encoder.config.layout.placeholder] * len(rows), ((0, rows),))

    def _passage_rows(self, lesson: Lesson) -> Tensor:
        network = self.encoder.network
        config = self.encoder.config
        with self._mixed_precision():
            source = network.project(self._features(lesson))
            allocated_rows = math.ceil(len(source) / config.block_tokens) * config.block_tokens
            rows: Tensor = network([source], allocated_rows, [], None)[0]
        return rows

    def _features(self, lesson: Lesson) -> Tensor:
        taps = lesson.taps().to(self.encoder.network.mask_embedding.device).float()
        return self.encoder.features_of(Tokens(lesson.example.history_ids), taps)

    def _loss(self, memories: Sequence[Tokens], lessons: Sequence[Lesson]) -> Tensor:
        actor = self.encoder.actor
        examples = [lesson.example for lesson in lessons]
        return lesson_losses(
            actor, read_together(actor, self.prefixes, memories, examples), lessons
        )

    def _mixed_precision(self) -> torch.autocast:
        return mixed_precision(self.encoder.actor, self.encoder.network.mask_embedding.device)


def worth_of_tokens(example: Example, span: int) -> Tensor:
    """Return the picker's target for each folded token, from 0 to 1.

    The first `span` tokens of each reply are worth keeping, and older replies less. A span runs on
    past a short reply, into the result of its call.
    """
    worth = torch.zeros(len(example.history_ids))
    worth[-span:] = _WORTH_OF_LATEST_TEXT
    lead = min(_LEAD_TOKENS, span // 8)
    for age, reply_start in enumerate(reversed(example.reply_starts)):
        start = max(0, reply_start - lead)
        worth[start : start + span].clamp_(min=_FADE_PER_TURN**age)
    return worth
