"""Recording calls for the savings, in the background, so that no call waits or fails for it."""

import atexit
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from remory.autocompact.history import History
from remory.caching import SharedCache
from remory.errors import RemoryError
from remory.ledger.repeats import count_repeats
from remory.savings.calls import ObservedCall, append_calls
from remory.savings.shadow import lacked_values
from remory.savings.totals import add_to_totals
from remory.tenant import Tenant

_PAUSE_S = 2
_LONGEST_EXIT_S = 3
_MOST_WAITING = 2000
_MOST_WITH_HISTORY = 64
_WRITES_AT_ONCE = 4
_MOST_HELD_BACK = 100_000


class _Entry(NamedTuple):
    tenant: Tenant
    session: str
    call: ObservedCall
    history: History | None


class Recorder:
    """What cannot be written soon is dropped, and `on_loss` hears of it."""

    def __init__(
        self, on_counts: Callable[[Counter[str]], object], on_loss: Callable[[], object]
    ) -> None:
        self._on_counts = on_counts
        self._on_loss = on_loss
        self._waiting: list[tuple[Hashable, _Entry]] = []
        self._histories: dict[Hashable, History] = {}
        self._held_back: SharedCache[list[ObservedCall]] = SharedCache(_MOST_HELD_BACK)
        """Calls from before a session's first compaction, until which S3 does not know of it."""
        self._writing = threading.Lock()
        self._starting = threading.Lock()
        self._has_thread = False

    def add(self, tenant: Tenant, session: str, call: ObservedCall, history: History) -> None:
        """Return at once."""
        backlog = len(self._waiting)
        if backlog >= _MOST_WAITING:
            self._on_loss()
            return
        # A history may take megabytes, so only so many wait. A session needs just its latest, but
        # shadow mode judges each call.
        key = (tenant.name, session, backlog if call.is_shadow else None)
        with self._starting:
            has_room = key in self._histories or len(self._histories) < _MOST_WITH_HISTORY
            if history.memory is not None and has_room:
                self._histories[key] = history
            self._waiting.append((key, _Entry(tenant, session, call, None)))
            if not self._has_thread:
                self._has_thread = True
                atexit.register(self.flush_briefly)
                threading.Thread(target=self._run, name="remory-recorder", daemon=True).start()

    def flush_briefly(self) -> None:
        """Write what is waiting, unless the services are slow."""
        thread = threading.Thread(target=self._flush, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            # Python 3.12 starts no thread while it exits.
            self._flush()
            return
        thread.join(_LONGEST_EXIT_S)

    def _run(self) -> None:
        while True:
            time.sleep(_PAUSE_S)
            # A pool takes no work once Python exits, and `flush_briefly` then does the rest.
            with suppress(RuntimeError), ThreadPoolExecutor(_WRITES_AT_ONCE) as pool:
                self._flush(pool.map)
            with self._starting:
                if not self._waiting:
                    self._has_thread = False
                    atexit.unregister(self.flush_briefly)
                    return

    def _flush(self, for_each: Callable[..., Iterator[None]] = map) -> None:
        with self._writing:
            with self._starting:
                waiting = self._waiting
                histories = self._histories
                self._waiting = []
                self._histories = {}
            by_session: dict[tuple[str, str], list[_Entry]] = {}
            for key, entry in waiting:
                entries = by_session.setdefault((entry.tenant.name, entry.session), [])
                entries.append(entry._replace(history=histories.get(key)))
            list(for_each(self._write_or_drop, by_session.values()))

    def _write_or_drop(self, entries: list[_Entry]) -> None:
        try:
            self._write(entries)
        except Exception:
            self._on_loss()

    def _write(self, entries: list[_Entry]) -> None:
        tenant, session_id, _, history = entries[-1]
        calls = [_with_lacked_values(entry) for entry in entries]
        counts: Counter[str] = Counter()
        for call in calls:
            counts.update(call.counts())
        self._on_counts(counts)
        try:
            add_to_totals(tenant.queue, tenant.name, counts)
        except RemoryError:
            self._on_loss()

        key = (tenant.name, session_id)
        calls = [*(self._held_back.get(key) or ()), *calls][-_MOST_WAITING:]
        # They are held back first, so that an outage of S3 only delays them.
        self._held_back.put(key, calls, len(calls))
        session = tenant.session(session_id)
        if session is not None:
            since = None
            if history and history.memory and history.memory.version == calls[-1].version:
                since = count_repeats(history.messages, history.memory.manifest.history.count)
            append_calls(session, calls, since)
            self._held_back.drop(key)


def _with_lacked_values(entry: _Entry) -> ObservedCall:
    history = entry.history
    if not entry.call.is_shadow or history is None or history.memory is None:
        return entry.call
    num_needed, lacked = lacked_values(history.messages, history.memory)
    return entry.call.model_copy(update={"num_needed": num_needed, "lacked": lacked})
