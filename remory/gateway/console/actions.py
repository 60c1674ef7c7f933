"""What a visitor can change. Each action has a page that asks first, and only its form acts."""

from fastapi import Request, Response

from remory.errors import InvalidInputError
from remory.gateway.console.access import Form, NamedSession, Visitor, page_router
from remory.gateway.console.history import Version
from remory.gateway.console.jobs import JOB, NamedJob
from remory.gateway.console.rendering import ROOT, render, see_other, session_url
from remory.gateway.responses import status_of
from remory.gateway.routes.copies import exported
from remory.listings import describe_job

_SESSION = ROOT + "/sessions/{name}"

router = page_router()


@router.get(_SESSION + "/delete")
def ask_to_delete(request: Request, session: NamedSession) -> Response:
    return render(request, "confirm_delete.html", session=session.id)


@router.post(_SESSION + "/delete")
def delete(tenant: Visitor, session: NamedSession) -> Response:
    tenant.delete(session.id)
    return see_other(ROOT)


@router.get(_SESSION + "/fork")
def ask_to_fork(request: Request, session: NamedSession, version: Version = None) -> Response:
    # The form names the version, so that one which comes meanwhile is not forked instead.
    version = version or session.versions.last_number()
    return render(
        request, "confirm_fork.html", session=session.id, version=version, new_id="", error=None
    )


@router.post(_SESSION + "/fork")
def fork(
    request: Request, tenant: Visitor, session: NamedSession, form: Form, version: Version = None
) -> Response:
    new_id = form.get("new_id", "").strip()
    try:
        tenant.fork(session.id, new_id, version)
    except InvalidInputError as error:
        values = {"session": session.id, "version": version, "new_id": new_id, "error": str(error)}
        return render(request, "confirm_fork.html", status_of(error), **values)
    return see_other(session_url(new_id))


@router.post(_SESSION + "/export")
def export(tenant: Visitor, session: NamedSession) -> Response:
    return exported(tenant, session)


@router.get(JOB + "/retry")
def ask_to_retry(request: Request, job: NamedJob) -> Response:
    row = describe_job(job, job.state())
    return render(request, "confirm_job.html", session=job.session.id, job=row, action="retry")


@router.post(JOB + "/retry")
def retry(tenant: Visitor, job: NamedJob) -> Response:
    return see_other(session_url(job.session.id, "jobs", tenant.retry(job).id))


@router.get(JOB + "/cancel")
def ask_to_cancel(request: Request, job: NamedJob) -> Response:
    row = describe_job(job, job.state())
    return render(request, "confirm_job.html", session=job.session.id, job=row, action="cancel")


@router.post(JOB + "/cancel")
def cancel(tenant: Visitor, job: NamedJob) -> Response:
    tenant.cancel(job)
    return see_other(session_url(job.session.id, "jobs", job.id))
