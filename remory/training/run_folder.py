"""What a run keeps in its folder: its recipe, a snapshot to resume from, and a plot of losses."""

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


class Curve(BaseModel):
    """One stage's losses."""

    losses: list[float] = Field(default_factory=list)
    """One for each finished update, so its length is also how far the stage has got."""
    validation: dict[int, float] = Field(default_factory=dict)
    """Each validation loss, by the number of updates before it."""


class Progress(BaseModel):
    """How far a run has got."""

    curves: dict[str, Curve] = Field(default_factory=dict)
    """By stage, in the order that they began."""
    seconds: float = 0
    """Time spent on the stages, over every start of the run."""


@contextmanager
def claim(out: Path, identity: dict[str, Any]) -> Iterator[None]:
    """Lock `out` for this run. It must be new, or hold a run with the same `identity`."""
    work = out / "work"
    record = work / "run.json"
    lock_file = work / "lock"
    try:
        if not record.exists() and any(path not in (work, lock_file) for path in out.rglob("*")):
            raise InvalidInputError(f"--out {out} is not empty, and holds no run to resume")
        work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_file).acquire(blocking=False)
    except Timeout:
        raise InvalidInputError(f"another run is writing to {out}") from None
    except OSError as error:
        raise InvalidInputError(f"--out {out} cannot be written: {error.strerror}") from error
    with lock:
        # Until the first snapshot there is nothing to mix up, so a wrong option can be corrected.
        if snapshot_file(out).exists() or (out / "manifest.json").exists():
            earlier = json.loads(record.read_text()) if record.exists() else {}
            changed = [name for name, value in identity.items() if earlier.get(name) != value]
            if changed:
                raise InvalidInputError(
                    f"{out} holds a run with another {', '.join(changed)}; "
                    "repeat its options, or choose another --out"
                )
        else:
            record.write_text(json.dumps(identity, indent=2))
        yield


def snapshot_file(out: Path) -> Path:
    return out / "work" / "snapshot.safetensors"


def save_snapshot(
    file: Path, progress: Progress, network: nn.Module, optimizer: torch.optim.Optimizer
) -> None:
    """Replace the snapshot in one step, so that a killed run leaves a whole one."""
    tensors = {f"network/{name}": tensor for name, tensor in network.state_dict().items()}
    for index, moments in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in moments.items()}
    partial_file = file.with_suffix(".partial")
    save_file(tensors, partial_file, metadata={"progress": progress.model_dump_json()})
    partial_file.replace(file)


def load_snapshot(
    file: Path, network: nn.Module
) -> tuple[Progress, dict[int, dict[str, torch.Tensor]]]:
    """Restore the network, and return the progress and the optimiser's state for its last stage.

    If there is no snapshot, the network is left as it is and both are empty.
    """
    if not file.exists():
        return Progress(), {}
    try:
        with safe_open(file, framework="pt") as snapshot:
            keys = snapshot.keys()
            tensors = {key: snapshot.get_tensor(key) for key in keys}
            progress = Progress.model_validate_json(snapshot.metadata()["progress"])
    except SafetensorError as error:
        raise CorruptDataError(
            f"{file} is damaged ({error}); delete it to start the run again"
        ) from error
    weights = {}
    moments: dict[int, dict[str, torch.Tensor]] = {}
    for key, tensor in tensors.items():
        match key.split("/"):
            case ["network", name]:
                weights[name] = tensor
            case ["optimizer", index, name]:
                moments.setdefault(int(index), {})[name] = tensor
    network.load_state_dict(weights)
    return progress, moments


def plot_losses(progress: Progress, file: Path) -> None:
    num_stages = len(progress.curves)
    figure = Figure(figsize=(4.5 * num_stages, 3.2), layout="constrained")
    for index, (name, curve) in enumerate(progress.curves.items(), 1):
        axes = figure.add_subplot(1, num_stages, index, title=name, xlabel="updates", ylabel="loss")
        updates = range(1, len(curve.losses) + 1)
        axes.plot(updates, curve.losses, linewidth=0.8, alpha=0.6, label="training")
        axes.plot(list(curve.validation), list(curve.validation.values()), "o-", label="validation")
        axes.legend()
    figure.savefig(file, dpi=110)
