"""The service with a tiny actor, where all the time is the queue's, the planner's and S3's."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import boto3
import ml_dtypes
import numpy as np
import psutil
from botocore.config import Config
from celery import Celery
from redis import Redis
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import remory
from benchmarks.engine import RUNS, default_renderer
from benchmarks.histories import beginnings
from benchmarks.stack import processes_of, running_stack
from benchmarks.timing import Figure, Rounds, percentile, ratio, seconds
from remory.hashing import checksum
from remory.history.messages import Message
from remory.local.stack import LocalStack
from remory.settings import DEFAULT_ACTOR, find_services
from remory.store.records import Manifest
from remory.store.session import Session
from remory.tensors import SOFT_TOKENS, save_tensors

WORKERS = (1, 2, 4)
JOBS = 70
BARE_TASKS = 1000
VERSIONS = 1000
LARGEST_MEMORY = (4096, 5120)
FETCHES_PER_ROUND = 10


def with_a_tiny_actor(rounds: Rounds) -> Iterator[Figure]:
    histories = beginnings(default_renderer(), RUNS, 10, 2048)
    with tempfile.TemporaryDirectory() as actor, running_stack(actor=_tiny_actor(actor), allow_untrained=True) as stack:
        client, (messages, prefix_tokens) = remory.Client(), histories[0]
        memory = client.compact("fetched", messages, budget=prefix_tokens + 1024).result()
        workers = processes_of(stack, "worker")
        workers[0].terminate()
        psutil.wait_procs(workers)
        yield _fetch_against_get(client, memory, rounds)
        yield from _throughput(stack, client, histories)


def _tiny_actor(folder: str) -> str:
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_ACTOR)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = LlamaConfig.from_dict({"vocab_size": len(tokenizer), "max_position_embeddings": 8192, **sizes})
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def _fetch_against_get(client: remory.Client, memory: remory.Memory, rounds: Rounds) -> Figure:
    session, settings = memory._session, find_services()
    rows = np.random.default_rng(0).standard_normal(LARGEST_MEMORY, np.float32).astype(ml_dtypes.bfloat16)
    data = save_tensors({SOFT_TOKENS: rows})
    digest = session.write_tensor(data)
    _add_versions(session, memory._manifest, {"sha256": digest, "xxh3_128": checksum(data), "count": len(rows)})
    s3 = boto3.client(
        "s3",
        endpoint_url=settings.s3_endpoint_url,
        region_name=settings.s3_region,
        aws_access_key_id=settings.s3_access_key_id,
        aws_secret_access_key=settings.require("s3_secret_access_key"),
        config=Config(response_checksum_validation="when_required"),
    )

    def get() -> bytes:
        return s3.get_object(Bucket=session.bucket.name, Key=session.tensor_key(digest))["Body"].read()

    fetched = client.fetch(session.id)
    if not (fetched and fetched.version == VERSIONS and get().endswith(fetched.soft_tokens.tobytes())):
        raise SystemExit("The fetch and the GET differ.")
    return ratio(
        "fetch_vs_get",
        lambda: seconds(lambda: client.fetch(session.id)),
        lambda: seconds(get),
        Rounds(FETCHES_PER_ROUND * rounds.most),
    )


def _add_versions(session: Session, first: Manifest, tensor: dict[str, object]) -> None:
    soft_tokens = first.soft_tokens.model_copy(update=tensor)

    def add(version: int) -> bool:
        return session.versions.create(
            version, first.model_copy(update={"version": version, "soft_tokens": soft_tokens})
        )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(2, VERSIONS + 1)))


def _throughput(
    stack: LocalStack, client: remory.Client, histories: list[tuple[list[Message], int]]
) -> Iterator[Figure]:
    """Jobs are queued before the workers start, and the rate leaves out the first fifth, which warms them up."""
    state, latencies = stack.state(), []
    assert state
    environment = {f"REMORY_{name.upper()}": value for name, value in state.connection().items()}
    bare_url = state.connection()["redis_url"].removesuffix("0") + "2"
    for workers in WORKERS:
        jobs = []
        for number in range(JOBS):
            (messages, prefix_tokens), started = histories[number % len(histories)], time.perf_counter()
            jobs.append(client.compact(f"{workers}-{number}", messages, budget=prefix_tokens + 1024))
            latencies.append(1000 * (time.perf_counter() - started))
        with _celery("worker.app", workers, environment):
            jobs[-1].result()
            ends = [job.result()._manifest.created_at.timestamp() for job in jobs]
        yield Figure(f"jobs_per_s_{workers}", _rate(ends), f"{JOBS} jobs")
        yield Figure(f"bare_tasks_per_s_{workers}", _bare_rate(bare_url, workers), f"{BARE_TASKS} empty tasks")
    for percent in (50, 99):
        yield Figure(f"compact_p{percent}_ms", percentile(latencies, percent), f"{len(latencies)} new sessions")


def _bare_rate(url: str, workers: int) -> float:
    with Redis.from_url(url) as redis, Celery(broker=url) as app:
        redis.flushdb()
        for _ in range(BARE_TASKS):
            app.send_task("note")
        with _celery("benchmarks.bare_celery", workers, {"BARE_CELERY_URL": url}):
            while redis.llen("ended") < BARE_TASKS:
                time.sleep(0.2)
        return _rate([float(each) for each in redis.lrange("ended", 0, -1)])


def _rate(ends: list[float]) -> float:
    warm = sorted(ends)[len(ends) // 5 :]
    return (len(warm) - 1) / (warm[-1] - warm[0])


@contextmanager
def _celery(app: str, workers: int, environment: dict[str, str]) -> Iterator[None]:
    command = [sys.executable, "-m", "celery", "--quiet", "--app", app, "worker", f"--concurrency={workers}"]
    options = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    with subprocess.Popen(
        command + options,
        env=os.environ | environment,
        cwd=Path(__file__).parents[1],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            yield
        finally:
            process.terminate()
