"""One attempt at a research job: write the memos that are missing, research, and record the end."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import structlog

from remory.cancellation import CallStoppedError
from remory.engine.protocol import embed_through
from remory.errors import (
    ConfigError,
    NewerFormatError,
    RemoryError,
    SessionDeletedError,
    UnavailableError,
)
from remory.history.chain import hash_chain
from remory.jobs.pending import Pending
from remory.research.answers import Answer
from remory.research.log import Ending, ResearchLog, read_memos, write_memo
from remory.research.pages import Page, page_at, pages_of
from remory.research.researcher import Model, Researcher, pages_to_describe, write_memos
from remory.search.stored import StoredIndex, index_id_of, join_segments
from remory.settings import RecallSettings, WorkerSettings
from remory.summary.checks import UnusableSummaryError
from remory.summary.endpoint import complete
from remory.summary.thinking import answer_of
from worker import metrics
from worker.connections import Connections
from worker.lanes import ENDED, Outcome, Work, again_after, backoff_s, describe_failure

_DEFAULT_CONTEXT_TOKENS = 32_768
_TRITON_TIMEOUT_S = 30
_NO_ENDPOINT = (
    "research needs a capable model, and the workers have none: set REMORY_SUMMARY_URL to an "
    "OpenAI-compatible server. The starter actor is too small for it, and `search` needs no model"
)
_UNUSABLE_MEMOS = (
    "Some pages have no memo, because the model's replies were empty or cut off. "
    "If it thinks first, set REMORY_SUMMARY_THINKING=false."
)

log = structlog.get_logger()


class ResearchWork(Work):
    def __init__(
        self,
        pending: Pending,
        connections: Connections,
        settings: WorkerSettings,
        recall: RecallSettings,
        has_embedder: bool,
    ) -> None:
        self.session = pending.stored(connections.bucket)
        self._job = ResearchLog(self.session, pending.job)
        self._engine = connections.engine
        self._settings = settings
        self._recall = recall
        self._has_embedder = has_embedder
        self._deadline = time.monotonic() + settings.job_timeout_s

    def run(self) -> Outcome:
        if self._job.ending() is not None:
            return ENDED
        attempt = self._job.begin_attempt()
        max_attempts = self._settings.max_attempts
        log.info("research_started", attempt=attempt)
        try:
            if attempt > max_attempts:
                raise RemoryError(f"its worker died in each of {max_attempts} attempts")
            ending = Ending(status="done", answer=self._answer_in_time())
        except SessionDeletedError:
            raise
        except NewerFormatError:
            # A worker of a later release can do the job, so it waits for one and spends no attempt.
            self._job.withdraw_attempt(attempt)
            raise
        except Exception as error:
            if isinstance(error, UnavailableError) and attempt < max_attempts:
                log.warning("research_will_retry", error=str(error))
                return again_after(backoff_s(attempt, self._settings))
            if not isinstance(error, RemoryError):
                log.exception("research_crashed")
            ending = Ending(
                status="failed", error_type=type(error).__name__, error=describe_failure(error)
            )
        self._end(ending)
        return ENDED

    def is_wanted(self) -> bool:
        return time.monotonic() <= self._deadline and self._job.ending() is None

    def _end(self, ending: Ending) -> None:
        self.session.check_live()
        if self._job.end(ending):
            fields = ending.model_dump(include={"error_type"}, exclude_none=True)
            log.info(f"research_{ending.status}", **fields)
            metrics.RESEARCH_JOBS.labels(ending.status).inc()

    def _answer_in_time(self) -> Answer:
        try:
            return self._answer()
        except CallStoppedError:
            # A cancellation or a deletion stops the call too, but then no failure is recorded.
            timeout_s = self._settings.job_timeout_s
            raise RemoryError(f"it took over REMORY_JOB_TIMEOUT_S, {timeout_s} s") from None

    def _answer(self) -> Answer:
        model = self._model()
        question = self._job.question()
        messages = self.session.read_history(question.history)
        pages = pages_of(messages)

        memos = read_memos(self.session, [page.name for page in pages])
        notes = {}
        try:
            for page, memo in write_memos(pages, memos, model, self._recall.research_memos):
                self.session.check_live()
                write_memo(self.session, page.name, memo)
                memos[page.number] = memo
        except UnavailableError:
            # Pages can be found without memos. If the outage lasts, the next call fails anyway.
            notes["memos_missing"] = "An outage kept some pages from getting a memo."
        else:
            if pages_to_describe(pages, memos, self._recall.research_memos):
                notes["memos_missing"] = _UNUSABLE_MEMOS

        by_meaning = partial(self._pages_by_meaning, hash_chain(messages), pages)
        researcher = Researcher(pages, memos, model, by_meaning)
        answer = researcher.research(question.question, self._recall.research_rounds)
        return replace(answer, notes=notes | answer.notes)

    def _model(self) -> Model:
        settings = self._settings
        if not settings.summary_url:
            raise ConfigError(_NO_ENDPOINT)
        name = settings.summary_model or self._engine.describe(_TRITON_TIMEOUT_S).model.actor

        def ask(prompt: str, max_tokens: int, temperature: float) -> str | None:
            metrics.RESEARCH_CALLS.inc()
            body = {
                "model": name,
                "messages": [{"role": "user", "content": prompt}],
                "max_tokens": max_tokens,
                "temperature": temperature,
            }
            try:
                reply, finished = complete(settings, body)
            except UnusableSummaryError as error:
                raise UnavailableError(str(error)) from None
            # Where the template opens the thought, a reply that is cut off inside it has no marker,
            # and a draft in it would pass for the answer.
            return answer_of(reply) if finished else None

        return Model(settings.summary_context_tokens or _DEFAULT_CONTEXT_TOKENS, ask)

    def _pages_by_meaning(
        self, chain: Sequence[str], pages: Sequence[Page], questions: Sequence[str]
    ) -> list[int] | None:
        """Rank the pages by their closest chunk's cosine, summed over the questions.

        Returns None without an embedder or an index.
        """
        if not self._has_embedder:
            return None
        embed = embed_through(partial(self._engine.infer, timeout_s=_TRITON_TIMEOUT_S))
        try:
            queries = embed(questions, "query")
        except CallStoppedError:
            raise
        except RemoryError:
            return None
        index_id = index_id_of(queries.fingerprint, self._recall.atom_quantile)
        index = join_segments(StoredIndex(self.session, index_id).read(chain).values())
        if index is None:
            return None
        page_of_chunk = [page_at(pages, place) for place in index.places]
        closest = np.full((len(pages), len(questions)), -1.0)
        np.maximum.at(closest, page_of_chunk, index.vectors @ queries.vectors.T)
        return sorted(set(page_of_chunk), key=lambda page: (-closest[page].sum(), -page))
