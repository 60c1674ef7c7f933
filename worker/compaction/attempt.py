"""One attempt at a compaction: record its start, commit at most one version, and record its end."""

import time
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile, tee

import structlog

from remory.cancellation import CallStoppedError
from remory.engine.served import EngineClient
from remory.errors import (
    BudgetError,
    ConfigError,
    CorruptDataError,
    NewerFormatError,
    RemoryError,
    SessionDeletedError,
    UnavailableError,
)
from remory.jobs.control import request_index
from remory.jobs.log import JobLog, JobState
from remory.jobs.pending import Pending
from remory.jobs.queue import Queue
from remory.savings.totals import add_to_totals
from remory.settings import WorkerSettings
from remory.store.records import Manifest, now
from worker import metrics
from worker.compaction.pipeline import build_version
from worker.connections import Connections
from worker.lanes import Outcome, Work, again_after, backoff_s, describe_failure

# Other errors may carry a template's or the engine's own words, which may quote the history.
_SAFE_TO_LOG = (BudgetError, ConfigError, CorruptDataError, UnavailableError)

log = structlog.get_logger()


class CompactionWork(Work):
    """`must_hand_back` turns true when the worker is shutting down and can wait no longer."""

    def __init__(
        self,
        pending: Pending,
        connections: Connections,
        settings: WorkerSettings,
        must_hand_back: Callable[[], bool],
        has_embedder: bool,
    ) -> None:
        self._job = pending.log(connections.bucket)
        self.session = self._job.session
        self._pending = pending
        self._connections = connections
        self._settings = settings
        self._must_hand_back = must_hand_back
        self._has_embedder = has_embedder

    def run(self) -> Outcome:
        # A fault of the twin's must not hold up this job, which then supersedes it.
        with suppress(CorruptDataError, UnavailableError):
            self._attempt_older_twin()
        state = self._attempt(self._job)
        if state.has_ended:
            return Outcome(has_ended=True, version=state.version)
        return again_after(backoff_s(state.attempt, self._settings))

    def is_wanted(self) -> bool:
        if self._must_hand_back():
            return False
        self.session.check_live()
        return not self._job.state_since_update().has_ended

    def fail_unreadable(self, error: CorruptDataError) -> None:
        self._job.fail_unreadable(self._pending.submission, error)

    def after_end(self) -> None:
        if self._has_embedder:
            request_index(self._connections.queue, self.session)

    def _attempt_older_twin(self) -> None:
        """Run a waiting job that differs only in `soft_tokens`, which this one cannot answer."""
        older_ids = {each.job for each in self._connections.queue.older_than(self._pending)}
        if not older_ids:
            return
        request = self._job.request()
        other_choice = request.model_copy(update={"soft_tokens": not request.soft_tokens})
        twin = JobLog.of(self.session, other_choice)
        if twin.id in older_ids:
            with structlog.contextvars.bound_contextvars(job=twin.id):
                self._attempt(twin)

    def _attempt(self, job: JobLog) -> JobState:
        return attempt(job, self._connections.engine, self._settings, self._connections.queue)


def attempt(job: JobLog, engine: EngineClient, settings: WorkerSettings, queue: Queue) -> JobState:
    """Try the job once, and return its new state. Safe to repeat.

    The state is `queued` again if the job needs another attempt.
    """
    try:
        job.request()
    except CorruptDataError:
        # A deletion takes the request with it. Any other fault is recorded by the attempt below.
        job.session.check_live()
    begun = job.update(lambda state: _begin(job, state))
    if begun.has_ended:
        return begun
    log.info("job_started", attempt=begun.attempt)
    metrics.RETRIES.inc(begun.attempt > 1)
    started = time.monotonic()

    result = None
    error = None
    try:
        result = _commit_version(job, begun, engine, settings, queue)
    except SessionDeletedError:
        raise
    except Exception as caught:
        if not isinstance(caught, RemoryError):
            log.exception("job_crashed")
        error = caught

    def record_end(latest: JobState) -> JobState | None:
        if latest.submission != begun.submission or latest.status == "done":
            return None
        # Another copy of the job may have begun or ended it meanwhile. Only a committed version
        # overrules that.
        was_overtaken = latest.has_ended or latest.attempt != begun.attempt
        has_committed = result is not None and result.status == "done"
        if was_overtaken and not has_committed:
            return None
        return _after_error(latest, error, settings) if error else result

    state = job.update(record_end)
    _report_end(state, error, time.monotonic() - started)
    return state


