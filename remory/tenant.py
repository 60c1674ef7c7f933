"""One tenant's sessions and jobs. The client, the commands and the HTTP routes all act through it.

It is private. Agents hold a `remory.Client`, which wraps it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any, Self

from remory.errors import InvalidInputError, RemoryError, skipping_damage
from remory.handover.note import Handover
from remory.handover.stored import check_handover, hand_over, repository_note, session_note
from remory.history.checks import check_messages, check_tools
from remory.history.estimate import CountTokens, estimate_tokens
from remory.history.messages import Message
from remory.jobs import control
from remory.jobs.directory import JobDirectory
from remory.jobs.listener import Listener
from remory.jobs.log import JobLog, JobState
from remory.jobs.pending import pending_ids, read_pending
from remory.jobs.queue import Queue
from remory.ledger.entries import build_ledger
from remory.research.log import Question, ResearchLog, submit_research
from remory.search.archive import Archive, ArchiveCache, check_query
from remory.search.hits import Hit
from remory.search.ranking import Method, check_method
from remory.search.semantic import SearchResult, SemanticSearch
from remory.search.tools import SMALLEST_BUDGET, run_tool
from remory.settings import ServiceSettings, find_services
from remory.store.bucket import Bucket
from remory.store.keys import LAST_NUMBER, subfolder, tenant_prefix
from remory.store.memory import StoredMemory
from remory.store.session import Session
from remory.summary.checks import check_given_summary

_LONGEST_QUESTION = 4000


class Backend:
    """The connections and caches that all the tenants of one process share."""

    def __init__(self, settings: ServiceSettings) -> None:
        self.settings = settings
        self.bucket = Bucket(settings)
        self.archives = ArchiveCache()
        self.semantic_search = SemanticSearch(settings)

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

    def sessions(self, after: str = "") -> Iterator[Session]:
        """Yield the sessions in the order of their folders, from the one after that folder name."""
        last_seen = subfolder(self.folder, after) if after else ""
        for folder in self.bucket.folders(self.folder, after=last_seen):
            session = Session.at(self.bucket, self.name, folder) if folder > last_seen else None
            if session is not None:
                yield session

    def memory(self, session_id: str, version: int | None = None) -> StoredMemory | None:
        check_session(session_id)
        if version is not None:
            _check_number("version", version)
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

    # Compactions

    def submit(
        self,
        session_id: str,
        messages: Iterable[Any],
        *,
        tools: Sequence[Any] | None = None,
        summary: str | None = None,
        budget: int | None = None,
        soft_tokens: bool | None = None,
    ) -> JobLog:
        """Store the history and queue its compaction. Once this returns, the job will end."""
        check_session(session_id)
        if budget is not None:
            _check_number("budget", budget)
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
        return control.submit(self.bucket, self.queue, self.name, session_id, new)

    def cancel(self, job: JobLog) -> bool:
        return control.cancel(self._queue_if_set, job)

    def latest_job(self, session_id: str) -> JobLog | None:
        session = self.session(session_id)
        return JobLog.latest(session) if session else None

    def find_job(self, job_id: str, among: Iterable[Session] | None = None) -> JobLog | None:
        """Find a job in the sessions `among`, or by default in any of the tenant's."""
        if not JobLog.is_id(job_id):
            return None
        if among is None:
            # The directory lacks a job for as long as Redis has not been told of it.
            unfinished = self.unfinished_jobs(on_damage=lambda _: None, job_id=job_id)
            return unfinished[0] if unfinished else self.job_directory().find(job_id)
        candidates = (JobLog(session, job_id) for session in among)
        return next((job for job in candidates if job.find_state()), None)

    def job_directory(self) -> JobDirectory:
        return JobDirectory(self.bucket, self._queue_if_set, self.name)

    def unfinished_jobs(
        self, on_damage: Callable[[RemoryError], object], job_id: str = ""
    ) -> list[JobLog]:
        """List the compactions that are queued or running, or only the one with that id."""
        jobs = {}
        for pending_id in pending_ids(self.bucket, self.folder):
            if job_id not in pending_id:
                continue
            with skipping_damage(on_damage):
                pending = read_pending(self.bucket, self.folder, pending_id)
                if pending is not None:
                    jobs[pending.job] = pending.log(self.bucket)
        return list(jobs.values())

    # The raw history

    def search(
        self,
        session_id: str,
        query: str,
        budget: int,
        method: Method | None = None,
        count: CountTokens = estimate_tokens,
    ) -> SearchResult:
        _check_number("budget", budget)
        check_method(method)
        job = self._require_latest_job(session_id)
        archive = self._archive_of(job)
        return self._backend.semantic_search.search(
            job.session, archive, query, budget, method, count
        )

    def read(self, session_id: str, position: int) -> Message:
        return self._archive_of(self._require_latest_job(session_id)).read(position)

    def call_tool(self, session_id: str, call: Any, budget: int) -> str:
        check_session(session_id)
        _check_number("budget", budget, least=SMALLEST_BUDGET)

        @cache
        def latest_job() -> JobLog | None:
            # S3 is asked only once the call has turned out to be well formed.
            return self.latest_job(session_id)

        def open_archive() -> Archive | None:
            job = latest_job()
            return self._archive_of(job) if job else None

        def search(archive: Archive, query: object, budget: int) -> list[Hit]:
            job = latest_job()
            if job is None:
                return []
            return self._backend.semantic_search.search(job.session, archive, query, budget).hits

        return run_tool(call, open_archive, budget, search)

    def call_tool_on(
        self, session: Session, history: list[Message], name: str, call: Any, budget: int
    ) -> str:
        """Like `call_tool`, on a history at hand, whose `name` changes whenever it does."""
        archive = self._backend.archives.get(f"{session.prefix}at-hand", name, lambda: history)

        def search(archive: Archive, query: object, budget: int) -> list[Hit]:
            return self._backend.semantic_search.search(session, archive, query, budget).hits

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
            raise InvalidInputError(
                f"session {session_id!r} is unknown: no history has been submitted to it"
            )
        return job

    def _archive_of(self, job: JobLog) -> Archive:
        session = job.session
        history = job.request().history
        archives = self._backend.archives
        read_history = partial(session.read_history, history)
        return archives.get(session.prefix, history.cache_key, read_history)

    @property
    def _queue_if_set(self) -> Queue | None:
        return self.queue if self._backend.settings.redis_url else None


def describe_session(session: Session) -> dict[str, Any]:
    """Describe a session, as `--json` and the HTTP API show it."""
    newest = session.versions.last()
    return {
        "session": session.id,
        "version": newest.version if newest else None,
        "num_soft_tokens": newest.soft_tokens.count if newest else 0,
        "updated_at": newest.created_at.isoformat() if newest else None,
    }


def describe_job(job: JobLog, state: JobState, id_key: str) -> dict[str, Any]:
    """Describe a job. The commands call its id `job`, and the HTTP API calls it `id`."""
    return {id_key: job.id, "session": job.session.id, **state.as_dict()}


def describe_memory(memory: StoredMemory) -> dict[str, Any]:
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
        "ledger": [entry.as_dict() for entry in build_ledger(history)],
    }


def check_session(session: object) -> None:
    if not isinstance(session, str) or not session:
        raise InvalidInputError(f"a session id must be a non-empty string, got {session!r}")


def _check_number(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or not least <= value <= LAST_NUMBER:
        raise InvalidInputError(
            f"{name} must be a whole number from {least} to {LAST_NUMBER:,}, got {value!r}"
        )
