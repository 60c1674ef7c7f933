"""Taps: the states of chosen layers of the actor, from which the memory network reads."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from remory.model.config import TapKind


def watch_tap(layer: nn.Module, kind: TapKind, keep: Callable[[Tensor], None]) -> RemovableHandle:
    """Hook `layer` so that each forward pass hands its tap to `keep`.

    The tap is the states that leave the layer. For the kind "stream_mix" it is the mix of
    hyper-connection streams that enters the layer.
    """

    def keep_mix(_module: nn.Module, _inputs: object, output: Any) -> None:
        keep(output[-1])

    def keep_output(_module: nn.Module, _inputs: object, output: Any) -> None:
        keep(output if isinstance(output, Tensor) else output[0])

    if kind == "stream_mix":
        return layer.get_submodule("attn_hc").register_forward_hook(keep_mix)
    return layer.register_forward_hook(keep_output)


def has_stream_mix(layer: nn.Module) -> bool:
    """Return whether the layer mixes hyper-connection streams, as GLM's layers do."""
    return hasattr(layer, "attn_hc")


def join_taps(states_by_layer: Mapping[int, Tensor], taps: Sequence[int]) -> Tensor:
    """Put the layers' states side by side in the order of `taps`, on the first one's device."""
    device = states_by_layer[taps[0]].device
    return torch.cat([states_by_layer[layer].to(device) for layer in taps], dim=-1)
