"""What an agent calls: submit a history, fetch its memory by session id, and look things up in what was folded."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

from remory.client.handles import AsyncJob, AsyncResearch, Job, Research
from remory.client.memory import Memory, open_memory
from remory.errors import ConfigError, CorruptDataError, InvalidInputError, UnavailableError
from remory.handover.note import Handover
from remory.handover.stored import repository_note, session_note
from remory.history.chain import hash_chain
from remory.history.checks import check_messages, check_tools
from remory.history.estimate import CountTokens, estimate_tokens
from remory.history.messages import Message
from remory.jobs import control
from remory.jobs.listener import Listener
from remory.jobs.log import JobLog, Request
from remory.jobs.queue import Queue
from remory.research.log import Question, ResearchLog, submit_research
from remory.search.archive import DEFAULT_BUDGET, Archive, ArchiveCache, check_query
from remory.search.hits import Hit
from remory.search.ranking import DEFAULT_METHOD, NEEDS_MEANING, Method, check_method
from remory.search.semantic import SemanticSearch
from remory.search.tools import SMALLEST_BUDGET, run_tool
from remory.settings import find_services
from remory.store.bucket import Bucket
from remory.store.keys import LAST_NUMBER
from remory.store.records import Span
from remory.store.removal import purge_ended_generations
from remory.store.repositories import file_session
from remory.store.session import Session
from remory.summary.checks import check_given_summary

_LONGEST_QUESTION = 4000
_LONGEST_NAME = 1000


class _Found(NamedTuple):
    hits: list[Hit]
    method: Method
    fallback_reason: str | None = None


class Client:
    """Talks to Redis and S3. One client serves any number of sessions and threads.

    Settings come from the keywords (`tenant`, `redis_url`, `s3_bucket`, ...), then from REMORY_* variables.
    With no address in either, the client uses the stack that `remory up` started.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = find_services(**settings)
        self._bucket = Bucket(self._settings)
        self._archives = ArchiveCache()
        self._meanings = SemanticSearch(self._settings)

    def compact(
        self,
        session: str,
        messages: Iterable[Any],
        *,
        tools: Sequence[Any] | None = None,
        summary: str | None = None,
        budget: int | None = None,
    ) -> Job:
        """Store the history and queue its compaction, without waiting for it. Submitting twice is one job.

        `messages` is the whole history, or a context of this session followed by what came after.
        `budget` is in the actor's tokens; the default is half its context, and 32,768 at most.
        Raises `QueueFullError`, with `retry_after_s`, past the tenant's limit of unfinished jobs.
        """
        check_session(session)
        if budget is not None:
            _check_number("budget", budget)
        checked_messages, checked_tools = check_messages(messages), check_tools(tools)
        summary = None if summary is None else check_given_summary(summary)

        def prepare(stored: Session, store: bool) -> Request:
            try:
                raw = stored.raw_history(checked_messages)
            except CorruptDataError:
                stored.check_live()
                raise
            history = stored.write_history(raw) if store else Span(count=len(raw), chain=hash_chain(raw)[-1])
            return Request(history=history, tools=checked_tools, summary=summary, budget=budget)

        log = control.submit(self._bucket, self._queue, self._settings.tenant, session, prepare)
        return Job(log, self._queue, self._listener)

    def fetch(self, session: str, *, version: int | None = None) -> Memory | None:
        """The newest memory, or that version. None if there is none yet. Needs S3 alone."""
        check_session(session)
        if version is not None:
            _check_number("version", version)
        stored = Session.find(self._bucket, self._settings.tenant, session)
        if stored is None:
            return None
        manifest = stored.versions.last() if version is None else stored.versions.get(version)
        return open_memory(stored, manifest)

    def delete(self, session: str) -> bool:
        """Remove the session's memories, raw history and jobs for good. False if there was no such session.

        Jobs in flight end as cancelled. The id is free to begin a new session. Needs S3 alone.
        """
        check_session(session)
        return control.delete(self._bucket, self._queue_if_set, self._settings.tenant, session)

    def search(
        self,
        session: str,
        query: str,
        *,
        budget: int = DEFAULT_BUDGET,
        method: Method | None = None,
        count_tokens: Callable[[str], int] | None = None,
    ) -> list[Hit]:
        """Passages of the history that was submitted last: exact matches, then the best by words and by meaning.

        `query` is text, never a pattern. Together the hits fit `budget`, by `count_tokens` or else by an estimate
        that errs on the high side. With S3 alone it searches by words. A `method` that is named never falls back.
        """
        return self._search(session, query, budget, method, count_tokens or estimate_tokens).hits

    def research(self, session: str, question: str) -> Research:
        """Queue a question, which the workers' endpoint answers from the history that was submitted last.

        Each call is a new job, and costs calls to that model. Raises `QueueFullError` as `compact` does.
        """
        text = check_query(question, "question")
        if len(text) > _LONGEST_QUESTION:
            raise InvalidInputError(f"a question may have {_LONGEST_QUESTION:,} characters, and this has {len(text):,}")
        latest = self._latest_job(session)
        asked = Question(question=text, history=latest.request().history)
        return Research(submit_research(self._queue, latest.session, asked), self._queue, self._listener)

    def handover(
        self,
        session: str | None = None,
        *,
        repository: str | None = None,
        commit: str | None = None,
        outcome: str | None = None,
    ) -> Handover:
        """A note for the next task, read from the history that was submitted last. Needs S3 alone.

        With `session` alone it is that session's. With `repository` it is merged across that repository's sessions.
        Giving both first adds the session to the repository, for good, with its `commit` and `outcome` if given.
        """
        for name, value in {"repository": repository, "commit": commit, "outcome": outcome}.items():
            if value is not None and not (isinstance(value, str) and value.strip() and len(value) <= _LONGEST_NAME):
                raise InvalidInputError(f"{name} must be text of 1 to {_LONGEST_NAME:,} characters, got {value!r:.40}")
        if (commit or outcome) and None in (session, repository):
            raise InvalidInputError("a commit or an outcome needs both a session and a repository")
        if repository is None:
            if session is None:
                raise InvalidInputError("name a session, a repository or both")
            return session_note(self._latest_job(session).session)
        if session is not None:
            file_session(stored := self._latest_job(session).session, repository, commit, outcome)
            if not stored.is_live():
                purge_ended_generations(self._bucket, stored.folder)
        return repository_note(self._bucket, self._settings.tenant, repository)

    def read(self, session: str, position: int) -> Message:
        """The original of "message `position` of the raw history", images included. Needs S3 alone."""
        return self._archive_of(self._latest_job(session)).read(position)

    def call_tool(self, session: str, call: Any, *, budget: int = DEFAULT_BUDGET) -> str:
        """Run a model's call to one of `archive_tools()`, and return the content for the tool message.

        `call` is an item of `tool_calls`, as a dict or an SDK's object. The reply fits `budget` tokens.
        A mistake of the model's is explained in the reply, and not raised.
        """
        check_session(session)
        _check_number("budget", budget, least=SMALLEST_BUDGET)
        # Looked up only for a call that is in order.
        latest = cache(lambda: self._find_latest_job(session))

        def search(archive: Archive, query: object, budget: int) -> list[Hit]:
            job = latest()
            return self._search_in(job.session, archive, query, budget).hits if job else []

        return run_tool(call, lambda: self._archive_of(job) if (job := latest()) else None, budget, search)

    def _search(
        self, session: str, query: str, budget: int, method: Method | None, count: CountTokens = estimate_tokens
    ) -> _Found:
        _check_number("budget", budget)
        check_method(method)
        job = self._latest_job(session)
        return self._search_in(job.session, self._archive_of(job), query, budget, method, count)

    def _search_in(
        self,
        stored: Session,
        archive: Archive,
        query: object,
        budget: int,
        method: Method | None = None,
        count: CountTokens = estimate_tokens,
    ) -> _Found:
        text, wanted, meaning = check_query(query), method or DEFAULT_METHOD, None
        if wanted in NEEDS_MEANING:
            try:
                meaning = self._meanings.find(stored, archive, text, insist=method is not None)
            except (UnavailableError, ConfigError) as error:
                if method:
                    raise type(error)(f"the method {method} cannot be used: {error}") from error
                return _Found(archive.search(text, budget, count=count), "bm25", str(error))
        return _Found(archive.search(text, budget, wanted, meaning, count), wanted)

    def _find_research(self, session: str, job_id: str) -> Research | None:
        latest = self._find_latest_job(session)
        log = ResearchLog(latest.session, job_id) if latest and JobLog.is_id(job_id) else None
        return Research(log, self._queue, self._listener) if log and log.exists() else None

    def _latest_job(self, session: str) -> JobLog:
        if (job := self._find_latest_job(session)) is None:
            raise InvalidInputError(f"session {session!r} is unknown: no history has been submitted to it")
        return job

    def _find_latest_job(self, session: str) -> JobLog | None:
        check_session(session)
        stored = Session.find(self._bucket, self._settings.tenant, session)
        return JobLog.latest(stored) if stored else None

    def _archive_of(self, job: JobLog) -> Archive:
        history = job.request().history
        return self._archives.get(job.session.prefix, history.chain, lambda: job.session.read_history(history))

    @cached_property
    def _queue(self) -> Queue:
        # On first use, so that a client that only fetches needs no Redis.
        return Queue(self._settings)

    @property
    def _queue_if_set(self) -> Queue | None:
        return self._queue if self._settings.redis_url else None

    @cached_property
    def _listener(self) -> Listener:
        return Listener(self._queue.redis)


