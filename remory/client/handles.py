"""A submitted job, as the agent that waits for it sees it."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Generic, TypeVar

from remory.client.memory import Memory, open_memory
from remory.errors import (
    BudgetError,
    ConfigError,
    CorruptDataError,
    InvalidInputError,
    JobCancelledError,
    JobFailedError,
    SessionDeletedError,
    UnavailableError,
)
from remory.jobs import control
from remory.jobs.listener import Listener
from remory.jobs.log import JobLog
from remory.jobs.queue import Queue, events_channel
from remory.research.answers import Answer
from remory.research.log import ResearchLog, cancel_research

T = TypeVar("T")

# A notification can be lost, so S3 is asked now and then even while Redis is heard. Ever less often, since a
# long queue has many waiters.
_POLL_S, _LONGEST_POLL_S = 5, 30
_POLL_WITHOUT_REDIS_S = 0.5
_LONGEST_OUTAGE_S = 60


class _Handle(ABC, Generic[T]):
    """Queued work that ends in a `T`."""

    def __init__(self, job_id: str, channel: str, queue: Queue | None, listener: Listener | None) -> None:
        self._id, self._channel, self._queue, self._listener = job_id, channel, queue, listener

    @property
    def id(self) -> str:
        return self._id

    @abstractmethod
    def status(self) -> str: ...

    @abstractmethod
    def cancel(self) -> bool: ...

    @abstractmethod
    def _poll(self) -> T | None: ...

    def _wait(self, timeout: float | None) -> T:
        woken, wait = threading.Event(), _Wait(self, timeout)
        with self._watching(woken.set):
            while (result := wait.poll()) is None:
                woken.wait(wait.pause_s())
                woken.clear()
        return result

    def _watching(self, wake: Callable[[], None]) -> AbstractContextManager[None]:
        return self._listener.watching(self._channel, wake) if self._listener else nullcontext()


class Job(_Handle[Memory]):
    """A compaction that was accepted. Get it from `Client.compact`."""

    def __init__(self, log: JobLog, queue: Queue | None = None, listener: Listener | None = None) -> None:
        super().__init__(log.id, events_channel(log.session.tenant, log.session.id), queue, listener)
        self._log = log

    def status(self) -> str:
        """`queued` or `running`; then `done`, `failed`, `superseded` or `cancelled`. Later releases may add more."""
        try:
            return self._log.state().status
        except SessionDeletedError:
            return "cancelled"

    def result(self, timeout: float | None = None) -> Memory:
        """Wait for the memory. A superseded job gives the memory of the later job that overtook it.

        Raises `InvalidInputError` if the request was at fault and `JobFailedError` for any other failure.
        After `timeout` seconds it raises `TimeoutError`, and the job goes on.
        """
        return self._wait(timeout)

    def cancel(self) -> bool:
        """True if the job will make no version. False if it has ended otherwise, or is committing one."""
        return control.cancel(self._queue, self._log)

    def __repr__(self) -> str:
        return f"Job(id={self.id!r}, session={self._log.session.id!r})"

    def _poll(self) -> Memory | None:
        session, state = self._log.session, self._log.state()
        if state.status == "cancelled":
            raise JobCancelledError(f"job {self.id} was cancelled")
        if state.status == "failed":
            kinds = {kind.__name__: kind for kind in (BudgetError, InvalidInputError)}
            raise kinds.get(state.error_type or "", JobFailedError)(f"job {self.id} failed: {state.error}")
        if state.version is None:
            return None
        memory = open_memory(session, session.versions.get(state.version))
        session.check_live()
        if memory:
            return memory
        if session.retired.get(state.version):
            raise JobFailedError(f"job {self.id} ended with version {state.version}, which is no longer kept")
        raise CorruptDataError(f"job {self.id} ended with version {state.version}, whose manifest is missing")


class Research(_Handle[Answer]):
    """A question that was accepted. Get it from `Client.research`."""

    def __init__(self, log: ResearchLog, queue: Queue | None = None, listener: Listener | None = None) -> None:
        super().__init__(log.id, events_channel(log.session.tenant, log.session.id, "research"), queue, listener)
        self._log = log

    def status(self) -> str:
        """`queued` until its first attempt, then `running`; then `done`, `failed` or `cancelled`."""
        try:
            ending = self._log.ending()
        except SessionDeletedError:
            return "cancelled"
        return ending.status if ending else "running" if self._log.num_attempts() else "queued"

    def result(self, timeout: float | None = None) -> Answer:
        """Wait for the answer.

        Raises `ConfigError` if the workers have no endpoint or it refuses them, and `JobFailedError` for any other
        failure. After `timeout` seconds it raises `TimeoutError`, and the job goes on.
        """
        return self._wait(timeout)

    def cancel(self) -> bool:
        """True if the job will give no answer. False if it has ended otherwise."""
        return cancel_research(self._queue, self._log)

    def __repr__(self) -> str:
        return f"Research(id={self.id!r}, session={self._log.session.id!r})"

    def _poll(self) -> Answer | None:
        if (ending := self._log.ending()) is None or ending.status == "done":
            return ending.answer if ending else None
        if ending.status == "cancelled":
            raise JobCancelledError(f"research {self.id} was cancelled")
        kind = ConfigError if ending.error_type == ConfigError.__name__ else JobFailedError
        raise kind(f"research {self.id} failed: {ending.error}")


class _AsyncHandle(Generic[T]):
    def __init__(self, job: _Handle[T]) -> None:
        self._job = job

    @property
    def id(self) -> str:
        return self._job.id

    async def status(self) -> str:
        return await asyncio.to_thread(self._job.status)

    async def result(self, timeout: float | None = None) -> T:
        """It holds no thread while it waits, and cancelling it leaves the job running."""
        loop, woken, wait = asyncio.get_running_loop(), asyncio.Event(), _Wait(self._job, timeout)

        def wake() -> None:
            loop.call_soon_threadsafe(woken.set)

        with self._job._watching(wake):
            while (result := await asyncio.to_thread(wait.poll)) is None:
                pause_s = wait.pause_s()
                with suppress(TimeoutError):
                    await asyncio.wait_for(woken.wait(), pause_s)
                woken.clear()
        return result

    async def cancel(self) -> bool:
        return await asyncio.to_thread(self._job.cancel)

    def __repr__(self) -> str:
        return f"Async{self._job!r}"


class AsyncJob(_AsyncHandle[Memory]):
    """`Job` for asyncio."""

    _job: Job


class AsyncResearch(_AsyncHandle[Answer]):
    """`Research` for asyncio."""

    _job: Research


class _Wait(Generic[T]):
    """One call of `result`. It sits out a short outage of S3, as the job does."""

    def __init__(self, job: _Handle[T], timeout: float | None) -> None:
        self._job, self._timeout = job, timeout
        self._began = time.monotonic()
        self._deadline = self._began + (float("inf") if timeout is None else timeout)
        self._failing_since: float | None = None

    def poll(self) -> T | None:
        try:
            result = self._job._poll()
        except UnavailableError:
            self._failing_since = self._failing_since or time.monotonic()
            if time.monotonic() - self._failing_since > _LONGEST_OUTAGE_S:
                raise
            return None
        self._failing_since = None
        return result

    def pause_s(self) -> float:
        if (left_s := self._deadline - time.monotonic()) <= 0:
            outage = ", and S3 does not answer" if self._failing_since else ""
            raise TimeoutError(f"job {self._job.id} has not ended after {self._timeout} s{outage}")
        is_heard = self._job._listener and self._job._listener.is_connected and not self._failing_since
        poll_s = max(_POLL_S, min(time.monotonic() - self._began, _LONGEST_POLL_S))
        return min(left_s, poll_s if is_heard else _POLL_WITHOUT_REDIS_S)
