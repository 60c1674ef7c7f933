"""The training loop. Each stage ends with the weights that did best on the validation tasks."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from remory.errors import RemoryError
from remory.training.reporting import Reporter
from remory.training.run_folder import Curve, Progress, load_snapshot, save_snapshot
from remory.training.stage import Pass, Stage, learning_rate

_MOST_VALIDATIONS = 8
_GUARD_TOLERANCE = 1.1


class DivergedError(RemoryError):
    """The loss or its gradient is no longer a number."""


class Trainer:
    """Runs stages, going on from the snapshot if there is one.

    An update depends only on its number, so the weights, the optimisers' moments and the count of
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
        self._snapshot = load_snapshot(snapshot_file, network)
        self._saved_at = time.monotonic()

    @property
    def progress(self) -> Progress:
        return self._snapshot.progress

    def run(self, stage: Stage) -> None:
        """Make those of a stage's updates that have not been made yet."""
        curve = self.progress.curves.setdefault(stage.name, Curve())
        start = len(curve.losses)
        total = len(stage.updates)
        if start == total:
            return

        self._network.requires_grad_(False)
        for parameter in stage.parameters:
            parameter.requires_grad_(True)
        # `accelerator.prepare` does not suit: an update is several backward passes, and a process
        # may have none in it.
        optimizers, peak_rates = zip(*stage.optimizers(), strict=True)
        if start == 0:
            self._validate(stage, curve)
        else:
            for index, optimizer in enumerate(optimizers):
                state = self._snapshot.moments[index]
                optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

        validated_after = _validation_points(stage)
        with self._reporter.step(stage.name, total, start) as advance:
            for number, passes in enumerate(stage.updates[start:], start):
                began = time.monotonic()
                for optimizer, peak_rate in zip(optimizers, peak_rates, strict=True):
                    optimizer.param_groups[0]["lr"] = learning_rate(peak_rate, number, total)
                curve.losses.append(round(self._update(stage, passes, optimizers), 5))
                curve.tokens += sum(each.num_tokens for each in passes)
                curve.seconds += time.monotonic() - began

                num_done = number + 1
                if num_done in validated_after:
                    self._validate(stage, curve)
                if num_done == total and stage.validation:
                    self._network.load_state_dict(self._snapshot.best)
                if num_done == total or time.monotonic() - self._saved_at >= self._save_every_s:
                    self._save(optimizers)
                recent = curve.losses[-20:]
                speed = f"{curve.tokens / curve.seconds:,.0f} tokens/s"
                advance(f"loss {sum(recent) / len(recent):.3f}, {speed}")

    @torch.no_grad()
    def mean_loss(self, passes: Sequence[Pass]) -> float:
        loss, count = self._total_loss(passes)
        return loss / count

    def _update(
        self, stage: Stage, passes: list[Pass], optimizers: Sequence[torch.optim.Optimizer]
    ) -> float:
        """Take one step of the optimisers, and return the mean loss before it."""
        self._network.zero_grad()
        loss, count = self._total_loss(passes)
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
        for optimizer in optimizers:
            optimizer.step()
        return loss / count

    def _validate(self, stage: Stage, curve: Curve) -> None:
        """Measure the present weights, and remember them if they are the stage's best."""
        if not stage.validation:
            return
        num_done = len(curve.losses)
        loss = self.mean_loss(stage.validation)
        curve.validation[num_done] = loss
        self._reporter.say(f"{stage.name}: validation loss {loss:.4f} after {num_done} updates")
        if stage.guard:
            curve.guard[num_done] = self.mean_loss(stage.guard)
            self._reporter.say(f"{stage.name}: loss on quizzes {curve.guard[num_done]:.4f}")
            if curve.guard[num_done] > _GUARD_TOLERANCE * curve.guard[0]:
                return
        if curve.kept is None or loss < curve.validation[curve.kept]:
            curve.kept = num_done
            weights = self._network.state_dict()
            self._snapshot.best = {
                name: each.to("cpu", copy=True) for name, each in weights.items()
            }

    def _total_loss(self, passes: Sequence[Pass]) -> tuple[float, float]:
        """Return the summed loss and the number of positions scored, over all processes.

        If gradients are enabled, this process's accumulate in the parameters.
        """
        sums = []
        count = 0
        for each in passes[self._accelerator.process_index :: self._accelerator.num_processes]:
            losses = each.losses()
            if losses.requires_grad:
                losses.sum().backward()
            # Reading the sum here would make a GPU idle while the next pass is prepared.
            sums.append(losses.detach().sum())
            count += len(losses)
        totals = self._sum(torch.tensor([float(sum(sums)), count]))
        return float(totals[0]), float(totals[1])

    def _sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over all processes."""
        tensor = tensor.to(self._accelerator.device)
        total: Tensor = self._accelerator.reduce(tensor, reduction="sum")
        return total

    def _save(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        now = time.monotonic()
        self.progress.seconds += now - self._saved_at
        self._saved_at = now
        if self._accelerator.is_main_process:
            states = (optimizer.state_dict()["state"] for optimizer in optimizers)
            self._snapshot.moments = dict(enumerate(states))
            save_snapshot(self._file, self._snapshot, self._network)
            self._on_save(self.progress)


def _validation_points(stage: Stage) -> set[int]:
    """Return the numbers of updates after which to validate. They include the last.

    Between two of them, training reads at least twice as many tokens as validation does.
    """
    trained = sum(each.num_tokens for update in stage.updates for each in update)
    validated = sum(each.num_tokens for each in (*stage.validation, *stage.guard))
    count = max(1, min(_MOST_VALIDATIONS, trained // max(1, 2 * validated)))
    return {math.ceil(len(stage.updates) * step / count) for step in range(1, count + 1)}
