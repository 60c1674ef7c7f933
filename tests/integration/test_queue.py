"""Turns, limits, leases, sweeps and waiting, on the real Redis and S3."""

import asyncio
import os
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

import remory
from remory.client.client import tenant_of
from remory.client.handles import Wait
from remory.jobs.log import JobLog
from remory.store.session import Session
from tests.support.endpoint import completion, scripted_endpoint
from tests.support.histories import history
from tests.support.idle import frozen_engine
from tests.support.stack import wait_until
from worker.chores import do_chore_if_due, sweep
from worker.compaction import attempt as attempts


def submit(client, session, steps=12):
    return client.compact(session, history(steps), budget=600)


def take_all(queue):
    while claimed := queue.claim(30):
        queue.remove(claimed[0])
        queue.release(claimed[1])
        yield claimed[0]


def test_a_flood_from_one_tenant_or_session_does_not_hold_up_the_others(idle):
    loud, quiet = idle.client(tenant="loud"), idle.client(tenant="quiet")
    for steps in range(1, 6):
        submit(loud, "flood", steps)
    for name in "abc":
        submit(loud, name)
    submit(quiet, "only")

    assert [job.session for job in take_all(idle.queue)] == ["flood", "only", "a", "b", "c", *["flood"] * 4]


def test_of_a_sessions_backlog_only_the_newest_is_computed(idle):
    jobs = [submit(idle.client(), "s", steps) for steps in (12, 13, 14)]

    idle.work()

    assert [job.status() for job in jobs] == ["superseded", "superseded", "done"]
    assert {job.result().version for job in jobs} == {1}
    assert (idle.depth(), [key for key in idle.objects() if "_pending" in key]) == (0, [])


@pytest.mark.parametrize("first_has_ended", [False, True])
def test_going_back_to_an_earlier_request_overtakes_one_in_flight(idle, first_has_ended):
    client = idle.client()
    first = submit(client, "s", 12)
    if first_has_ended:
        idle.work()
    abandoned = client.compact("s", history(12, task="Another way."), budget=600)

    submit(client, "s", 12)
    idle.work()

    assert (first.status(), abandoned.status(), idle.depth()) == ("done", "superseded", 0)
    assert client.fetch("s").apply(history(12)).messages[1] == client.read("s", 1) == history(12)[1]


def test_a_job_whose_state_is_damaged_ends_and_can_be_submitted_again(idle):
    job = submit(idle.client(), "s")
    idle.bucket.mend(job._log._states.key(2), b"{")

    idle.work()

    with pytest.raises(remory.JobFailedError, match="is damaged"):
        job.result(timeout=0)
    submit(idle.client(), "s")
    idle.work()
    assert job.status() == "done"


def test_a_fault_just_after_the_commit_does_not_fail_the_job(idle, monkeypatch):
    job, commit = submit(idle.client(), "s"), Session.commit

    def commit_then_fail(*given):
        commit(*given)
        raise remory.ConfigError("ExpiredToken")

    monkeypatch.setattr(Session, "commit", commit_then_fail)
    wait_until(lambda: idle.work(max_attempts=1, retry_backoff_s=0.001) and job._log.state().has_ended)

    assert (job.result().version, idle.client().fetch("s").version) == (1, 1)


def test_a_cancellation_does_not_wait_for_the_summary_endpoint(idle):
    job = submit(idle.client(), "s")

    with ThreadPoolExecutor() as pool, socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/v1"
        working = pool.submit(idle.work, summary_source="endpoint", summary_url=url)
        with silent.accept()[0]:
            assert job.cancel()
            working.result(timeout=60)


def test_past_the_limit_new_work_is_refused_with_a_hint_and_nothing_is_stored(idle):
    idle.queue.announce(queue_limit="3")
    client = idle.client(queue_limit=50)

    def offer(name):
        try:
            return submit(client, name)
        except remory.QueueFullError as error:
            return error

    with ThreadPoolExecutor(8) as pool:
        answers = dict(zip("abcdefgh", pool.map(offer, "abcdefgh"), strict=True))

    accepted = [name for name, answer in answers.items() if isinstance(answer, remory.Job)]
    assert 1 <= len(accepted) <= 3
    assert {key.split("/")[2] for key in idle.objects()} == {"_pending", *accepted}
    assert all(answers[name].retry_after_s >= 1 for name in answers.keys() - accepted)
    for name in "xyz"[len(accepted) :]:
        submit(client, name)
    assert "limit of 3" in str(offer("late"))
    assert submit(client, accepted[0]).id == answers[accepted[0]].id
    assert submit(idle.client(tenant="other"), "a").status() == "queued"
    idle.work()
    assert offer("late").status() == "queued"


