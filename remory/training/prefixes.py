"""Reading each prefix once."""

from collections import OrderedDict
from collections.abc import Sequence

import torch

from remory.model.actor import Actor, ActorState
from remory.model.tokens import Tokens
from remory.training.examples import Example


class PrefixCache:
    """A hit and a miss give the same bits, because a prefix is always read in the same two parts."""

    def __init__(self, actor: Actor, max_bytes: int = 2**31) -> None:
        self._actor, self._max_bytes = actor, max_bytes
        self._states: OrderedDict[tuple[int, ...], ActorState] = OrderedDict()

    def state_of(self, example: Example) -> ActorState:
        """The actor after the prefix. Fork it before reading on."""
        shared = self._read(example.prefix_ids[: example.shared_length], self._actor.start())
        return self._read(example.prefix_ids, shared)

    @torch.no_grad()
    def _read(self, ids: Sequence[int], beginning: ActorState) -> ActorState:
        key = tuple(ids)
        if key not in self._states:
            state = beginning.fork()
            for _ in self._actor.read_final(Tokens(ids[state.length :]), state):
                pass
            self._states[key] = state
        self._states.move_to_end(key)
        while len(self._states) > 2 and sum(map(_bytes_of, self._states.values())) > self._max_bytes:
            self._states.popitem(last=False)
        return self._states[key]


def _bytes_of(state: ActorState) -> int:
    return sum(tensor.nbytes for tensor in state.tensors())
