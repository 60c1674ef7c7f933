"""The worker's part in recall: threads beside the pool that embed queries, index sessions and research."""

import time
from collections.abc import Callable
from functools import partial

import structlog

from remory.engine.client import TritonClient
from remory.engine.protocol import embed_through
from remory.errors import RemoryError
from remory.jobs.control import request_index
from remory.jobs.pending import Pending
from remory.search.semantic import Relay, Reply
from remory.search.stored import index_id_of
from remory.settings import EmbedderSettings, RecallSettings, ServiceSettings, WorkerSettings, load
from remory.store.keys import Lane
from worker import metrics
from worker.chores import start_research_sweeps
from worker.connections import connections
from worker.indexing import Indexer
from worker.intake import may_take_work
from worker.lanes import work_through
from worker.repeating import start_repeating
from worker.research import ResearchWorker

_POLL_S = 0.5
_LISTEN_S = 1
_REST_S = 10

log = structlog.get_logger()


class Recall:
    def __init__(self, services: ServiceSettings, settings: WorkerSettings) -> None:
        self._services, self._settings = services, settings
        self._recall, self._has_embedder = load(RecallSettings), load(EmbedderSettings).is_on

    def start(self) -> None:
        """In a process that will not fork."""
        queue, settings = connections().queue, self._settings
        research = ResearchWorker(connections(), settings, self._recall, self._has_embedder)
        self._start_lane("research", research.work_on)
        start_research_sweeps(queue, connections().bucket, settings)
        if self._has_embedder:
            self._start_lane("index", Indexer(connections(), self._recall).work_on)
            start_repeating("queries", _POLL_S, self._serve_queries)

    def after_compaction(self, ended: Pending) -> None:
        if self._has_embedder:
            request_index(connections().queue, ended.stored(connections().bucket))

    def _start_lane(self, lane: Lane, work_on: Callable[[Pending], float]) -> None:
        queue = connections().queue.in_lane(lane)
        start_repeating(lane, _POLL_S, partial(work_through, queue, self._settings.lease_s, work_on, may_take_work))

    def _serve_queries(self) -> None:
        relay, wait_s = Relay(connections().queue.redis), min(_LISTEN_S, self._services.redis_timeout_s / 2)
        while answer_query(relay, connections().engine, self._recall.atom_quantile, wait_s):
            pass
        # Unoffered for a while, so that searches go to keywords at once and do not each wait for a sick embedder.
        time.sleep(_REST_S)


def answer_query(relay: Relay, engine: TritonClient, quantile: float, wait_s: float) -> bool:
    """False if one came and the embedder failed."""
    if (ask := relay.next_ask(wait_s)) is None:
        return True
    try:
        vectors, fingerprint = embed_through(partial(engine.infer, timeout_s=ask.deadline_s))([ask.query], "query")
        reply = Reply(recipe=index_id_of(fingerprint, quantile), vector=vectors[0].tolist())
    except RemoryError as error:
        log.warning("query_not_embedded", error=str(error))
        reply = Reply(error="the embedder did not answer; the workers' logs say why")
    relay.answer(ask, reply)
    metrics.EMBEDDED_QUERIES.labels("failed" if reply.error else "done").inc()
    return not reply.error
