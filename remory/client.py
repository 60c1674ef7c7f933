"""What an agent calls: submit a history, fetch its memory by session id, and look things up in what was folded."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from remory.errors import BudgetError, CorruptDataError, InvalidInputError, JobFailedError
from remory.history.checks import check_messages, check_tools
from remory.history.messages import Message
from remory.jobs.records import JobLog, Request
from remory.memory import Memory
from remory.recall.archive import DEFAULT_BUDGET, Archive
from remory.recall.cache import ArchiveCache
from remory.recall.hits import Hit
from remory.recall.tools import SMALLEST_BUDGET, run_tool
from remory.settings import find_services
from remory.store.bucket import Bucket
from remory.store.keys import LAST_NUMBER
from remory.store.session import Session
from remory.summary.checks import check_given_summary

if TYPE_CHECKING:
    from celery import Celery

_FIRST_POLL_S = 0.02
_SLOWEST_POLL_S = 0.5


class Job:
    """A compaction that was accepted. Get it from `Client.compact`."""

    def __init__(self, log: JobLog) -> None:
        self._log = log

    @property
    def id(self) -> str:
        return self._log.id

    def status(self) -> str:
        """`queued` or `running`; then `done`, `failed` or `superseded`. Later releases may add more."""
        return self._log.state().status

    def result(self, timeout: float | None = None) -> Memory:
        """Wait for the memory. A superseded job gives the memory of the later job that overtook it.

        Raises `InvalidInputError` if the request was at fault and `JobFailedError` for any other failure.
        After `timeout` seconds it raises `TimeoutError`, and the job goes on.
        """
        pauses = self._pauses(timeout)
        while (memory := self._poll()) is None:
            time.sleep(next(pauses))
        return memory

    def __repr__(self) -> str:
        return f"Job(id={self.id!r}, session={self._log.session.id!r})"

    def _poll(self) -> Memory | None:
        state = self._log.state()
        if state.status == "failed":
            kinds = {kind.__name__: kind for kind in (BudgetError, InvalidInputError)}
            raise kinds.get(state.error_type or "", JobFailedError)(f"job {self.id} failed: {state.error}")
        if state.version is None:
            return None
        manifest = self._log.session.versions.get(state.version)
        if manifest is None:
            raise CorruptDataError(f"job {self.id} ended with version {state.version}, whose manifest is missing")
        return Memory(self._log.session, manifest)

    def _pauses(self, timeout: float | None) -> Iterator[float]:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        pause = _FIRST_POLL_S
        while (left := deadline - time.monotonic()) > 0:
            yield min(pause, left)
            pause = min(pause * 1.5, _SLOWEST_POLL_S)
        raise TimeoutError(f"job {self.id} has not ended after {timeout} s")


class Client:
    """Talks to Redis and S3. One client serves any number of sessions and threads.

    Settings come from the keywords (`tenant`, `redis_url`, `s3_bucket`, ...), then from REMORY_* variables.
    With no address in either, the client uses the stack that `remory up` started.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = find_services(**settings)
        self._bucket = Bucket(self._settings)
        self._served_model: str | None = None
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
        """
        from remory.jobs.queue import publish

        check_session(session)
        if budget is not None:
            _check_number("budget", budget)
        checked_messages, checked_tools = check_messages(messages), check_tools(tools)
        summary = None if summary is None else check_given_summary(summary)
        queue = self._queue

        stored = Session.find_or_create(self._bucket, self._settings.tenant, session)
        history = stored.write_history(stored.raw_history(checked_messages))
        request = Request(history=history, tools=checked_tools, summary=summary, budget=budget)
        log, state = JobLog.submit(stored, request, self._served_model)
        # Also for a job that is already queued, in case Redis lost its message. Workers drop duplicates.
        if not state.has_ended:
            publish(queue, log)
        return Job(log)

    def fetch(self, session: str, *, version: int | None = None) -> Memory | None:
        """The newest memory, or that version. None if there is none yet. Needs S3 alone."""
        check_session(session)
        if version is not None:
            _check_number("version", version)
        stored = Session.find(self._bucket, self._settings.tenant, session)
        if stored is None:
            return None
        manifest = stored.versions.last() if version is None else stored.versions.get(version)
        return Memory(stored, manifest) if manifest else None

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
    def _queue(self) -> "Celery":
        # On first use, so that a client that only fetches needs no Redis.
        from remory.jobs.queue import make_app

        return make_app(self._settings.require("redis_url"))


class AsyncJob:
    """`Job` for asyncio."""

    def __init__(self, job: Job) -> None:
        self._job = job

    @property
    def id(self) -> str:
        return self._job.id

    async def status(self) -> str:
        return await asyncio.to_thread(self._job.status)

    async def result(self, timeout: float | None = None) -> Memory:
        """As `Job.result`. It holds no thread while it waits, and cancelling it leaves the job running."""
        pauses = self._job._pauses(timeout)
        while (memory := await asyncio.to_thread(self._job._poll)) is None:
            await asyncio.sleep(next(pauses))
        return memory

    def __repr__(self) -> str:
        return f"Async{self._job!r}"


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
