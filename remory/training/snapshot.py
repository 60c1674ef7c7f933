"""All that a killed run needs to go on exactly, in one file."""

from pathlib import Path

import torch
from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from remory.errors import CorruptDataError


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
