"""Work that is kept on the device for later calls."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from remory.model.actor import Actor
from remory.model.state import ActorState
from remory.model.tokens import Tokens

# A shorter beginning is cheaper to read again than to read in a pass of its own.
_LEAST_SHARED_TOKENS = 128
# What an entry costs beside its tensors, so that entries without any are bounded too.
_BYTES_PER_ID = 40


class _Entry(NamedTuple):
    value: Any
    num_bytes: int


class DeviceCache:
    """Holds at most `max_bytes`, and drops what was used longest ago.

    It takes one caller at a time, except that `in` is safe beside another caller.
    """

    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[tuple[str, Hashable], _Entry] = LRUCache(
            max_bytes, getsizeof=lambda entry: entry.num_bytes
        )

    def __contains__(self, tenant_and_key: tuple[str, Hashable]) -> bool:
        # This is one look-up in a dict, and does not count as a use, so it needs no lock.
        return tenant_and_key in self._entries

    @property
    def num_bytes(self) -> int:
        return int(self._entries.currsize)

    def get(self, tenant: str, key: Hashable) -> Any:
        """Return the value, which counts as a use of it, or None."""
        entry = self._entries.get((tenant, key))
        return None if entry is None else entry.value

    def pop(self, tenant: str, key: Hashable) -> Any:
        """Remove the value and return it, or return None."""
        entry = self._entries.pop((tenant, key), None)
        return None if entry is None else entry.value

    def put(
        self,
        tenant: str,
        key: Hashable,
        value: object,
        tensors: Iterable[Tensor],
        extra_bytes: int = 0,
    ) -> None:
        """Keep a value that holds `tensors`, unless it alone is larger than the cache."""
        # Tensors can be views of one storage, which is held whole and counts once.
        storages = [tensor.untyped_storage() for tensor in tensors]
        bytes_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
        num_bytes = sum(bytes_by_address.values()) + extra_bytes
        if num_bytes > self._entries.maxsize:
            return
        # The old value goes first, or LRUCache would drop others to make room beside it.
        self.pop(tenant, key)
        self._entries[tenant, key] = _Entry(value, num_bytes)

    def clear(self) -> None:
        self._entries.clear()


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
