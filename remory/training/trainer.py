"""The training loop, and the schedule of its batches and learning rate."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from remory.errors import RemoryError
from remory.training.reporting import Reporter
from remory.training.run_folder import Curve, Progress, load_snapshot, save_snapshot
from remory.training.teacher import Lesson

_LONGEST_WARM_UP = 500
_FINAL_SHARE_OF_PEAK = 0.1


class DivergedError(RemoryError):
    """The loss or its gradient is no longer a number."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One part of a run, with its own loss, parameters and optimiser."""

    name: str
    objective: Callable[[Lesson], Tensor]
    parameters: list[nn.Parameter]
    updates: list[list[Lesson]]
    """The lessons of each update, over all of the epochs."""
    epochs: int
    validation: Sequence[Lesson]
    peak_rate: float

    @property
    def num_examples(self) -> int:
        return sum(len(update) for update in self.updates) // self.epochs


class Trainer:
    """Runs stages, going on from the snapshot if there is one.

    Nothing random happens in an update, so the weights, the optimiser's moments and the count of
    updates are all of the state that a snapshot needs.
    """

    def __init__(
        self,
        network: nn.Module,
        accelerator: Accelerator,
        snapshot_file: Path,
        reporter: Reporter,
        *,
        save_every_s: float,
        on_save: Callable[[Progress], None],
    ) -> None:
        self._network = network
        self._accelerator = accelerator
        self._file = snapshot_file
        self._reporter = reporter
        self._save_every_s = save_every_s
        self._on_save = on_save
        self.progress, self._saved_moments = load_snapshot(snapshot_file, network)
        self._saved_at = time.monotonic()

    def run(self, stage: Stage) -> None:
        """Make those of a stage's updates that have not been made yet."""
        # `accelerator.prepare` does not suit: an update is several backward passes, and a process
        # may have none in it.
        optimizer = torch.optim.AdamW(
            stage.parameters, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.01
        )
        latest_stage = next(reversed(self.progress.curves), None)
        if latest_stage == stage.name:
            optimizer.load_state_dict(optimizer.state_dict() | {"state": self._saved_moments})
        curve = self.progress.curves.setdefault(stage.name, Curve())
        start = len(curve.losses)
        total = len(stage.updates)
        if start == total:
            return

        self._network.requires_grad_(False)
        for parameter in stage.parameters:
            parameter.requires_grad_(True)
        if start == 0:
            self._validate(stage, curve)
        with self._reporter.step(stage.name, total, start) as advance:
            for number, lessons in enumerate(stage.updates[start:], start):
                optimizer.param_groups[0]["lr"] = learning_rate(stage.peak_rate, number, total)
                curve.losses.append(self._update(stage, lessons, optimizer))
                num_done = number + 1
                if num_done % (total // stage.epochs) == 0:
                    self._validate(stage, curve)
                if num_done == total or time.monotonic() - self._saved_at >= self._save_every_s:
                    self._save(optimizer)
                recent = curve.losses[-20:]
                advance(f"loss {sum(recent) / len(recent):.3f}")

    def _update(
        self, stage: Stage, lessons: list[Lesson], optimizer: torch.optim.Optimizer
    ) -> float:
        """Take one step of the optimiser, and return the mean loss before it."""
        optimizer.zero_grad()
        loss, count = self._total_loss(stage, lessons)
        # A parameter that no process used keeps no gradient, so weight decay leaves it alone too.
        used_here = [float(parameter.grad is not None) for parameter in stage.parameters]
        used = self._sum(torch.tensor(used_here))
        for parameter, is_used in zip(stage.parameters, used.tolist(), strict=True):
            if is_used:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = self._sum(gradient).to(parameter) / count
        gradient_norm = float(nn.utils.clip_grad_norm_(stage.parameters, 1))
        if not math.isfinite(loss + gradient_norm):
            raise DivergedError(
                f"the loss of {stage.name} is not finite; lower --learning-rate, and avoid float16"
            )
        optimizer.step()
        return loss / count

    @torch.no_grad()
    def _validate(self, stage: Stage, curve: Curve) -> None:
        if stage.validation:
            loss, count = self._total_loss(stage, stage.validation)
            curve.validation[len(curve.losses)] = loss / count
            self._reporter.say(
                f"{stage.name}: validation loss {loss / count:.4f} "
                f"after {len(curve.losses)} updates"
            )

    def _total_loss(self, stage: Stage, lessons: Sequence[Lesson]) -> tuple[float, float]:
        """Return the summed loss and the number of positions scored, over all processes.

        If gradients are enabled, this process's accumulate in the parameters.
        """
        loss = 0.0
        count = 0
        for lesson in lessons[self._accelerator.process_index :: self._accelerator.num_processes]:
            losses = stage.objective(lesson)
            if losses.requires_grad:
                losses.sum().backward()
            loss += float(losses.detach().sum())
            count += len(losses)
        totals = self._sum(torch.tensor([loss, count]))
        return float(totals[0]), float(totals[1])

    def _sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over all processes."""
        tensor = tensor.to(self._accelerator.device)
        total: Tensor = self._accelerator.reduce(tensor, reduction="sum")
        return total

    def _save(self, optimizer: torch.optim.Optimizer) -> None:
        now = time.monotonic()
        self.progress.seconds += now - self._saved_at
        self._saved_at = now
        if self._accelerator.is_main_process:
            save_snapshot(self._file, self.progress, self._network, optimizer)
            self._on_save(self.progress)


def plan_updates(
    lessons: Sequence[Lesson], *, min_examples: int, min_targets: int, epochs: int, seed: int
) -> list[list[Lesson]]:
    """Return the lessons of each update, for all of the epochs.

    Lessons are packed once by context length, so that an update's examples cost about the same.
    Each epoch shuffles the updates.
    """
    updates: list[list[Lesson]] = [[]]
    for lesson in sorted(lessons, key=_context_length):
        update = updates[-1]
        num_targets = sum(len(each.example.target_ids) for each in update)
        if len(update) >= min_examples and num_targets >= min_targets:
            updates.append([])
        updates[-1].append(lesson)
    if len(updates) > 1 and len(updates[-1]) < min_examples:
        too_few = updates.pop()
        updates[-1] += too_few

    schedule = []
    for epoch in range(epochs):
        schedule += random.Random(seed + epoch).sample(updates, len(updates))
    return schedule


def learning_rate(peak: float, update: int, num_updates: int) -> float:
    """Return an update's rate: a linear warm-up, then a cosine down to a tenth at the last one."""
    warm_up = min(_LONGEST_WARM_UP, num_updates // 10)
    if update < warm_up:
        return peak * (update + 1) / warm_up
    done = (update - warm_up) / max(1, num_updates - 1 - warm_up)
    above_final = (1 - _FINAL_SHARE_OF_PEAK) * (1 + math.cos(math.pi * done)) / 2
    return peak * (_FINAL_SHARE_OF_PEAK + above_final)


def _context_length(lesson: Lesson) -> int:
    return len(lesson.example.prefix_ids) + len(lesson.example.teacher_ids)
