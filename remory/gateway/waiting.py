"""Holding a request until a job ends."""

from collections.abc import Awaitable
from contextlib import suppress
from typing import Annotated

from fastapi import Query, Request

from remory.errors import RemoryError
from remory.gateway.dependencies import hung_up, unless

_LONGEST_WAIT_S = 300

Wait = Annotated[float, Query(ge=0, le=_LONGEST_WAIT_S, description="Seconds to wait for its end.")]


async def wait_for_end(request: Request, result: Awaitable[object]) -> None:
    """Or until the caller leaves or the server drains. How the job ended is then read from its record."""
    with suppress(RemoryError, TimeoutError):
        await unless(result, hung_up(request), request.app.state.draining.wait())
