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
_FLOOR = 0.1


def plan_updates(
    lessons: Sequence[Lesson], *, min_examples: int, min_targets: int, epochs: int, seed: int
) -> list[list[Lesson]]:
    """Packed once by context length, so that an update's examples cost about the same; each epoch shuffles them."""
    updates: list[list[Lesson]] = [[]]
    for lesson in sorted(lessons, key=lambda each: len(each.example.prefix_ids) + len(each.example.teacher_ids)):
        if (
            len(updates[-1]) >= min_examples
            and sum(len(each.example.target_ids) for each in updates[-1]) >= min_targets
        ):
            updates.append([])
        updates[-1].append(lesson)
    if len(updates) > 1 and len(updates[-1]) < min_examples:
        tail = updates.pop()
        updates[-1] += tail
    return [update for epoch in range(epochs) for update in random.Random(seed + epoch).sample(updates, len(updates))]


def learning_rate(peak: float, update: int, num_updates: int) -> float:
    """Linear warm-up, then a cosine down to a tenth at the last update."""
    warm_up = min(_LONGEST_WARM_UP, num_updates // 10)
    if update < warm_up:
        return peak * (update + 1) / warm_up
    done = (update - warm_up) / max(1, num_updates - 1 - warm_up)
    return peak * (_FLOOR + (1 - _FLOOR) * (1 + math.cos(math.pi * done)) / 2)


class DivergedError(RemoryError):
    """The loss or its gradient is no longer a number."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    objective: Callable[[Lesson], Tensor]
    parameters: list[nn.Parameter]
    updates: list[list[Lesson]]
    epochs: int
    validation: Sequence[Lesson]
    peak_rate: float


class Trainer:
    """Nothing random happens in an update, so the weights, moments and update count are all of its state."""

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
        self._network, self._accelerator, self._file, self._reporter = network, accelerator, snapshot_file, reporter
        self._save_every_s, self._on_save = save_every_s, on_save
        self.progress, self._saved_moments = load_snapshot(snapshot_file, network)
        self._saved_at = time.monotonic()

    def run(self, stage: Stage) -> None:
        # Not accelerator.prepare: an update is several backward passes, and a process may have none in it.
        optimizer = torch.optim.AdamW(stage.parameters, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.01)
        if list(self.progress.curves)[-1:] == [stage.name]:
            optimizer.load_state_dict(optimizer.state_dict() | {"state": self._saved_moments})
        curve, total = self.progress.curves.setdefault(stage.name, Curve()), len(stage.updates)
        if (start := len(curve.losses)) == total:
            return
        self._network.requires_grad_(False)
        for parameter in stage.parameters:
            parameter.requires_grad_(True)
        if not start:
            self._validate(stage, curve)
        with self._reporter.step(stage.name, total, start) as advance:
            for number, lessons in enumerate(stage.updates[start:], start):
                optimizer.param_groups[0]["lr"] = learning_rate(stage.peak_rate, number, total)
                curve.losses.append(self._update(stage, lessons, optimizer))
                if len(curve.losses) % (total // stage.epochs) == 0:
                    self._validate(stage, curve)
                if len(curve.losses) == total or time.monotonic() - self._saved_at >= self._save_every_s:
                    self._save(optimizer)
                recent = curve.losses[-20:]
                advance(f"loss {sum(recent) / len(recent):.3f}")

    def _update(self, stage: Stage, lessons: list[Lesson], optimizer: torch.optim.Optimizer) -> float:
        optimizer.zero_grad()
        loss, count = self._total(stage, lessons)
        # A parameter that no process used keeps no gradient, so that weight decay leaves it alone too.
        used = self._sum(torch.tensor([float(each.grad is not None) for each in stage.parameters]))
        for parameter, is_used in zip(stage.parameters, used.tolist(), strict=True):
            if is_used:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = self._sum(gradient).to(parameter) / count
        if not math.isfinite(loss + float(nn.utils.clip_grad_norm_(stage.parameters, 1))):
            raise DivergedError(f"the loss of {stage.name} is not finite; lower --learning-rate, and avoid float16")
        optimizer.step()
        return loss / count

    @torch.no_grad()
    def _validate(self, stage: Stage, curve: Curve) -> None:
        if stage.validation:
            loss, count = self._total(stage, stage.validation)
            curve.validation[len(curve.losses)] = loss / count
            self._reporter.say(f"{stage.name}: validation loss {loss / count:.4f} after {len(curve.losses)} updates")

    def _total(self, stage: Stage, lessons: Sequence[Lesson]) -> tuple[float, float]:
        """The summed loss and the positions scored, over all processes. Gradients gather if they are enabled."""
        loss, count = 0.0, 0
        for lesson in lessons[self._accelerator.process_index :: self._accelerator.num_processes]:
            losses = stage.objective(lesson)
            if losses.requires_grad:
                losses.sum().backward()
            loss, count = loss + float(losses.detach().sum()), count + len(losses)
        totals = self._sum(torch.tensor([loss, count]))
        return float(totals[0]), float(totals[1])

    def _sum(self, tensor: Tensor) -> Tensor:
        total: Tensor = self._accelerator.reduce(tensor.to(self._accelerator.device), reduction="sum")
        return total

    def _save(self, optimizer: torch.optim.Optimizer) -> None:
        now = time.monotonic()
        self.progress.seconds += now - self._saved_at
        self._saved_at = now
        if self._accelerator.is_main_process:
            save_snapshot(self._file, self.progress, self._network, optimizer)
            self._on_save(self.progress)
