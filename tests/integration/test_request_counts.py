"""How many requests S3 gets for a job, and for finding one."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import remory
from remory.client.client import tenant_of
from remory.jobs import directory
from remory.settings import ServiceSettings
from remory.store.bucket import Bucket
from tests.support.gateway import dead_port, environment
from tests.support.histories import history
from tests.support.s3_faults import FaultyS3
from tests.support.stack import wait_until
from worker import lanes

UNKNOWN = "f" * 32
NUM_SESSIONS = 30


@pytest.fixture
def s3(idle):
    with FaultyS3(idle.connection["s3_endpoint_url"]).running() as relay:
        idle.connection["s3_endpoint_url"] = relay.url
        idle.bucket = Bucket(ServiceSettings(**idle.connection))
        yield relay


def ended_job(client, session):
    job = client.compact(session, history(1))
    job.cancel()
    return job


@pytest.fixture
def jobs(idle, s3):
    client = idle.client()
    return [ended_job(client, f"session-{number}") for number in range(NUM_SESSIONS)]


@pytest.fixture
def patient(monkeypatch):
    """Without the checks that come by the clock, whose number depends on the machine."""
    monkeypatch.setattr(lanes, "_WATCH_EVERY_S", 600)
    monkeypatch.setattr("remory.client.handles._POLL_S", 600)


@pytest.mark.usefixtures("patient")
def test_a_small_job_takes_twenty_requests_and_a_later_one_reads_its_parent_too(idle, s3):
    client, counts = idle.client(), []
    for length in (10, 14):
        s3.requests.clear()
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(client.compact("s", history(length), budget=900).result, 100)
            wait_until(lambda: idle.queue.redis.pubsub_channels("*events*"))
            idle.work(allow_untrained=False, soft_tokens=False)
            assert result.result().version == len(counts) + 1
        counts.append(len(s3.requests))
        wait_until(lambda: not idle.queue.redis.pubsub_channels("*events*/s/"))

    assert counts == [20, 21]


def test_a_job_that_ended_before_the_wait_began_is_found_at_once(idle):
    job = idle.client().compact("s", history(10), budget=900)
    idle.work()

    assert job.result(timeout=0).version == job.result().version == 1


def test_cancelling_a_deleted_sessions_job_writes_nothing(idle):
    client = idle.client()
    job = client.compact("s", history(10))
    client.delete("s")

    assert job.cancel()
    assert idle.objects() == []


def test_a_search_behind_a_slow_listing_is_refused_and_other_tenants_go_on(idle):
    with directory._LISTING["default"]:
        with pytest.raises(remory.UnavailableError, match="being listed"):
            tenant_of(idle.client()).find_job(UNKNOWN)
        assert tenant_of(idle.client(tenant="other")).find_job(UNKNOWN) is None


def test_an_unknown_id_costs_one_listing_and_then_one_request(idle, s3, jobs):
    tenant = tenant_of(idle.client())

    for most_requests in (2, 1):
        s3.requests.clear()
        assert tenant.find_job(UNKNOWN) is None
        assert len(s3.requests) == most_requests
    assert tenant.find_job(jobs[7].id).session.id == "session-7"


def test_jobs_are_found_that_came_after_the_listing_or_before_redis_lost_its_data(idle, jobs):
    client = idle.client()
    tenant = tenant_of(client)
    tenant.find_job(UNKNOWN)
    later = ended_job(client, "A later one/ü")
    client.delete("session-3")
    ended_job(client, "session-3")

    for _ in range(2):
        assert tenant.find_job(later.id).session.id == "A later one/ü"
        assert tenant.find_job(jobs[0].id).session.id == "session-0"
        assert tenant.find_job(jobs[3].id) is None
        assert tenant_of(idle.client(tenant="other")).find_job(later.id) is None
        idle.queue.redis.flushdb()


def test_a_listing_during_which_redis_lost_its_data_is_not_trusted(idle, s3, jobs):
    client, missed = idle.client(), []
    list_keys = directory._entries

    def list_and_lose(keys):
        entries = list_keys(keys)
        missed.append(ended_job(client, "missed"))
        idle.queue.redis.flushdb()
        return entries

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(directory, "_entries", list_and_lose)
        tenant_of(client).find_job(UNKNOWN)

    assert tenant_of(client).find_job(missed[0].id)


def test_jobs_are_found_while_redis_is_down(idle, jobs):
    with dead_port() as port:
        tenant = tenant_of(remory.Client(**idle.connection | {"redis_url": f"redis://127.0.0.1:{port}"}))

        assert tenant.find_job(jobs[5].id).session.id == "session-5"


def test_the_latest_jobs_are_listed_without_reading_the_others(idle, s3, jobs):
    def latest():
        s3.requests.clear()
        command = [sys.executable, "-m", "remory", "jobs", "--limit", "5", "--json"]
        listed = subprocess.check_output(command, env=environment(**idle.connection))
        assert len(s3.requests) < NUM_SESSIONS
        return [row["job"] for row in json.loads(listed)["jobs"]]

    assert latest() == [job.id for job in reversed(jobs[-5:])]
    jobs.append(ended_job(idle.client(), "session-0-again"))
    assert latest() == [job.id for job in reversed(jobs[-5:])]


def test_jobs_past_the_first_batch_are_listed_too(idle, jobs, monkeypatch):
    monkeypatch.setattr(directory, "_ENTRIES_AT_ONCE", 4)
    tenant = tenant_of(idle.client())

    for _ in range(2):
        assert [job.id for job in tenant.job_directory().latest_first()] == [job.id for job in reversed(jobs)]
