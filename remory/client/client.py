"""What an agent calls: submit a history, fetch its memory, and look up what was folded."""

from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from remory.client.handles import Job, Research
from remory.client.memory import Memory
from remory.copies.files import reading, replacing
from remory.handover.note import Handover
from remory.history.estimate import estimate_tokens
from remory.history.messages import Message
from remory.listings import Page
from remory.search.archive import DEFAULT_BUDGET
from remory.search.hits import Hit
from remory.search.ranking import Method
from remory.tenant import Tenant


class Client:
    """Talks to Redis and S3. One client serves any number of sessions and threads.

    Settings come from the keywords (`tenant`, `redis_url`, `s3_bucket`, ...), then from REMORY_*
    variables. With no address in either, the client uses the stack that `remory up` started.
    """

    def __init__(self, **settings: Any) -> None:
        self._tenant = Tenant.connect(**settings)

    def compact(
        self,
        session: str,
        messages: Iterable[Any],
        *,
        tools: Sequence[Any] | None = None,
        summary: str | None = None,
        budget: int | None = None,
        soft_tokens: bool | None = None,
        subagents: Sequence[str] | None = None,
    ) -> Job:
        """Store the history and queue its compaction, without waiting for it.

        `messages` is the whole history, or a context of this session followed by what came after.
        `budget` is in the actor's tokens. The default is half its context, and 32,768 at most.
        `soft_tokens=False` gives text the whole budget. The default is REMORY_SOFT_TOKENS.
        `subagents` are the sessions of finished sub-agents, which this one takes in for good.
        Submitting the same request twice gives one job.

        Raises `QueueFullError`, with `retry_after_s`, past the tenant's limit of unfinished jobs.
        """
        tenant = self._tenant
        log = tenant.submit(
            session,
            messages,
            tools=tools,
            summary=summary,
            budget=budget,
            soft_tokens=soft_tokens,
            subagents=subagents,
        )
        return Job(log, tenant.queue, tenant.listener)

    def fetch(self, session: str, *, version: int | None = None) -> Memory | None:
        """Return the newest memory, or that version, or None if there is none. Needs only S3."""
        stored = self._tenant.memory(session, version)
        return None if stored is None else Memory(stored)

    def delete(self, session: str) -> bool:
        """Remove the session's memories, raw history and jobs for good. Needs only S3.

        Jobs in flight end as cancelled, and the id is free to begin a new session.
        Returns False if there was no such session.
        """
        return self._tenant.delete(session)

    def sessions(self, *, limit: int | None = None, after: str | None = None) -> Page:
        """List the tenant's sessions: all of them, or a page of `limit`. Needs only S3."""
        return self._tenant.sessions(limit, after)

    def versions(self, session: str, *, limit: int | None = None, after: str | None = None) -> Page:
        """List a session's versions, newest first. Needs only S3."""
        return self._tenant.versions(session, limit, after)

    def jobs(
        self,
        session: str | None = None,
        *,
        status: str | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> Page:
        """List the compactions and research of the tenant or of a session, latest change first."""
        return self._tenant.jobs(session, status, limit, after)

    def stats(self, session: str | None = None) -> dict[str, Any]:
        """Return what compaction has saved and cost, for the tenant or for one session."""
        return self._tenant.stats(session)

    def fork(self, session: str, new_id: str, version: int | None = None) -> Memory:
        """Begin an independent session from the newest version, or that one, and return its memory.

        A context of that version can be submitted to the new session. Needs only S3.
        """
        return Memory(self._tenant.fork(session, new_id, version))

    def export_session(self, session: str, path: str | PathLike[str]) -> None:
        """Write the whole session to a file, raw history and credentials included."""
        with replacing(Path(path)) as file:
            self._tenant.export_session(session, file)

    def import_session(self, path: str | PathLike[str], session: str | None = None) -> str:
        """Store an exported session under its own id or under `session`, and return that id."""
        with reading(Path(path)) as file:
            return self._tenant.import_session(file, session).id

    def search(
        self,
        session: str,
        query: str,
        *,
        budget: int = DEFAULT_BUDGET,
        method: Method | None = None,
        count_tokens: Callable[[str], int] | None = None,
    ) -> list[Hit]:
        """Find passages in the history that was submitted last.

        Exact matches come first, then the best by words and by meaning. `query` is text, never a
        pattern. Together the hits fit `budget`, by `count_tokens` or else by an estimate that errs
        on the high side. If no embedder answers, only words are searched, unless `method` is named.
        """
        count = count_tokens or estimate_tokens
        return self._tenant.search(session, query, budget, method, count).hits

    def research(self, session: str, question: str) -> Research:
        """Queue a question, for a model to answer from the history that was submitted last.

        Each call is a new job, and costs calls to the model at the workers' REMORY_SUMMARY_URL.
        Raises `QueueFullError` as `compact` does.
        """
        tenant = self._tenant
        return Research(tenant.research(session, question), tenant.queue, tenant.listener)

    def handover(
        self,
        session: str | None = None,
        *,
        repository: str | None = None,
        commit: str | None = None,
        outcome: str | None = None,
    ) -> Handover:
        """Return a note for the next task, from the history that was submitted last. Needs only S3.

        With `session` alone, the note is that session's. With `repository`, it is merged across
        that repository's sessions. Giving both first adds the session to the repository, for good,
        with its `commit` and `outcome` if those are given.
        """
        return self._tenant.handover(session, repository, commit, outcome)

    def read(self, session: str, position: int) -> Message:
        """Return "message `position` of the raw history", images included. Needs only S3."""
        return self._tenant.read(session, position)

    def call_tool(self, session: str, call: Any, *, budget: int = DEFAULT_BUDGET) -> str:
        """Run a model's call to one of `archive_tools()`, and return the tool message's content.

        `call` is an item of `tool_calls`, as a dict or an SDK's object. The reply fits `budget`
        tokens. A mistake of the model's is explained in the reply, and not raised.
        """
        return self._tenant.call_tool(session, call, budget)


def tenant_of(client: Client) -> Tenant:
    """Return the tenant behind a client, for our own integrations that are handed one."""
    return client._tenant
