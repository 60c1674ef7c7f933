"""One tenant's sessions and jobs. The client, the commands and the HTTP routes all act through it.

It is private. Agents hold a `remory.Client`, which wraps it.
"""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from typing import IO, Any, Self, get_args

from remory.arguments import check_number, check_paging, check_session, check_subagents
from remory.copies.exporting import export_session
from remory.copies.fork import fork
from remory.copies.importing import import_session
from remory.copies.session_file import SessionFile
from remory.errors import CorruptDataError, InvalidInputError, TooLateError
from remory.handover.note import Handover
from remory.handover.stored import check_handover, hand_over, repository_note, session_note
from remory.history.checks import check_messages, check_tools
from remory.history.estimate import CountTokens, estimate_tokens
from remory.history.messages import Message
from remory.jobs import control
from remory.jobs.directory import JobDirectory, jobs_in, place_of, unfinished_jobs
from remory.jobs.listener import Listener
from remory.jobs.log import JobLog, Status
from remory.jobs.queue import Queue
from remory.listings import (
    AnyJob,
    Page,
    Row,
    job_in,
    job_page,
    newest_manifests,
    session_page,
    version_page,
)
from remory.research.log import Question, ResearchLog, cancel_research, submit_research
from remory.savings.calls import read_calls
from remory.savings.report import LISTED_VERSIONS, session_stats, tenant_stats
from remory.search.archive import Archive, check_query
from remory.search.hits import Hit
from remory.search.ranking import Method, check_method
from remory.search.semantic import SearchResult
from remory.search.session_archives import SessionArchives
from remory.search.subagents import JoinedArchive
from remory.search.tools import SMALLEST_BUDGET, run_tool
from remory.settings import ServiceSettings, find_services
from remory.store.bucket import Bucket
from remory.store.keys import tenant_prefix
from remory.store.memory import StoredMemory
from remory.store.records import Span
from remory.store.session import Session
from remory.store.subagents import Finished
from remory.summary.checks import check_given_summary

_LONGEST_QUESTION = 4000


class Backend:
    """The connections and caches that all the tenants of one process share."""

    def __init__(self, settings: ServiceSettings) -> None:
        self.settings = settings
        self.bucket = Bucket(settings)
        self.archives = SessionArchives(settings)

    @cached_property
    def queue(self) -> Queue:
        # Made on first use, so that a client that only fetches needs no Redis.
        return Queue(self.settings)

    @cached_property
    def listener(self) -> Listener:
        return Listener(self.queue.redis)


