"""Listing and deleting sessions, listing their versions, and searching their raw history."""

from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Response
from pydantic import BaseModel, Field

from remory.gateway.dependencies import (
    CallersTenant,
    PageAfter,
    PageLimit,
    SessionId,
    StoredSession,
    no_session,
)
from remory.gateway.responses import Json
from remory.search.archive import DEFAULT_BUDGET
from remory.search.hits import Hit
from remory.search.ranking import Method
from remory.store.keys import LAST_NUMBER

router = APIRouter(prefix="/v1/sessions", tags=["sessions"])


class SessionView(BaseModel):
    session: str
    version: int | None
    num_soft_tokens: int
    updated_at: str | None
    history_tokens: int | None
    context_tokens: int | None
    damage: str | None = Field(description="Why its newest records cannot be read, if so.")


class SessionPage(BaseModel):
    sessions: list[SessionView]
    next: str | None = Field(description="Give it as `after` for the next page. Null on the last.")


class VersionPage(BaseModel):
    versions: list[dict[str, Any]] = Field(
        description="Each has its token counts and notes, or only `version` and `damage`."
    )
    next: str | None = Field(description="Give it as `after` for the next page. Null on the last.")


class Hits(BaseModel):
    hits: list[Hit]
    method: str = Field(description="The one that was used.")


class Original(BaseModel):
    message: dict[str, Any]


@router.get("", response_model=SessionPage)
def list_sessions(tenant: CallersTenant, limit: PageLimit = 100, after: PageAfter = "") -> Json:
    """The tenant's sessions, a page at a time."""
    page = tenant.sessions(limit, after)
    return Json({"sessions": page, "next": page.next})


@router.get("/{session}/versions", response_model=VersionPage)
def list_versions(
    tenant: CallersTenant, stored: StoredSession, limit: PageLimit = 100, after: PageAfter = ""
) -> Json:
    """The versions that can be fetched, newest first."""
    page = tenant.versions(stored.id, limit, after)
    return Json({"versions": page, "next": page.next})


@router.delete("/{session}", status_code=204)
def delete_session(tenant: CallersTenant, session: SessionId) -> Response:
    """Remove the session's memories, raw history and jobs for good."""
    if not tenant.delete(session):
        raise no_session(session)
    return Response(status_code=204)


@router.get("/{session}/search", response_model=Hits)
def search(
    tenant: CallersTenant,
    stored: StoredSession,
    query: Annotated[str, Query(min_length=1, description="Text, not a pattern.")],
    budget: Annotated[
        int, Query(ge=1, le=LAST_NUMBER, description="Tokens that the hits may take.")
    ] = DEFAULT_BUDGET,
    method: Annotated[
        Method | None, Query(description="By default fusion, or bm25 if that is all there is.")
    ] = None,
) -> Json:
    """Passages of the history that was submitted last, exact matches first."""
    found = tenant.search(stored.id, query, budget, method)
    return Json({"hits": [asdict(hit) for hit in found.hits], "method": found.method})


@router.get("/{session}/messages/{position}", response_model=Original)
def read_message(
    tenant: CallersTenant, stored: StoredSession, position: Annotated[int, Path(ge=0)]
) -> Json:
    """The original of a message of the raw history, images included."""
    return Json({"message": tenant.read(stored.id, position)})
