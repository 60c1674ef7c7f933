"""The actor as it reads a compacted context, with gradients flowing to the soft tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from remory.model.actor import Actor
from remory.model.cache import DeviceCache, read_prefix
from remory.model.encoder import Encoder
from remory.model.state import ActorState
from remory.model.tokens import Tokens
from remory.training.examples import Example


class PrefixCache:
    def __init__(self, actor: Actor, max_bytes: int = 2**31) -> None:
        self._actor, self._cache = actor, DeviceCache(max_bytes)

    def state_of(self, example: Example, ids: Sequence[int] | None = None) -> ActorState:
        """The actor after the prefix, or after the shortened one in `ids`. Fork it before reading on."""
        return read_prefix(self._actor, self._cache, ids or example.prefix_ids, shared_length=example.shared_length)


def read_targets(actor: Actor, state: ActorState, context: Tokens, example: Example) -> Tensor:
    """The final states from which each target is predicted, after `context` and the example's continuation."""
    tokens = context + Tokens([*example.continuation_ids, *example.target_ids[:-1]])
    cached = {tensor.untyped_storage().data_ptr() for tensor in state.tensors()}

    def keep(tensor: Tensor) -> Tensor:
        # Linear attention overwrites its cached state in place, and the backward pass needs the old value.
        return tensor.detach().clone() if tensor.untyped_storage().data_ptr() in cached else tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        return torch.cat(list(actor.read_final(tokens, state)))[-len(example.target_ids) :]


class Student:
    """Reads the prefix and summary once, however many memories are then tried after them."""

    def __init__(self, encoder: Encoder, prefix: ActorState, example: Example) -> None:
        self._actor, self._layout, self._example = encoder.actor, encoder.config.layout, example
        self._state = prefix.fork()
        with torch.no_grad():
            self.summary_states = encoder.summary_states(self._state, example.summary_ids)

    def final_states(self, rows: Tensor | None = None, text_ids: list[int] | None = None) -> Tensor:
        """In the layout that the service resumes from: with soft tokens, with text in their place, or with neither."""
        summary_ids, text_ids = self._example.summary_ids, text_ids or []
        ids, start = self._layout.wrap(summary_ids, len(text_ids if rows is None else rows))
        ids[start : start + len(text_ids)] = text_ids
        context = Tokens(ids, () if rows is None else ((start, rows),))
        unread = context.after(len(self._layout.summary_before) + len(summary_ids))
        return read_targets(self._actor, self._state.fork(), unread, self._example)
