"""Training on features of even size, without changing the architecture.

An actor's channels differ in size a thousandfold, and Adam moves every weight at about the same pace. So the
projections are trained as a matrix times a fixed scale for each channel, and saved as that product.
"""

from collections.abc import Iterable
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from remory.model.network import MemoryNetwork


class _Scale(nn.Module):
    scale: Tensor

    def __init__(self, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)

    def forward(self, weight: Tensor) -> Tensor:
        return weight * self.scale


def even_out_channels(network: MemoryNetwork, samples: Iterable[Tensor]) -> None:
    size = torch.stack([taps.float().square().mean(dim=0) for taps in samples]).mean(dim=0).sqrt()
    scale = 1 / size.clamp(min=1e-3 * float(size.median()) + 1e-12).to(network.mask_embedding)
    for projection in [network.fc, *([network.picker.fc] if network.picker else [])]:
        parametrize.register_parametrization(projection, "weight", _Scale(scale.clone()))


def released_weights(network: MemoryNetwork) -> dict[str, Tensor]:
    """Under the names that a checkpoint has, in bfloat16."""
    with torch.device("meta"):
        names = MemoryNetwork(network.config).state_dict()
    return {name: attrgetter(name)(network).detach().to("cpu", torch.bfloat16).contiguous() for name in names}
