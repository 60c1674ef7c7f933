"""Research in S3: a job's question, attempts and ending, and the memos kept for later questions."""

import secrets
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, Self

from pydantic import Field

from remory.errors import CorruptDataError, SessionDeletedError, UnavailableError
from remory.jobs.control import finish
from remory.jobs.log import JobState
from remory.jobs.pending import Pending
from remory.jobs.queue import Queue
from remory.research.answers import Answer
from remory.store.records import Record, Span, now
from remory.store.removal import purge_ended_generations
from remory.store.session import Series, Session, read_record

_READS_AT_ONCE = 8


class Question(Record, frozen=True):
    question: str
    history: Span
    """What had been submitted when it was asked."""


class Attempt(Record, frozen=True):
    at: datetime = Field(default_factory=now)


class Ending(Record, frozen=True):
    status: Literal["done", "failed", "cancelled"]
    at: datetime = Field(default_factory=now)
    answer: Answer | None = None
    error_type: str | None = None
    error: str | None = None


class Memo(Record, frozen=True):
    """A model's short description of one page of the raw history."""

    text: str


@dataclass(frozen=True)
class ResearchLog:
    """One research job's records."""

    session: Session
    id: str

    @classmethod
    def submit(cls, session: Session, question: Question) -> Self:
        # The queue serves a session's greatest id first. Counting down keeps questions in order.
        job = cls(session, f"{2**64 - time.time_ns():016x}{secrets.token_hex(8)}")
        session.bucket.create(session.keys.research_question(job.id), question.to_bytes())
        return job

    @property
    def pending(self) -> Pending:
        return Pending.in_lane("research", self.session, self.id)

    def exists(self) -> bool:
        return self.session.bucket.first_key(self.session.keys.research(self.id)) is not None

    def question(self) -> Question:
        key = self.session.keys.research_question(self.id)
        question = read_record(self.session.bucket, key, Question)
        if question is None:
            self.session.check_live()
            raise CorruptDataError(f"{key} is missing")
        return question

    def num_attempts(self) -> int:
        return self._attempts.last_number()

    def state(self) -> JobState:
        """Return how the job stands, in the terms of a compaction."""
        ending = self.ending()
        attempts = self.num_attempts()
        if ending is not None:
            ended = ending.model_dump(include={"status", "at", "error_type", "error"})
            return JobState(submission=0, attempt=attempts, **ended)
        latest = self._attempts.get(attempts)
        if latest is not None:
            return JobState(status="running", submission=0, attempt=attempts, at=latest.at)
        question_key = self.session.keys.research_question(self.id)
        asked_at = next((at for _, at in self.session.bucket.dated_keys(question_key)), now())
        return JobState(status="queued", submission=0, at=asked_at)

    def open_status(self) -> str:
        """Return the status of a job that has no ending yet."""
        return "running" if self.num_attempts() else "queued"

    def begin_attempt(self) -> int:
        """Count an attempt before the work, so a question that kills each worker still ends."""
        return self._attempts.append(Attempt())

    def withdraw_attempt(self, number: int) -> None:
        """Take back an attempt that could not begin, so that it does not count."""
        self.session.bucket.delete(self._attempts.key(number))

    def ending(self) -> Ending | None:
        """Return how the job ended, if it has. Raises `SessionDeletedError` if it never will."""
        key = self.session.keys.research_ending(self.id)
        ending = read_record(self.session.bucket, key, Ending)
        self.session.check_live()
        return ending

    def end(self, ending: Ending) -> bool:
        """Record the ending. Return False if there is one already, such as a cancellation."""
        key = self.session.keys.research_ending(self.id)
        return self.session.bucket.create(key, ending.to_bytes())

    @property
    def _attempts(self) -> Series[Attempt]:
        return Series(self.session.bucket, self.session.keys.research_attempts(self.id), Attempt)


def submit_research(queue: Queue, stored: Session, question: Question) -> ResearchLog:
    """Store a question and queue it. Once this returns, the job will reach an end."""
    queue = queue.in_lane("research")
    with queue.reserving(stored.tenant, stored.id) as reservation:
        if reservation.refusal:
            raise reservation.refusal
        job = ResearchLog.submit(stored, question)
        job.pending.write(stored.bucket)
        # From here on the sweeper would find the job, so an outage of Redis does not lose it.
        with suppress(UnavailableError):
            queue.enqueue(job.pending, reservation)
    return job


def cancel_research(queue: Queue | None, job: ResearchLog) -> bool:
    """Cancel a job, unless it has ended. Return whether it is now cancelled."""
    try:
        if job.ending() is None:
            job.end(Ending(status="cancelled"))
        ending = job.ending()
    except SessionDeletedError:
        purge_ended_generations(job.session.bucket, job.session.folder)
        return True
    finish(queue, job.session.bucket, job.pending)
    return ending is not None and ending.status == "cancelled"


def read_memos(session: Session, page_names: Sequence[str]) -> dict[int, str]:
    """Return the stored memos by their page's number. A damaged memo is passed over."""
    stored = set(session.bucket.keys(session.keys.memos))

    def read(page_name: str) -> Memo | None:
        key = session.keys.memo(page_name)
        if key not in stored:
            return None
        try:
            return read_record(session.bucket, key, Memo)
        except CorruptDataError:
            return None

    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        memos = list(pool.map(read, page_names))
    return {number: memo.text for number, memo in enumerate(memos) if memo}


def write_memo(session: Session, page_name: str, text: str) -> None:
    session.bucket.create(session.keys.memo(page_name), Memo(text=text).to_bytes())
