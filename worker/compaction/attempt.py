"""One attempt at a job: record it, commit at most one version, and record how it ended."""

import time
from contextlib import suppress
from itertools import takewhile

import structlog

from remory.cancellation import CallStoppedError
from remory.engine.client import TritonClient
from remory.errors import (
    BudgetError,
    ConfigError,
    CorruptDataError,
    RemoryError,
    SessionDeletedError,
    UnavailableError,
)
from remory.jobs.log import JobLog, JobState
from remory.jobs.queue import Queue
from remory.settings import WorkerSettings
from remory.store.records import Manifest, now
from worker import metrics
from worker.compaction.pipeline import Compaction

# Other errors may carry a template's or the engine's own words, which may quote the history.
_SAFE_TO_LOG = (BudgetError, ConfigError, CorruptDataError, UnavailableError)

log = structlog.get_logger()


def attempt(job: JobLog, engine: TritonClient, settings: WorkerSettings, queue: Queue | None = None) -> JobState:
    """Safe to repeat. The job comes back as `queued` if a passing fault calls for another attempt."""
    job.session.check_live()
    state = job.update(_begin)
    if state.has_ended:
        return state
    log.info("job_started", attempt=state.attempt)
    metrics.RETRIES.inc(state.attempt > 1)
    started, error = time.monotonic(), None
    try:
        outcome = _settle(job, state, engine, settings, queue)
    except SessionDeletedError:
        raise
    except Exception as caught:
        if not isinstance(caught, RemoryError):
            log.exception("job_crashed")
        outcome, error = None, caught

    def record(latest: JobState) -> JobState | None:
        if latest.submission != state.submission or latest.status == "done":
            return None
        # Another copy of the job may have begun or ended it meanwhile. Only a committed version overrules that.
        if (latest.has_ended or latest.attempt != state.attempt) and not (outcome and outcome.status == "done"):
            return None
        return _after_error(latest, error, settings) if error else outcome

    state = job.update(record)
    _report(state, error, time.monotonic() - started)
    return state


def _begin(state: JobState) -> JobState | None:
    if state.has_ended:
        return None
    if not state.attempt:
        metrics.STAGE_SECONDS.labels("queue").observe(max(0.0, (now() - state.at).total_seconds()))
    return state.then("running", attempt=state.attempt + 1)


def _settle(
    job: JobLog, state: JobState, engine: TritonClient, settings: WorkerSettings, queue: Queue | None
) -> JobState | None:
    """None if the job was cancelled meanwhile."""
    while True:
        last = job.session.versions.last_number()
        # Submission numbers rise with versions, so the search is short.
        recent = list(takewhile(lambda each: each.submission >= state.submission, job.session.intact_versions(last)))
        if committed := next((manifest for manifest in recent if manifest.job == job.id), None):
            return state.then("done", version=committed.version)
        if recent:
            return state.then("superseded", version=recent[0].version)
        if state.attempt > settings.max_attempts:
            raise UnavailableError(f"its worker died or ran out of time in each of {settings.max_attempts} attempts")
        with engine.one_replica() as replica:
            manifest = Compaction(job, replica, settings, last + 1).build(state.submission)
        with metrics.STAGE_SECONDS.labels("commit").time():
            if not _may_commit(job, state.submission):
                return None
            is_committed = job.session.commit(manifest)
        if is_committed:
            _report_version(manifest, queue)
            return state.then("done", version=manifest.version)


def _may_commit(job: JobLog, submission: int) -> bool:
    """Recorded first, so that of a cancellation and a commit exactly one happens."""

    def is_open(state: JobState) -> bool:
        return state.submission == submission and not state.has_ended

    return is_open(job.update(lambda state: state.then("running", is_committing=True) if is_open(state) else None))


def _after_error(state: JobState, error: Exception, settings: WorkerSettings) -> JobState:
    if isinstance(error, CallStoppedError):
        return state.then("queued", attempt=state.attempt - 1)
    retry = isinstance(error, UnavailableError) and state.attempt < settings.max_attempts
    # Whatever went wrong, the commit may have happened, which one more attempt finds out.
    retry |= state.is_committing and state.attempt <= settings.max_attempts
    reason = str(error) if isinstance(error, RemoryError) else "the worker crashed; its log has the traceback"
    return state.then("queued" if retry else "failed", error_type=type(error).__name__, error=reason)


def _report_version(manifest: Manifest, queue: Queue | None) -> None:
    tokens = {
        "history": manifest.history_tokens,
        "source": manifest.soft_tokens.source_tokens,
        "context": manifest.context_tokens,
        "soft": manifest.soft_tokens.count,
    }
    for kind, count in tokens.items():
        metrics.TOKENS.labels(kind).inc(count)
    counts = {f"{kind}_tokens": count for kind, count in tokens.items()}
    log.info("version_committed", version=manifest.version, parent=manifest.parent, notes=[*manifest.notes], **counts)
    if queue:
        with suppress(RemoryError):
            queue.announce(model=manifest.model.fingerprint)


def _report(state: JobState, error: Exception | None, duration_s: float) -> None:
    fields = state.model_dump(include={"attempt", "version", "error_type"}, exclude_none=True)
    if state.error and isinstance(error, _SAFE_TO_LOG):
        fields["error"] = str(error)
    event = f"job_{state.status}" if state.has_ended else "job_will_retry"
    (log.warning if state.error else log.info)(event, duration_s=round(duration_s, 3), **fields)
    if state.has_ended:
        metrics.JOBS.labels(state.status).inc()