def _begin(job: JobLog, state: JobState) -> JobState | None:
    if state.has_ended:
        return None
    if state.error_type == NewerFormatError.__name__:
        # The job may wait long for a newer worker, and must not add states at every turn.
        _check_readable(job)
    if not state.attempt:
        queued_s = max(0.0, (now() - state.at).total_seconds())
        metrics.STAGE_SECONDS.labels("queue").observe(queued_s)
    return state.then("running", attempt=state.attempt + 1)


def _check_readable(job: JobLog) -> None:
    """Raise `NewerFormatError` if any record that the job may need is of a later release."""
    session = job.session
    list(session.intact_versions(session.versions.last_number()))
    session.read_history(job.request().history)


def _commit_version(
    job: JobLog, state: JobState, engine: EngineClient, settings: WorkerSettings, queue: Queue
) -> JobState | None:
    """Make sure that a version answers the job, and return the state that says so.

    Returns None if the job was cancelled meanwhile.
    """
    session = job.session
    while True:
        last = session.versions.last_number()
        # Submission numbers rise with versions, so this reads only a few manifests.
        newest_first, earlier = tee(session.intact_versions(last))
        recent = list(takewhile(lambda each: each.submission >= state.submission, newest_first))
        for manifest in recent:
            if manifest.job == job.id:
                return state.then("done", version=manifest.version)
        if recent:
            return state.then("superseded", version=recent[0].version)
        if state.attempt > settings.max_attempts:
            raise UnavailableError(
                f"its worker died or ran out of time in each of {settings.max_attempts} attempts"
            )

        with engine.one_replica() as replica:
            manifest = build_version(job, state.submission, last + 1, earlier, replica, settings)
        with metrics.STAGE_SECONDS.labels("commit").time():
            if not _begin_commit(job, state.submission):
                return None
            is_committed = session.commit(manifest)
        if is_committed:
            _report_version(manifest, queue)
            return state.then("done", version=manifest.version)
        # Another worker took that version's number, so the loop looks again.


def _begin_commit(job: JobLog, submission: int) -> bool:
    """Record that the commit begins, unless the job has ended. Return whether it may go ahead.

    A cancellation writes to the same series, so exactly one of the two happens.
    """

    def is_open(state: JobState) -> bool:
        return state.submission == submission and not state.has_ended

    def committing(state: JobState) -> JobState | None:
        return state.then("running", is_committing=True) if is_open(state) else None

    return is_open(job.update(committing))


def _after_error(state: JobState, error: Exception, settings: WorkerSettings) -> JobState:
    if isinstance(error, CallStoppedError):
        return state.then("queued", attempt=state.attempt - 1)
    cause = {"error_type": type(error).__name__, "error": describe_failure(error)}
    if isinstance(error, NewerFormatError):
        # A worker of a later release can do the job, so it waits for one and spends no attempt.
        return state.then("queued", attempt=state.attempt - 1, **cause)
    is_temporary = isinstance(error, UnavailableError) and state.attempt < settings.max_attempts
    # Whatever went wrong, the commit may have happened, which one more attempt finds out.
    may_have_committed = state.is_committing and state.attempt <= settings.max_attempts
    return state.then("queued" if is_temporary or may_have_committed else "failed", **cause)


def _report_version(manifest: Manifest, queue: Queue) -> None:
    tokens = {
        "history": manifest.history_tokens,
        "source": manifest.soft_tokens.source_tokens,
        "context": manifest.context_tokens,
        "soft": manifest.soft_tokens.count,
    }
    for kind, count in tokens.items():
        metrics.TOKENS.labels(kind).inc(count)
    log.info(
        "version_committed",
        version=manifest.version,
        parent=manifest.parent,
        notes=list(manifest.notes),
        **{f"{kind}_tokens": count for kind, count in tokens.items()},
    )
    with suppress(RemoryError):
        queue.announce(model=manifest.model.fingerprint, actor=manifest.model.actor)
    if manifest.tally:
        metrics.count_tally(manifest.tally.added)
        with suppress(RemoryError):
            add_to_totals(queue, manifest.tenant, manifest.tally.added)


def _report_end(state: JobState, error: Exception | None, duration_s: float) -> None:
    fields = state.model_dump(include={"attempt", "version", "error_type"}, exclude_none=True)
    if state.error and isinstance(error, _SAFE_TO_LOG):
        fields["error"] = str(error)
    event = f"job_{state.status}" if state.has_ended else "job_will_retry"
    write = log.warning if state.error else log.info
    write(event, duration_s=round(duration_s, 3), **fields)
    if state.has_ended:
        metrics.JOBS.labels(state.status).inc()
