"""Sessions, versions and jobs as dicts, a page at a time. Every interface shows these."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

from remory.errors import CorruptDataError, SessionDeletedError, not_a_cursor
from remory.jobs.directory import Listed
from remory.jobs.log import JobLog, JobState
from remory.research.log import ResearchLog
from remory.store.bucket import Bucket
from remory.store.keys import folder_name, may_name_id_with, subfolder, tenant_prefix
from remory.store.memory import StoredMemory
from remory.store.records import Manifest
from remory.store.session import Session

T = TypeVar("T")
Row = dict[str, Any]
AnyJob = JobLog | ResearchLog

_READS_AT_ONCE = 8


class Page(list[Row]):
    """A list of dicts. Pass `next` as `after` to get the following page. It is None on the last."""

    next: str | None = None


def session_page(
    bucket: Bucket,
    tenant: str,
    limit: int | None,
    after: str,
    containing: str = "",
    most_read: int | None = None,
) -> Page:
    """List sessions in the order of their folders, or only those whose ids hold some text."""
    prefix = tenant_prefix(tenant)
    last_seen = subfolder(prefix, after) if after else ""
    folders = (
        folder
        for folder in bucket.folders(prefix, after=last_seen)
        if folder > last_seen
        and (not containing or may_name_id_with(folder_name(folder), containing))
    )

    def read(folder: str) -> Row | None:
        try:
            session = Session.at(bucket, tenant, folder)
        except CorruptDataError as error:
            return _session_row(folder_name(folder), None, str(error))
        if session is None or containing.lower() not in session.id.lower():
            return None
        return describe_session(session)

    return _page(folders, read, folder_name, limit, most_read)


def version_page(session: Session, limit: int | None, after: str) -> Page:
    """List the versions that can be fetched, newest first."""
    if after and not (after.isascii() and after.isdecimal() and len(after) <= 10):
        raise not_a_cursor(after)
    numbers = (each for each in session.versions.numbers() if not after or each < int(after))

    def read(number: int) -> Row | None:
        try:
            manifest = session.versions.get(number)
        except CorruptDataError as error:
            return {"version": number, "damage": str(error)}
        return describe_version(manifest) if manifest else None

    return _page(numbers, read, str, limit)


def job_page(
    jobs: Iterable[Listed], status: str | None, limit: int | None, most_read: int | None = None
) -> Page:
    """Describe compactions and research. A job whose records are damaged counts as failed."""

    def read(job: Listed) -> Row | None:
        try:
            found = job_in(job.session, job.id)
        except SessionDeletedError:
            return None
        except CorruptDataError as error:
            state = JobState(
                status="failed",
                submission=0,
                at=job.changed_on,
                error_type=CorruptDataError.__name__,
                error=str(error),
            )
            found = JobLog(job.session, job.id), state
        return describe_job(*found) if found and status in (None, found[1].status) else None

    page = _page(jobs, read, lambda job: job.cursor, limit, most_read)
    # The listing goes by the servers' clocks, which are coarser than the records'.
    page.sort(key=lambda row: row["at"], reverse=True)
    return page


def newest_manifests(session: Session, count: int) -> list[Manifest]:
    """Return the newest versions that can be read, retired ones too, newest first."""
    newest = session.versions.last_number()

    def read(number: int) -> Manifest | None:
        try:
            return session.kept_or_retired(number)
        except CorruptDataError:
            return None

    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        found = pool.map(read, range(newest, max(0, newest - count), -1))
        return [manifest for manifest in found if manifest]


def describe_session(session: Session) -> Row:
    try:
        return _session_row(session.id, session.versions.last(), None)
    except CorruptDataError as error:
        return _session_row(session.id, None, str(error))


def describe_version(manifest: Manifest) -> Row:
    return {
        "version": manifest.version,
        "parent": manifest.parent,
        "created_at": manifest.created_at.isoformat(),
        "job": manifest.job,
        "num_messages": manifest.history.count,
        "history_tokens": manifest.history_tokens,
        "context_tokens": manifest.context_tokens,
        "budget": manifest.budget,
        "num_soft_tokens": manifest.soft_tokens.count,
        "summary_source": manifest.summary_source,
        "notes": manifest.notes,
        "damage": None,
    }


def describe_memory(memory: StoredMemory) -> Row:
    """Describe a version, with the context and ledger of the history that it was made from."""
    manifest = memory.manifest
    history = memory.submitted_history()
    return {
        "session": manifest.session,
        "version": manifest.version,
        "parent": manifest.parent,
        "actor": manifest.model.actor,
        "trained": manifest.model.trained,
        "summary": memory.summary,
        "summary_source": manifest.summary_source,
        "num_soft_tokens": manifest.soft_tokens.count,
        "source_tokens": manifest.soft_tokens.source_tokens,
        "history_tokens": manifest.history_tokens,
        "context_tokens": manifest.context_tokens,
        "budget": manifest.budget,
        "notes": manifest.notes,
        "messages": memory.context_of(history),
        "ledger": memory.ledger(history),
    }


def describe_job(job: AnyJob, state: JobState) -> Row:
    kind = "compaction" if isinstance(job, JobLog) else "research"
    return {"id": job.id, "kind": kind, "session": job.session.id, **state.as_dict()}


def job_in(session: Session, job_id: str) -> tuple[AnyJob, JobState] | None:
    """Return the compaction or research that has this id, if there is one, and its state."""
    compaction = JobLog(session, job_id)
    state = compaction.find_state()
    if state is not None:
        return compaction, state
    research = ResearchLog(session, job_id)
    return (research, research.state()) if research.exists() else None


def _session_row(session_id: str, newest: Manifest | None, damage: str | None) -> Row:
    return {
        "session": session_id,
        "version": newest.version if newest else None,
        "num_soft_tokens": newest.soft_tokens.count if newest else 0,
        "updated_at": newest.created_at.isoformat() if newest else None,
        "history_tokens": newest.history_tokens if newest else None,
        "context_tokens": newest.context_tokens if newest else None,
        "damage": damage,
    }


def _page(
    items: Iterable[T],
    read: Callable[[T], Row | None],
    cursor_of: Callable[[T], str],
    limit: int | None,
    most_read: int | None = None,
) -> Page:
    """Read items until the page is full. After `most_read` it ends early, so it may be empty."""
    page = Page()
    cursor = None
    # One more than the page holds shows whether there is a next one.
    at_once = min(_READS_AT_ONCE, limit + 1) if limit else _READS_AT_ONCE
    for number, (item, row) in enumerate(_read_ahead(iter(items), read, at_once)):
        if number == most_read or (row is not None and len(page) == limit):
            page.next = cursor
            break
        cursor = cursor_of(item)
        if row is not None:
            page.append(row)
    return page


def _read_ahead(
    items: Iterator[T], read: Callable[[T], Row | None], at_once: int
) -> Iterator[tuple[T, Row | None]]:
    with ThreadPoolExecutor(at_once) as pool:
        while batch := list(islice(items, at_once)):
            yield from zip(batch, pool.map(read, batch), strict=True)
