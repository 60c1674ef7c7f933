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
    """The actor's key-value cache and its length. Reading advances the state in place."""

    cache: DynamicCache | None
    length: int = 0
    to_reread: Tokens | None = None
    """Stands in for the cache of an actor that cannot go on from one."""

    def fork(self) -> "ActorState":
        """Return a copy that can read on while this state stays as it is."""
        # Plain layers replace their tensors and never write into them, so a fork can share those.
        plain = [layer for layer in self._layers if type(layer) is DynamicLayer]
        shared = {id(tensor): tensor for layer in plain for tensor in (layer.keys, layer.values)}
        return copy.deepcopy(self, shared)

    def tensors(self) -> list[Tensor]:
        """Return every tensor that the cache holds."""
        found: list[Tensor] = []
        for layer in self._layers:
            for attribute in vars(layer).values():
                parts = attribute.values() if isinstance(attribute, dict) else [attribute]
                found.extend(part for part in parts if isinstance(part, Tensor))
        return found

    def prepare_to_write(self) -> None:
        """Give the cache spare room. Without it, each token written would copy the whole cache."""
        for index, layer in enumerate(self._layers):
            if type(layer) is DynamicLayer and layer.is_initialized:
                self._layers[index] = _PreallocatedLayer(layer)

    @property
    def _layers(self) -> list[Any]:
        return [] if self.cache is None else self.cache.layers


class _PreallocatedLayer(DynamicLayer):
    """A cache layer whose keys and values are the beginnings of longer buffers."""

    keys: Tensor
    values: Tensor

    def __init__(self, layer: DynamicLayer) -> None:
        vars(self).update(vars(layer))
        self._buffers = [self.keys, self.values]

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[-2]
        stop = start + key_states.shape[-2]
        if stop > self._buffers[0].shape[-2]:
            padding = (0, 0, 0, stop - start + _SPARE_POSITIONS)
            self._buffers = [functional.pad(each, padding) for each in (self.keys, self.values)]
        key_buffer, value_buffer = self._buffers
        key_buffer[..., start:stop, :] = key_states
        value_buffer[..., start:stop, :] = value_states
        self.keys = key_buffer[..., :stop, :]
        self.values = value_buffer[..., :stop, :]
        return self.keys, self.values
