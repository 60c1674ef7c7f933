"""Indexing sessions for search by meaning, in the time that compactions leave."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import structlog

from remory.engine.protocol import embed_through
from remory.errors import RemoryError, SessionDeletedError, UnavailableError
from remory.history.chain import hash_chain
from remory.jobs.log import JobLog
from remory.jobs.pending import Pending
from remory.jobs.queue import Queue
from remory.search.stored import StoredIndex, further_segments, index_id_of
from remory.settings import RecallSettings
from remory.store.session import Session
from remory.tensors import Array
from worker import metrics
from worker.connections import Connections
from worker.lanes import purging_if_deleted

_TEXTS_AT_ONCE = 4
"""Few, since a query waits behind a whole call."""
_CALL_TIMEOUT_S = 300
"""The first call also downloads and loads the model."""
_TURN_S = 60
_RETRY_S = 30
_POLL_S = 1
_FIRST_REST_S, _LONGEST_REST_S = 30.0, 120.0

log = structlog.get_logger()


class Pacer:
    """While any compaction is unfinished, all workers together index for only a share of the time."""

    def __init__(self, compactions: Queue, share: float) -> None:
        self._compactions, self._share = compactions, share
        self._rest_s = _FIRST_REST_S * (1 - share)

    @contextmanager
    def step(self) -> Iterator[None]:
        rested_at = time.monotonic() + self._rest_s
        while self._share < 1 and self._compactions.is_busy():
            if time.monotonic() >= rested_at and self._compactions.try_lock("index", self._rest_s):
                break
            time.sleep(_POLL_S)
        started = time.monotonic()
        yield
        self._rest_s = min((time.monotonic() - started) * (1 / self._share - 1), _LONGEST_REST_S)


class Indexer:
    def __init__(self, connections: Connections, settings: RecallSettings) -> None:
        self._connections, self._quantile = connections, settings.atom_quantile
        self._pacer = Pacer(connections.queue, settings.index_busy_share)
        self._embed = embed_through(partial(connections.engine.infer, timeout_s=_CALL_TIMEOUT_S))

    def work_on(self, pending: Pending) -> float:
        """The seconds until the session's next turn, if it needs one."""
        session, queue = pending.stored(self._connections.bucket), self._connections.queue.in_lane("index")
        try:
            with purging_if_deleted(session):
                indexed = self._index(session)
                if indexed is None:
                    return 0
            queue.remove(pending)
            # A request that came meanwhile was taken for this one.
            if JobLog.latest(session) not in (indexed, None):
                queue.enqueue(pending)
        except SessionDeletedError:
            queue.remove(pending)
        except Exception as error:
            metrics.INDEX_FAILURES.inc()
            detail = {"error": str(error)} if isinstance(error, RemoryError) else {"exc_info": True}
            log.warning("index_failed", **detail)
            if isinstance(error, UnavailableError):
                return _RETRY_S
            queue.remove(pending)
        return 0

    def _index(self, session: Session) -> JobLog | None:
        """The job whose history is now indexed. None if the turn ended first."""
        with self._pacer.step():
            session.check_live()
            if (job := JobLog.latest(session)) is None:
                raise SessionDeletedError(f"session {session.id!r} has no history")
            fingerprint = self._embed([""], "document").fingerprint
            stored = StoredIndex(session, index_id_of(fingerprint, self._quantile))
            messages = session.read_history(job.request().history)
            chain = hash_chain(messages)
            segments = list(stored.read(chain, drop_damaged=True).values())
        turn_ends, embed = time.monotonic() + _TURN_S, partial(self._paced_vectors, fingerprint)
        for segment in further_segments(messages, segments, embed, self._quantile):
            stored.write(segment, chain)
            session.check_live()
            metrics.INDEXED_CHUNKS.inc(len(segment.places))
            if time.monotonic() > turn_ends:
                return None
        stored.drop_other_recipes()
        log.info("indexed", messages=len(messages))
        return job

    def _paced_vectors(self, fingerprint: str, texts: list[str]) -> Array:
        batches = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            with self._pacer.step():
                embeddings = self._embed(texts[start : start + _TEXTS_AT_ONCE], "document")
            if embeddings.fingerprint != fingerprint:
                raise UnavailableError("the embedder was changed meanwhile")
            batches.append(embeddings.vectors)
        return np.concatenate(batches)
