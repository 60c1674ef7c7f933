"""Measuring the share of the room at which a network's soft tokens do best."""

from collections.abc import Callable, Sequence

from torch import Tensor

from remory.training.lessons import Curriculum
from remory.training.options import SHARES
from remory.training.stage import in_passes
from remory.training.teacher import Lesson
from remory.training.trainer import Trainer


def losses_by_share(
    residual: Callable[[Sequence[Lesson]], Tensor],
    curriculum: Curriculum,
    trainer: Trainer,
    pass_tokens: int,
) -> dict[float, float]:
    """Return Stage II's loss at each share, on the validation turns that all shares can serve."""
    by_share = {
        share: {_turn(lesson): lesson for lesson in curriculum.validation_at(share)}
        for share in SHARES
    }
    turns = [
        turn for turn in by_share[SHARES[0]] if all(turn in each for each in by_share.values())
    ]
    if not turns:
        return {}
    losses = {}
    for share, lessons in by_share.items():
        passes = in_passes(residual, [lessons[turn] for turn in turns], pass_tokens)
        losses[share] = trainer.mean_loss(passes)
        curriculum.reporter.say(
            f"With {share:.1%} of the room as soft tokens: validation loss {losses[share]:.4f}"
        )
    return losses


def _turn(lesson: Lesson) -> tuple[str, int]:
    return lesson.example.conversation.content_hash, len(lesson.example.teacher_ids)
