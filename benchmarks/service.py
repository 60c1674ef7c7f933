"""The whole service with the default actor: its cost over the engine alone, and waits behind a long job."""

import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import numpy as np

import remory
from benchmarks.engine import RUNS, SUMMARY, TOLERANCE, LocalEngine, default_renderer
from benchmarks.histories import beginnings, first_run
from benchmarks.stack import idle, running_stack
from benchmarks.timing import Figure, Rounds, ratio, seconds
from remory.cancellation import CallStoppedError, stopped_by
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
WAITS = 8
INDEXING_TIMEOUT_S = 600


def whole_service(rounds: Rounds) -> Iterator[Figure]:
    renderer = default_renderer()
    with running_stack() as stack:
        yield _against_engine(stack, renderer, rounds)
        with idle(stack):
            yield from _behind_a_long_job(renderer)


def _against_engine(stack: LocalStack, renderer: Renderer, rounds: Rounds) -> Figure:
    """Each round is a new tenant, so both sides begin with nothing cached."""
    jobs, alone = beginnings(renderer, RUNS, AGENTS, HISTORY_TOKENS), LocalEngine()
    tenants = (f"round-{number}" for number in count())
    memories: list[remory.Memory] = []

    def through_service(jobs: list[tuple[list[Message], int]]) -> float:
        client = remory.Client(tenant=next(tenants))

        def agent(number: int) -> remory.Memory:
            messages, prefix_tokens = jobs[number]
            return client.compact(f"agent-{number}", messages, budget=prefix_tokens + ROOM_TOKENS).result()

        memories.clear()
        with ThreadPoolExecutor(len(jobs)) as pool:
            return seconds(lambda: memories.extend(pool.map(agent, range(len(jobs)))))

    def engine_alone() -> float:
        alone.engine.cache.clear()
        requests = [_request_of(memory, jobs[number][0], renderer) for number, memory in enumerate(memories)]
        with idle(stack):
            started = time.perf_counter()
            answers = [alone.call(request, protocol.Encoded)[1][SOFT_TOKENS] for request in requests]
            elapsed = time.perf_counter() - started
        for memory, rows in zip(memories, answers, strict=True):
            np.testing.assert_allclose(memory.soft_tokens, rows, atol=TOLERANCE, rtol=0)
        return elapsed

    # Both sides load their models first. The service loads its embedder when it first indexes.
    through_service(jobs[:2])
    _wait_until_indexed()
    alone.encode([1], [1], [1])
    return ratio("service_vs_engine", lambda: through_service(jobs), engine_alone, rounds)


def _wait_until_indexed() -> None:
    indexing, deadline = Queue(find_services()).in_lane("index"), time.monotonic() + INDEXING_TIMEOUT_S
    while indexing.is_busy():
        if time.monotonic() > deadline:
            raise RuntimeError(f"Two sessions were not indexed within {INDEXING_TIMEOUT_S} s.")
        time.sleep(0.5)


def _request_of(memory: remory.Memory, history: list[Message], renderer: Renderer) -> protocol.EngineRequest:
    """The call that the worker made for it."""
    manifest = memory._manifest
    assert manifest.fold, "every history must need folding"
    budget, fold = Budget(manifest.budget, history, [], renderer, manifest.model.layout), manifest.fold
    call = protocol.Encode(
        fingerprint=manifest.model.fingerprint,
        shared_length=shared_length(budget.prefix, history[: fold.start], []),
        max_soft_tokens=budget.soft_token_room(fold, manifest.marker),
    )
    ids = {
        "PREFIX_IDS": budget.prefix.ids,
        "HISTORY_IDS": budget.prefix.ids_after(budget.readable[fold.start : fold.end]),
        "SUMMARY_IDS": renderer.encode(fold.summary),
    }
    return protocol.EngineRequest(call, ids)


def _behind_a_long_job(renderer: Renderer) -> Iterator[Figure]:
    engine, run, stop = TritonClient(find_services()), first_run(renderer, RUNS, 4096), threading.Event()
    call = protocol.Encode(fingerprint=engine.describe().model.fingerprint)

    def encode(tokens: int) -> None:
        history = (run.history_ids * (tokens // len(run.history_ids) + 1))[:tokens]
        ids = {"PREFIX_IDS": run.prefix_ids[:16], "HISTORY_IDS": history, "SUMMARY_IDS": renderer.encode(SUMMARY)}
        engine.call(protocol.EngineRequest(call, ids), protocol.Encoded)

    def long_job() -> None:
        with stopped_by(stop), suppress(CallStoppedError):
            encode(LONG_JOB_TOKENS)

    alone = statistics.median(seconds(lambda: encode(SHORT_JOB_TOKENS)) for _ in range(3))
    chunk = seconds(lambda: encode(7 * 1024)) / 7
    probes, waits = [], []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(long_job)
        try:
            for _ in range(WAITS):
                time.sleep(1)
                probes.append(seconds(engine.describe))
                waits.append(seconds(lambda: encode(SHORT_JOB_TOKENS)) - alone)
            if running.done():
                raise SystemExit(f"The long job ended early: {running.exception()}")
        finally:
            stop.set()
    yield Figure("short_job_wait_chunks", max(waits) / chunk, f"longest of {WAITS}; a mean chunk takes {chunk:.2f} s")
    yield Figure("probe_wait_ms", 1000 * max(probes), f"longest of {WAITS}")
