"""The worker's part in search by meaning: indexing sessions, and embedding agents' queries."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import structlog

from remory.engine.protocol import embed_through
from remory.engine.served import EngineClient
from remory.errors import CorruptDataError, RemoryError, SessionDeletedError, UnavailableError
from remory.history.chain import hash_chain
from remory.jobs.control import request_index
from remory.jobs.log import JobLog
from remory.jobs.pending import Pending
from remory.jobs.queue import Queue
from remory.search.relay import Relay, Reply
from remory.search.stored import StoredIndex, further_segments, index_id_of
from remory.tensors import Array
from worker import metrics
from worker.connections import Connections
from worker.lanes import ENDED, Outcome, Work, again_after
from worker.logs import error_fields

_TEXTS_AT_ONCE = 4
"""Few, since a query waits behind a whole call."""
_CALL_TIMEOUT_S = 300
"""The first call also downloads and loads the model."""
_TURN_S = 60
_RETRY_S = 30
_POLL_S = 1
_FIRST_REST_S = 30.0
_LONGEST_REST_S = 120.0

log = structlog.get_logger()


class Pacer:
    """While any compaction is unfinished, all workers together index only `share` of the time."""

    def __init__(self, compactions: Queue, share: float) -> None:
        self._compactions = compactions
        self._share = share
        self._rest_s = _FIRST_REST_S * (1 - share)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Rest before the block, for a time that follows from how long the last one took."""
        rested_at = time.monotonic() + self._rest_s
        while self._share < 1 and self._compactions.is_busy():
            if time.monotonic() >= rested_at and self._compactions.try_lock("index", self._rest_s):
                break
            time.sleep(_POLL_S)
        started = time.monotonic()
        yield
        worked_s = time.monotonic() - started
        self._rest_s = min(worked_s * (1 / self._share - 1), _LONGEST_REST_S)


class IndexWork(Work):
    """One turn at bringing a session's index up to its latest history."""

    def __init__(
        self, pending: Pending, connections: Connections, pacer: Pacer, quantile: float
    ) -> None:
        self.session = pending.stored(connections.bucket)
        self._queue = connections.queue
        self._embed = embed_through(partial(connections.engine.infer, timeout_s=_CALL_TIMEOUT_S))
        self._pacer = pacer
        self._quantile = quantile
        self._indexed_job: JobLog | None = None

    def run(self) -> Outcome:
        try:
            return self._index()
        except SessionDeletedError:
            raise
        except Exception as error:
            if isinstance(error, CorruptDataError):
                # Objects also go missing when the session is deleted, which is no failure.
                self.session.check_live()
            metrics.INDEX_FAILURES.inc()
            log.warning("index_failed", **error_fields(error))
            return again_after(_RETRY_S) if isinstance(error, UnavailableError) else ENDED

    def after_end(self) -> None:
        # A request that came meanwhile was taken for this one, and has left the queue with it.
        if self._indexed_job and JobLog.latest(self.session) not in (self._indexed_job, None):
            request_index(self._queue, self.session)

    def _index(self) -> Outcome:
        with self._pacer.step():
            self.session.check_live()
            job = JobLog.latest(self.session)
            if job is None:
                return ENDED
            fingerprint = self._embed([""], "document").fingerprint
            stored = StoredIndex(self.session, index_id_of(fingerprint, self._quantile))
            messages = self.session.read_history(job.request().history)
            chain = hash_chain(messages)
            segments = list(stored.read(chain, drop_damaged=True).values())

        turn_ends = time.monotonic() + _TURN_S
        embed = partial(self._embed_at_pace, fingerprint)
        for segment in further_segments(messages, segments, embed, self._quantile):
            stored.write(segment, chain)
            self.session.check_live()
            metrics.INDEXED_CHUNKS.inc(len(segment.places))
            if time.monotonic() > turn_ends:
                # Other sessions get their turns before this one goes on.
                return again_after(0)
        stored.drop_other_indexes()
        log.info("indexed", messages=len(messages))
        self._indexed_job = job
        return ENDED

    def _embed_at_pace(self, fingerprint: str, texts: list[str]) -> Array:
        batches = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            with self._pacer.step():
                embeddings = self._embed(texts[start : start + _TEXTS_AT_ONCE], "document")
            if embeddings.fingerprint != fingerprint:
                raise UnavailableError("the embedder was changed meanwhile")
            batches.append(embeddings.vectors)
        return np.concatenate(batches)


def answer_query(relay: Relay, engine: EngineClient, quantile: float, wait_s: float) -> bool:
    """Wait for an agent's query and embed it. Return False if one came and the embedder failed."""
    ask = relay.next_ask(wait_s)
    if ask is None:
        return True
    embed = embed_through(partial(engine.infer, timeout_s=ask.deadline_s))
    try:
        vectors, fingerprint = embed([ask.query], "query")
        reply = Reply(recipe=index_id_of(fingerprint, quantile), vector=vectors[0].tolist())
    except RemoryError as error:
        log.warning("query_not_embedded", error=str(error))
        reply = Reply(error="the embedder did not answer; the workers' logs say why")
    relay.answer(ask, reply)
    metrics.EMBEDDED_QUERIES.labels("failed" if reply.error else "done").inc()
    return not reply.error
