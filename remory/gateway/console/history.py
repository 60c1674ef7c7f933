"""The raw history: a page of it, a search in it, and one message whole."""

from typing import Annotated, NamedTuple

from fastapi import HTTPException, Path, Query, Request, Response

from remory.gateway.console.access import NamedSession, Visitor, page_router
from remory.gateway.console.messages import in_brief
from remory.gateway.console.rendering import ROOT, render
from remory.history.messages import Message
from remory.search.subagents import JoinedArchive
from remory.store.session import Session
from remory.tenant import Tenant

_MESSAGES = 50
_BRIEF_CHARACTERS = 1500
_SEARCH_TOKENS = 8000
_PAGE_TOKENS = 100_000

router = page_router()

Version = Annotated[int | None, Query(ge=1, le=999_999_999)]


class _Stretch(NamedTuple):
    """The session's own history, or one sub-agent's."""

    messages: list[Message]
    first_position: int
    subagent: str | None


@router.get(ROOT + "/sessions/{name}/history")
def show_history(
    request: Request,
    tenant: Visitor,
    session: NamedSession,
    start: Annotated[int, Query(ge=0)] = 0,
    q: Annotated[str, Query(max_length=2000)] = "",
    version: Version = None,
) -> Response:
    query = q.strip()
    if query:
        found = tenant.search(session.id, query, _SEARCH_TOKENS)
        return render(request, "search.html", session=session.id, q=query, found=found)
    stretch = _stretch_at(_archive(tenant, session, version), start)
    first = start - stretch.first_position
    shown = range(first, min(first + _MESSAGES, len(stretch.messages)))
    last_page = (len(stretch.messages) - 1) // _MESSAGES * _MESSAGES
    starts = {
        "First": 0 if first else None,
        "Previous": max(0, first - _MESSAGES) if first else None,
        "Next": shown.stop if shown.stop < len(stretch.messages) else None,
        "Last": last_page if shown.stop < len(stretch.messages) else None,
    }
    return render(
        request,
        "history.html",
        session=session.id,
        version=version,
        stretch=stretch,
        messages={
            stretch.first_position + at: in_brief(stretch.messages, at, _BRIEF_CHARACTERS)
            for at in shown
        },
        pages={name: stretch.first_position + at for name, at in starts.items() if at is not None},
    )


@router.get(ROOT + "/sessions/{name}/messages/{position}")
def show_message(
    request: Request,
    tenant: Visitor,
    session: NamedSession,
    position: Annotated[int, Path(ge=0)],
    offset: Annotated[int, Query(ge=0)] = 0,
    version: Version = None,
) -> Response:
    archive = _archive(tenant, session, version)
    stretch = _stretch_at(archive, position)
    text, next_offset = archive.page(position, offset, _PAGE_TOKENS)
    return render(
        request,
        "message.html",
        session=session.id,
        version=version,
        position=position,
        subagent=stretch.subagent,
        message=in_brief(stretch.messages, position - stretch.first_position, 0),
        text=text,
        offset=offset,
        next_offset=next_offset,
        exists=archive.has_message,
    )


def _archive(tenant: Tenant, session: Session, version: int | None) -> JoinedArchive:
    """A version's positions are of its own history, which a rewind may since have left."""
    if version is None:
        return tenant.archive(session.id)
    manifest = session.kept_or_retired(version)
    if manifest is None:
        raise HTTPException(404, f"this session has no version {version}")
    return tenant.archive_at(session, manifest.history)


def _stretch_at(archive: JoinedArchive, position: int) -> _Stretch:
    if not archive.has_message(position):
        raise HTTPException(404, f"the raw history has no message {position}")
    subagent = archive.subagent_at(position)
    if subagent is None:
        return _Stretch(archive.messages, 0, None)
    return _Stretch(archive.load(subagent).messages, subagent.first_position, subagent.session)
