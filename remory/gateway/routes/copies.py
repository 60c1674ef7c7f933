"""Forking, exporting and importing a session."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import Field

from remory.gateway.dependencies import CallersTenant, SessionId, StoredSession
from remory.gateway.responses import Json, documented
from remory.gateway.routes.jobs import StrictBody
from remory.gateway.routes.sessions import SessionView
from remory.listings import describe_session
from remory.store.keys import LAST_NUMBER, safe_name
from remory.store.session import Session
from remory.tenant import Tenant

_ZIP = "application/zip"
_BYTES: dict[str, Any] = {"schema": {"type": "string", "format": "binary"}}
_UPLOAD = {"required": True, "content": {"application/octet-stream": _BYTES}}
_PIECE_BYTES = 1 << 20

router = APIRouter(prefix="/v1/sessions/{session}", tags=["sessions"])


class Fork(StrictBody):
    new_id: str = Field(min_length=1, description="The new session's id.")
    version: int | None = Field(default=None, ge=1, le=LAST_NUMBER, description="Or the newest.")


@router.post(
    "/fork", status_code=201, response_model=SessionView, responses=documented(400, 409, 413)
)
def fork(tenant: CallersTenant, stored: StoredSession, body: Fork) -> Json:
    """Begin an independent session from a version of this one."""
    memory = tenant.fork(stored.id, body.new_id, body.version)
    return Json(describe_session(memory.session), 201)


@router.get("/export", response_class=Response, responses={200: {"content": {_ZIP: _BYTES}}})
def export_session(tenant: CallersTenant, stored: StoredSession) -> Response:
    """The whole session as one file. Credentials in its raw history are not masked."""
    return exported(tenant, stored)


@router.post(
    "/import",
    status_code=201,
    response_model=SessionView,
    responses=documented(409, 413),
    openapi_extra={"requestBody": _UPLOAD},
)
async def import_session(request: Request, tenant: CallersTenant, session: SessionId) -> Json:
    """Store an exported session under this id, whole or not at all."""
    with tempfile.TemporaryFile() as file:
        async for piece in request.stream():
            await run_in_threadpool(file.write, piece)
        stored = await run_in_threadpool(tenant.import_session, file, session)
    return Json(await run_in_threadpool(describe_session, stored), 201)


def exported(tenant: Tenant, stored: Session) -> Response:
    """The file is finished first, so that a failure is an error and not a cut-off download."""
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile())
        tenant.export_session(stored.id, file)
        on_failure.pop_all()
    headers = {
        "Content-Length": str(file.seek(0, 2)),
        "Content-Disposition": f'attachment; filename="{safe_name(stored.id)}.zip"',
    }
    return StreamingResponse(_pieces_of(file), media_type=_ZIP, headers=headers)


def _pieces_of(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while piece := file.read(_PIECE_BYTES):
            yield piece
