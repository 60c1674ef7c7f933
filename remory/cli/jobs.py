"""`remory jobs` and its subcommands."""

import heapq
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Annotated, Any

import typer

from remory.cli.options import JsonFlag, clear_errors, on_one_line, print_json, report, say
from remory.errors import CorruptDataError, InvalidInputError, RemoryError
from remory.jobs import control
from remory.jobs.log import JobLog, Status
from remory.store.session import Session
from remory.tenant import Tenant, describe_job

JobArgument = Annotated[str, typer.Argument(metavar="JOB", help="The job's id.")]
SessionOption = Annotated[
    str | None, typer.Option(help="Look in this session alone, which is quicker.")
]
StatusOption = Annotated[Status | None, typer.Option(help="Only jobs with this status.")]
LimitOption = Annotated[int, typer.Option(min=1, help="Most jobs.")]
_DEFAULT_LIMIT = 50
_READS_AT_ONCE = 8

app = typer.Typer(help="List, show, retry and cancel jobs.")


@app.callback(invoke_without_command=True)
def _list_by_default(
    context: typer.Context,
    session: SessionOption = None,
    status: StatusOption = None,
    limit: LimitOption = _DEFAULT_LIMIT,
    as_json: JsonFlag = False,
) -> None:
    if context.invoked_subcommand is None:
        list_jobs(session, status, limit, as_json)
    elif session is not None or status or as_json:
        raise typer.BadParameter(f"options go after `{context.invoked_subcommand}`")


@app.command("list")
def list_jobs(
    session: SessionOption = None,
    status: StatusOption = None,
    limit: LimitOption = _DEFAULT_LIMIT,
    as_json: JsonFlag = False,
) -> None:
    """List the tenant's jobs, latest change first."""
    with clear_errors(as_json), ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        tenant = Tenant.connect()
        if session is not None:
            sessions = _named_session(tenant, session)
            wanted = _rows((job for each in sessions for job in JobLog.all_of(each)), status, pool)
        elif status in ("queued", "running"):
            wanted = _rows(tenant.unfinished_jobs(on_damage=_report_damage), status, pool)
        else:
            wanted = islice(_rows(tenant.job_directory().latest_first(), status, pool), limit)
        rows = heapq.nlargest(limit, wanted, key=lambda row: row["at"])
    if as_json:
        print_json({"jobs": rows})
    elif not rows:
        say("No jobs.")
    else:
        say(f"{'JOB':<34}{'STATUS':<12}{'ATTEMPT':<9}{'VERSION':<9}{'SINCE (UTC)':<21}SESSION")
        for row in rows:
            state = f"{row['status']:<12}{row['attempt']:<9}{row['version'] or '-':<9}"
            say(f"{row['job']:<34}{state}{row['at'][:19]:<21}{on_one_line(row['session'])}")


@app.command()
def show(job: JobArgument, session: SessionOption = None, as_json: JsonFlag = False) -> None:
    """Show a job, with each state that it went through."""
    with clear_errors(as_json):
        _show(_find(Tenant.connect(), job, session), as_json)


@app.command()
def retry(job: JobArgument, session: SessionOption = None, as_json: JsonFlag = False) -> None:
    """Queue an ended job again. Its memory becomes the session's newest."""
    with clear_errors(as_json):
        tenant = Tenant.connect()
        found = _find(tenant, job, session)
        control.retry(tenant.queue, found)
        _show(found, as_json)


@app.command()
def cancel(job: JobArgument, session: SessionOption = None, as_json: JsonFlag = False) -> None:
    """Stop a job from making a version. Exits with 1 if it is too late."""
    with clear_errors(as_json):
        tenant = Tenant.connect()
        found = _find(tenant, job, session)
        is_cancelled = tenant.cancel(found)
        if not is_cancelled:
            state = found.state()
            status = state.status if state.has_ended else "committing"
            raise RemoryError(f"job {job} cannot be cancelled: it is {status}")
        _show(found, as_json)


def _named_session(tenant: Tenant, session_id: str) -> list[Session]:
    session = tenant.session(session_id)
    return [session] if session else []


def _find(tenant: Tenant, job_id: str, session: str | None) -> JobLog:
    if not JobLog.is_id(job_id):
        raise InvalidInputError(f"a job's id is 32 hexadecimal digits, got {job_id!r:.60}")
    among = None if session is None else _named_session(tenant, session)
    job = tenant.find_job(job_id, among)
    if job is None:
        where = "" if session is None else f" in session {session!r}"
        raise InvalidInputError(f"there is no job {job_id}{where}")
    return job


def _rows(
    jobs: Iterable[JobLog], status: Status | None, pool: ThreadPoolExecutor
) -> Iterator[dict[str, Any]]:
    """Read the jobs a batch at a time, so that few are read beyond those that are shown."""
    remaining = iter(jobs)
    while batch := list(islice(remaining, _READS_AT_ONCE)):
        yield from (row for row in pool.map(_row, batch) if row and status in (None, row["status"]))


def _row(job: JobLog) -> dict[str, Any] | None:
    try:
        state = job.find_state()
    except CorruptDataError as error:
        _report_damage(error)
        return None
    return describe_job(job, state, id_key="job") if state else None


def _report_damage(error: RemoryError) -> None:
    report(f"Note: {error}")


def _show(job: JobLog, as_json: bool) -> None:
    states = job.states()
    if as_json:
        history = [state.as_dict() for state in states]
        print_json(describe_job(job, states[-1], id_key="job") | {"states": history})
        return
    say(f"Job {job.id} of session {job.session.id!r}")
    for state in states:
        detail = state.error or (f"version {state.version}" if state.version else "")
        line = f"{state.at:%Y-%m-%dT%H:%M:%S}  {state.status:<12}attempt {state.attempt}  {detail}"
        say(line.rstrip())
