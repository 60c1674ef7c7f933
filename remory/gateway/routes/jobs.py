"""Submitting a compaction, and listing, awaiting, retrying and cancelling jobs."""

from contextlib import suppress
from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field, model_validator

from remory.client.aio import AsyncJob, AsyncResearch
from remory.client.handles import Job, Research
from remory.errors import ConfigError, UnavailableError
from remory.gateway.dependencies import (
    CallersTenant,
    PageAfter,
    PageLimit,
    SessionId,
    Wait,
    wait_for_end,
)
from remory.gateway.responses import Json, documented
from remory.jobs.connection import translated_errors
from remory.jobs.log import JobLog, Status
from remory.listings import AnyJob, describe_job
from remory.store.keys import LAST_NUMBER
from remory.store.session import Session
from remory.tenant import Tenant

_HINT_LIFE_S = 86_400
_MOST_UNKNOWN_FIELDS = 5
_MOST_PASSED_OVER = 500

router = APIRouter(prefix="/v1", tags=["jobs"])

Messages = Annotated[
    list[dict[str, Any]],
    Field(
        min_length=1,
        fail_fast=True,
        description="The whole history, or a context of this session followed by what came after.",
        examples=[[{"role": "user", "content": "Fix the statement export."}]],
    ),
]


class StrictBody(BaseModel, extra="forbid", strict=True):
    """A request's body. Give its lists `fail_fast`, since each fault costs a kilobyte to report."""

    @model_validator(mode="before")
    @classmethod
    def _with_few_unknown_fields(cls, body: Any) -> Any:
        """The first few are enough to refuse it."""
        if not isinstance(body, dict):
            return body
        fields = cls.model_fields
        known = [name for name in fields if name in body]
        unknown = islice((name for name in body if name not in fields), _MOST_UNKNOWN_FIELDS)
        return {name: body[name] for name in (*known, *unknown)}


class Compaction(StrictBody):
    messages: Messages
    tools: list[dict[str, Any]] | None = Field(default=None, fail_fast=True)
    summary: str | None = Field(default=None, description="Your own. Without it, one is written.")
    budget: int | None = Field(
        default=None, ge=1, le=LAST_NUMBER, description="Tokens that the context may take."
    )
    soft_tokens: bool | None = Field(
        default=None,
        description="False gives text the whole budget. The default is REMORY_SOFT_TOKENS.",
    )
    subagents: list[str] | None = Field(
        default=None, fail_fast=True, description="The sessions of finished sub-agents to take in."
    )


class JobView(BaseModel):
    id: str
    kind: str = Field(description="compaction or research.")
    session: str
    status: str = Field(
        description="queued or running; then done, failed, superseded or cancelled. More may come."
    )
    attempt: int
    version: int | None = Field(description="The version that the job made, or that overtook it.")
    error_type: str | None
    error: str | None
    at: str = Field(description="When it came to this status.")


class JobPage(BaseModel):
    jobs: list[JobView]
    next: str | None = Field(description="Give it as `after` for the next page. Null on the last.")


def _named_job(
    tenant: CallersTenant, job: Annotated[str, Path(description="The job's id.")]
) -> AnyJob:
    found = _find(tenant, job)
    if found is None:
        raise HTTPException(404, f"there is no job {job!r:.60}")
    return found


NamedJob = Annotated[AnyJob, Depends(_named_job)]


@router.post(
    "/sessions/{session}/compactions",
    status_code=202,
    response_model=JobView,
    responses=documented(400, 413, 429),
)
def compact(tenant: CallersTenant, session: SessionId, body: Compaction) -> Json:
    """Queue a compaction, without waiting for it. Submitting twice is one job."""
    job = tenant.submit(
        session,
        body.messages,
        tools=body.tools,
        summary=body.summary,
        budget=body.budget,
        soft_tokens=body.soft_tokens,
        subagents=body.subagents,
    )
    # A job's id does not say which session it is in, so every replica is left a hint.
    with suppress(UnavailableError), translated_errors():
        tenant.queue.redis.set(_hint_key(tenant, job.id), job.session.folder, ex=_HINT_LIFE_S)
    return Json(_view(job), 202, {"Location": f"/v1/jobs/{job.id}"})


@router.get("/jobs", response_model=JobPage)
def list_jobs(
    tenant: CallersTenant,
    session: Annotated[str | None, Query(min_length=1, description="Only this session's.")] = None,
    status: Status | None = None,
    limit: PageLimit = 100,
    after: PageAfter = "",
) -> Json:
    """Compactions and research, latest change first. With `status`, a page may end early."""
    page = tenant.jobs(session, status, limit, after, most_read=limit + _MOST_PASSED_OVER)
    return Json({"jobs": page, "next": page.next})


@router.get("/jobs/{job}", response_model=JobView)
async def get_job(request: Request, tenant: CallersTenant, log: NamedJob, wait: Wait = 0) -> Json:
    """The job as it stands. A wait may end early, so read `status`."""
    if wait and not (await run_in_threadpool(log.state)).has_ended:
        handle: AsyncJob | AsyncResearch
        if isinstance(log, JobLog):
            handle = AsyncJob(Job(log, tenant.queue, tenant.listener))
        else:
            handle = AsyncResearch(Research(log, tenant.queue, tenant.listener))
        await wait_for_end(request, handle.result(wait))
    return Json(await run_in_threadpool(_view, log))


@router.post(
    "/jobs/{job}/retry", status_code=202, response_model=JobView, responses=documented(429)
)
def retry_job(tenant: CallersTenant, log: NamedJob) -> Json:
    """Queue an ended job again. Research gets a new id."""
    job = tenant.retry(log)
    return Json(_view(job), 202, {"Location": f"/v1/jobs/{job.id}"})


@router.post("/jobs/{job}/cancel", response_model=JobView, responses=documented(409))
def cancel_job(tenant: CallersTenant, log: NamedJob) -> Json:
    """Stop a job from making a version or giving an answer."""
    tenant.cancel(log)
    return Json(_view(log))


def _find(tenant: Tenant, job_id: str) -> AnyJob | None:
    if not JobLog.is_id(job_id):
        return None
    hinted_folder = None
    with suppress(UnavailableError, ConfigError), translated_errors():
        hinted_folder = tenant.queue.redis.get(_hint_key(tenant, job_id))
    if not hinted_folder:
        return tenant.find_job(job_id)
    session = Session.at(tenant.bucket, tenant.name, str(hinted_folder))
    return tenant.find_job(job_id, among=[session]) if session else None


def _hint_key(tenant: Tenant, job_id: str) -> str:
    return f"remory:job:{tenant.folder}{job_id}"


def _view(job: AnyJob) -> dict[str, Any]:
    return describe_job(job, job.state())
