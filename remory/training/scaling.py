"""Training on features of even size, without changing the architecture.

An actor's channels differ in size a thousandfold, and Adam moves every weight at about the same
pace. So the projections are trained as a matrix times a fixed scale for each channel, and saved as
that product.
"""

from collections.abc import Iterable
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from remory.model.checkpoint import Network, build_network
from remory.model.network import MemoryNetwork


def even_out_channels(network: MemoryNetwork, samples: Iterable[Tensor]) -> None:
    """Make the network's projections divide each channel by its size in the sampled taps."""
    mean_squares = torch.stack([taps.float().square().mean(dim=0) for taps in samples])
    sizes = mean_squares.mean(dim=0).sqrt()
    least_size = 1e-3 * float(sizes.median()) + 1e-12
    scale = 1 / sizes.clamp(min=least_size).to(network.mask_embedding)
    projections = [network.fc, network.picker.fc] if network.picker else [network.fc]
    for projection in projections:
        parametrize.register_parametrization(projection, "weight", _Scale(scale.clone()))


def released_weights(network: Network) -> dict[str, Tensor]:
    """Return the weights as a checkpoint holds them: with the scales applied, and in bfloat16."""
    with torch.device("meta"):
        names = build_network(network.config).state_dict()
    weights = {}
    for name in names:
        # The attribute is the scaled weight, where the state dict would hold its two factors.
        weight = attrgetter(name)(network)
        weights[name] = weight.detach().to("cpu", torch.bfloat16).contiguous()
    return weights


class _Scale(nn.Module):
    scale: Tensor

    def __init__(self, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)

    def forward(self, weight: Tensor) -> Tensor:
        return weight * self.scale
