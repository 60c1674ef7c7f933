"""The jobs that have not ended, listed in S3 so that none is lost if Redis loses its queue."""

from collections.abc import Iterator
from datetime import datetime
from typing import Self

from remory.jobs.log import JobLog, JobState
from remory.store.bucket import Bucket
from remory.store.keys import (
    Lane,
    pending_key,
    pending_prefix,
    record_name,
    session_prefix,
    tenant_prefix,
)
from remory.store.records import Record
from remory.store.session import Session, read_record

LANES_IN_S3: tuple[Lane, ...] = ("compaction", "research")
"""Indexing is queued in Redis alone, because a search asks for a missing index again."""


class Pending(Record, frozen=True):
    """A job that waits or runs. The queue in Redis holds the same record.

    Each submission of a job has its own, so clearing an ended one cannot hide the next.
    """

    tenant: str
    session: str
    generation: str
    job: str
    submission: int
    lane: Lane = "compaction"
    queued_at: datetime | None = None
    """Set if no worker had tried the job yet. The first to do so then need not read its state."""

    @classmethod
    def of(cls, job: JobLog, state: JobState) -> Self:
        pending = cls.in_lane("compaction", job.session, job.id, state.submission)
        is_untried = state.status == "queued" and not state.attempt
        return pending.model_copy(update={"queued_at": state.at}) if is_untried else pending

    @classmethod
    def in_lane(cls, lane: Lane, stored: Session, job: str, submission: int = 0) -> Self:
        return cls(
            tenant=stored.tenant,
            session=stored.id,
            generation=stored.generation,
            job=job,
            submission=submission,
            lane=lane,
        )

    @property
    def id(self) -> str:
        return f"{self.generation}-{self.job}-{self.submission}"

    @property
    def tenant_prefix(self) -> str:
        return tenant_prefix(self.tenant)

    @property
    def session_prefix(self) -> str:
        return session_prefix(self.tenant, self.session)

    def stored(self, bucket: Bucket) -> Session:
        return Session(bucket, self.tenant, self.session, self.generation)

    def log(self, bucket: Bucket) -> JobLog:
        job = JobLog(self.stored(bucket), self.job)
        if self.queued_at:
            job.expect_first(
                JobState(status="queued", submission=self.submission, at=self.queued_at)
            )
        return job

    def write(self, bucket: Bucket) -> None:
        bucket.create(pending_key(self.tenant_prefix, self.id, self.lane), self.to_bytes())

    def clear(self, bucket: Bucket) -> None:
        if self.lane in LANES_IN_S3:
            clear_pending(bucket, self.tenant_prefix, self.id, self.lane)


def pending_ids(
    bucket: Bucket, tenant_folder: str, generation: str = "", lane: Lane = "compaction"
) -> Iterator[str]:
    """List the ids of a tenant's pending records, or only those of one session's generation."""
    prefix = pending_prefix(tenant_folder, lane) + generation
    return (record_name(key) for key in bucket.keys(prefix))


def read_pending(
    bucket: Bucket, tenant_folder: str, pending_id: str, lane: Lane = "compaction"
) -> Pending | None:
    return read_record(bucket, pending_key(tenant_folder, pending_id, lane), Pending)


def clear_pending(
    bucket: Bucket, tenant_folder: str, pending_id: str, lane: Lane = "compaction"
) -> None:
    bucket.delete(pending_key(tenant_folder, pending_id, lane))