class AsyncClient:
    """`Client` for asyncio. Network calls run in the event loop's default threads."""

    def __init__(self, **settings: Any) -> None:
        self._client = Client(**settings)

    async def compact(
        self,
        session: str,
        messages: Iterable[Any],
        *,
        tools: Sequence[Any] | None = None,
        summary: str | None = None,
        budget: int | None = None,
    ) -> AsyncJob:
        compact = self._client.compact
        return AsyncJob(
            await asyncio.to_thread(compact, session, messages, tools=tools, summary=summary, budget=budget)
        )

    async def fetch(self, session: str, *, version: int | None = None) -> Memory | None:
        return await asyncio.to_thread(self._client.fetch, session, version=version)

    async def delete(self, session: str) -> bool:
        return await asyncio.to_thread(self._client.delete, session)

    async def search(
        self,
        session: str,
        query: str,
        *,
        budget: int = DEFAULT_BUDGET,
        method: Method | None = None,
        count_tokens: Callable[[str], int] | None = None,
    ) -> list[Hit]:
        search = self._client.search
        return await asyncio.to_thread(search, session, query, budget=budget, method=method, count_tokens=count_tokens)

    async def research(self, session: str, question: str) -> AsyncResearch:
        return AsyncResearch(await asyncio.to_thread(self._client.research, session, question))

    async def handover(
        self,
        session: str | None = None,
        *,
        repository: str | None = None,
        commit: str | None = None,
        outcome: str | None = None,
    ) -> Handover:
        handover = self._client.handover
        return await asyncio.to_thread(handover, session, repository=repository, commit=commit, outcome=outcome)

    async def read(self, session: str, position: int) -> Message:
        return await asyncio.to_thread(self._client.read, session, position)

    async def call_tool(self, session: str, call: Any, *, budget: int = DEFAULT_BUDGET) -> str:
        return await asyncio.to_thread(self._client.call_tool, session, call, budget=budget)


def check_session(session: object) -> None:
    if not isinstance(session, str) or not session:
        raise InvalidInputError(f"a session id must be a non-empty string, got {session!r}")


def _check_number(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or not least <= value <= LAST_NUMBER:
        raise InvalidInputError(f"{name} must be a whole number from {least} to {LAST_NUMBER:,}, got {value!r}")
