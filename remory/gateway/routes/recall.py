"""Research and handover notes."""

from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Path, Query, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from remory.client.aio import AsyncResearch
from remory.client.handles import Research
from remory.gateway.dependencies import CallersTenant, StoredSession, Wait, wait_for_end
from remory.gateway.responses import Json, documented
from remory.gateway.routes.jobs import StrictBody
from remory.handover.note import Handover
from remory.research.answers import Answer
from remory.research.log import ResearchLog

router = APIRouter(prefix="/v1", tags=["recall"])


class Question(StrictBody):
    question: str = Field(min_length=1, examples=["Which fixes were tried, and why did each fail?"])


class ResearchView(BaseModel):
    id: str
    session: str
    status: str = Field(
        description="queued or running; then done, failed or cancelled. More may come."
    )
    answer: Answer | None
    error_type: str | None
    error: str | None


class Filing(StrictBody):
    repository: str = Field(min_length=1, examples=["acme/ferry"])
    commit: str | None = None
    outcome: str | None = None


@router.post(
    "/sessions/{session}/research",
    status_code=202,
    response_model=ResearchView,
    responses=documented(400, 413, 429),
)
def research(
    request: Request, tenant: CallersTenant, stored: StoredSession, body: Question
) -> Json:
    """Queue a question about the history that was submitted last.

    Each call is a new job, and costs calls to a model.
    """
    job = tenant.research(stored.id, body.question)
    return Json(_view(job), 202, {"Location": f"{request.scope['path']}/{job.id}"})


@router.get("/sessions/{session}/research/{job}", response_model=ResearchView)
async def get_research(
    request: Request,
    tenant: CallersTenant,
    stored: StoredSession,
    job: Annotated[str, Path(description="The research job's id.")],
    wait: Wait = 0,
) -> Json:
    """The job as it stands, with any answer. A wait may end early, so read `status`."""
    found = await run_in_threadpool(tenant.find_research, stored.id, job)
    if found is None:
        raise HTTPException(404, f"there is no research job {job!r:.60}")
    if wait:
        handle = AsyncResearch(Research(found, tenant.queue, tenant.listener))
        await wait_for_end(request, handle.result(wait))
    return Json(await run_in_threadpool(_view, found))


@router.get("/sessions/{session}/handover", response_model=Handover)
def get_session_note(tenant: CallersTenant, stored: StoredSession) -> Json:
    """The session's own note for the next task."""
    return Json(asdict(tenant.handover(stored.id)))


@router.post(
    "/sessions/{session}/handover", response_model=Handover, responses=documented(400, 413)
)
def hand_over(tenant: CallersTenant, stored: StoredSession, body: Filing) -> Json:
    """Add the session to a repository, for good and as its newest, and get the merged note."""
    return Json(asdict(tenant.handover(stored.id, **body.model_dump())))


@router.get("/handover", response_model=Handover)
def get_repository_note(
    tenant: CallersTenant, repository: Annotated[str, Query(min_length=1)]
) -> Json:
    """The note merged from a repository's sessions. Its text is empty if there are none."""
    return Json(asdict(tenant.handover(repository=repository)))


def _view(job: ResearchLog) -> dict[str, Any]:
    view = {
        "id": job.id,
        "session": job.session.id,
        "answer": None,
        "error_type": None,
        "error": None,
    }
    ending = job.ending()
    if ending is None:
        return view | {"status": job.open_status()}
    return view | ending.model_dump(include=set(ResearchView.model_fields))
