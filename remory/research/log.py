"""Research in S3: a job's question, attempts and ending, and the memos that are kept for the next question."""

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
from remory.jobs.control import finish, reserving
from remory.jobs.pending import Pending
from remory.jobs.queue import Queue
from remory.research.answers import Answer
from remory.store.records import Record, Span, now
from remory.store.removal import purge_ended_generations
from remory.store.session import Series, Session, read_record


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


@dataclass(frozen=True)
class ResearchLog:
    session: Session
    id: str

    @classmethod
    def submit(cls, session: Session, question: Question) -> Self:
        # The queue serves a session's greatest id first, so counting down answers its questions in order.
        job = cls(session, f"{2**64 - time.time_ns():016x}{secrets.token_hex(8)}")
        session.bucket.create(f"{job._prefix}question.json", question.to_bytes())
        return job

    @property
    def pending(self) -> Pending:
        return Pending.in_lane("research", self.session, self.id)

    def exists(self) -> bool:
        return self.session.bucket.first_key(self._prefix) is not None

    def question(self) -> Question:
        key = f"{self._prefix}question.json"
        if (question := read_record(self.session.bucket, key, Question)) is None:
            self.session.check_live()
            raise CorruptDataError(f"{key} is missing")
        return question

    def num_attempts(self) -> int:
        return self._attempts.last_number()

    def begin_attempt(self) -> int:
        """Counted before the work, so that a question that kills each worker still comes to an end."""
        while not self._attempts.create(number := self.num_attempts() + 1, Attempt()):
            pass
        return number

    def ending(self) -> Ending | None:
        """Raises `SessionDeletedError` if none can come."""
        ending = read_record(self.session.bucket, f"{self._prefix}ending.json", Ending)
        self.session.check_live()
        return ending

    def end(self, ending: Ending) -> bool:
        """False if it has ended already. Of an answer and a cancellation, exactly one is written."""
        return self.session.bucket.create(f"{self._prefix}ending.json", ending.to_bytes())

    @property
    def _prefix(self) -> str:
        return f"{self.session.prefix}research/{self.id}/"

    @property
    def _attempts(self) -> Series[Attempt]:
        return Series(self.session.bucket, f"{self._prefix}attempts/", Attempt)


_READS_AT_ONCE = 8


class Memo(Record, frozen=True):
    text: str


def read_memos(session: Session, page_names: Sequence[str]) -> dict[int, str]:
    """By the page's number. A damaged memo is passed over."""
    stored = set(session.bucket.keys(f"{session.prefix}memos/"))

    def read(name: str) -> Memo | None:
        try:
            return read_record(session.bucket, key, Memo) if (key := _key(session, name)) in stored else None
        except CorruptDataError:
            return None

    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        return {number: memo.text for number, memo in enumerate(pool.map(read, page_names)) if memo}


def write_memo(session: Session, page_name: str, text: str) -> None:
    session.bucket.create(_key(session, page_name), Memo(text=text).to_bytes())


def _key(session: Session, page_name: str) -> str:
    return f"{session.prefix}memos/{page_name}.json"


def submit_research(queue: Queue, stored: Session, question: Question) -> ResearchLog:
    """Once this returns, the job will end."""
    queue = queue.in_lane("research")
    with reserving(queue, stored.tenant, stored.id) as reservation:
        if reservation.refusal:
            raise reservation.refusal
        job = ResearchLog.submit(stored, question)
        job.pending.write(stored.bucket)
        # From here on the sweeper would find it.
        with suppress(UnavailableError):
            queue.enqueue(job.pending, reservation)
    return job


def cancel_research(queue: Queue | None, job: ResearchLog) -> bool:
    """Whether the job is now cancelled."""
    try:
        if job.ending() is None:
            job.end(Ending(status="cancelled"))
        ending = job.ending()
    except SessionDeletedError:
        purge_ended_generations(job.session.bucket, job.session.folder)
        return True
    finish(queue, job.session.bucket, job.pending)
    return ending is not None and ending.status == "cancelled"
