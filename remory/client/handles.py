"""A submitted job, as the agent that waits for it sees it."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Generic, TypeVar

from remory.client.memory import Memory
from remory.errors import (
    BudgetError,
    ConfigError,
    CorruptDataError,
    InvalidInputError,
    JobCancelledError,
    JobFailedError,
    RemoryError,
    SessionDeletedError,
    UnavailableError,
)
from remory.jobs import control
from remory.jobs.listener import Listener
from remory.jobs.log import JobLog
from remory.jobs.pending import Pending
from remory.jobs.queue import Queue, events_channel, version_announced
from remory.research.answers import Answer
from remory.research.log import ResearchLog, cancel_research
from remory.store.memory import StoredMemory

T = TypeVar("T")

# A notification can be lost, so S3 is asked now and then even while Redis is connected. The pauses
# grow, since a long queue has many waiters.
_POLL_S = 5
_LONGEST_POLL_S = 30
_POLL_WITHOUT_REDIS_S = 0.5
_LONGEST_OUTAGE_S = 60

# A job's record names its error's class. These are the caller's fault, and are raised as they were.
_INPUT_ERRORS: dict[str | None, type[RemoryError]] = {
    BudgetError.__name__: BudgetError,
    InvalidInputError.__name__: InvalidInputError,
}


class Handle(ABC, Generic[T]):
    """Queued work that ends in a `T`."""

    def __init__(
        self, job_id: str, channel: str, queue: Queue | None, listener: Listener | None
    ) -> None:
        self._id = job_id
        self._channel = channel
        self._queue = queue
        self._listener = listener

    @property
    def id(self) -> str:
        return self._id

    @abstractmethod
    def status(self) -> str: ...

    @abstractmethod
    def cancel(self) -> bool: ...

    @abstractmethod
    def _poll(self) -> T | None:
        """Return the result, or None while the job has not ended. Raise if it has none."""

    def _is_surely_unfinished(self) -> bool:
        """Tell whether a wait can begin without asking S3."""
        return False

    def _result_announced(self, news: str) -> T | None:
        """Return the result, if a message on the job's channel says where it is."""
        return None

    def _wait(self, timeout: float | None) -> T:
        woken = threading.Event()
        wait = Wait(self, timeout)
        with wait.watching(woken.set):
            while True:
                result = wait.poll()
                if result is not None:
                    return result
                woken.wait(wait.pause_s())
                woken.clear()


class Job(Handle[Memory]):
    """A compaction that was accepted. Get it from `Client.compact`."""

    def __init__(
        self, log: JobLog, queue: Queue | None = None, listener: Listener | None = None
    ) -> None:
        channel = events_channel(log.session.tenant, log.session.id)
        super().__init__(log.id, channel, queue, listener)
        self._log = log
        state = log.last_known_state
        self._pending = Pending.of(log, state) if state else None
        self._is_fresh_until = time.monotonic() + _POLL_S

    def status(self) -> str:
        """Return `queued` or `running`, and later `done`, `failed`, `superseded` or `cancelled`.

        Later releases may add more.
        """
        try:
            return self._log.state().status
        except SessionDeletedError:
            return "cancelled"

    def result(self, timeout: float | None = None) -> Memory:
        """Wait for the memory. A superseded job gives the memory of the job that overtook it.

        Raises `InvalidInputError` if the request was at fault, and `JobFailedError` for any other
        failure. After `timeout` seconds it raises `TimeoutError`, and the job goes on.
        """
        return self._wait(timeout)

    def cancel(self) -> bool:
        """Stop the job from making a version.

        Returns False if it is too late, because the job has ended otherwise or is committing.
        """
        return control.cancel(self._queue, self._log)

    def __repr__(self) -> str:
        return f"Job(id={self.id!r}, session={self._log.session.id!r})"

    def _is_surely_unfinished(self) -> bool:
        # Redis is asked only just after it took the job, so a wait does not come to depend on it.
        if self._queue and self._pending and time.monotonic() < self._is_fresh_until:
            with suppress(UnavailableError, ConfigError):
                return not self._queue.missing(self._pending.tenant_prefix, [self._pending.id])
        return False

    def _result_announced(self, news: str) -> Memory | None:
        version = version_announced(news, self._pending) if self._pending else None
        if version is None:
            return None
        session = self._log.session
        stored = StoredMemory.open(session, session.manifest(version))
        return Memory(stored) if stored else None

    def _poll(self) -> Memory | None:
        state = self._log.state()
        if state.status == "cancelled":
            raise JobCancelledError(f"job {self.id} was cancelled")
        if state.status == "failed":
            kind = _INPUT_ERRORS.get(state.error_type, JobFailedError)
            raise kind(f"job {self.id} failed: {state.error}")
        if state.version is None:
            return None

        session = self._log.session
        stored = StoredMemory.open(session, session.manifest(state.version))
        session.check_live()
        if stored is not None:
            return Memory(stored)
        ended = f"job {self.id} ended with version {state.version}"
        if session.retired.get(state.version):
            raise JobFailedError(f"{ended}, which is no longer kept")
        raise CorruptDataError(f"{ended}, whose manifest is missing")


