"""What routes ask for: the caller's tenant, a session, and a wait that ends if the caller leaves.

A route that takes `CallersTenant` can reach that tenant's data and no other's.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Annotated, TypeVar
from urllib.parse import unquote

from fastapi import Depends, HTTPException, Path, Query, Request
from fastapi.security import HTTPBearer

from remory.errors import InvalidInputError, RemoryError
from remory.store.session import Session
from remory.tenant import Tenant

T = TypeVar("T")

_LONGEST_WAIT_S = 300

# The guard has checked the key by the time that a route runs. This is for the OpenAPI document.
_BearerScheme = Annotated[object, Depends(HTTPBearer(auto_error=False))]


async def _callers_tenant(request: Request, _: _BearerScheme) -> Tenant:
    return Tenant(request.state.tenant, request.app.state.backend)


async def _session_id(
    session: Annotated[str, Path(description="Any text, percent-encoded.")],
) -> str:
    try:
        return unquote(session, errors="surrogatepass")
    except UnicodeDecodeError:
        raise InvalidInputError("a session id must be percent-encoded UTF-8") from None


CallersTenant = Annotated[Tenant, Depends(_callers_tenant)]
SessionId = Annotated[str, Depends(_session_id)]


def _stored_session(tenant: CallersTenant, session: SessionId) -> Session:
    stored = tenant.session(session)
    if stored is None:
        raise no_session(session)
    return stored


StoredSession = Annotated[Session, Depends(_stored_session)]
PageLimit = Annotated[int, Query(ge=1, le=1000)]
PageAfter = Annotated[str, Query(description="The `next` of the page before.")]
Wait = Annotated[float, Query(ge=0, le=_LONGEST_WAIT_S, description="Seconds to wait for its end.")]


def session_in_header(value: str) -> str:
    """Return the id in `X-Remory-Session`, whose bytes the server has read as Latin-1."""
    try:
        return value.encode("latin-1").decode()
    except UnicodeDecodeError:
        raise InvalidInputError("X-Remory-Session must be UTF-8") from None


def no_session(session: str) -> HTTPException:
    return HTTPException(404, f"there is no session {session!r:.200}")


async def wait_for_end(request: Request, result: Awaitable[object]) -> None:
    """Wait until a job ends, the caller leaves or the server drains.

    How the job ended is then read from its record.
    """
    with suppress(RemoryError, TimeoutError):
        await run_until_interrupted(result, hung_up(request), request.app.state.draining.wait())


async def hung_up(request: Request) -> None:
    """Return when the caller has gone. Call it only once the body has been read."""
    while True:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            return


async def run_until_interrupted(work: Awaitable[T], *interruptions: Awaitable[object]) -> T | None:
    """Return the work's result, or cancel it and return None if an interruption ends first."""
    task = asyncio.ensure_future(work)
    others = [asyncio.ensure_future(each) for each in interruptions]
    try:
        await asyncio.wait([task, *others], return_when=asyncio.FIRST_COMPLETED)
        return task.result() if task.done() else None
    finally:
        for each in (task, *others):
            each.cancel()
