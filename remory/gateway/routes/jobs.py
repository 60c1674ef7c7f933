"""Submitting a compaction, and waiting for it."""

from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Path, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from remory.client.client import Client
from remory.client.handles import AsyncJob, Job
from remory.errors import ConfigError, UnavailableError
from remory.gateway.dependencies import SessionId, TenantClient, Wait, wait_for_end
from remory.gateway.responses import Json, documented
from remory.jobs.connection import translated_errors
from remory.jobs.log import JobLog
from remory.store.keys import LAST_NUMBER, tenant_prefix
from remory.store.session import Session

_HINT_LIFE_S = 86_400

router = APIRouter(prefix="/v1", tags=["jobs"])

Messages = Annotated[
    list[dict[str, Any]],
    Field(
        min_length=1,
        description="The whole history, or a context of this session followed by what came after.",
        examples=[[{"role": "user", "content": "Fix the statement export."}]],
    ),
]


class Compaction(BaseModel, extra="forbid", strict=True):
    messages: Messages
    tools: list[dict[str, Any]] | None = None
    summary: str | None = Field(default=None, description="Your own. Without it, one is written.")
    budget: int | None = Field(default=None, ge=1, le=LAST_NUMBER, description="Tokens that the context may take.")


class JobView(BaseModel):
    id: str
    session: str
    status: str = Field(description="queued or running; then done, failed, superseded or cancelled. More may come.")
    attempt: int
    version: int | None = Field(description="The version that the job made, or that overtook it.")
    error_type: str | None
    error: str | None
    at: str = Field(description="When it came to this status.")


@router.post(
    "/sessions/{session}/compactions", status_code=202, response_model=JobView, responses=documented(400, 413, 429)
)
def compact(client: TenantClient, session: SessionId, body: Compaction) -> Json:
    """Queue a compaction, without waiting for it. Submitting twice is one job."""
    job = client.compact(session, body.messages, tools=body.tools, summary=body.summary, budget=body.budget)
    return accepted(client, job._log)


@router.get("/jobs/{job}", response_model=JobView)
async def get_job(
    request: Request,
    client: TenantClient,
    job: Annotated[str, Path(description="The job's id.")],
    wait: Wait = 0,
) -> Json:
    """The job as it stands. A wait may end early, so read `status`."""
    log = await run_in_threadpool(_find, client, job)
    if wait and not (await run_in_threadpool(log.state)).has_ended:
        await wait_for_end(request, AsyncJob(Job(log, client._queue, client._listener)).result(wait))
    return Json(await run_in_threadpool(_view, log))


def accepted(client: Client, job: JobLog) -> Json:
    """A job's id does not say which session it is in, so every replica is left a hint."""
    with suppress(UnavailableError), translated_errors():
        client._queue.redis.set(_hint_key(client, job.id), job.session.folder, ex=_HINT_LIFE_S)
    return Json(_view(job), 202, {"Location": f"/v1/jobs/{job.id}"})


def _find(client: Client, job: str) -> JobLog:
    if JobLog.is_id(job):
        bucket, tenant, hint = client._bucket, client._settings.tenant, None
        with suppress(UnavailableError, ConfigError), translated_errors():
            hint = client._queue.redis.get(_hint_key(client, job))
        for stored in [Session.at(bucket, tenant, str(hint))] if hint else Session.all_of(bucket, tenant):
            if stored and JobLog(stored, job).find_state():
                return JobLog(stored, job)
    raise HTTPException(404, f"there is no job {job!r:.60}")


def _hint_key(client: Client, job: str) -> str:
    return f"remory:job:{tenant_prefix(client._settings.tenant)}{job}"


def _view(job: JobLog) -> dict[str, Any]:
    return {"id": job.id, "session": job.session.id, **job.state().as_dict()}
