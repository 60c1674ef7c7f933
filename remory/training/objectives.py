"""What training minimises: the loss of each stage, and the picker's targets.

The paper's loss is reverse KL over the whole vocabulary, weighted towards a reply's first tokens.
Shapes: T targets, D width, V vocabulary.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from remory.model.actor import Actor
from remory.model.encoder import Encoder
from remory.model.tokens import Tokens
from remory.training.examples import Example
from remory.training.student import PrefixCache, Student, read_targets
from remory.training.teacher import Lesson

POSITIONS_AT_ONCE = 128
"""Logits are computed for at most this many targets at a time."""

_FADE_PER_TURN = 0.7
_WORTH_OF_LATEST_TEXT = 0.25
# A picker finds a turn a token or two late, which would cut its framing.
_LEAD_TOKENS = 2


@dataclass(frozen=True)
class Objectives:
    """Each stage's loss for one lesson, with a value for each position that is scored."""

    encoder: Encoder
    prefixes: PrefixCache

    def picking(self, lesson: Lesson) -> Tensor:
        """Return the cross-entropy of the picker's scores against the tokens' worth.

        The actor does not run.
        """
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

    def reconstruction(self, lesson: Lesson) -> Tensor:
        """Return Stage I's loss, for a memory of the whole passage with no summary and no depth."""
        network = self.encoder.network
        config = self.encoder.config
        with self._mixed_precision():
            source = network.project(self._features(lesson))
            allocated_rows = math.ceil(len(source) / config.block_tokens) * config.block_tokens
            rows = network([source], allocated_rows, [], None)[0]
        memory = Tokens([config.layout.placeholder] * len(rows), ((0, rows),))
        state = self.prefixes.state_of(lesson.example).fork()
        return self._loss(read_targets(self.encoder.actor, state, memory, lesson.example), lesson)

    def residual(self, lesson: Lesson) -> Tensor:
        """Return Stage II's loss, for the memory and the prompt that the service would make."""
        prefix = self.prefixes.state_of(lesson.example)
        student = Student(self.encoder, prefix, lesson.example)
        with self._mixed_precision():
            rows = self.encoder.encode_features(
                self._features(lesson),
                student.summary_states,
                prefix,
                lesson.example.max_soft_tokens,
            )
        return self._loss(student.final_states(rows), lesson)

    def _features(self, lesson: Lesson) -> Tensor:
        return self.encoder.features_of(Tokens(lesson.example.history_ids), lesson.taps().float())

    def _loss(self, student_states: Tensor, lesson: Lesson) -> Tensor:
        losses = reverse_kl(self.encoder.actor, student_states, lesson.final_states())
        return losses * position_weights(len(losses)).to(losses)

    def _mixed_precision(self) -> torch.autocast:
        """Compute in bfloat16 beside an actor that does. The network's weights stay in float32."""
        device = self.encoder.network.mask_embedding.device
        is_bfloat16 = self.encoder.actor.dtype == torch.bfloat16
        return torch.autocast(device.type, torch.bfloat16, enabled=is_bfloat16)


def reverse_kl(actor: Actor, student_TD: Tensor, teacher_TD: Tensor) -> Tensor:
    """Return KL(student || teacher) for each target, from their final states.

    Logits exist for one slice of the targets at a time, in the backward pass too.
    """

    def of_slice(student: Tensor, teacher: Tensor) -> Tensor:
        return divergence(log_probabilities(actor, student), log_probabilities(actor, teacher))

    if len(student_TD) <= POSITIONS_AT_ONCE:
        return of_slice(student_TD, teacher_TD)
    slices = zip(
        student_TD.split(POSITIONS_AT_ONCE), teacher_TD.split(POSITIONS_AT_ONCE), strict=True
    )
    return torch.cat([checkpoint(of_slice, *pair, use_reentrant=False) for pair in slices])


def divergence(one_TV: Tensor, other_TV: Tensor) -> Tensor:
    """Return KL(one || other) at each position, from log-probabilities."""
    return (one_TV.exp() * (one_TV - other_TV)).sum(dim=-1)


def log_probabilities(actor: Actor, final_TD: Tensor) -> Tensor:
    return actor.logits_of(final_TD).float().log_softmax(dim=-1)


def position_weights(count: int) -> Tensor:
    """Return the paper's weight for each of a reply's tokens. Their mean is 1."""
    weights_T = 1 + (1 + torch.arange(count) / 64).rsqrt()
    return weights_T / weights_T.mean()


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
