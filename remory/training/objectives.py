"""What each stage minimises. Each gives one loss for every position that it scores."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from remory.model.encoder import Encoder
from remory.model.tokens import Tokens
from remory.training.loss import position_weights, reverse_kl
from remory.training.prefixes import PrefixCache
from remory.training.student import Student, read_targets
from remory.training.teacher import Lesson
from remory.training.worth import worth_of_tokens


@dataclass(frozen=True)
class Objectives:
    encoder: Encoder
    prefixes: PrefixCache

    def picking(self, lesson: Lesson) -> Tensor:
        """Cross-entropy of the picker's scores against the tokens' worth. The actor does not run."""
        picker, size = self.encoder.network.picker, self.encoder.config.block_tokens
        assert picker, "only a network with a picker has this stage"
        worth = worth_of_tokens(lesson.example, picker.config.span).to(picker.filler)
        with self._mixed_precision():
            hidden = picker.fc(lesson.taps().to(picker.filler))
            blocks = list(torch.arange(len(hidden), device=hidden.device).split(size))
            if len(blocks) > 1:
                # The leaves' picks, side by side, stand in for what a parent reads.
                picks = (block[picker.pick(hidden[block], self.encoder.config.node_rows, size)] for block in blocks)
                blocks.append(torch.cat(list(picks))[-size:])
            scores = torch.cat([picker.scores(hidden[block], size) for block in blocks]).float()
        labels = worth[torch.cat(blocks)].float()
        return functional.binary_cross_entropy_with_logits(scores, labels, reduction="none")

    def reconstruction(self, lesson: Lesson) -> Tensor:
        """Stage I: one call over the whole passage, with no summary and no depth."""
        encoder, example, size = self.encoder, lesson.example, self.encoder.config.block_tokens
        with self._mixed_precision():
            source = encoder.network.project(self._features(lesson))
            rows = encoder.network([source], -(-len(source) // size) * size, [], None)[0]
        memory = Tokens([encoder.config.layout.placeholder] * len(rows), ((0, rows),))
        return self._loss(read_targets(encoder.actor, self.prefixes.state_of(example).fork(), memory, example), lesson)

    def residual(self, lesson: Lesson) -> Tensor:
        """Stage II: the memory that the service would make, in the layout that it resumes from."""
        prefix = self.prefixes.state_of(lesson.example)
        student = Student(self.encoder, prefix, lesson.example)
        with self._mixed_precision():
            rows = self.encoder.encode_features(
                self._features(lesson), student.summary_states, prefix, lesson.example.max_soft_tokens
            )
        return self._loss(student.final_states(rows), lesson)

    def _features(self, lesson: Lesson) -> Tensor:
        return self.encoder.features_of(Tokens(lesson.example.history_ids), lesson.taps().float())

    def _loss(self, student_states: Tensor, lesson: Lesson) -> Tensor:
        losses = reverse_kl(self.encoder.actor, student_states, lesson.final_states())
        return losses * position_weights(len(losses)).to(losses)

    def _mixed_precision(self) -> torch.autocast:
        """The network's weights stay in float32, and it computes in bfloat16 beside an actor that does."""
        device, is_half = self.encoder.network.mask_embedding.device, self.encoder.actor.dtype == torch.bfloat16
        return torch.autocast(device.type, torch.bfloat16, enabled=is_half)
