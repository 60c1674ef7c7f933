"""A compaction job in S3: its request, and the states that it went through."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field

from remory.errors import CorruptDataError
from remory.hashing import hash_json
from remory.history.messages import Tool
from remory.store.keys import folder_name
from remory.store.records import Record, Span, now
from remory.store.session import Series, Session, read_record

Status = Literal["queued", "running", "done", "failed", "superseded", "cancelled"]


class Request(Record, frozen=True):
    """What the agent asked for. The job's id is a hash of it."""

    history: Span
    tools: list[Tool]
    summary: str | None
    budget: int | None
    soft_tokens: bool = True
    """False skips the encoder, and gives text the whole budget."""
    subagents: tuple[str, ...] = ()
    """A hash of each sub-agent that came with this request. The session has their records."""


class Submission(Record, frozen=True):
    """One call of `compact`. Its number orders a session's jobs without trusting any clock."""

    job: str


class JobState(Record, frozen=True):
    status: Status
    submission: int
    attempt: int = 0
    at: datetime = Field(default_factory=now)
    version: int | None = None
    """The version that this job made, or that overtook it."""
    error_type: str | None = None
    error: str | None = None
    is_committing: bool = False
    """Once set, a version may exist, and the job can no longer be cancelled."""

    @property
    def has_ended(self) -> bool:
        return self.status not in ("queued", "running")

    def then(self, status: Status, **changes: Any) -> "JobState":
        """Return the next state of the same submission."""
        kept = self.model_dump(include={"submission", "attempt", "is_committing"})
        return JobState(**{**kept, "status": status, **changes})

    def as_dict(self) -> dict[str, Any]:
        """Return the fields that users are shown."""
        shown = self.model_dump(include={"status", "attempt", "version", "error_type", "error"})
        return shown | {"at": self.at.isoformat()}


