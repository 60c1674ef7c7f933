"""The client and its handles for asyncio. Network calls run in the event loop's default threads."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from os import PathLike
from typing import Any, Generic, TypeVar

from remory.client.client import Client
from remory.client.handles import Handle, Wait
from remory.client.memory import Memory
from remory.handover.note import Handover
from remory.history.messages import Message
from remory.listings import Page
from remory.research.answers import Answer
from remory.search.archive import DEFAULT_BUDGET
from remory.search.hits import Hit
from remory.search.ranking import Method

T = TypeVar("T")


class _AsyncHandle(Generic[T]):
    def __init__(self, job: Handle[T]) -> None:
        self._job = job

    @property
    def id(self) -> str:
        return self._job.id

    async def status(self) -> str:
        return await asyncio.to_thread(self._job.status)

    async def result(self, timeout: float | None = None) -> T:
        """Wait for the result without holding a thread. Cancelling the wait leaves the job."""
        loop = asyncio.get_running_loop()
        woken = asyncio.Event()
        wait = Wait(self._job, timeout)

        def wake() -> None:
            loop.call_soon_threadsafe(woken.set)

        with wait.watching(wake):
            while True:
                result = await asyncio.to_thread(wait.poll)
                if result is not None:
                    return result
                # Outside `suppress`, since this is what raises the caller's own `TimeoutError`.
                pause_s = wait.pause_s()
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause_s):
                        await woken.wait()
                woken.clear()

    async def cancel(self) -> bool:
        return await asyncio.to_thread(self._job.cancel)

    def __repr__(self) -> str:
        return f"Async{self._job!r}"


class AsyncJob(_AsyncHandle[Memory]):
    """`Job` for asyncio."""


class AsyncResearch(_AsyncHandle[Answer]):
    """`Research` for asyncio."""


class AsyncClient:
    """`Client` for asyncio."""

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
        soft_tokens: bool | None = None,
        subagents: Sequence[str] | None = None,
    ) -> AsyncJob:
        job = await asyncio.to_thread(
            self._client.compact,
            session,
            messages,
            tools=tools,
            summary=summary,
            budget=budget,
            soft_tokens=soft_tokens,
            subagents=subagents,
        )
        return AsyncJob(job)

    async def fetch(self, session: str, *, version: int | None = None) -> Memory | None:
        return await asyncio.to_thread(self._client.fetch, session, version=version)

    async def delete(self, session: str) -> bool:
        return await asyncio.to_thread(self._client.delete, session)

    async def sessions(self, *, limit: int | None = None, after: str | None = None) -> Page:
        return await asyncio.to_thread(self._client.sessions, limit=limit, after=after)

    async def versions(
        self, session: str, *, limit: int | None = None, after: str | None = None
    ) -> Page:
        return await asyncio.to_thread(self._client.versions, session, limit=limit, after=after)

    async def jobs(
        self,
        session: str | None = None,
        *,
        status: str | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> Page:
        jobs = self._client.jobs
        return await asyncio.to_thread(jobs, session, status=status, limit=limit, after=after)

    async def stats(self, session: str | None = None) -> dict[str, Any]:
        return await asyncio.to_thread(self._client.stats, session)

    async def fork(self, session: str, new_id: str, version: int | None = None) -> Memory:
        return await asyncio.to_thread(self._client.fork, session, new_id, version)

    async def export_session(self, session: str, path: str | PathLike[str]) -> None:
        await asyncio.to_thread(self._client.export_session, session, path)

    async def import_session(self, path: str | PathLike[str], session: str | None = None) -> str:
        return await asyncio.to_thread(self._client.import_session, path, session)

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
        return await asyncio.to_thread(
            search, session, query, budget=budget, method=method, count_tokens=count_tokens
        )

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
        return await asyncio.to_thread(
            handover, session, repository=repository, commit=commit, outcome=outcome
        )

    async def read(self, session: str, position: int) -> Message:
        return await asyncio.to_thread(self._client.read, session, position)

    async def call_tool(self, session: str, call: Any, *, budget: int = DEFAULT_BUDGET) -> str:
        return await asyncio.to_thread(self._client.call_tool, session, call, budget=budget)
