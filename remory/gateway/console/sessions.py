"""The list of sessions, and one session's page."""

from contextlib import suppress
from typing import Annotated

from fastapi import Depends, Query, Request, Response

from remory.copies.generation import origin_of
from remory.errors import ConfigError, UnavailableError
from remory.gateway.console.access import NamedSession, Visitor, page_router
from remory.gateway.console.charts import Sawtooth
from remory.gateway.console.rendering import ROOT, render
from remory.gateway.routes.stats import flush_savings
from remory.listings import newest_manifests
from remory.savings.calls import read_calls
from remory.savings.report import LISTED_VERSIONS, session_stats
from remory.store.subagents import subagents_of

ROWS = 25
MOST_READ = 400
"""A filter looks at no more than this before it offers to look further."""
_RECENT_JOBS = 5

router = page_router()


@router.get(ROOT, dependencies=[Depends(flush_savings)])
def list_sessions(
    request: Request,
    tenant: Visitor,
    q: Annotated[str, Query(max_length=500)] = "",
    after: str = "",
) -> Response:
    page = tenant.sessions(ROWS, after, q.strip(), MOST_READ)
    stats = None
    # Sessions need only S3, so they are shown while Redis is away.
    with suppress(UnavailableError, ConfigError):
        stats = tenant.stats()
    return render(request, "sessions.html", page=page, q=q.strip(), after=after, stats=stats)


@router.get(ROOT + "/sessions/{name}", dependencies=[Depends(flush_savings)])
def show_session(
    request: Request, tenant: Visitor, session: NamedSession, after: str = ""
) -> Response:
    manifests = newest_manifests(session, LISTED_VERSIONS)
    log = read_calls(session)
    stats = session_stats(session, manifests, log)
    chart = Sawtooth.of_calls(log.points) if log.points else Sawtooth.of_versions(manifests)
    return render(
        request,
        "session.html",
        session=session.id,
        origin=origin_of(session),
        stats=stats,
        repeats={each["version"]: each for each in stats["by_version"]},
        chart=chart,
        versions=tenant.versions(session.id, ROWS, after),
        after=after,
        jobs=tenant.jobs(session.id, limit=_RECENT_JOBS),
        subagents=subagents_of(session),
    )
