"""Prometheus metrics. The pool's children write theirs to files, and the parent serves the sum."""

import atexit
import os
import shutil
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from http.server import ThreadingHTTPServer

import structlog

from remory.errors import ConfigError, RemoryError
from remory.jobs.queue import Queue
from remory.store.keys import folder_name
from worker.health import Probes


def _share_between_processes() -> None:
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        return
    folder = tempfile.mkdtemp(prefix="remory-metrics-")
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
    owner = os.getpid()

    @atexit.register
    def remove_folder() -> None:
        # Forked children inherit this handler, and must leave the folder alone.
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)


# The library reads the variable as it is imported.
_share_between_processes()

from prometheus_client import CollectorRegistry, Counter, Histogram, MetricsHandler  # noqa: E402
from prometheus_client.core import GaugeMetricFamily  # noqa: E402
from prometheus_client.multiprocess import MultiProcessCollector  # noqa: E402
from prometheus_client.registry import Collector  # noqa: E402

log = structlog.get_logger()

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)

JOBS = Counter("remory_jobs", "Jobs that a worker ended", ["outcome"])
RETRIES = Counter("remory_retries", "Attempts after a job's first")
STAGE_SECONDS = Histogram(
    "remory_stage_seconds", "Time in each stage of a job", ["stage"], buckets=_SECONDS
)
TOKENS = Counter(
    "remory_tokens", "Tokens of committed versions: history, source, context and soft", ["kind"]
)
COMPACTION_TOKENS = Counter(
    "remory_compaction_tokens", "What models read and wrote to compact: summary, encoder", ["kind"]
)
TOOL_CALLS = Counter(
    "remory_agent_tool_calls",
    "Agents' calls, repeated_calls and repeated_failures, before and after a first compaction",
    ["phase", "kind"],
)
SWEEPS = Counter("remory_sweeps", "Finished sweeps")
REPUBLISHED = Counter("remory_republished_jobs", "Jobs that a sweep put back into Redis")
TIDIED = Counter("remory_tidied", "What retention and orphan collection dealt with", ["kind"])
INDEXED_CHUNKS = Counter("remory_indexed_chunks", "Chunks that were embedded and stored")
INDEX_FAILURES = Counter("remory_index_failures", "Turns at indexing a session that failed")
EMBEDDED_QUERIES = Counter(
    "remory_embedded_queries", "Queries that a worker was asked to embed", ["outcome"]
)
RESEARCH_JOBS = Counter("remory_research_jobs", "Research jobs that a worker ended", ["outcome"])
RESEARCH_CALLS = Counter(
    "remory_research_model_calls", "Calls to the endpoint for memos and research"
)

# A series that first appears at 1 shows no increase, so an alert would miss the first failed job.
JOBS.labels("failed")


def count_tally(added: Mapping[str, int]) -> None:
    for name, count in added.items():
        first, _, rest = name.partition("_")
        if first in ("before", "after"):
            TOOL_CALLS.labels(first, rest).inc(count)
        elif rest == "tokens":
            COMPACTION_TOKENS.labels(first).inc(count)


class _QueueCollector(Collector):
    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            depths = self._queue.depths()
            research_jobs = sum(each.jobs for each in self._queue.in_lane("research").depths())
        except RemoryError:
            yield GaugeMetricFamily("remory_redis_up", "Whether Redis answered", 0)
            return
        jobs = sum(each.jobs for each in depths)
        oldest_s = max((each.oldest_age_s for each in depths), default=0)
        yield GaugeMetricFamily("remory_redis_up", "Whether Redis answered", 1)
        yield GaugeMetricFamily("remory_queue_depth", "Jobs queued or running", jobs)
        yield GaugeMetricFamily(
            "remory_research_queue_depth", "Research jobs queued or running", research_jobs
        )
        yield GaugeMetricFamily(
            "remory_queue_oldest_age_seconds", "Age of the oldest of them", oldest_s
        )
        by_tenant = GaugeMetricFamily(
            "remory_tenant_queue_depth", "Jobs queued or running", labels=["tenant"]
        )
        for each in depths:
            by_tenant.add_metric([folder_name(each.tenant_prefix)], each.jobs)
        yield by_tenant


def serve_metrics(host: str, port: int, queue: Queue) -> None:
    """Serve /metrics, /healthz and /readyz from a thread."""
    collectors = CollectorRegistry()
    MultiProcessCollector(collectors)  # type: ignore[no-untyped-call]
    collectors.register(_QueueCollector(queue))
    probes = Probes(queue)
    checks = {"/healthz": probes.why_not_alive, "/readyz": probes.why_not_ready}

    class Handler(MetricsHandler):
        registry = collectors

        def do_GET(self) -> None:
            if self.path not in checks:
                super().do_GET()
                return
            problem = checks[self.path]()
            self.send_response(HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write(f"{problem or 'ok'}\n".encode())

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, *_: object) -> None:
            """Keep a caller that has hung up from putting a traceback among the JSON lines."""
            log.debug("request_failed", exc_info=True)

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise ConfigError(f"metrics cannot be served on {host}:{port}: {error.strerror}") from error
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