class Tenant:
    """Reaches one tenant's data and no other's. Its methods check their arguments.

    `remory.Client` documents the methods that it passes on.
    """

    def __init__(self, name: str, backend: Backend) -> None:
        self.name = name
        self._backend = backend

    @classmethod
    def connect(cls, **overrides: Any) -> Self:
        """Return the tenant that the settings name, on their services or on the local stack."""
        settings = find_services(**overrides)
        return cls(settings.tenant, Backend(settings))

    @property
    def bucket(self) -> Bucket:
        return self._backend.bucket

    @property
    def queue(self) -> Queue:
        return self._backend.queue

    @property
    def listener(self) -> Listener:
        return self._backend.listener

    @property
    def folder(self) -> str:
        return tenant_prefix(self.name)

    # Sessions

    def session(self, session_id: str) -> Session | None:
        check_session(session_id)
        return Session.find(self.bucket, self.name, session_id)

    def require_session(self, session_id: str) -> Session:
        session = self.session(session_id)
        if session is None:
            raise _unknown_session(session_id)
        return session

    def sessions(
        self,
        limit: int | None = None,
        after: str | None = None,
        containing: str = "",
        most_read: int | None = None,
    ) -> Page:
        cursor = check_paging(limit, after)
        return session_page(self.bucket, self.name, limit, cursor, containing, most_read)

    def versions(self, session_id: str, limit: int | None = None, after: str | None = None) -> Page:
        cursor = check_paging(limit, after)
        return version_page(self.require_session(session_id), limit, cursor)

    def stats(self, session_id: str | None = None) -> Row:
        if session_id is None:
            return tenant_stats(self.queue, self.name)
        session = self.require_session(session_id)
        versions = newest_manifests(session, LISTED_VERSIONS)
        return session_stats(session, versions, read_calls(session))

    def memory(self, session_id: str, version: int | None = None) -> StoredMemory | None:
        check_session(session_id)
        if version is not None:
            check_number("version", version)
        session = self.session(session_id)
        while session is not None:
            manifest = session.manifest(version)
            memory = StoredMemory.open(session, manifest)
            if memory is not None or manifest is None or version is not None:
                return memory
            # The version was retired while it was read, or else the session was deleted.
            session = self.session(session_id)
        return None

    def delete(self, session_id: str) -> bool:
        check_session(session_id)
        return control.delete(self.bucket, self._queue_if_set, self.name, session_id)

    # Copies

    def fork(self, session_id: str, new_id: str, version: int | None = None) -> StoredMemory:
        check_session(new_id)
        memory = self.memory(session_id, version)
        if memory is None:
            self.require_session(session_id)
            missing = f"version {version}" if version else "memory yet"
            raise InvalidInputError(f"session {session_id!r:.200} has no {missing} to fork from")
        try:
            session, manifest = fork(memory, new_id)
        except CorruptDataError:
            # Objects also go missing when the session is deleted, which is the better error.
            memory.session.check_live()
            raise
        self.job_directory().add_jobs_of(session)
        return StoredMemory(session, manifest)

    def export_session(self, session_id: str, file: IO[bytes]) -> None:
        export_session(self.require_session(session_id), file)

    def import_session(self, file: IO[bytes], session_id: str | None = None) -> Session:
        if session_id is not None:
            check_session(session_id)
        checked = SessionFile(file, self._backend.settings.max_import_bytes)
        session_id = session_id or checked.index.session
        check_session(session_id)
        session = import_session(self.bucket, self.name, session_id, checked)
        self.job_directory().add_jobs_of(session)
        return session

    # Jobs

    def submit(
        self,
        session_id: str,
        messages: Iterable[Any],
        *,
        tools: Sequence[Any] | None = None,
        summary: str | None = None,
        budget: int | None = None,
        soft_tokens: bool | None = None,
        subagents: Sequence[str] | None = None,
    ) -> JobLog:
        """Store the history and queue its compaction. Once this returns, the job will end."""
        check_session(session_id)
        if budget is not None:
            check_number("budget", budget)
        if soft_tokens is None:
            soft_tokens = self._backend.settings.soft_tokens
        if not isinstance(soft_tokens, bool):
            raise InvalidInputError(f"soft_tokens must be True or False, got {soft_tokens!r:.40}")
        new = control.NewJob(
            messages=check_messages(messages),
            tools=check_tools(tools),
            summary=None if summary is None else check_given_summary(summary),
            budget=budget,
            soft_tokens=soft_tokens,
        )
        finished = [self._finished(each) for each in check_subagents(subagents, session_id)]
        return control.submit(self.bucket, self.queue, self.name, session_id, new, finished)

    def cancel(self, job: AnyJob) -> None:
        """Raises `TooLateError` unless the job is now cancelled."""
        if isinstance(job, JobLog):
            is_cancelled = control.cancel(self._queue_if_set, job)
        else:
            is_cancelled = cancel_research(self._queue_if_set, job)
        if not is_cancelled:
            state = job.state()
            status = state.status if state.has_ended else "committing"
            raise TooLateError(f"job {job.id} cannot be cancelled: it is {status}")

    def retry(self, job: AnyJob) -> AnyJob:
        """Queue an ended job again. Research ends only once, so its question gets a new job."""
        if isinstance(job, JobLog):
            control.retry(self.queue, job)
            return job
        return submit_research(self.queue, job.session, job.question()) if job.ending() else job

    def jobs(
        self,
        session_id: str | None = None,
        status: str | None = None,
        limit: int | None = None,
        after: str | None = None,
        most_read: int | None = None,
    ) -> Page:
        before = place_of(check_paging(limit, after))
        if status is not None and status not in get_args(Status):
            choices = ", ".join(get_args(Status))
            raise InvalidInputError(f"status must be one of {choices}, got {status!r:.40}")
        if session_id is not None:
            session = self.session(session_id)
            listed = jobs_in(session) if session else []
        elif status in ("queued", "running"):
            listed = unfinished_jobs(self.bucket, self.name)
        else:
            return job_page(self.job_directory().latest_first(before), status, limit, most_read)
        later = (job for job in listed if (job.changed_at, job.id) < before)
        return job_page(later, status, limit, most_read)

    def latest_job(self, session_id: str) -> JobLog | None:
        session = self.session(session_id)
        return JobLog.latest(session) if session else None

    def find_job(self, job_id: str, among: Iterable[Session] | None = None) -> AnyJob | None:
        """Find a job in the sessions `among`, or by default in any of the tenant's."""
        if not JobLog.is_id(job_id):
            return None
        if among is None:
            # The directory lacks a job for as long as Redis has not been told of it.
            unfinished = unfinished_jobs(self.bucket, self.name, job_id)
            found = unfinished[0].session if unfinished else self.job_directory().session_of(job_id)
            among = [found] if found else []
        candidates = (job_in(session, job_id) for session in among)
        return next((job for job, _ in filter(None, candidates)), None)

    def job_directory(self) -> JobDirectory:
        return JobDirectory(self.bucket, self._queue_if_set, self.name)

    def _finished(self, session_id: str) -> Finished:
        job = self.latest_job(session_id)
        if job is None:
            raise InvalidInputError(f"there is no session {session_id!r:.200} to be a sub-agent")
        if not job.has_ended():
            raise InvalidInputError(
                f"the sub-agent {session_id!r:.200} is still being compacted: wait for its job"
            )
        return Finished(job.session, job.request().history)

    # The raw history

    def search(
        self,
        session_id: str,
        query: str,
        budget: int,
        method: Method | None = None,
        count: CountTokens = estimate_tokens,
    ) -> SearchResult:
        check_number("budget", budget)
        check_method(method)
        job = self._require_latest_job(session_id)
        archive = self._archive_of(job)
        return self._backend.archives.search(job.session, archive, query, budget, method, count)

    def read(self, session_id: str, position: int) -> Message:
        return self.archive(session_id).read(position)

    def archive(self, session_id: str) -> JoinedArchive:
        """Return the history that was submitted last, with those of the sub-agents."""
        return self._archive_of(self._require_latest_job(session_id))

    def archive_at(self, session: Session, history: Span) -> JoinedArchive:
        return self._backend.archives.stored(session, history)

    def call_tool(self, session_id: str, call: Any, budget: int) -> str:
        check_session(session_id)
        check_number("budget", budget, least=SMALLEST_BUDGET)

        @cache
        def latest_job() -> JobLog | None:
            # S3 is asked only once the call has turned out to be well formed.
            return self.latest_job(session_id)

        @cache
        def open_archive() -> JoinedArchive | None:
            job = latest_job()
            return self._archive_of(job) if job else None

        def search(_: Archive, query: object, budget: int) -> list[Hit]:
            job = latest_job()
            archive = open_archive()
            if job is None or archive is None:
                return []
            return self._backend.archives.search(job.session, archive, query, budget).hits

        return run_tool(call, open_archive, budget, search)

    def call_tool_on(
        self, session: Session, history: list[Message], name: str, call: Any, budget: int
    ) -> str:
        """Like `call_tool`, on a history at hand, whose `name` changes whenever it does."""
        archive = self._backend.archives.at_hand(session, history, name)

        def search(_: Archive, query: object, budget: int) -> list[Hit]:
            return self._backend.archives.search(session, archive, query, budget).hits

        return run_tool(call, lambda: archive, budget, search)

    def research(self, session_id: str, question: str) -> ResearchLog:
        text = check_query(question, "question")
        if len(text) > _LONGEST_QUESTION:
            raise InvalidInputError(
                f"a question may have {_LONGEST_QUESTION:,} characters, and this has {len(text):,}"
            )
        job = self._require_latest_job(session_id)
        asked = Question(question=text, history=job.request().history)
        return submit_research(self.queue, job.session, asked)

    def find_research(self, session_id: str, job_id: str) -> ResearchLog | None:
        session = self.session(session_id)
        if session is None or not JobLog.is_id(job_id):
            return None
        job = ResearchLog(session, job_id)
        return job if job.exists() else None

    def handover(
        self,
        session_id: str | None = None,
        repository: str | None = None,
        commit: str | None = None,
        outcome: str | None = None,
    ) -> Handover:
        check_handover(session_id, repository, commit, outcome)
        session = None if session_id is None else self._require_latest_job(session_id).session
        if repository is None:
            if session is None:
                raise InvalidInputError("name a session, a repository or both")
            return session_note(session)
        if session is not None:
            hand_over(session, repository, commit, outcome)
        return repository_note(self.bucket, self.name, repository)

    def _require_latest_job(self, session_id: str) -> JobLog:
        job = self.latest_job(session_id)
        if job is None:
            raise _unknown_session(session_id)
        return job

    def _archive_of(self, job: JobLog) -> JoinedArchive:
        return self.archive_at(job.session, job.request().history)

    @property
    def _queue_if_set(self) -> Queue | None:
        return self.queue if self._backend.settings.redis_url else None


def _unknown_session(session_id: str) -> InvalidInputError:
    return InvalidInputError(
        f"session {session_id!r} is unknown: no history has been submitted to it"
    )
