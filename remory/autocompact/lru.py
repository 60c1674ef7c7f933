"""A cache that is bounded by the weight of what it holds."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class Lru(Generic[V]):
    """Safe to share between threads. The newest entry stays, however heavy it is."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: V, weight: int = 1) -> None:
        with self._lock:
            self.drop(key)
            self._entries[key] = (value, weight)
            self._room -= weight
            while self._room < 0 and len(self._entries) > 1:
                self.drop(next(iter(self._entries)))

    def drop(self, key: Hashable) -> None:
        with self._lock:
            if key in self._entries:
                self._room += self._entries.pop(key)[1]
