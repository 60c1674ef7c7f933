"""The metrics of indexing, queries and research."""

import worker.metrics  # noqa: F401  It must prepare the library's environment first.

# isort: split
from prometheus_client import Counter

INDEXED_CHUNKS = Counter("remory_indexed_chunks", "Chunks that were embedded and stored")
INDEX_FAILURES = Counter("remory_index_failures", "Turns at indexing a session that failed")
EMBEDDED_QUERIES = Counter("remory_embedded_queries", "Queries that a worker was asked to embed", ["outcome"])
RESEARCH_JOBS = Counter("remory_research_jobs", "Research jobs that a worker ended", ["outcome"])
RESEARCH_CALLS = Counter("remory_research_model_calls", "Calls to the endpoint for memos and research")
