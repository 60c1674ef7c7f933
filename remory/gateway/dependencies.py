"""What routes ask for: the caller's tenant, a session, and a wait that ends when the caller leaves."""

import asyncio
import copy
from collections.abc import Awaitable
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, TypeVar
from urllib.parse import unquote

from fastapi import Depends, HTTPException, Path, Query, Request
from fastapi.security import HTTPBearer

from remory.client.client import Client
from remory.errors import InvalidInputError, RemoryError
from remory.store.session import Session

T = TypeVar("T")

_CLIENTS_KEPT = 1024


class Tenants:
    """A client for each tenant. They share one set of connections, one listener and one cache of archives."""

    def __init__(self, shared: Client) -> None:
        self.shared = shared
        # Made now, so that the copies have it too, and a missing REMORY_REDIS_URL is reported at once.
        _ = shared._listener
        self.client_of = lru_cache(_CLIENTS_KEPT)(self._copy_for)

    def _copy_for(self, tenant: str) -> Client:
        client = copy.copy(self.shared)
        client._settings = self.shared._settings.model_copy(update={"tenant": tenant})
        return client


# The guard has checked the key by now. The scheme is here for the OpenAPI document.
async def _tenant_client(request: Request, _: Annotated[object, Depends(HTTPBearer(auto_error=False))]) -> Client:
    tenants: Tenants = request.app.state.tenants
    return tenants.client_of(request.state.tenant)


async def _session_id(session: Annotated[str, Path(description="Any text, percent-encoded.")]) -> str:
    try:
        return unquote(session, errors="surrogatepass")
    except UnicodeDecodeError:
        raise InvalidInputError("a session id must be percent-encoded UTF-8") from None


TenantClient = Annotated[Client, Depends(_tenant_client)]
SessionId = Annotated[str, Depends(_session_id)]


def _stored_session(client: TenantClient, session: SessionId) -> Session:
    if stored := Session.find(client._bucket, client._settings.tenant, session):
        return stored
    raise no_session(session)


StoredSession = Annotated[Session, Depends(_stored_session)]


def no_session(session: str) -> HTTPException:
    return HTTPException(404, f"there is no session {session!r:.200}")


async def hung_up(request: Request) -> None:
    """Returns when the caller has gone. Call it only once the body has been read."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def run_until_interrupted(work: Awaitable[T], *interruptions: Awaitable[object]) -> T | None:
    """The work's result, or None if it was cancelled because one of the others ended first."""
    task, others = asyncio.ensure_future(work), [asyncio.ensure_future(each) for each in interruptions]
    try:
        await asyncio.wait([task, *others], return_when=asyncio.FIRST_COMPLETED)
        return task.result() if task.done() else None
    finally:
        for each in (task, *others):
            each.cancel()


_LONGEST_WAIT_S = 300

Wait = Annotated[float, Query(ge=0, le=_LONGEST_WAIT_S, description="Seconds to wait for its end.")]


async def wait_for_end(request: Request, result: Awaitable[object]) -> None:
    """Or until the caller leaves or the server drains. How the job ended is then read from its record."""
    with suppress(RemoryError, TimeoutError):
        await run_until_interrupted(result, hung_up(request), request.app.state.draining.wait())
