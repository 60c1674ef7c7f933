"""What a run keeps in its folder: its recipe, the snapshot that it resumes from, and the plot of its losses."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from matplotlib.figure import Figure
from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from remory.errors import CorruptDataError, InvalidInputError


@contextmanager
def claim(out: Path, identity: dict[str, Any]) -> Iterator[None]:
    """Hold `out` for this run. It must be new, or hold the same run."""
    record, lock_file = out / "work" / "run.json", out / "work" / "lock"
    try:
        if not record.exists() and any(path not in (record.parent, lock_file) for path in out.rglob("*")):
            raise InvalidInputError(f"--out {out} is not empty, and holds no run to resume")
        record.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_file).acquire(blocking=False)
    except Timeout:
        raise InvalidInputError(f"another run is writing to {out}") from None
    except OSError as error:
        raise InvalidInputError(f"--out {out} cannot be written: {error.strerror}") from error
    with lock:
        # Before the first snapshot there is nothing to mix up, so a mistyped option can be corrected.
        if snapshot_file(out).exists() or (out / "manifest.json").exists():
            earlier = json.loads(record.read_text()) if record.exists() else {}
            if changed := [name for name, value in identity.items() if earlier.get(name) != value]:
                raise InvalidInputError(
                    f"{out} holds a run with another {', '.join(changed)}; repeat its options, or choose another --out"
                )
        else:
            record.write_text(json.dumps(identity, indent=2))
        yield


def snapshot_file(out: Path) -> Path:
    return out / "work" / "snapshot.safetensors"


class Curve(BaseModel):
    losses: list[float] = Field(default_factory=list)
    """One for each finished update, so its length is also how far the stage has got."""
    validation: dict[int, float] = Field(default_factory=dict)
    """By the number of updates before it."""


class Progress(BaseModel):
    curves: dict[str, Curve] = Field(default_factory=dict)
    seconds: float = 0
    """Spent on the stages, over every start of the run."""


def save_snapshot(file: Path, progress: Progress, network: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    tensors = {f"network/{name}": tensor for name, tensor in network.state_dict().items()}
    for index, moments in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in moments.items()}
    save_file(tensors, file.with_suffix(".partial"), metadata={"progress": progress.model_dump_json()})
    file.with_suffix(".partial").replace(file)


def load_snapshot(file: Path, network: nn.Module) -> tuple[Progress, dict[int, dict[str, torch.Tensor]]]:
    """Restores the network, and gives the optimiser's state for the last stage in `Progress`."""
    if not file.exists():
        return Progress(), {}
    try:
        with safe_open(file, framework="pt") as snapshot:
            tensors = {tuple(key.split("/")): snapshot.get_tensor(key) for key in snapshot.keys()}  # noqa: SIM118
            progress = Progress.model_validate_json(snapshot.metadata()["progress"])
    except SafetensorError as error:
        raise CorruptDataError(f"{file} is damaged ({error}); delete it to start the run again") from error
    network.load_state_dict({key[1]: tensor for key, tensor in tensors.items() if key[0] == "network"})
    moments: dict[int, dict[str, torch.Tensor]] = {}
    for key, tensor in tensors.items():
        if key[0] == "optimizer":
            moments.setdefault(int(key[1]), {})[key[2]] = tensor
    return progress, moments


def plot_losses(progress: Progress, file: Path) -> None:
    figure = Figure(figsize=(4.5 * len(progress.curves), 3.2), layout="constrained")
    for index, (name, curve) in enumerate(progress.curves.items(), 1):
        axes = figure.add_subplot(1, len(progress.curves), index, title=name, xlabel="updates", ylabel="loss")
        axes.plot(range(1, len(curve.losses) + 1), curve.losses, linewidth=0.8, alpha=0.6, label="training")
        axes.plot(list(curve.validation), list(curve.validation.values()), "o-", label="validation")
        axes.legend()
    figure.savefig(file, dpi=110)
