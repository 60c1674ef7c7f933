"""The student: the actor as it reads a compacted context. Gradients flow to the soft tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from remory.model.actor import Actor
from remory.model.cache import DeviceCache, read_prefix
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


def read_targets(
    actor: Actor, state: ActorState, context: Tokens, target_ids: Sequence[int]
) -> Tensor:
    """Return the states that predict the targets, after `context`."""
    tokens = context + Tokens(target_ids[:-1])
    cache_addresses = {tensor.untyped_storage().data_ptr() for tensor in state.tensors()}

    def save(tensor: Tensor) -> Tensor:
        # Linear attention overwrites its cached state in place, and the backward pass needs the
        # old value.
        if tensor.untyped_storage().data_ptr() in cache_addresses:
            return tensor.detach().clone()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        final = torch.cat(list(actor.read_final(tokens, state)))
        return final[-len(target_ids) :]


def read_together(
    actor: Actor, prefixes: PrefixCache, memories: Sequence[Tokens], examples: Sequence[Example]
) -> Tensor:
    """Return the states that predict all of the examples' targets, each after its memory.

    A lone example follows its cached prefix. Several are read whole, in one batch: a GPU takes as
    long to launch a small pass as to run a large one.
    """
    contexts = [
        memory + Tokens(example.continuation_ids)
        for memory, example in zip(memories, examples, strict=True)
    ]
    if len(examples) == 1:
        state = prefixes.state_of(examples[0]).fork()
        return read_targets(actor, state, contexts[0], examples[0].target_ids)
    batch = [
        Tokens(example.prefix_ids) + context + Tokens(example.target_ids[:-1])
        for context, example in zip(contexts, examples, strict=True)
    ]
    final = actor.read_batch(batch)
    is_target = torch.zeros(final.shape[:2], dtype=torch.bool)
    for row, (tokens, example) in enumerate(zip(batch, examples, strict=True)):
        is_target[row, len(tokens) - len(example.target_ids) : len(tokens)] = True
    return final[is_target]
