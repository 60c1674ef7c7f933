"""What the calls of one process share: threads, caches, and compactions that are being submitted."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from remory.autocompact.lru import Lru
from remory.autocompact.sizes import Count, Limits
from remory.autocompact.versions import History, Versions
from remory.client.client import Client
from remory.errors import InvalidInputError, RemoryError, UnavailableError
from remory.hashing import hash_json

T = TypeVar("T")

_PATIENCE_S = 3
_PAUSE_AFTER_OUTAGE_S = 10
_SESSIONS_REMEMBERED = 10_000
_MOST_SUBMISSIONS = 64
_log = logging.getLogger("remory")


@dataclass
class Hints:
    """What the model's server said on a session's earlier calls."""

    count: Count | None = None
    context_tokens: int | None = None


class Compactor:
    """Each kind of work has its own threads, so that a service that hangs holds up only what needs it."""

    def __init__(
        self, limits: Limits, cache_bytes: int = 256_000_000, on_event: Callable[[str], object] = lambda _: None
    ) -> None:
        self.limits, self.versions, self.note = limits, Versions(cache_bytes), on_event
        self._hints: Lru[Hints] = Lru(_SESSIONS_REMEMBERED)
        self._computing = ThreadPoolExecutor(4, "remory-compute")
        self._looking_up = ThreadPoolExecutor(24, "remory-lookup")
        self._submitting = ThreadPoolExecutor(8, "remory-submit")
        self._being_submitted: set[tuple[str, str]] = set()
        self._lock = threading.Lock()
        self._paused_until = 0.0

    def hints(self, client: Client, session: str, model: tuple[str, ...]) -> Hints:
        key = hash_json([client._settings.tenant, session, model])  # The names may be of any length.
        self._hints.put(key, hints := self._hints.get(key) or Hints())
        return hints

    async def compute(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._computing.submit(work))

    async def submit(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._submitting.submit(work))

    async def look_up(self, client: Client, session: str, given: History) -> History:
        return await asyncio.wrap_future(self._looking_up.submit(self.versions.find, client, session, given))

    async def look_up_briefly(self, client: Client, session: str, given: History) -> History | None:
        """None if S3 is slow or failing. It is then left alone for a while, so that not every call pays for it."""
        if time.monotonic() < self._paused_until:
            return None
        try:
            return await asyncio.wait_for(self.look_up(client, session, given), _PATIENCE_S)
        except (RemoryError, TimeoutError) as error:
            if isinstance(error, UnavailableError | TimeoutError):
                self._paused_until = time.monotonic() + _PAUSE_AFTER_OUTAGE_S
            self.report("lookup_failed", session, error)
            return None

    def submit_in_background(self, client: Client, session: str, work: Callable[[], object]) -> None:
        """Skipped if there is a backlog. The session's next call tries again."""
        key = (client._settings.tenant, session)
        with self._lock:
            if key in self._being_submitted or len(self._being_submitted) >= _MOST_SUBMISSIONS:
                return
            self._being_submitted.add(key)

        def run() -> None:
            try:
                work()
            except Exception as error:
                self.report("compaction_failed", session, error)
            finally:
                self._being_submitted.discard(key)

        self._submitting.submit(run)

    def report(self, event: str, session: str, error: Exception) -> None:
        """Only a service's error is quoted. Any other may quote the history."""
        detail = f": {error}" if isinstance(error, RemoryError) and not isinstance(error, InvalidInputError) else ""
        _log.warning("%s in session %.200r (%s%s)", event, session, type(error).__name__, detail)
        self.note(event)
