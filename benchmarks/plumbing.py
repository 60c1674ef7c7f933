"""Time the service with a tiny actor, so that the time goes to the queue, the planner and S3."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import boto3
import ml_dtypes
import numpy as np
from botocore.config import Config
from celery import Celery
from redis import Redis

import remory
from benchmarks.engine import RUNS, default_renderer
from benchmarks.histories import Beginning, beginnings
from benchmarks.stack import celery_worker, environment_of, stop_worker, tiny_stack
from benchmarks.timing import Figure, Rounds, percentile, ratio, seconds
from remory.client.memory import stored_memory_of
from remory.hashing import checksum
from remory.local.stack import LocalStack
from remory.settings import find_services
from remory.store.records import Manifest
from remory.store.session import Session
from remory.tensors import SOFT_TOKENS, save_tensors

WORKERS = (1, 2, 4)
JOBS = 70
ROOM_TOKENS = 1024
BARE_TASKS = 1000
VERSIONS = 1000
LARGEST_MEMORY = (4096, 5120)
FETCHES_PER_ROUND = 10


def with_a_tiny_actor(rounds: Rounds) -> Iterator[Figure]:
    """Measure how fast a memory is fetched, and how many jobs end in a second."""
    histories = beginnings(default_renderer(), RUNS, count=10, tokens=2048)
    with tiny_stack() as stack:
        client = remory.Client()
        messages, prefix_tokens = histories[0]
        memory = client.compact("fetched", messages, budget=prefix_tokens + ROOM_TOKENS).result()
        stop_worker(stack)

        yield _fetch_against_get(client, memory, rounds)
        yield from _throughput(stack, client, histories)


def _fetch_against_get(client: remory.Client, memory: remory.Memory, rounds: Rounds) -> Figure:
    """Compare fetching a large memory, the last of many versions, with downloading its tensor."""
    stored = stored_memory_of(memory)
    session = stored.session
    tensor_fields = store_largest_rows(session)
    digest = str(tensor_fields["sha256"])
    _add_versions(session, stored.manifest, tensor_fields)
    s3 = _plain_s3_client()

    def get() -> bytes:
        response = s3.get_object(Bucket=session.bucket.name, Key=session.keys.tensor(digest))
        body: bytes = response["Body"].read()
        return body

    fetched = client.fetch(session.id)
    if (
        not fetched
        or fetched.version != VERSIONS
        or not get().endswith(fetched.soft_tokens.tobytes())
    ):
        raise SystemExit("The fetch and the GET differ.")
    return ratio(
        "fetch_vs_get",
        lambda: seconds(lambda: client.fetch(session.id)),
        lambda: seconds(get),
        Rounds(FETCHES_PER_ROUND * rounds.most),
    )


def store_largest_rows(session: Session) -> dict[str, object]:
    """Store random soft tokens of the released model's size. Return their manifest fields."""
    generator = np.random.default_rng(0)
    rows = generator.standard_normal(LARGEST_MEMORY, np.float32).astype(ml_dtypes.bfloat16)
    data = save_tensors({SOFT_TOKENS: rows})
    return {"sha256": session.write_tensor(data), "xxh3_128": checksum(data), "count": len(rows)}


def _plain_s3_client() -> Any:
    """Return a client of the stack's S3 that does not check what it downloads."""
    settings = find_services()
    return boto3.client(
        "s3",
        endpoint_url=settings.s3_endpoint_url,
        region_name=settings.s3_region,
        aws_access_key_id=settings.s3_access_key_id,
        aws_secret_access_key=settings.require("s3_secret_access_key"),
        config=Config(response_checksum_validation="when_required"),
    )


def _add_versions(session: Session, first: Manifest, tensor_fields: dict[str, object]) -> None:
    """Fill the session with copies of its first version that point to another tensor."""
    soft_tokens = first.soft_tokens.model_copy(update=tensor_fields)

    def add(version: int) -> bool:
        manifest = first.model_copy(update={"version": version, "soft_tokens": soft_tokens})
        return session.versions.create(version, manifest)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(2, VERSIONS + 1)))


def _throughput(
    stack: LocalStack, client: remory.Client, histories: list[Beginning]
) -> Iterator[Figure]:
    """Measure jobs per second beside Celery's own rate, and how soon `compact` returns.

    The jobs are queued before the workers start.
    """
    environment = environment_of(stack)
    # The empty tasks have a Redis database of their own, which is emptied before each count.
    bare_url = environment["REMORY_REDIS_URL"].removesuffix("0") + "2"

    latencies_ms = []
    for workers in WORKERS:
        jobs = []
        for number in range(JOBS):
            messages, prefix_tokens = histories[number % len(histories)]
            budget = prefix_tokens + ROOM_TOKENS
            started = time.perf_counter()
            jobs.append(client.compact(f"{workers}-{number}", messages, budget=budget))
            latencies_ms.append(1000 * (time.perf_counter() - started))
        with celery_worker("worker.app", workers, environment):
            jobs[-1].result()
            ends = [stored_memory_of(job.result()).manifest.created_at.timestamp() for job in jobs]
        yield Figure(f"jobs_per_s_{workers}", _rate(ends), f"{JOBS} jobs")

        bare_rate = _bare_rate(bare_url, workers)
        yield Figure(f"bare_tasks_per_s_{workers}", bare_rate, f"{BARE_TASKS} empty tasks")

    for percent in (50, 99):
        latency_ms = percentile(latencies_ms, percent)
        yield Figure(f"compact_p{percent}_ms", latency_ms, f"{len(latencies_ms)} new sessions")


def _bare_rate(url: str, workers: int) -> float:
    """Return how many empty tasks Celery alone runs in a second."""
    with Redis.from_url(url) as redis, Celery(broker=url) as app:
        redis.flushdb()
        for _ in range(BARE_TASKS):
            app.send_task("note")
        with celery_worker("benchmarks.bare_celery", workers, {"BARE_CELERY_URL": url}):
            while redis.llen("ended") < BARE_TASKS:
                time.sleep(0.2)
        return _rate([float(each) for each in redis.lrange("ended", 0, -1)])


def _rate(ends: list[float]) -> float:
    """Return tasks per second from their end times, less the first fifth, which is a warm-up."""
    warm = sorted(ends)[len(ends) // 5 :]
    return (len(warm) - 1) / (warm[-1] - warm[0])
