"""The archives that a client used last, so that an unchanged history is downloaded and indexed once."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from remory.history.messages import Message
from remory.search.archive import Archive


class ArchiveCache:
    def __init__(self, max_archives: int = 32, max_characters: int = 16_000_000) -> None:
        self._max_archives, self._max_characters = max_archives, max_characters
        self._entries: OrderedDict[str, tuple[str, Archive, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, session: str, chain: str, load: Callable[[], list[Message]]) -> Archive:
        """Holds one history a session. The one used last stays, however large it is."""
        with self._lock:
            entry = self._entries.get(session)
        if entry is None or entry[0] != chain:
            # Outside the lock, so that one download holds up no other session.
            messages = load()
            entry = (chain, Archive(messages), _num_characters(messages))
        with self._lock:
            self._entries[session] = entry
            self._entries.move_to_end(session)
            while len(self._entries) > 1 and self._is_over_limit():
                self._entries.popitem(last=False)
        return entry[1]

    def _is_over_limit(self) -> bool:
        num_characters = sum(size for _, _, size in self._entries.values())
        return len(self._entries) > self._max_archives or num_characters > self._max_characters


def _num_characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_num_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
