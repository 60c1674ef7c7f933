"""Measure what a job costs the worker and S3, apart from the model."""

import json
import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from unittest.mock import patch

import psutil

import remory
from benchmarks.engine import RUNS
from benchmarks.histories import first_bytes, long_history
from benchmarks.stack import (
    celery_worker,
    cpu_seconds,
    environment_of,
    peak_bytes,
    stop_worker,
    tiny_stack,
)
from benchmarks.timing import Figure, Rounds, ratio
from remory.history.messages import Message
from tests.support.s3_faults import FaultyS3

BUDGET = 8000
SMALL_BUDGET = 2500
SMALL_BYTES = 16_000
EARLY_BYTES = 400_000
LATE_BYTES = 4_000_000
ADDED_BYTES = 14_000
LARGE_BYTES = 8_000_000
# Sweeps and indexing come by the clock, and would be counted against whichever job they met.
QUIET = {"REMORY_SWEEP_INTERVAL_S": "0", "REMORY_TIDY_INTERVAL_S": "0", "REMORY_EMBEDDER": "off"}


def cost_of_a_job(rounds: Rounds) -> Iterator[Figure]:
    history = long_history(RUNS, LARGE_BYTES)
    with tiny_stack(embedder="off") as stack:
        stop_worker(stack)
        environment = environment_of(stack) | QUIET
        yield from _s3_requests(environment, history)
        with celery_worker("worker.app", 1, environment) as worker:
            yield _memory_for_a_large_history(worker, history)
            yield _late_against_early(worker, history, rounds)


def _s3_requests(environment: dict[str, str], history: list[Message]) -> Iterator[Figure]:
    """Count from `compact` until the worker has cleared up and `result` has returned."""
    with FaultyS3(environment["REMORY_S3_ENDPOINT_URL"]).running() as s3:
        environment = environment | {"REMORY_S3_ENDPOINT_URL": s3.url}
        with patch.dict(os.environ, environment):
            client = remory.Client()

        def requests(session: str, num_bytes: int) -> int:
            s3.requests.clear()
            client.compact(session, first_bytes(history, num_bytes), budget=SMALL_BUDGET).result()
            return len(s3.requests)

        with celery_worker("worker.app", 1, environment):
            requests("warm-up", SMALL_BYTES)
            first = requests("counted", SMALL_BYTES)
            later = requests("counted", SMALL_BYTES + ADDED_BYTES // 2)
    yield Figure("s3_requests_per_job", first, "a session's first job")
    yield Figure("s3_requests_later_job", later, "its second")


def _memory_for_a_large_history(worker: psutil.Process, history: list[Message]) -> Figure:
    client = remory.Client(soft_tokens=False)
    client.compact("warm", first_bytes(history, 100_000), budget=BUDGET).result()
    pool_process = max(worker.children(), key=lambda each: each.cpu_times().user)
    # This makes Linux forget the peak so far.
    Path(f"/proc/{pool_process.pid}/clear_refs").write_text("5")
    before = pool_process.memory_info().rss
    client.compact("large", history, budget=BUDGET).result()
    added = peak_bytes(pool_process) - before
    size = len(json.dumps(history))
    detail = f"{added / 1e6:.0f} MB / {size / 1e6:.1f} MB"
    return Figure("worker_bytes_per_byte", added / size, detail)


def _late_against_early(worker: psutil.Process, history: list[Message], rounds: Rounds) -> Figure:
    client = remory.Client(soft_tokens=False)
    sizes = {start: count(start, ADDED_BYTES) for start in (LATE_BYTES, EARLY_BYTES)}

    def add_to(start: int) -> float:
        messages = first_bytes(history, next(sizes[start]))
        before = cpu_seconds(worker)
        client.compact(f"from-{start}", messages, budget=BUDGET).result()
        return cpu_seconds(worker) - before

    for start in sizes:
        add_to(start)
    return ratio(
        "late_vs_early_job", lambda: add_to(LATE_BYTES), lambda: add_to(EARLY_BYTES), rounds
    )
