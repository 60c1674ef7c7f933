"""What a run keeps in its folder: its recipe, a snapshot to resume from, and a plot of losses."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from matplotlib.figure import Figure
from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from remory.errors import CorruptDataError, InvalidInputError


class Curve(BaseModel):
    """One stage's losses."""

    losses: list[float] = Field(default_factory=list)
    """One for each finished update, so its length is also how far the stage has got."""
    validation: dict[int, float] = Field(default_factory=dict)
    """Each validation loss, by the number of updates before it."""
    guard: dict[int, float] = Field(default_factory=dict)
    """The same for the stage's guard, if it has one."""
    kept: int | None = None
    """The number of updates behind the best weights so far, if the stage is validated."""
    tokens: int = 0
    seconds: float = 0
    """The tokens and the time of the updates, without validation."""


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
            if earlier and identity.keys() - earlier.keys():
                raise InvalidInputError(
                    f"{out} holds a run of an older release, which only that release can resume; "
                    "choose another --out"
                )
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


@dataclass
class Snapshot:
    """All that a run needs to go on, beside the network's weights."""

    progress: Progress = field(default_factory=Progress)
    best: dict[str, Tensor] = field(default_factory=dict)
    """The weights that did best in the latest stage."""
    moments: dict[int, dict[int, dict[str, Tensor]]] = field(default_factory=dict)
    """The state of each of that stage's optimisers."""


def save_snapshot(file: Path, snapshot: Snapshot, network: nn.Module) -> None:
    """Replace the snapshot in one step, so that a killed run leaves a whole one."""
    tensors = {f"network/{name}": tensor for name, tensor in network.state_dict().items()}
    tensors |= {f"best/{name}": tensor for name, tensor in snapshot.best.items()}
    for optimizer, state in snapshot.moments.items():
        for index, moments in state.items():
            tensors |= {
                f"optimizer/{optimizer}/{index}/{name}": each for name, each in moments.items()
            }
    partial_file = file.with_suffix(".partial")
    save_file(tensors, partial_file, metadata={"progress": snapshot.progress.model_dump_json()})
    partial_file.replace(file)


def load_snapshot(file: Path, network: nn.Module) -> Snapshot:
    """Restore the network, and return the rest. With no file, the run is at its start."""
    if not file.exists():
        return Snapshot()
    try:
        with safe_open(file, framework="pt") as opened:
            keys = opened.keys()
            tensors = {key: opened.get_tensor(key) for key in keys}
            snapshot = Snapshot(Progress.model_validate_json(opened.metadata()["progress"]))
    except SafetensorError as error:
        raise CorruptDataError(
            f"{file} is damaged ({error}); delete it to start the run again"
        ) from error
    weights = {}
    for key, tensor in tensors.items():
        match key.split("/"):
            case ["network", name]:
                weights[name] = tensor
            case ["best", name]:
                snapshot.best[name] = tensor
            case ["optimizer", optimizer, index, name]:
                state = snapshot.moments.setdefault(int(optimizer), {})
                state.setdefault(int(index), {})[name] = tensor
    network.load_state_dict(weights)
    return snapshot


def plot_losses(progress: Progress, file: Path) -> None:
    num_stages = max(1, len(progress.curves))
    figure = Figure(figsize=(4.5 * num_stages, 3.2), layout="constrained")
    for index, (name, curve) in enumerate(progress.curves.items(), 1):
        axes = figure.add_subplot(1, num_stages, index, title=name, xlabel="updates", ylabel="loss")
        updates = range(1, len(curve.losses) + 1)
        axes.plot(updates, curve.losses, linewidth=0.8, alpha=0.6, label="training")
        axes.plot(list(curve.validation), list(curve.validation.values()), "o-", label="validation")
        axes.legend()
    figure.savefig(file, dpi=110)
