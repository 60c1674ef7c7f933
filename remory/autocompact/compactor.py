"""What the model calls of one process share: threads, caches, and submissions under way."""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from remory.autocompact.conversations import Conversation
from remory.autocompact.hints import Hints
from remory.autocompact.history import History, HistoryReader
from remory.autocompact.recorder import Recorder
from remory.autocompact.rows import EncodedRows
from remory.autocompact.sizes import Limits
from remory.autocompact.versions import Versions
from remory.caching import SharedCache
from remory.errors import InvalidInputError, RemoryError, UnavailableError
from remory.hashing import hash_json
from remory.store.version import StoredVersion
from remory.tenant import Tenant

T = TypeVar("T")

_LOOKUP_TIMEOUT_S = 3
_ROWS_TIMEOUT_S = 15
_PAUSE_AFTER_OUTAGE_S = 10
_SESSIONS_REMEMBERED = 10_000
_MOST_SUBMISSIONS = 64
_log = logging.getLogger("remory")


class Compactor:
    """Each kind of work has its own threads, so a service that hangs holds up only its own."""

    def __init__(
        self,
        limits: Limits,
        cache_bytes: int = 256_000_000,
        on_event: Callable[[str], object] = lambda _: None,
        on_counts: Callable[[Counter[str]], object] = lambda _: None,
    ) -> None:
        self.limits = limits
        self.histories = HistoryReader()
        self.versions = Versions()
        self._rows = EncodedRows(cache_bytes)
        self.count_event = on_event
        self.recorder = Recorder(on_counts, on_loss=partial(on_event, "not_recorded"))
        self._hints: SharedCache[Hints] = SharedCache(_SESSIONS_REMEMBERED)
        self._computing = ThreadPoolExecutor(4, "remory-compute")
        self._looking_up = ThreadPoolExecutor(24, "remory-lookup")
        self._submitting = ThreadPoolExecutor(8, "remory-submit")
        self._being_submitted: set[tuple[str, str]] = set()
        self._lock = threading.Lock()
        self._paused_until: dict[str, float] = {}

    def hints(self, tenant: Tenant, session: str, model: tuple[str, ...]) -> Hints:
        # Hashed, because the names may be of any length.
        key = hash_json([tenant.name, session, model])
        hints = self._hints.get(key) or Hints()
        self._hints.put(key, hints)
        return hints

    async def compute(self, work: Callable[[], T]) -> T:
        """Run work that needs only the CPU, off the event loop."""
        return await asyncio.wrap_future(self._computing.submit(work))

    async def submit(self, work: Callable[[], T]) -> T:
        """Run work that needs S3 and Redis, off the event loop."""
        return await asyncio.wrap_future(self._submitting.submit(work))

    async def look_up(self, tenant: Tenant, session: str, given: History) -> History:
        lookup = self._looking_up.submit(self.versions.find, tenant, session, given)
        return await asyncio.wrap_future(lookup)

    async def look_up_briefly(self, tenant: Tenant, session: str, given: History) -> History | None:
        """Like `look_up`, but return None if S3 is slow or failing."""
        find = partial(self.versions.find, tenant, session, given)
        return await self.ask_briefly("S3", session, find)

    async def encoded_rows(self, version: StoredVersion) -> bytes | None:
        """Return a version's soft tokens for sending, or None if they are not to be had now."""
        load = partial(self._rows.load, version)
        cached = self._rows.cached(version)
        return cached or await self.ask_briefly("S3", version.session.id, load, _ROWS_TIMEOUT_S)

    async def find_session(self, tenant: Tenant, given: History) -> str:
        """Return the session of the conversation that this history goes on with, or a new one."""
        conversation = await self.compute(partial(Conversation, tenant, given))
        session = await self.ask_briefly("Redis", "", conversation.go_on)
        if session:
            return session
        # This search may be slow for reasons of its own, so it does not pause other lookups.
        find_stored = partial(conversation.stored_session, self.versions)
        session = await self.ask_briefly("search in S3", "", find_stored)
        if session:
            # With Redis down there is no answer, and S3's word is taken.
            is_free = await self.ask_briefly("Redis", session, partial(conversation.claim, session))
            if is_free is not False:
                return session
        session = conversation.new_session()
        await self.ask_briefly("Redis", session, partial(conversation.claim, session))
        return session

    async def ask_briefly(
        self, service: str, session: str, work: Callable[[], T], limit_s: float = _LOOKUP_TIMEOUT_S
    ) -> T | None:
        """Run work that needs a service. Return None if that service is slow or failing.

        It is then left alone for a while, so that not every call pays for it.
        """
        if time.monotonic() < self._paused_until.get(service, 0):
            return None
        try:
            async with asyncio.timeout(limit_s):
                return await asyncio.wrap_future(self._looking_up.submit(work))
        except (RemoryError, TimeoutError) as error:
            if isinstance(error, UnavailableError | TimeoutError):
                self._paused_until[service] = time.monotonic() + _PAUSE_AFTER_OUTAGE_S
            self.report("lookup_failed", session, error)
            return None

    def submit_in_background(
        self, tenant: Tenant, session: str, work: Callable[[], object]
    ) -> None:
        """Begin `work`, unless there is a backlog. The session's next call then tries again."""
        key = (tenant.name, session)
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
        """Log and count a failure."""
        # Only a service's error is quoted. Any other may quote the history.
        is_safe = isinstance(error, RemoryError) and not isinstance(error, InvalidInputError)
        detail = f": {error}" if is_safe else ""
        _log.warning("%s in session %.200r (%s%s)", event, session, type(error).__name__, detail)
        self.count_event(event)