class Research(Handle[Answer]):
    """A question that was accepted. Get it from `Client.research`."""

    def __init__(
        self, log: ResearchLog, queue: Queue | None = None, listener: Listener | None = None
    ) -> None:
        channel = events_channel(log.session.tenant, log.session.id, "research")
        super().__init__(log.id, channel, queue, listener)
        self._log = log

    def status(self) -> str:
        """Return `queued` or `running`, and later `done`, `failed` or `cancelled`."""
        try:
            ending = self._log.ending()
        except SessionDeletedError:
            return "cancelled"
        return ending.status if ending else self._log.open_status()

    def result(self, timeout: float | None = None) -> Answer:
        """Wait for the answer.

        Raises `ConfigError` if the workers have no endpoint or it refuses them, and
        `JobFailedError` for any other failure. After `timeout` seconds it raises `TimeoutError`,
        and the job goes on.
        """
        return self._wait(timeout)

    def cancel(self) -> bool:
        """Stop the job from giving an answer. Returns False if it has ended otherwise."""
        return cancel_research(self._queue, self._log)

    def __repr__(self) -> str:
        return f"Research(id={self.id!r}, session={self._log.session.id!r})"

    def _poll(self) -> Answer | None:
        ending = self._log.ending()
        if ending is None:
            return None
        if ending.status == "done":
            return ending.answer
        if ending.status == "cancelled":
            raise JobCancelledError(f"research {self.id} was cancelled")
        kind = ConfigError if ending.error_type == ConfigError.__name__ else JobFailedError
        raise kind(f"research {self.id} failed: {ending.error}")


class Wait(Generic[T]):
    """The state of one call of `result`. It sits out a short outage of S3, as the job does."""

    def __init__(self, job: Handle[T], timeout: float | None) -> None:
        self._job = job
        self._timeout = timeout
        self._began = time.monotonic()
        self._deadline = self._began + (math.inf if timeout is None else timeout)
        self._failing_since: float | None = None
        self._news: deque[str] = deque()

    def watching(self, wake: Callable[[], object]) -> AbstractContextManager[None]:
        """For the length of the block, call `wake` whenever it is time to poll early."""

        def hear(news: str | None) -> None:
            if news is not None:
                self._news.append(news)
            wake()

        listener = self._job._listener
        return listener.watching(self._job._channel, hear) if listener else nullcontext()

    def poll(self) -> T | None:
        try:
            result = self._look()
        except UnavailableError:
            self._failing_since = self._failing_since or time.monotonic()
            if time.monotonic() - self._failing_since > _LONGEST_OUTAGE_S:
                raise
            return None
        self._failing_since = None
        return result

    def _look(self) -> T | None:
        """Ask S3 no more than what Redis has left open."""
        has_time = time.monotonic() < self._deadline
        if has_time and not self._news and self._job._is_surely_unfinished():
            return None
        while self._news:
            result = self._job._result_announced(self._news.popleft())
            if result is not None:
                return result
        return self._job._poll()

    def pause_s(self) -> float:
        """Return the time until the next poll. Raises `TimeoutError` if none is left."""
        left_s = self._deadline - time.monotonic()
        if left_s <= 0:
            outage = ", and S3 does not answer" if self._failing_since else ""
            raise TimeoutError(f"job {self._job.id} has not ended after {self._timeout} s{outage}")
        listener = self._job._listener
        if self._failing_since or not (listener and listener.is_connected):
            return min(left_s, _POLL_WITHOUT_REDIS_S)
        waited_s = time.monotonic() - self._began
        return min(left_s, max(_POLL_S, min(waited_s, _LONGEST_POLL_S)))
