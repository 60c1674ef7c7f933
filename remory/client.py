"""What an agent calls: submit a history, fetch its memory by session id, and look things up in what was folded."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from remory.errors import CorruptDataError, InvalidInputError
from remory.history.chain import hash_chain
from remory.history.checks import check_messages, check_tools
from remory.history.messages import Message
from remory.job import AsyncJob, Job
from remory.jobs import control
from remory.jobs.events import Listener
from remory.jobs.queue import Queue
from remory.jobs.records import JobLog, Request
from remory.memory import Memory, open_memory
from remory.recall.archive import DEFAULT_BUDGET, Archive
from remory.recall.cache import ArchiveCache
from remory.recall.hits import Hit
from remory.recall.tools import SMALLEST_BUDGET, run_tool
from remory.settings import find_services
from remory.store.bucket import Bucket
from remory.store.keys import LAST_NUMBER
from remory.store.records import Span
from remory.store.session import Session
from remory.summary.checks import check_given_summary


class Client:
    """Talks to Redis and S3. One client serves any number of sessions and threads.

    Settings come from the keywords (`tenant`, `redis_url`, `s3_bucket`, ...), then from REMORY_* variables.
    With no address in either, the client uses the stack that `remory up` started.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = find_services(**settings)
        self._bucket = Bucket(self._settings)
        self._archives = ArchiveCache()

    def compact(
        self,
        session: str,
        messages: Iterable[Any],
        *,
        tools: Sequence[Any] | None = None,
        summary: str | None = None,
        budget: int | None = None,
    ) -> Job:
        """Store the history and queue its compaction, without waiting for it. Submitting twice is one job.

        `messages` is the whole history, or a context of this session followed by what came after.
        `budget` is in the actor's tokens; the default is half its context, and 32,768 at most.
        Raises `QueueFullError`, with `retry_after_s`, past the tenant's limit of unfinished jobs.
        """
        check_session(session)
        if budget is not None:
            _check_number("budget", budget)
        checked_messages, checked_tools = check_messages(messages), check_tools(tools)
        summary = None if summary is None else check_given_summary(summary)

        def prepare(stored: Session, store: bool) -> Request:
            try:
                raw = stored.raw_history(checked_messages)
            except CorruptDataError:
                stored.check_live()
                raise
            history = stored.write_history(raw) if store else Span(count=len(raw), chain=hash_chain(raw)[-1])
            return Request(history=history, tools=checked_tools, summary=summary, budget=budget)

        log = control.submit(self._bucket, self._queue, self._settings.tenant, session, prepare)
        return Job(log, self._queue, self._listener)

    def fetch(self, session: str, *, version: int | None = None) -> Memory | None:
        """The newest memory, or that version. None if there is none yet. Needs S3 alone."""
        check_session(session)
        if version is not None:
            _check_number("version", version)
        stored = Session.find(self._bucket, self._settings.tenant, session)
        if stored is None:
            return None
        manifest = stored.versions.last() if version is None else stored.versions.get(version)
        return open_memory(stored, manifest)

    def delete(self, session: str) -> bool:
        """Remove the session's memories, raw history and jobs for good. False if there was no such session.

        Jobs in flight end as cancelled. The id is free to begin a new session. Needs S3 alone.
        """
        check_session(session)
        return control.delete(self._bucket, self._queue_if_set, self._settings.tenant, session)

    def search(self, session: str, query: str, *, budget: int = DEFAULT_BUDGET) -> list[Hit]:
        """Passages of the history that was submitted last: exact matches, then the best by BM25. Needs S3 alone.

        `query` is text, never a pattern. Together the hits fit `budget`, by a token count that errs on the high side.
        """
        _check_number("budget", budget)
        return self._archive(session).search(query, budget)

    def read(self, session: str, position: int) -> Message:
        """The original of "message `position` of the raw history", images included. Needs S3 alone."""
        return self._archive(session).read(position)

    def call_tool(self, session: str, call: Any, *, budget: int = DEFAULT_BUDGET) -> str:
        """Run a model's call to one of `archive_tools()`, and return the content for the tool message.

        `call` is an item of `tool_calls`, as a dict or an SDK's object. The reply fits `budget` tokens.
        A mistake of the model's is explained in the reply, and not raised.
        """
        check_session(session)
        _check_number("budget", budget, least=SMALLEST_BUDGET)
        return run_tool(call, lambda: self._find_archive(session), budget)

    def _archive(self, session: str) -> Archive:
        check_session(session)
        archive = self._find_archive(session)
        if archive is None:
            raise InvalidInputError(f"session {session!r} is unknown: no history has been submitted to it")
        return archive

    def _find_archive(self, session: str) -> Archive | None:
        stored = Session.find(self._bucket, self._settings.tenant, session)
        job = JobLog.latest(stored) if stored else None
        if job is None:
            return None
        history = job.request().history
        return self._archives.get(job.session.prefix, history.chain, lambda: job.session.read_history(history))

    @cached_property
    def _queue(self) -> Queue:
        # On first use, so that a client that only fetches needs no Redis.
        return Queue(self._settings)

    @property
    def _queue_if_set(self) -> Queue | None:
        return self._queue if self._settings.redis_url else None

    @cached_property
    def _listener(self) -> Listener:
        return Listener(self._queue.redis)


class AsyncClient:
    """`Client` for asyncio. Network calls run in the event loop's default threads."""

    def __init__(self, **settings: Any) -> None:
        self._client = Client(**settings)

    async def compact(
        self,
        session: str,
        messages: Iterable[Any],
        *,
        tools: Sequence[Any] | None = None,
        summary: str | None = None,
        budget: int | None = None,
    ) -> AsyncJob:
        compact = self._client.compact
        return AsyncJob(
            await asyncio.to_thread(compact, session, messages, tools=tools, summary=summary, budget=budget)
        )

    async def fetch(self, session: str, *, version: int | None = None) -> Memory | None:
        return await asyncio.to_thread(self._client.fetch, session, version=version)

    async def delete(self, session: str) -> bool:
        return await asyncio.to_thread(self._client.delete, session)

    async def search(self, session: str, query: str, *, budget: int = DEFAULT_BUDGET) -> list[Hit]:
        return await asyncio.to_thread(self._client.search, session, query, budget=budget)

    async def read(self, session: str, position: int) -> Message:
        return await asyncio.to_thread(self._client.read, session, position)

    async def call_tool(self, session: str, call: Any, *, budget: int = DEFAULT_BUDGET) -> str:
        return await asyncio.to_thread(self._client.call_tool, session, call, budget=budget)


def check_session(session: object) -> None:
    if not isinstance(session, str) or not session:
        raise InvalidInputError(f"a session id must be a non-empty string, got {session!r}")


def _check_number(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or not least <= value <= LAST_NUMBER:
        raise InvalidInputError(f"{name} must be a whole number from {least} to {LAST_NUMBER:,}, got {value!r}")