def test_one_session_cannot_use_up_its_tenants_limit(idle):
    client = idle.client(queue_limit=16)
    for steps in range(7):
        submit(client, "flood", steps)
    idle.queue.reserve("default", "flood")

    with pytest.raises(remory.QueueFullError, match="session 'flood' has reached its limit of 8"):
        submit(client, "flood", 9)
    assert submit(client, "other").status() == "queued"


def test_a_session_waits_for_its_lease_without_spending_attempts_until_it_lapses(idle):
    job = submit(idle.client(), "s")
    _, lease = idle.queue.claim(60)

    idle.work()
    assert job.status() == "queued"
    idle.queue.hold(lease._replace(duration_s=0.01))
    wait_until(lambda: idle.work() and job.status() == "done")

    assert job._log.state().attempt == 1


def test_a_lease_is_renewed_while_its_job_runs(idle, stack):
    job, scores = submit(idle.client(), "s"), set()

    with ThreadPoolExecutor() as pool, frozen_engine(stack):
        pool.submit(idle.work, lease_s=1)
        wait_until(
            lambda: (
                scores.add(idle.queue.redis.zscore("remory:sessions:v1/default/", "v1/default/s/")) or len(scores) > 3
            )
        )

    assert job.status() == "done"


def test_a_passing_fault_waits_out_its_backoff(idle):
    job = submit(idle.client(), "s")
    with scripted_endpoint((503, {}), completion("Read.")) as (url, requests):
        for _ in range(2):
            idle.work(summary_source="endpoint", summary_url=url, retry_backoff_s=60)

    assert (job.status(), len(requests), idle.depth()) == ("queued", 1, 1)


def test_sweepers_bring_back_what_redis_lost_once_and_leave_a_backlog_alone(idle):
    jobs = [submit(idle.client(tenant=tenant), name) for tenant in ("a", "../b") for name in ("x", "_pending")]
    idle.queue.claim(60)
    assert not sweep(idle.bucket, idle.queue, pytest.fail)

    idle.queue.redis.flushdb()
    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(lambda _: sweep(idle.bucket, idle.queue, pytest.fail), range(4)))
    for _ in jobs:
        idle.work()

    assert sum(counts) == 4
    assert [job.status() for job in jobs] == ["done"] * 4


def test_a_chore_that_outlasts_its_interval_is_not_begun_again_meanwhile(idle):
    overlapping = []

    def slow_sweep():
        for _ in range(25):
            time.sleep(0.1)
            do_chore_if_due(idle.queue, "sweep", 1.5, lambda: overlapping.append(True))

    do_chore_if_due(idle.queue, "sweep", 1.5, slow_sweep)

    assert overlapping == []
    wait_until(lambda: do_chore_if_due(idle.queue, "sweep", 1.5, lambda: overlapping.append(True)) or overlapping)


def test_a_job_waits_out_refused_credentials_without_spending_attempts(idle, stack):
    job, good = submit(idle.client(), "s"), idle.bucket
    idle.bucket = tenant_of(idle.client(s3_secret_access_key="wrong")).bucket
    idle.work(retry_backoff_s=0.001)
    idle.bucket = good

    wait_until(lambda: idle.work() and job.status() == "done")

    assert job._log.state().attempt == 1


def test_a_cancelled_job_makes_no_version_until_it_is_submitted_again(idle):
    client = idle.client()
    job = submit(client, "s")

    assert job.cancel()
    idle.work()

    with pytest.raises(remory.JobCancelledError, match=job.id):
        job.result()
    assert (job.status(), client.fetch("s"), idle.depth()) == ("cancelled", None, 0)
    submit(client, "s")
    idle.work()
    assert (job.cancel(), job.result().version) == (False, 1)


@pytest.mark.parametrize(("step", "stops"), [("build_version", True), ("commit", False)])
def test_of_a_cancellation_and_a_commit_exactly_one_happens(idle, monkeypatch, step, stops):
    job, answers = submit(idle.client(), "s"), []
    owner = attempts if step == "build_version" else type(job._log.session)
    original = getattr(owner, step)
    monkeypatch.setattr(owner, step, lambda *given: answers.append(job.cancel()) or original(*given))

    idle.work()

    assert (answers, job.status()) == ([stops], "cancelled" if stops else "done")
    assert (idle.client().fetch("s") is None) == stops


