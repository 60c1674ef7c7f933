"""Deleting, retention, and going on after damage."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import remory
from remory.client.memory import stored_memory_of
from remory.jobs.log import JobLog, Request
from remory.settings import WorkerSettings
from remory.store.session import Session
from tests.support.histories import history, steps
from tests.support.stack import wait_until
from worker.compaction import attempt as attempts
from worker.retention import apply_retention


def compact(idle, session, messages, **client_settings):
    job = idle.client(**client_settings).compact(session, messages, budget=900)
    idle.work()
    return job.result(timeout=0)


def tidied(idle, on_error=pytest.fail, **settings):
    return apply_retention(idle.bucket, idle.queue, WorkerSettings(**{"orphan_age_s": 0} | settings), on_error)


def test_deleting_removes_one_session_and_no_neighbour(idle):
    client, neighbours = idle.client(), ["a/b", "../a", "A", "a/", "ab", "_pending", "🙂", "a" * 2000]
    for name in neighbours:
        client.compact(name, history(1))
    idle.client(tenant="default/a").compact("a", history(1))
    before = idle.objects()
    job = client.compact("a", history(20))

    assert (client.delete("a"), client.delete("a")) == (True, False)

    assert (idle.objects(), client.fetch("a"), job.status()) == (before, None, "cancelled")
    assert all(client.delete(name) for name in neighbours)
    assert idle.client(tenant="default/a").read("a", 0) == history(1)[0]


@pytest.mark.parametrize(("owner", "step"), [(attempts, "build_version"), (Session, "commit")])
def test_a_session_deleted_under_its_job_stays_deleted(idle, monkeypatch, owner, step):
    client, original = idle.client(), getattr(owner, step)
    job = client.compact("s", history(20), budget=900)
    monkeypatch.setattr(owner, step, lambda *given: client.delete("s") and original(*given))

    idle.work()

    assert (idle.objects(), idle.depth()) == ([], 0)
    with pytest.raises(remory.JobCancelledError, match="was deleted"):
        job.result()


def test_a_deleted_id_begins_afresh_and_its_old_job_cannot_touch_it(idle, monkeypatch):
    monkeypatch.setattr("remory.client.handles._POLL_S", 3600)
    client = idle.client()
    compact(idle, "s", history(20, task="Secret."))
    old = client.compact("s", history(30, task="Secret."), budget=900)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(old.result, 90)
        wait_until(lambda: idle.queue.redis.pubsub_channels("remory:events:v1/default/s/"))
        client.delete("s")
        assert isinstance(waiting.exception(timeout=60), remory.JobCancelledError)

    new = client.compact("s", history(20), budget=900)
    idle.work()
    idle.work()

    assert (new.result(timeout=0).version, client.search("s", "Secret")) == (1, [])


def test_every_page_of_a_large_session_is_deleted(idle, monkeypatch):
    stored = stored_memory_of(compact(idle, "s", history(1))).session
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: idle.bucket.create(f"{stored.prefix}history/{number}", b""), range(1010)))

    idle.client().delete("s")

    assert idle.objects() == []


def test_by_default_tidying_removes_only_what_no_version_needs(idle):
    memories = [compact(idle, "s", history(length)) for length in (20, 30)]
    needed, stored = idle.objects(), stored_memory_of(memories[0]).session
    stored.write_tensor(b"of a worker that died before its commit")
    Session(idle.bucket, "default", "s", "ended").write_tensor(b"of a deleted generation")

    assert tidied(idle, collect_orphans=False) == {}
    assert tidied(idle, orphan_age_s=7200) == {"generations": 1}
    assert tidied(idle) == {"tensors": 1}
    assert idle.objects() == needed


def test_retired_versions_are_gone_but_their_contexts_still_lead_back(idle):
    client = idle.client(tenant="Some Tenant")
    first = client.compact("s", history(20), budget=900)
    idle.work()
    context = first.result().apply(history(20)).messages
    for length in (30, 40):
        newest = compact(idle, "s", history(length), tenant="Some Tenant")

    assert tidied(idle, keep_versions=1) == {"versions": 2, "tensors": 2}

    assert [client.fetch("s", version=number) is None for number in (1, 2, 3)] == [True, True, False]
    with pytest.raises(remory.JobFailedError, match="no longer kept"):
        first.result()
    assert client.fetch("s").apply(context + steps(20, 40)).messages == newest.apply(history(40)).messages
    assert not stored_memory_of(newest).session.commit(
        stored_memory_of(newest).manifest.model_copy(update={"version": 1})
    )
    assert stored_memory_of(compact(idle, "s", history(50), tenant="Some Tenant")).manifest.parent == 3


def test_idle_sessions_expire_unless_a_job_is_waiting(idle):
    client = idle.client()
    compact(idle, "old", history(1))
    waiting = client.compact("busy", history(1))

    assert tidied(idle, idle_session_days=1 / 24) == {}
    assert tidied(idle, idle_session_days=1e-9) == {"sessions": 1}
    assert (client.fetch("old"), waiting.status()) == (None, "queued")


def test_a_job_whose_client_died_before_its_pending_record_ends_too(idle):
    stored = Session.find_or_create(idle.bucket, "default", "s")
    job, _ = JobLog.submit(
        stored, Request(history=stored.write_history(history(1)), tools=[], summary=None, budget=900)
    )

    assert tidied(idle) == {"jobs": 1}
    idle.work()

    assert job.state().status == "done"


def test_an_altered_manifest_is_refused_and_the_session_goes_on_without_it(idle):
    compact(idle, "s", history(20))
    key = stored_memory_of(compact(idle, "s", history(30))).session.versions.key(2)
    idle.bucket.mend(key, idle.bucket.get(key).replace(b"cat part", b"rm part"))

    with pytest.raises(remory.CorruptDataError, match="fails its SHA-256"):
        idle.client().fetch("s")
    errors = []
    assert (tidied(idle, keep_versions=1, on_error=errors.append), len(errors)) == ({}, 1)
    again = compact(idle, "s", history(30))

    assert (again.version, stored_memory_of(again).manifest.parent, idle.client().fetch("s", version=1).version) == (
        3,
        1,
        1,
    )


def test_damaged_rows_are_not_built_on_and_compacting_again_gives_sound_ones(idle):
    first = compact(idle, "s", history(20))
    idle.bucket.mend(
        stored_memory_of(first).session.keys.tensor(stored_memory_of(first).manifest.soft_tokens.sha256), b"damaged"
    )

    second = stored_memory_of(compact(idle, "s", history(30))).manifest
    compact(idle, "s", history(20))

    assert (second.soft_tokens.built_from, "parent_damaged" in second.notes) == ("history", True)
    assert idle.client().fetch("s", version=3).soft_tokens.tobytes() == first.soft_tokens.tobytes()


@pytest.mark.parametrize("record", ["manifest", "request"])
def test_a_compaction_that_meets_a_newer_format_waits_for_a_worker_that_can_read_it(idle, record):
    stored = stored_memory_of(compact(idle, "s", history(20))).session
    job = idle.client().compact("s", history(30), budget=900)
    key = stored.versions.key(1) if record == "manifest" else stored.keys.job_request(job.id)
    readable, log = idle.bucket.get(key), JobLog(stored, job.id)
    idle.bucket.mend(key, b'{"format_version": 2}')

    for _ in range(5):
        wait_until(lambda: idle.work(max_attempts=2, retry_backoff_s=0.001))

    assert [(state.status, state.attempt) for state in log.states()] == [("queued", 0), ("running", 1), ("queued", 0)]
    assert "has format version 2" in log.state().error
    assert stored.versions.last_number() == 1
    idle.bucket.mend(key, readable)
    wait_until(lambda: idle.work(max_attempts=2))
    assert job.result(timeout=0).version == 2
