"""One attempt at a job: record it, commit at most one version, and record how it ended."""

import time
from itertools import takewhile

import structlog

from remory.engine.client import TritonClient
from remory.errors import RemoryError, UnavailableError
from remory.jobs.records import JobLog, JobState
from remory.settings import WorkerSettings
from remory.store.records import Manifest
from worker.pipeline import Compaction

log = structlog.get_logger()


def attempt(job: JobLog, engine: TritonClient, settings: WorkerSettings) -> JobState:
    """Safe to repeat. The job comes back as `queued` if a passing fault calls for another attempt."""
    state = job.update(lambda state: None if state.has_ended else state.then("running", attempt=state.attempt + 1))
    if state.has_ended:
        return state
    log.info("job_started", attempt=state.attempt)
    started = time.monotonic()
    try:
        outcome = _settle(job, state, engine, settings)
    except UnavailableError as error:
        outcome = _with_error(state, error, retry=state.attempt < settings.max_attempts)
    except RemoryError as error:
        outcome = _with_error(state, error)
    except Exception as error:
        log.exception("job_crashed")
        outcome = _with_error(state, error)

    def record(now: JobState) -> JobState | None:
        # Another copy of the job may have ended it meanwhile. Only a committed version overrules that.
        is_stale = now.submission != outcome.submission or (now.has_ended and outcome.status != "done")
        return None if is_stale else outcome

    state = job.update(record)
    (log.warning if state.error else log.info)(
        "job_will_retry" if state.status == "queued" else f"job_{state.status}",
        duration_s=round(time.monotonic() - started, 3),
        **state.model_dump(include={"attempt", "version", "error_type", "error"}, exclude_none=True),
    )
    return state


def _settle(job: JobLog, state: JobState, engine: TritonClient, settings: WorkerSettings) -> JobState:
    versions = job.session.versions
    while True:
        newest = versions.last()
        if committed := _version_of(job, state.submission):
            return state.then("done", version=committed.version)
        if newest and newest.submission > state.submission:
            return state.then("superseded", version=newest.version)
        if state.attempt > settings.max_attempts:
            raise UnavailableError(f"its worker died in each of {settings.max_attempts} attempts")
        manifest = Compaction(job, engine, settings).build(newest.version + 1 if newest else 1, state.submission)
        if versions.create(manifest.version, manifest):
            log.info(
                "version_committed",
                **manifest.model_dump(include={"version", "parent", "history_tokens", "context_tokens"}),
                soft_tokens=manifest.soft_tokens.count,
                notes=list(manifest.notes),
            )
            return state.then("done", version=manifest.version)


def _version_of(job: JobLog, submission: int) -> Manifest | None:
    """What an earlier attempt committed. Submission numbers rise with versions, so the search is short."""
    recent = takewhile(lambda manifest: manifest.submission >= submission, job.session.versions.newest_first())
    return next((manifest for manifest in recent if manifest.job == job.id), None)


def _with_error(state: JobState, error: Exception, *, retry: bool = False) -> JobState:
    # An unforeseen error's message may quote the history, and this text goes to the logs.
    reason = str(error) if isinstance(error, RemoryError) else "the worker crashed; its log has the traceback"
    return state.then("queued" if retry else "failed", error_type=type(error).__name__, error=reason)
