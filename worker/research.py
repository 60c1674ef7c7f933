"""One attempt at a research job: write the memos that are missing, research, and record the end."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import structlog

from remory.cancellation import CallStoppedError, stopped_by
from remory.engine.protocol import embed_through
from remory.errors import (
    ConfigError,
    CorruptDataError,
    NewerFormatError,
    RemoryError,
    SessionDeletedError,
    UnavailableError,
)
from remory.history.chain import hash_chain
from remory.jobs.control import finish
from remory.jobs.pending import Pending
from remory.research.answers import Answer
from remory.research.log import Ending, ResearchLog, read_memos, write_memo
from remory.research.pages import Page, page_at, pages_of
from remory.research.researcher import Model, Researcher, write_memos
from remory.search.stored import StoredIndex, index_id_of, join_segments
from remory.settings import RecallSettings, WorkerSettings
from remory.store.session import Session
from remory.summary.checks import UnusableSummaryError, answer_of
from remory.summary.endpoint import complete
from worker import metrics
from worker.claims import backoff_s
from worker.connections import Connections
from worker.lanes import purging_if_deleted
from worker.repeating import repeating

_DEFAULT_CONTEXT_TOKENS = 32_768
_TRITON_TIMEOUT_S = 30
_WATCH_EVERY_S = 2
_NO_ENDPOINT = (
    "research needs a capable model, and the workers have none: set REMORY_SUMMARY_URL to an OpenAI-compatible "
    "server. The starter actor is too small for it, and `search` needs no model"
)

log = structlog.get_logger()


@dataclass(frozen=True)
class ResearchWorker:
    connections: Connections
    settings: WorkerSettings
    recall: RecallSettings
    has_embedder: bool

    def work_on(self, pending: Pending) -> float:
        """The seconds until the next attempt, if there is to be one. Safe to repeat."""
        job = ResearchLog(pending.stored(self.connections.bucket), pending.job)
        try:
            with purging_if_deleted(job.session):
                if job.ending() is None and (delay_s := self._attempt(job)) is not None:
                    return delay_s
        except (UnavailableError, ConfigError, NewerFormatError) as error:
            # The job cannot even be failed. It waits for S3, its credentials, or a worker of a later release.
            log.warning("research_postponed", error=str(error))
            return backoff_s(2, self.settings)
        except (SessionDeletedError, CorruptDataError) as error:
            # Its waiters meet the same error.
            log.info("research_dropped", error_type=type(error).__name__)
        finish(self.connections.queue, self.connections.bucket, pending)
        return 0

    def _attempt(self, job: ResearchLog) -> float | None:
        attempt, most = job.begin_attempt(), self.settings.max_attempts
        log.info("research_started", attempt=attempt)
        try:
            if attempt > most:
                raise RemoryError(f"its worker died in each of {most} attempts")
            ending = Ending(status="done", answer=self._watched(job))
        except (SessionDeletedError, NewerFormatError):
            raise
        except RemoryError as error:
            if isinstance(error, UnavailableError) and attempt < most:
                log.warning("research_will_retry", error=str(error))
                return backoff_s(attempt, self.settings)
            ending = Ending(status="failed", error_type=type(error).__name__, error=str(error))
        except Exception as error:
            log.exception("research_crashed")
            reason = "the worker crashed; its log has the traceback"
            ending = Ending(status="failed", error_type=type(error).__name__, error=reason)
        job.session.check_live()
        if job.end(ending):
            log.info(f"research_{ending.status}", **ending.model_dump(include={"error_type"}, exclude_none=True))
            metrics.RESEARCH_JOBS.labels(ending.status).inc()
        return None

    def _watched(self, job: ResearchLog) -> Answer:
        """Gives up the model's call if the job is cancelled, its session is deleted, or its time is up."""
        stop, deadline = threading.Event(), time.monotonic() + self.settings.job_timeout_s

        def watch() -> None:
            try:
                if time.monotonic() > deadline or job.ending():
                    stop.set()
            except SessionDeletedError:
                stop.set()

        try:
            with repeating("watch", _WATCH_EVERY_S, watch), stopped_by(stop):
                return self._answer(job)
        except CallStoppedError:
            # In the other two cases no failure can be recorded.
            raise RemoryError(f"it took over REMORY_JOB_TIMEOUT_S, {self.settings.job_timeout_s} s") from None

    def _answer(self, job: ResearchLog) -> Answer:
        model, question, session = self._model(), job.question(), job.session
        messages = session.read_history(question.history)
        pages, notes = pages_of(messages), {}
        memos = read_memos(session, [page.name for page in pages])
        try:
            for page, memo in write_memos(pages, memos, model, self.recall.research_memos):
                session.check_live()
                write_memo(session, page.name, memo)
                memos[page.number] = memo
        except UnavailableError:
            # Pages can be found without memos. If the outage lasts, the next call fails the attempt.
            notes["memos_missing"] = "An outage kept some pages from getting a memo."
        dense = partial(self._pages_by_meaning, session, hash_chain(messages), pages)
        answer = Researcher(pages, memos, model, dense).research(question.question, self.recall.research_rounds)
        return replace(answer, notes=notes | answer.notes)

    def _model(self) -> Model:
        settings = self.settings
        if not settings.summary_url:
            raise ConfigError(_NO_ENDPOINT)
        name = settings.summary_model or self.connections.engine.describe(_TRITON_TIMEOUT_S).model.actor

        def ask(prompt: str, max_tokens: int, temperature: float) -> str:
            metrics.RESEARCH_CALLS.inc()
            body = {"model": name, "messages": [{"role": "user", "content": prompt}]}
            try:
                return answer_of(complete(settings, body | {"max_tokens": max_tokens, "temperature": temperature})[0])
            except UnusableSummaryError as error:
                raise UnavailableError(str(error)) from None

        return Model(settings.summary_context_tokens or _DEFAULT_CONTEXT_TOKENS, ask)

    def _pages_by_meaning(
        self, session: Session, chain: Sequence[str], pages: Sequence[Page], questions: Sequence[str]
    ) -> list[int] | None:
        """A page scores its closest chunk's cosine, summed over the questions."""
        if not self.has_embedder:
            return None
        embed = embed_through(partial(self.connections.engine.infer, timeout_s=_TRITON_TIMEOUT_S))
        try:
            queries = embed(questions, "query")
        except CallStoppedError:
            raise
        except RemoryError:
            return None
        stored = StoredIndex(session, index_id_of(queries.fingerprint, self.recall.atom_quantile))
        if (index := join_segments(stored.read(chain).values())) is None:
            return None
        numbers = [page_at(pages, place) for place in index.places]
        closest = np.full((len(pages), len(questions)), -1.0)
        np.maximum.at(closest, numbers, index.vectors @ queries.vectors.T)
        return sorted(set(numbers), key=lambda number: (-closest[number].sum(), -number))
