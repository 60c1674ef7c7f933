"""The student: the actor as it reads a compacted context. Gradients flow to the soft tokens."""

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
    """The actor's states after the examples' prefixes, so that each is seldom read twice."""

    def __init__(self, actor: Actor, max_bytes: int = 2**31) -> None:
        self._actor = actor
        self._cache = DeviceCache(max_bytes)

    def state_of(self, example: Example, ids: Sequence[int] | None = None) -> ActorState:
        """Return the state after the example's prefix, or after the shortened one in `ids`.

        Fork it before reading on.
        """
        return read_prefix(
            self._actor, self._cache, ids or example.prefix_ids, shared_length=example.shared_length
        )


class Student:
    """Reads the prefix and summary once, however many memories are then tried after them."""

    def __init__(self, encoder: Encoder, prefix: ActorState, example: Example) -> None:
        self._actor = encoder.actor
        self._layout = encoder.config.layout
        self._example = example
        self._state = prefix.fork()
        with torch.no_grad():
            self.summary_states = encoder.summary_states(self._state, example.summary_ids)

    def final_states(self, rows: Tensor | None = None, text_ids: list[int] | None = None) -> Tensor:
        """Return the states that predict the targets, in the prompt that the service resumes from.

        The memory's place holds the soft tokens in `rows`, or the text in `text_ids`, or nothing.
        """
        summary_ids = self._example.summary_ids
        text_ids = text_ids or []
        memory_length = len(text_ids) if rows is None else len(rows)
        ids, start = self._layout.wrap(summary_ids, memory_length)
        ids[start : start + len(text_ids)] = text_ids
        soft = () if rows is None else ((start, rows),)
        num_read = len(self._layout.summary_before) + len(summary_ids)
        unread = Tokens(ids, soft).after(num_read)
        return read_targets(self._actor, self._state.fork(), unread, self._example)


def read_targets(actor: Actor, state: ActorState, context: Tokens, example: Example) -> Tensor:
    """Return the states that predict the targets, after `context` and the continuation."""
    tokens = context + Tokens([*example.continuation_ids, *example.target_ids[:-1]])
    cache_addresses = {tensor.untyped_storage().data_ptr() for tensor in state.tensors()}

    def save(tensor: Tensor) -> Tensor:
        # Linear attention overwrites its cached state in place, and the backward pass needs the
        # old value.
        if tensor.untyped_storage().data_ptr() in cache_addresses:
            return tensor.detach().clone()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        final = torch.cat(list(actor.read_final(tokens, state)))
        return final[-len(example.target_ids) :]
