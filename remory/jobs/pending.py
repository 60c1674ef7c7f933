"""The jobs that have not ended, listed in S3 so that Redis may lose them."""

from collections.abc import Iterator
from typing import Self

from remory.jobs.log import JobLog, JobState
from remory.store.bucket import Bucket
from remory.store.keys import Lane, pending_prefix, session_prefix, tenant_prefix
from remory.store.records import Record
from remory.store.session import Session, read_record


class Pending(Record, frozen=True):
    """Each submission has its own, so that clearing an ended one cannot hide the job's next."""

    tenant: str
    session: str
    generation: str
    job: str
    submission: int
    lane: Lane = "compaction"

    @classmethod
    def of(cls, job: JobLog, state: JobState) -> Self:
        stored = job.session
        names = {"tenant": stored.tenant, "session": stored.id, "generation": stored.generation}
        return cls(**names, job=job.id, submission=state.submission)

    @classmethod
    def in_lane(cls, lane: Lane, stored: Session, job: str) -> Self:
        """For work that is submitted once."""
        return cls(
            tenant=stored.tenant, session=stored.id, generation=stored.generation, job=job, submission=0, lane=lane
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
        return JobLog(self.stored(bucket), self.job)

    def write(self, bucket: Bucket) -> None:
        bucket.create(_key(self.tenant_prefix, self.id, self.lane), self.to_bytes())

    def clear(self, bucket: Bucket) -> None:
        clear_pending(bucket, self.tenant_prefix, self.id, self.lane)


def pending_ids(bucket: Bucket, tenant_folder: str, generation: str = "", lane: Lane = "compaction") -> Iterator[str]:
    prefix = pending_prefix(tenant_folder, lane)
    return (key.removeprefix(prefix).removesuffix(".json") for key in bucket.keys(prefix + generation))


def read_pending(bucket: Bucket, tenant_folder: str, pending_id: str, lane: Lane = "compaction") -> Pending | None:
    return read_record(bucket, _key(tenant_folder, pending_id, lane), Pending)


def clear_pending(bucket: Bucket, tenant_folder: str, pending_id: str, lane: Lane = "compaction") -> None:
    bucket.delete(_key(tenant_folder, pending_id, lane))


def _key(tenant_folder: str, pending_id: str, lane: Lane) -> str:
    return f"{pending_prefix(tenant_folder, lane)}{pending_id}.json"
