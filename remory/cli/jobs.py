"""`remory jobs` and `remory delete`."""

import heapq
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import typer

from remory.cli.memories import SessionArgument
from remory.cli.options import JsonFlag, clear_errors, print_json, report, say
from remory.client.client import Client, check_session
from remory.errors import CorruptDataError, InvalidInputError, RemoryError
from remory.jobs import control
from remory.jobs.log import JobLog, Status
from remory.jobs.pending import pending_ids, read_pending
from remory.store.keys import tenant_prefix
from remory.store.session import Session
from worker.chores import reporting

JobArgument = Annotated[str, typer.Argument(metavar="JOB", help="The job's id.")]
SessionOption = Annotated[str | None, typer.Option(help="Look in this session alone, which is quicker.")]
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
    with clear_errors(as_json), ThreadPoolExecutor(16) as pool:
        client = Client()
        if session is None and status in ("queued", "running"):
            jobs = _unfinished(client)
        else:
            jobs = [job for each in pool.map(JobLog.all_of, _sessions(client, session)) for job in each]
        found = (row for row in pool.map(_listed, jobs) if row and status in (None, row["status"]))
        rows = heapq.nlargest(limit, found, key=lambda row: row["at"])
    if as_json:
        print_json({"jobs": rows})
        return
    say(f"{'JOB':<34}{'STATUS':<12}{'ATTEMPT':<9}{'VERSION':<9}{'SINCE (UTC)':<21}SESSION" if rows else "No jobs.")
    for row in rows:
        state = f"{row['status']:<12}{row['attempt']:<9}{row['version'] or '-':<9}{row['at'][:19]:<21}"
        say(f"{row['job']:<34}{state}" + row["session"].replace("\n", "\\n"))


@app.command()
def show(job: JobArgument, session: SessionOption = None, as_json: JsonFlag = False) -> None:
    """Show a job, with each state that it went through."""
    with clear_errors(as_json):
        _show(_find(Client(), job, session), as_json)


@app.command()
def retry(job: JobArgument, session: SessionOption = None, as_json: JsonFlag = False) -> None:
    """Queue an ended job again. Its memory becomes the session's newest."""
    with clear_errors(as_json):
        client = Client()
        control.retry(client._queue, found := _find(client, job, session))
        _show(found, as_json)


@app.command()
def cancel(job: JobArgument, session: SessionOption = None, as_json: JsonFlag = False) -> None:
    """Stop a job from making a version. Exits with 1 if it is too late."""
    with clear_errors(as_json):
        client = Client()
        if not control.cancel(client._queue_if_set, found := _find(client, job, session)):
            state = found.state()
            raise RemoryError(
                f"job {job} cannot be cancelled: it is {state.status if state.has_ended else 'committing'}"
            )
        _show(found, as_json)


def delete(session: SessionArgument, as_json: JsonFlag = False) -> None:
    """Remove a session for good: its memories, raw history and jobs."""
    with clear_errors(as_json):
        existed = Client().delete(session)
    if as_json:
        print_json({"session": session, "deleted": existed})
    else:
        say(f"Session {session!r} {'is deleted' if existed else 'does not exist'}.")


def _sessions(client: Client, session: str | None) -> Iterator[Session]:
    if session is None:
        return Session.all_of(client._bucket, client._settings.tenant)
    check_session(session)
    return filter(None, [Session.find(client._bucket, client._settings.tenant, session)])


def _unfinished(client: Client, job: str = "") -> list[JobLog]:
    bucket, folder = client._bucket, tenant_prefix(client._settings.tenant)
    jobs = {}
    for pending_id in (each for each in pending_ids(bucket, folder) if job in each):
        with reporting(lambda error: report(f"Note: {error}")):
            if record := read_pending(bucket, folder, pending_id):
                jobs[record.job] = record.log(bucket)
    return list(jobs.values())


def _find(client: Client, job: str, session: str | None) -> JobLog:
    if not JobLog.is_id(job):
        raise InvalidInputError(f"a job's id is 32 hexadecimal digits, got {job!r:.60}")
    if session is None and (unfinished := _unfinished(client, job)):
        return unfinished[0]
    for stored in _sessions(client, session):
        if JobLog(stored, job).find_state():
            return JobLog(stored, job)
    raise InvalidInputError(f"there is no job {job}" + ("" if session is None else f" in session {session!r}"))


def _listed(job: JobLog) -> dict[str, Any] | None:
    try:
        state = job.find_state()
    except CorruptDataError as error:
        report(f"Note: {error}")
        return None
    return {"job": job.id, "session": job.session.id, **state.as_dict()} if state else None


def _show(job: JobLog, as_json: bool) -> None:
    states = [state.as_dict() for state in job.states()]
    if as_json:
        print_json({"job": job.id, "session": job.session.id, **states[-1], "states": states})
        return
    say(f"Job {job.id} of session {job.session.id!r}")
    for state in states:
        detail = state["error"] or (f"version {state['version']}" if state["version"] else "")
        say(f"{state['at'][:19]}  {state['status']:<12}attempt {state['attempt']}  {detail}".rstrip())
