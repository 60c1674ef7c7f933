"""What the actor has read so far."""

import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from remory.model.tokens import Tokens

_SPARE_POSITIONS = 256


@dataclass
class ActorState:
    """Reading advances it; `fork` keeps a copy to go on from."""

    cache: DynamicCache | None
    length: int = 0
    to_reread: Tokens | None = None
    """Stands in for the cache of an actor that cannot go on from one."""

    def fork(self) -> "ActorState":
        # Plain layers replace their tensors and never write into them, so a fork can share those.
        plain = [layer for layer in self._layers if type(layer) is DynamicLayer]
        shared = {id(tensor): tensor for layer in plain for tensor in (layer.keys, layer.values)}
        return copy.deepcopy(self, shared)

    def tensors(self) -> list[Tensor]:
        values = (value for layer in self._layers for value in vars(layer).values())
        parts = (part for value in values for part in (value.values() if isinstance(value, dict) else [value]))
        return [part for part in parts if isinstance(part, Tensor)]

    def prepare_to_write(self) -> None:
        """Otherwise each token that the actor writes copies the whole cache."""
        for index, layer in enumerate(self._layers):
            if type(layer) is DynamicLayer and layer.is_initialized:
                self._layers[index] = _RoomyLayer(layer)

    @property
    def _layers(self) -> list[Any]:
        return [] if self.cache is None else self.cache.layers


class _RoomyLayer(DynamicLayer):
    """Keys and values are the beginnings of longer tensors."""

    keys: Tensor
    values: Tensor

    def __init__(self, layer: DynamicLayer) -> None:
        vars(self).update(vars(layer))
        self._rooms = [self.keys, self.values]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start, stop = self.keys.shape[-2], self.keys.shape[-2] + key_states.shape[-2]
        if stop > self._rooms[0].shape[-2]:
            padding = (0, 0, 0, stop - start + _SPARE_POSITIONS)
            self._rooms = [functional.pad(each, padding) for each in (self.keys, self.values)]
        for room, states in zip(self._rooms, (key_states, value_states), strict=True):
            room[..., start:stop, :] = states
        self.keys, self.values = (room[..., :stop, :] for room in self._rooms)
        return self.keys, self.values
