"""Work that is kept on the device for later calls."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from remory.model.actor import Actor
from remory.model.state import ActorState
from remory.model.tokens import Tokens

# A shorter beginning is cheaper to read again than to read in a pass of its own.
_LEAST_SHARED_TOKENS = 128
# What an entry costs beside its tensors, so that entries without any are bounded too.
_BYTES_PER_ID = 40


class DeviceCache:
    """Holds at most `max_bytes`, and drops what was used longest ago. One caller at a time."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[tuple[str, Hashable], tuple[Any, int]] = OrderedDict()
        self.num_bytes = 0

    def __contains__(self, tenant_and_key: tuple[str, Hashable]) -> bool:
        """Safe beside another caller."""
        return tenant_and_key in self._entries

    def get(self, tenant: str, key: Hashable) -> Any:
        if (tenant, key) not in self._entries:
            return None
        self._entries.move_to_end((tenant, key))
        return self._entries[tenant, key][0]

    def pop(self, tenant: str, key: Hashable) -> Any:
        value, size = self._entries.pop((tenant, key), (None, 0))
        self.num_bytes -= size
        return value

    def put(
        self,
        tenant: str,
        key: Hashable,
        value: object,
        tensors: Iterable[Tensor],
        extra_bytes: int = 0,
    ) -> None:
        storages = {
            each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors
        }
        if (size := sum(storages.values()) + extra_bytes) > self._max_bytes:
            return
        self.pop(tenant, key)
        while self.num_bytes + size > self._max_bytes:
            self.pop(*next(iter(self._entries)))
        self._entries[tenant, key] = (value, size)
        self.num_bytes += size

    def clear(self) -> None:
        self._entries.clear()
        self.num_bytes = 0


@torch.no_grad()
def read_prefix(
    actor: Actor,
    cache: DeviceCache,
    ids: Sequence[int],
    *,
    tenant: str = "",
    shared_length: int = 0,
    on_hit: Callable[[int], None] = lambda _: None,
) -> ActorState:
    """Return the actor's state after a prefix, reading only what the cache lacks.

    The state may be the cache's own, so fork it before reading on. Other sessions may begin with
    the same `shared_length` ids, so those are cached as a part of their own. A hit and a miss give
    the same bits, because a prefix is always read in the same parts. `on_hit` is told how many
    positions came from the cache.
    """
    if _LEAST_SHARED_TOKENS <= shared_length < len(ids):
        parts = [(0, shared_length), (shared_length, len(ids))]
    else:
        parts = [(0, len(ids))]
    keys_by_end = {end: (start, tuple(ids[:end])) for start, end in parts}

    state = actor.start()
    for key in keys_by_end.values():
        cached = cache.get(tenant, key)
        if cached is not None:
            state = cached
    on_hit(state.length)

    for end, key in keys_by_end.items():
        if end > state.length:
            state = state.fork()
            actor.read(Tokens(ids[state.length : end]), state)
            cache.put(tenant, key, state, state.tensors(), _BYTES_PER_ID * end)
    return state
