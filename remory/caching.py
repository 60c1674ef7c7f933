"""A least-recently-used cache that threads can share."""

import threading
from collections.abc import Hashable
from operator import itemgetter
from typing import Generic, TypeVar

from cachetools import LRUCache

V = TypeVar("V")


class SharedCache(Generic[V]):
    """Holds entries up to a total weight. The newest entry stays, however heavy it is."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: LRUCache[Hashable, tuple[V, int]] = LRUCache(capacity, itemgetter(1))
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def put(self, key: Hashable, value: V, weight: int = 1) -> None:
        with self._lock:
            # Otherwise cachetools makes room for the new value while the old one still counts.
            self._entries.pop(key, None)
            # It also refuses an entry that is heavier than the whole cache.
            self._entries[key] = (value, min(weight, self._capacity))

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)
