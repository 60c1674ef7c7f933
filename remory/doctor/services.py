"""Checking Redis, S3, the engine and a worker."""

import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec

from kombu.exceptions import OperationalError
from redis import RedisError

from remory.doctor.findings import Finding
from remory.errors import JobFailedError, RemoryError, UnavailableError
from remory.jobs.log import JobLog
from remory.jobs.queue import Queue
from remory.jobs.wakeup import make_app
from remory.settings import LocalSettings, ServiceSettings, load
from remory.store.bucket import Bucket
from remory.store.guarantees import UnsuitableStoreError, check_guarantees
from remory.store.records import Manifest
from remory.tenant import Backend, Tenant
from worker.smoke import BUDGET, made_up_history

TENANT = "remory-doctor"
_QUICK_TIMEOUT_S = 3
_POLL_S = 0.1


def check_services(services: ServiceSettings, timeout_s: float) -> Iterator[Finding]:
    """`timeout_s` limits the wait for a compaction. Whatever else is down is found in seconds."""
    hasty = services.model_copy(
        update={"redis_timeout_s": _QUICK_TIMEOUT_S, "s3_timeout_s": _QUICK_TIMEOUT_S}
    )
    broken = []
    for check in (_check_redis, _check_s3, _check_engine):
        finding = check(hasty)
        yield finding
        if finding.status == "failed":
            broken.append(finding.name)
    if broken:
        yield Finding("worker", "skipped", f"it needs {' and '.join(broken)}")
    else:
        yield from _check_worker(services, timeout_s)


def _check_redis(services: ServiceSettings) -> Finding:
    try:
        depths = Queue(services).depths()
    except RemoryError as error:
        fix = _fix("redis", "Check that Redis runs at REMORY_REDIS_URL and allows Lua scripts")
        return Finding("redis", "failed", str(error), fix)
    num_jobs = sum(each.jobs for each in depths)
    return Finding("redis", "ok", f"it runs the queue's script; unfinished jobs: {num_jobs}")


def _check_s3(services: ServiceSettings) -> Finding:
    try:
        check_guarantees(Bucket(services))
    except UnsuitableStoreError as error:
        fix = "Use a general purpose bucket of AWS's, or a recent MinIO."
        return Finding("s3", "failed", str(error), fix)
    except RemoryError as error:
        fix = _fix("s3", "Check REMORY_S3_BUCKET, _ENDPOINT_URL, the keys and the bucket's policy")
        return Finding("s3", "failed", str(error), fix)
    return Finding("s3", "ok", "it writes conditionally, lists in order, reads and deletes")


def _check_engine(services: ServiceSettings) -> Finding:
    if not services.triton_url:
        return Finding("engine", "skipped", "none is configured here")
    if find_spec("tritonclient") is None:
        return Finding("engine", "skipped", "this install has no Triton client")
    from remory.engine.client import TritonClient

    try:
        served = TritonClient(services).describe(_QUICK_TIMEOUT_S)
    except RemoryError as error:
        fix = _fix("triton", "Check that Triton has loaded its models, and REMORY_TRITON_URL")
        return Finding("engine", "failed", str(error), fix)
    checkpoint = served.model.checkpoint or "no checkpoint"
    return Finding("engine", "ok", f"{served.model.actor} with {checkpoint}, on {served.device}")


def _check_worker(services: ServiceSettings, timeout_s: float) -> Iterator[Finding]:
    try:
        _ping_workers(services)
        manifest = _compact(Tenant(TENANT, Backend(services)), timeout_s)
    except RemoryError as error:
        fix = _fix("worker", "Check that a worker runs on this Redis and bucket, and read its log")
        yield Finding("worker", "failed", str(error), fix)
        return
    except TimeoutError:
        fix = "If `remory jobs` shows a long queue, add workers. Otherwise raise --timeout."
        yield Finding("worker", "failed", f"a compaction took over {timeout_s:g} s", fix)
        return

    tokens = f"{manifest.history_tokens:,} tokens to {manifest.context_tokens:,}"
    rows = f"{manifest.soft_tokens.count} of them soft"
    yield Finding("worker", "ok", f"it compacted {tokens}, {rows}")
    yield _judge_tokenizer(manifest)
    yield _judge_summary(manifest)


def _ping_workers(services: ServiceSettings) -> None:
    with suppress(RedisError, OperationalError), make_app(services) as app:
        if app.control.ping(timeout=_QUICK_TIMEOUT_S, limit=1):
            return
    raise UnavailableError("no worker answers a ping")


def _compact(tenant: Tenant, timeout_s: float) -> Manifest:
    """Compact a made-up history, in a session that is then deleted."""
    session = secrets.token_hex(8)
    try:
        _await_job(tenant.submit(session, made_up_history(), budget=BUDGET), timeout_s)
        memory = tenant.memory(session)
    finally:
        tenant.delete(session)
    if memory is None or memory.manifest.fold is None:
        raise JobFailedError("the job ended, and no message was folded")
    return memory.manifest


def _await_job(job: JobLog, timeout_s: float) -> None:
    """Raise the job's first error. Its retries would take minutes."""
    deadline = time.monotonic() + timeout_s
    while True:
        state = job.state()
        if state.error:
            raise JobFailedError(f"the compaction failed: {state.error}")
        if state.has_ended:
            return
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(_POLL_S)


def _judge_tokenizer(manifest: Manifest) -> Finding:
    estimated = manifest.notes.get("tokens_estimated")
    if estimated:
        fix = "If the model's tokenizer is published, give the worker its name as REMORY_ACTOR."
        return Finding("tokenizer", "warning", estimated, fix)
    return Finding("tokenizer", "ok", f"the worker has that of {manifest.model.actor}")


def _judge_summary(manifest: Manifest) -> Finding:
    name = "worker summary"
    fallback = manifest.notes.get("summary_fallback")
    if fallback:
        fix = "Check --model of `remory proxy`, or the worker's REMORY_SUMMARY_* settings."
        return Finding(name, "failed", fallback, fix)
    if manifest.summary_source == "extractive":
        fix = "For a model's summary, pass --model to `remory proxy`, or set REMORY_SUMMARY_URL."
        return Finding(name, "warning", "rules wrote it", fix)
    return Finding(name, "ok", f"the {manifest.summary_source} wrote it")


def _fix(service: str, if_configured: str) -> str:
    if load(ServiceSettings).is_configured:
        return f"{if_configured}."
    log = load(LocalSettings).home / "logs" / f"{service}.log"
    return f"Read {log}. Then run `remory down`, and start `remory proxy` or `remory up` again."
