"""Time the whole service with the default actor.

The figures are its cost over the engine alone, and how long a call waits behind a long job.
"""

import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import numpy as np

import remory
from benchmarks.checkpoint import reading_checkpoint
from benchmarks.engine import RUNS, SUMMARY, TOLERANCE, LocalEngine, default_renderer
from benchmarks.histories import Beginning, beginnings, first_run
from benchmarks.stack import idle, running_stack
from benchmarks.timing import Figure, Rounds, ratio, seconds
from remory.cancellation import CallStoppedError, stopped_by
from remory.client.memory import stored_memory_of
from remory.context.budget import Budget
from remory.context.render import Renderer, shared_length
from remory.engine import protocol
from remory.engine.client import TritonClient
from remory.history.messages import Message
from remory.jobs.queue import Queue
from remory.local.stack import LocalStack
from remory.settings import find_services
from remory.tensors import SOFT_TOKENS

AGENTS = 16
HISTORY_TOKENS = 1536
ROOM_TOKENS = 1024
LONG_JOB_TOKENS = 1_000_000
SHORT_JOB_TOKENS = 128
CHUNK_TOKENS = 1024
WAITS = 8
INDEXING_TIMEOUT_S = 600


def whole_service(rounds: Rounds) -> Iterator[Figure]:
    renderer = default_renderer()
    with running_stack(checkpoint=reading_checkpoint()) as stack:
        yield _against_engine(stack, renderer, rounds)
        with idle(stack):
            yield from _behind_a_long_job(renderer)


def _against_engine(stack: LocalStack, renderer: Renderer, rounds: Rounds) -> Figure:
    """Compare concurrent agents on the stack with the same calls made straight to an engine.

    Each round has a new tenant, so both sides begin with nothing cached.
    """
    histories = beginnings(renderer, RUNS, AGENTS, HISTORY_TOKENS)
    alone = LocalEngine()
    tenants = (f"round-{number}" for number in count())
    # The service's latest memories, which the engine alone must then reproduce.
    memories: list[remory.Memory] = []

    def through_service(histories: list[Beginning]) -> float:
        client = remory.Client(tenant=next(tenants))

        def agent(number: int) -> remory.Memory:
            messages, prefix_tokens = histories[number]
            job = client.compact(f"agent-{number}", messages, budget=prefix_tokens + ROOM_TOKENS)
            return job.result()

        memories.clear()
        with ThreadPoolExecutor(len(histories)) as pool:
            return seconds(lambda: memories.extend(pool.map(agent, range(len(histories)))))

    def engine_alone() -> float:
        alone.engine.cache.clear()
        requests = [
            _request_of(memory, history.messages, renderer)
            for memory, history in zip(memories, histories, strict=True)
        ]
        with idle(stack):
            started = time.perf_counter()
            answers = [alone.call(request, protocol.Encoded) for request in requests]
            elapsed = time.perf_counter() - started
        for memory, (_, tensors) in zip(memories, answers, strict=True):
            rows = tensors[SOFT_TOKENS]
            np.testing.assert_allclose(memory.soft_tokens, rows, atol=TOLERANCE, rtol=0)
        return elapsed

    # Both sides load their models first. The service loads its embedder when it first indexes.
    through_service(histories[:2])
    _wait_until_indexed()
    alone.encode([1], [1], [1])
    return ratio("service_vs_engine", lambda: through_service(histories), engine_alone, rounds)


def _wait_until_indexed() -> None:
    indexing = Queue(find_services()).in_lane("index")
    deadline = time.monotonic() + INDEXING_TIMEOUT_S
    while indexing.is_busy():
        if time.monotonic() > deadline:
            raise RuntimeError(f"Two sessions were not indexed within {INDEXING_TIMEOUT_S} s.")
        time.sleep(0.5)


def _request_of(
    memory: remory.Memory, history: list[Message], renderer: Renderer
) -> protocol.EngineRequest:
    """Rebuild the request that the worker sent to the engine for this memory."""
    manifest = stored_memory_of(memory).manifest
    fold = manifest.fold
    assert fold, "every history must need folding"
    budget = Budget(manifest.budget, history, [], renderer, manifest.model.layout)
    call = protocol.Encode(
        fingerprint=manifest.model.fingerprint,
        shared_length=shared_length(budget.prefix, history[: fold.start], []),
        max_soft_tokens=manifest.soft_tokens.count,
    )
    ids = {
        "PREFIX_IDS": budget.prefix.ids,
        "HISTORY_IDS": budget.prefix.ids_after(budget.masked[fold.start : fold.end]),
        "SUMMARY_IDS": renderer.encode(fold.summary),
    }
    return protocol.EngineRequest(call, ids)


def _behind_a_long_job(renderer: Renderer) -> Iterator[Figure]:
    """Measure how long a short job and a probe wait while the engine reads a very long history."""
    engine = TritonClient(find_services())
    run = first_run(renderer, RUNS, 4096)
    call = protocol.Encode(fingerprint=engine.describe().model.fingerprint)
    stop = threading.Event()

    def encode(tokens: int) -> None:
        repeats = tokens // len(run.history_ids) + 1
        history = (run.history_ids * repeats)[:tokens]
        ids = {
            "PREFIX_IDS": run.prefix_ids[:16],
            "HISTORY_IDS": history,
            "SUMMARY_IDS": renderer.encode(SUMMARY),
        }
        engine.call(protocol.EngineRequest(call, ids), protocol.Encoded)

    def long_job() -> None:
        with stopped_by(stop), suppress(CallStoppedError):
            encode(LONG_JOB_TOKENS)

    alone_s = statistics.median(seconds(lambda: encode(SHORT_JOB_TOKENS)) for _ in range(3))
    chunk_s = seconds(lambda: encode(7 * CHUNK_TOKENS)) / 7
    probes = []
    waits = []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(long_job)
        try:
            for _ in range(WAITS):
                time.sleep(1)
                probes.append(seconds(engine.describe))
                waits.append(seconds(lambda: encode(SHORT_JOB_TOKENS)) - alone_s)
            if running.done():
                raise SystemExit(f"The long job ended early: {running.exception()}")
        finally:
            stop.set()
    detail = f"longest of {WAITS}; a mean chunk takes {chunk_s:.2f} s"
    yield Figure("short_job_wait_chunks", max(waits) / chunk_s, detail)
    yield Figure("probe_wait_ms", 1000 * max(probes), f"longest of {WAITS}")
