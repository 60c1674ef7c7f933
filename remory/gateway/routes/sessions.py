"""Listing and deleting sessions, and looking things up in their raw history."""

from dataclasses import asdict
from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Response
from pydantic import BaseModel, Field

from remory.gateway.dependencies import SessionId, StoredSession, TenantClient, no_session
from remory.gateway.responses import Json
from remory.search.archive import DEFAULT_BUDGET
from remory.search.hits import Hit
from remory.search.ranking import Method
from remory.store.keys import LAST_NUMBER, tenant_prefix
from remory.store.session import Session

router = APIRouter(prefix="/v1/sessions", tags=["sessions"])


class SessionView(BaseModel):
    session: str
    version: int | None
    num_soft_tokens: int
    updated_at: str | None


class SessionPage(BaseModel):
    sessions: list[SessionView]
    next: str | None = Field(description="Give it as `after` for the next page. Null on the last.")


class Hits(BaseModel):
    hits: list[Hit]
    method: str = Field(description="The one that was used.")


class Original(BaseModel):
    message: dict[str, Any]


@router.get("", response_model=SessionPage)
def list_sessions(
    client: TenantClient,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[str, Query(description="The `next` of the page before.")] = "",
) -> Json:
    """The tenant's sessions, a page at a time."""
    bucket, tenant = client._bucket, client._settings.tenant
    root = tenant_prefix(tenant)
    later = (folder for folder in bucket.folders(root) if folder > f"{root}{after}/" or not after)
    found = list(islice(filter(None, (Session.at(bucket, tenant, folder) for folder in later)), limit + 1))
    cursor = found[limit - 1].folder.split("/")[-2] if len(found) > limit else None
    return Json({"sessions": [_view(each) for each in found[:limit]], "next": cursor})


@router.delete("/{session}", status_code=204)
def delete_session(client: TenantClient, session: SessionId) -> Response:
    """Remove the session's memories, raw history and jobs for good."""
    if not client.delete(session):
        raise no_session(session)
    return Response(status_code=204)


@router.get("/{session}/search", response_model=Hits)
def search(
    client: TenantClient,
    stored: StoredSession,
    query: Annotated[str, Query(min_length=1, description="Text, not a pattern.")],
    budget: Annotated[int, Query(ge=1, le=LAST_NUMBER, description="Tokens that the hits may take.")] = DEFAULT_BUDGET,
    method: Annotated[Method | None, Query(description="By default fusion, or bm25 if that is all there is.")] = None,
) -> Json:
    """Passages of the history that was submitted last, exact matches first."""
    found = client._search(stored.id, query, budget, method)
    return Json({"hits": [asdict(hit) for hit in found.hits], "method": found.method})


@router.get("/{session}/messages/{position}", response_model=Original)
def read_message(client: TenantClient, stored: StoredSession, position: Annotated[int, Path(ge=0)]) -> Json:
    """The original of a message of the raw history, images included."""
    return Json({"message": client.read(stored.id, position)})


def _view(session: Session) -> dict[str, Any]:
    if (newest := session.versions.last()) is None:
        return {"session": session.id, "version": None, "num_soft_tokens": 0, "updated_at": None}
    facts = {"version": newest.version, "num_soft_tokens": newest.soft_tokens.count}
    return {"session": session.id, **facts, "updated_at": newest.created_at.isoformat()}
