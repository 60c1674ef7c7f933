"""`remory jobs` and its subcommands."""

from typing import Annotated

import typer

from remory.cli.options import (
    JsonFlag,
    PageAfter,
    clear_errors,
    on_one_line,
    print_json,
    print_page,
    report,
    report_next_page,
    say,
)
from remory.errors import CorruptDataError, InvalidInputError
from remory.jobs.log import JobLog, Status
from remory.listings import AnyJob, Row, describe_job
from remory.store.session import Session
from remory.tenant import Tenant

JobArgument = Annotated[str, typer.Argument(metavar="JOB", help="The job's id.")]
SessionOption = Annotated[
    str | None, typer.Option(help="Look in this session alone, which is quicker.")
]
StatusOption = Annotated[Status | None, typer.Option(help="Only jobs with this status.")]
LimitOption = Annotated[int, typer.Option(min=1, help="Most jobs.")]
_DEFAULT_LIMIT = 50

app = typer.Typer(help="List, show, retry and cancel jobs.")


@app.callback(invoke_without_command=True)
def _list_by_default(
    context: typer.Context,
    session: SessionOption = None,
    status: StatusOption = None,
    limit: LimitOption = _DEFAULT_LIMIT,
    after: PageAfter = None,
    as_json: JsonFlag = False,
) -> None:
    if context.invoked_subcommand is None:
        list_jobs(session, status, limit, after, as_json)
    elif session is not None or status or as_json:
        raise typer.BadParameter(f"options go after `{context.invoked_subcommand}`")


@app.command("list")
def list_jobs(
    session: SessionOption = None,
    status: StatusOption = None,
    limit: LimitOption = _DEFAULT_LIMIT,
    after: PageAfter = None,
    as_json: JsonFlag = False,
) -> None:
    """List the tenant's compactions and research, latest change first."""
    with clear_errors(as_json):
        page = Tenant.connect().jobs(session, status, limit, after)
    for row in page:
        if row["error_type"] == CorruptDataError.__name__:
            report(f"Note: {row['error']}")
    if as_json:
        print_page("jobs", [_named_job(row) for row in page], page.next)
        return
    if not page:
        say("No jobs.")
        return
    heading = f"{'JOB':<34}{'KIND':<12}{'STATUS':<12}{'ATTEMPT':<9}{'VERSION':<9}"
    say(f"{heading}{'SINCE (UTC)':<21}SESSION")
    for row in page:
        state = f"{row['kind']:<12}{row['status']:<12}{row['attempt']:<9}{row['version'] or '-':<9}"
        say(f"{row['id']:<34}{state}{row['at'][:19]:<21}{on_one_line(row['session'])}")
    report_next_page(page.next)


@app.command()
def show(job: JobArgument, session: SessionOption = None, as_json: JsonFlag = False) -> None:
    """Show a job, with each state that it went through."""
    with clear_errors(as_json):
        _show(_find(Tenant.connect(), job, session), as_json)


@app.command()
def retry(job: JobArgument, session: SessionOption = None, as_json: JsonFlag = False) -> None:
    """Queue an ended job again. A compaction's memory becomes the session's newest."""
    with clear_errors(as_json):
        tenant = Tenant.connect()
        _show(tenant.retry(_find(tenant, job, session)), as_json)


@app.command()
def cancel(job: JobArgument, session: SessionOption = None, as_json: JsonFlag = False) -> None:
    """Stop a job from making a version. Exits with 1 if it is too late."""
    with clear_errors(as_json):
        tenant = Tenant.connect()
        found = _find(tenant, job, session)
        tenant.cancel(found)
        _show(found, as_json)


def _named_session(tenant: Tenant, session_id: str) -> list[Session]:
    session = tenant.session(session_id)
    return [session] if session else []


def _find(tenant: Tenant, job_id: str, session: str | None) -> AnyJob:
    if not JobLog.is_id(job_id):
        raise InvalidInputError(f"a job's id is 32 hexadecimal digits, got {job_id!r:.60}")
    among = None if session is None else _named_session(tenant, session)
    job = tenant.find_job(job_id, among)
    if job is None:
        where = "" if session is None else f" in session {session!r}"
        raise InvalidInputError(f"there is no job {job_id}{where}")
    return job


def _named_job(row: Row) -> Row:
    """The commands call a job's id `job`."""
    return {"job" if key == "id" else key: value for key, value in row.items()}


def _show(job: AnyJob, as_json: bool) -> None:
    states = job.states() if isinstance(job, JobLog) else [job.state()]
    if as_json:
        history = [state.as_dict() for state in states]
        print_json(_named_job(describe_job(job, states[-1])) | {"states": history})
        return
    say(f"Job {job.id} of session {job.session.id!r}")
    for state in states:
        detail = state.error or (f"version {state.version}" if state.version else "")
        line = f"{state.at:%Y-%m-%dT%H:%M:%S}  {state.status:<12}attempt {state.attempt}  {detail}"
        say(line.rstrip())
