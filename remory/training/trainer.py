"""The training loop, for one process or several."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from remory.errors import RemoryError
from remory.training.reporting import Reporter
from remory.training.schedule import learning_rate
from remory.training.snapshot import Curve, Progress, load_snapshot, save_snapshot
from remory.training.teacher import Lesson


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