@dataclass(frozen=True)
class JobLog:
    """A job's records. States are only ever appended, each by a conditional write."""

    session: Session
    id: str
    _updates: list[tuple[int, JobState]] = field(default_factory=list, compare=False, repr=False)
    """The states that we left the job in or were told of, with their numbers."""
    _requests: list[Request] = field(default_factory=list, compare=False, repr=False)
    """The request, once read. In Python 3.11 a `cached_property` would lock out all other jobs."""

    @staticmethod
    def is_id(text: str) -> bool:
        return bool(re.fullmatch("[0-9a-f]{32}", text))

    @classmethod
    def of(cls, session: Session, request: Request) -> Self:
        # An option at its default is left out, so a request keeps its id when options are added.
        asked: dict[str, Any] = {"format_version": request.format_version}
        asked |= request.model_dump(exclude_defaults=True)
        if request.history.flags == []:
            del asked["history"]["flags"]
        return cls(session, hash_json([session.prefix, asked])[:32])

    @classmethod
    def all_of(cls, session: Session) -> list[Self]:
        folders = session.bucket.folders(session.keys.jobs)
        return [cls(session, folder_name(folder)) for folder in folders]

    @classmethod
    def latest(cls, session: Session) -> Self | None:
        """Return the job that was submitted last, whatever became of it.

        Its request and its history are already stored.
        """
        submission = _submissions(session).last()
        return cls(session, submission.job) if submission else None

    @classmethod
    def submit(
        cls, session: Session, request: Request, model: str | None = None
    ) -> tuple[Self, JobState]:
        """Record a request. The same request is the same job."""
        job = cls.of(session, request)
        is_new = session.bucket.create(session.keys.job_request(job.id), request.to_bytes())
        state = job.queue_first() if is_new else None
        return job, state or job.queue_unless_repeat(model)

    def queue_first(self) -> JobState | None:
        """Record a new job as queued. Return None if another client has just done so."""
        state = self.queued_anew()
        if not self._states.create(1, state):
            return None
        self.expect_first(state)
        return state

    def expect_first(self, state: JobState) -> None:
        """Spare `update` its reading. If the job has a second state, its write finds that out."""
        self._updates.append((1, state))

    @property
    def last_known_state(self) -> JobState | None:
        return self._updates[-1][1] if self._updates else None

    def queue_unless_repeat(self, model: str | None) -> JobState:
        """Record the job as queued, unless submitting it again would change nothing."""

        def queue(state: JobState | None) -> JobState | None:
            return self.queued_anew() if self.needs_queueing(state, model) else None

        _, state = self._append(queue)
        if state.has_ended and self._later_job():
            # The later job made no version, but the archive follows the last submission.
            self._take_submission_number()
        return state

    def needs_queueing(self, state: JobState | None, model: str | None) -> bool:
        """Tell whether submitting this job means work, or merely repeats the last submission.

        The last submission wins, so a job runs again if another has overtaken it or still may.
        `model` is the served model's fingerprint, if known. Another model's memory is made again.
        """
        if state is None or (state.has_ended and state.status != "done"):
            return True
        later = self._later_job()
        if not state.has_ended:
            return later is not None
        if later is not None and not later.has_ended():
            return True
        return not self._made_newest_version(model)

    def queued_anew(self) -> JobState:
        """Return a first state that makes this job the session's latest submission."""
        return JobState(status="queued", submission=self._take_submission_number())

    def request(self) -> Request:
        if not self._requests:
            key = self.session.keys.job_request(self.id)
            request = read_record(self.session.bucket, key, Request)
            if request is None:
                raise CorruptDataError(f"{key} is missing")
            self._requests.append(request)
        return self._requests[0]

    def state(self) -> JobState:
        return self._require(self.find_state())

    def find_state(self) -> JobState | None:
        return self._states.last()

    def has_ended(self) -> bool:
        """Tell whether the job has ended. One whose state is damaged counts as ended."""
        try:
            state = self.find_state()
        except CorruptDataError:
            return True
        return state is not None and state.has_ended

    def state_since_update(self) -> JobState:
        """Like `state` for a live session, but with one GET as long as nobody else has written."""
        if self._updates:
            number, state = self._updates[-1]
            if self._states.get(number + 1) is None:
                return state
        return self.state()

    def states(self) -> list[JobState]:
        """Return every state, oldest first."""
        return list(self._states.newest_first())[::-1] or [self.state()]

    def update(self, change: Callable[[JobState], JobState | None]) -> JobState:
        """Append `change(state)`, unless that is None, and return the job's state.

        If another writer gets in first, `change` is called again with the newer state.
        """
        if self._updates:
            # Usually nobody has written since we did. The conditional write shows if anyone has.
            number, state = self._updates[-1]
            changed = change(state)
            if changed is not None and self._states.create(number + 1, changed):
                self._updates.append((number + 1, changed))
                return changed
        number, state = self._append(lambda state: change(self._require(state)))
        self._updates.append((number, state))
        return state

    def fail_unreadable(self, submission: int, error: CorruptDataError) -> None:
        """End a job whose own records are damaged, so its waiters hear and it can be sent again."""
        with suppress(CorruptDataError):
            state = self.find_state()
            if state is not None and state.has_ended:
                return
        failed = JobState(
            status="failed",
            submission=submission,
            error_type=type(error).__name__,
            error=str(error),
        )
        self._states.create(self._states.last_number() + 1, failed)

    def _append(self, change: Callable[[JobState | None], JobState | None]) -> tuple[int, JobState]:
        while True:
            number = self._states.last_number()
            state = self._states.get(number)
            changed = change(state)
            if changed is None:
                return number, self._require(state)
            if self._states.create(number + 1, changed):
                return number + 1, changed

    def _later_job(self) -> Self | None:
        latest = self.latest(self.session)
        return latest if latest and latest.id != self.id else None

    def _made_newest_version(self, model: str | None) -> bool:
        try:
            newest = self.session.versions.last()
        except CorruptDataError:
            return False
        if newest is None or newest.job != self.id:
            return False
        return model in (None, newest.model.fingerprint)

    def _take_submission_number(self) -> int:
        submission = Submission(job=self.id)
        return _submissions(self.session).append(submission, expects_none=self.session.is_new)

    def _require(self, state: JobState | None) -> JobState:
        if state is None:
            self.session.check_live()
            raise CorruptDataError(f"job {self.id} has no record in {self._states.prefix}")
        return state

    @property
    def _states(self) -> Series[JobState]:
        return Series(self.session.bucket, self.session.keys.job_states(self.id), JobState)


def _submissions(session: Session) -> Series[Submission]:
    return Series(session.bucket, session.keys.submissions, Submission)
