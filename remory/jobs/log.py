"""A job in S3: its request, and the states that it went through."""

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
from remory.store.records import Record, Span, now
from remory.store.session import Series, Session, read_record

Status = Literal["queued", "running", "done", "failed", "superseded", "cancelled"]


class Request(Record, frozen=True):
    history: Span
    tools: list[Tool]
    summary: str | None
    budget: int | None


class Submission(Record, frozen=True):
    """Its number orders a session's jobs without trusting anyone's clock."""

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
        kept = self.model_dump(include={"submission", "attempt", "is_committing"})
        return JobState(**{**kept, "status": status, **changes})

    def as_dict(self) -> dict[str, Any]:
        shown = self.model_dump(include={"status", "attempt", "version", "error_type", "error"})
        return shown | {"at": self.at.isoformat()}


@dataclass(frozen=True)
class JobLog:
    session: Session
    id: str
    _seen: list[tuple[int, JobState]] = field(default_factory=list, compare=False, repr=False)
    """The states that `update` left the job in, with their numbers."""

    @staticmethod
    def is_id(text: str) -> bool:
        return bool(re.fullmatch("[0-9a-f]{32}", text))

    @classmethod
    def of(cls, session: Session, request: Request) -> Self:
        return cls(session, hash_json([session.prefix, request.model_dump()])[:32])

    @classmethod
    def all_of(cls, session: Session) -> list[Self]:
        return [cls(session, each.split("/")[-2]) for each in session.bucket.folders(f"{session.prefix}jobs/")]

    @classmethod
    def submit(cls, session: Session, request: Request, model: str | None = None) -> tuple[Self, JobState]:
        """Record a request. The same request is the same job."""
        job = cls.of(session, request)
        session.bucket.create(job._request_key, request.to_bytes())
        _, state = job._append(lambda state: job.queued_anew() if job.needs_queueing(state, model) else None)
        if state.has_ended and job._later_job():
            # That one made no version, but the archive follows the last submission.
            job._take_submission_number()
        return job, state

    def needs_queueing(self, state: JobState | None, model: str | None) -> bool:
        """The last submission wins. So it is a mere repeat only if no other job has come, or may come, after it.

        `model` is the served model's fingerprint, where that is known. Another model's memory is made again.
        """
        if state is None or (state.has_ended and state.status != "done"):
            return True
        if (later := self._later_job()) and not (state.has_ended and later._has_ended()):
            return True
        if not state.has_ended:
            return False
        with suppress(CorruptDataError):
            newest = self.session.versions.last()
            return not (newest and newest.job == self.id and model in (None, newest.model.fingerprint))
        return True

    def queued_anew(self) -> JobState:
        return JobState(status="queued", submission=self._take_submission_number())

    @classmethod
    def latest(cls, session: Session) -> Self | None:
        """The job that was submitted last, whatever became of it. Its request and history are already stored."""
        submission = _submissions(session).last()
        return cls(session, submission.job) if submission else None

    def request(self) -> Request:
        request = read_record(self.session.bucket, self._request_key, Request)
        if request is None:
            raise CorruptDataError(f"{self._request_key} is missing")
        return request

    def state(self) -> JobState:
        return self._known(self.find_state())

    def find_state(self) -> JobState | None:
        return self._states.last()

    def state_since_update(self) -> JobState:
        """`state` of a session that is known to be live, by one GET for as long as nobody else writes."""
        for number, state in self._seen[-1:]:
            if self._states.get(number + 1) is None:
                return state
        return self.state()

    def states(self) -> list[JobState]:
        """Oldest first."""
        return list(self._states.newest_first())[::-1] or [self.state()]

    def update(self, change: Callable[[JobState], JobState | None]) -> JobState:
        """Append `change(state)` unless it is None. A lost race calls it again, on the newer state."""
        # Usually nobody else has written since we did, and the conditional write itself shows whether that is so.
        for number, state in self._seen[-1:]:
            if (changed := change(state)) and self._states.create(number + 1, changed):
                self._seen.append((number + 1, changed))
                return changed
        self._seen.append(self._append(lambda state: change(self._known(state))))
        return self._seen[-1][1]

    def fail_unreadable(self, submission: int, error: CorruptDataError) -> None:
        """End a job whose own records are damaged, so that its waiters learn of it and it can be submitted again."""
        with suppress(CorruptDataError):
            if (state := self.find_state()) and state.has_ended:
                return
        failed = JobState(status="failed", submission=submission, error_type=type(error).__name__, error=str(error))
        self._states.create(self._states.last_number() + 1, failed)

    def _append(self, change: Callable[[JobState | None], JobState | None]) -> tuple[int, JobState]:
        while True:
            number = self._states.last_number()
            state = self._states.get(number)
            if (changed := change(state)) is None:
                return number, self._known(state)
            if self._states.create(number + 1, changed):
                return number + 1, changed

    def _later_job(self) -> Self | None:
        latest = self.latest(self.session)
        return latest if latest and latest.id != self.id else None

    def _has_ended(self) -> bool:
        with suppress(CorruptDataError):
            state = self.find_state()
            return state is not None and state.has_ended
        return True

    def _take_submission_number(self) -> int:
        submissions = _submissions(self.session)
        while not submissions.create(number := submissions.last_number() + 1, Submission(job=self.id)):
            pass
        return number

    def _known(self, state: JobState | None) -> JobState:
        if state is None:
            self.session.check_live()
            raise CorruptDataError(f"job {self.id} has no record in {self._states.prefix}")
        return state

    @property
    def _request_key(self) -> str:
        return f"{self.session.prefix}jobs/{self.id}/request.json"

    @property
    def _states(self) -> Series[JobState]:
        return Series(self.session.bucket, f"{self.session.prefix}jobs/{self.id}/states/", JobState)


def _submissions(session: Session) -> Series[Submission]:
    return Series(session.bucket, f"{session.prefix}submissions/", Submission)