@pytest.mark.parametrize("cause", ["cancel", "drain"])
def test_a_call_to_the_engine_is_given_up_for_a_cancellation_or_a_drain(idle, stack, cause):
    job, drained = submit(idle.client(), "s"), []

    with ThreadPoolExecutor() as pool, frozen_engine(stack):
        working = pool.submit(idle.work, lambda: bool(drained))
        wait_until(lambda: job.status() == "running")
        job.cancel() if cause == "cancel" else drained.append(True)
        working.result(timeout=60)

    state = job._log.state()
    assert (state.status, state.attempt) == (("cancelled", 1) if cause == "cancel" else ("queued", 0))
    assert (idle.queue.claim(1) is None) == (cause == "cancel")


def test_on_sigterm_a_worker_finishes_its_job_and_leaves_the_rest_queued(idle, stack, tmp_path):
    jobs = [submit(idle.client(), name) for name in "ab"]
    settings = {f"REMORY_{name.upper()}": value for name, value in idle.connection.items()}
    command = [sys.executable, "-m", "celery", "--app", "worker.app", "worker", "--concurrency=1", "--without-mingle"]
    environment = os.environ | settings | {"REMORY_SUMMARY_SOURCE": "extractive"}

    with subprocess.Popen(command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE) as worker:
        try:
            with frozen_engine(stack):
                wait_until(lambda: jobs[0].status() == "running")
                worker.terminate()
                next(line for line in worker.stdout if b"Warm shutdown" in line)
            assert worker.wait(timeout=120) == 0
        finally:
            worker.kill()

    assert [job.status() for job in jobs] == ["done", "queued"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_waiter_is_woken_and_need_not_poll(idle, monkeypatch, is_async):
    monkeypatch.setattr("remory.client.handles._POLL_S", 3600)
    monkeypatch.setattr("remory.client.handles._POLL_WITHOUT_REDIS_S", 3600)
    job = submit(idle.client(), "s")

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(lambda: asyncio.run(remory.AsyncJob(job).result(90)) if is_async else job.result(90))
        wait_until(lambda: idle.queue.redis.pubsub_channels("remory:events:v1/default/s/"))
        idle.work()

        assert waiting.result(timeout=60).version == 1
    wait_until(lambda: job._listener._thread is None)


@pytest.mark.parametrize(("is_connected", "pauses"), [(True, [5, 5, 10, 20, 30, 30]), (False, [0.5] * 6)])
def test_a_waiter_that_redis_can_wake_asks_s3_ever_less_often(monkeypatch, is_connected, pauses):
    waited = []
    monkeypatch.setattr("remory.client.handles.time", SimpleNamespace(monotonic=lambda: sum(waited)))
    wait = Wait(SimpleNamespace(_listener=SimpleNamespace(is_connected=is_connected)), None)

    for _ in pauses:
        waited.append(wait.pause_s())

    assert waited == pauses


def test_a_worker_watches_its_job_without_listing_and_sees_it_cancelled(idle, monkeypatch):
    job = submit(idle.client(), "s")
    own = JobLog(job._log.session, job.id)
    own.update(lambda state: state.then("running"))

    with monkeypatch.context() as patch:
        patch.delattr(type(own.session.bucket), "dated_keys")
        assert own.state_since_update().status == "running"
    job.cancel()

    assert own.state_since_update().status == "cancelled"


def test_an_identical_request_runs_again_once_workers_serve_another_model(idle):
    job = submit(idle.client(), "s")
    idle.work()
    assert submit(idle.client(), "s").status() == "done"

    idle.queue.announce(model="another")

    assert (submit(idle.client(), "s").id, job.status()) == (job.id, "queued")


def test_metrics_count_the_work_of_all_pool_children(stack, client, session):
    address = stack.json("status")["services"]["worker"]["address"]

    def read():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/metrics") as page:
            families = text_string_to_metric_families(page.read().decode())
            return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}

    before = read()
    with frozen_engine(stack):
        jobs = [submit(client, f"{session}-{number}") for number in range(4)]
        busy = read()
    soft = sum(len(job.result(timeout=120).soft_tokens) for job in jobs)
    after = wait_until(lambda: (now := read())["remory_sweeps_total",] and now)

    assert busy["remory_queue_depth",] == busy["remory_tenant_queue_depth", "default"] == 4
    assert busy["remory_queue_oldest_age_seconds",] > 0
    assert after["remory_tokens_total", "soft"] - before.get(("remory_tokens_total", "soft"), 0) == soft > 0
    assert after["remory_jobs_total", "done"] > before.get(("remory_jobs_total", "done"), 0)
    for stage in ("queue", "read", "plan", "summary", "encode", "notes", "commit"):
        assert after["remory_stage_seconds_count", stage] >= 4
