"""The list of jobs, and one job's page."""

from typing import Annotated, get_args

from fastapi import Depends, HTTPException, Request, Response

from remory.gateway.console.access import NamedSession, Visitor, page_router
from remory.gateway.console.rendering import ROOT, render
from remory.gateway.console.sessions import MOST_READ, ROWS
from remory.jobs.log import JobLog, Status
from remory.listings import AnyJob, describe_job
from remory.research.log import ResearchLog

JOB = ROOT + "/sessions/{name}/jobs/{job_id}"

router = page_router()


def _named_job(tenant: Visitor, session: NamedSession, job_id: str) -> AnyJob:
    job = tenant.find_job(job_id, among=[session])
    if job is None:
        raise HTTPException(404, "this session has no such job")
    return job


NamedJob = Annotated[AnyJob, Depends(_named_job)]


@router.get(ROOT + "/jobs")
def list_jobs(request: Request, tenant: Visitor, status: str = "", after: str = "") -> Response:
    return _list(request, tenant, None, status, after)


@router.get(ROOT + "/sessions/{name}/jobs")
def list_jobs_of_session(
    request: Request, tenant: Visitor, session: NamedSession, status: str = "", after: str = ""
) -> Response:
    return _list(request, tenant, session.id, status, after)


@router.get(JOB)
def show_job(request: Request, job: NamedJob) -> Response:
    states = job.states() if isinstance(job, JobLog) else [job.state()]
    question = None
    answer = None
    if isinstance(job, ResearchLog):
        question = job.question().question
        ending = job.ending()
        answer = ending.answer if ending else None
    return render(
        request,
        "job.html",
        session=job.session.id,
        job=describe_job(job, states[-1]),
        states=states,
        question=question,
        answer=answer,
    )


def _list(
    request: Request, tenant: Visitor, session: str | None, status: str, after: str
) -> Response:
    page = tenant.jobs(session, status or None, ROWS, after, MOST_READ)
    statuses = get_args(Status)
    return render(
        request,
        "jobs.html",
        session=session,
        page=page,
        status=status,
        statuses=statuses,
        after=after,
    )
