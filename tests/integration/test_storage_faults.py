"""Retention that is late, damage, and S3 servers and credentials that misbehave."""

import os
import subprocess
import sys

import pytest

import remory
from remory.client.client import tenant_of
from remory.client.memory import stored_memory_of
from remory.settings import ServiceSettings, WorkerSettings
from remory.store.bucket import Bucket
from remory.store.guarantees import UnsuitableStoreError, check_guarantees
from remory.store.session import Series, Session
from remory.tensors import SOFT_TOKENS, save_tensors
from tests.support.gateway import environment
from tests.support.histories import history, user
from tests.support.s3_faults import FaultyS3
from tests.support.stack import wait_until
from worker.retention import apply_retention


def compact(idle, messages, **options):
    job = idle.client().compact("s", messages, budget=900, **options)
    idle.work()
    return job.result(timeout=0)


def keep_one_version(idle):
    return apply_retention(idle.bucket, idle.queue, WorkerSettings(keep_versions=1, orphan_age_s=0), pytest.fail)


@pytest.fixture
def s3(idle):
    with FaultyS3(idle.connection["s3_endpoint_url"]).running() as faulty:
        faulty.connection = idle.connection | {"s3_endpoint_url": faulty.url}
        faulty.bucket = Bucket(ServiceSettings(**faulty.connection))
        yield faulty


@pytest.mark.parametrize("soft_tokens", [True, False])
def test_a_deletion_that_arrives_late_spares_a_version_with_the_same_rows(idle, monkeypatch, soft_tokens):
    first = compact(idle, history(20, task="A."), soft_tokens=soft_tokens)
    compact(idle, history(20, task="B."), soft_tokens=soft_tokens)
    doomed = []
    with monkeypatch.context() as patch:
        patch.setattr(idle.bucket, "delete_all", doomed.extend)
        keep_one_version(idle)

    compact(idle, history(20, task="A."), soft_tokens=soft_tokens)
    idle.bucket.delete_all(doomed)

    again = idle.client().fetch("s")
    assert (len(doomed), again.version) == (1, 3)
    assert again.soft_tokens.tobytes() == first.soft_tokens.tobytes()


def test_a_tensor_is_kept_for_as_long_as_its_version_may_be_committed(idle):
    first = compact(idle, history(20))
    stored = stored_memory_of(first).session
    of_slow_worker = stored.keys.tensor(stored.write_tensor(save_tensors({SOFT_TOKENS: first.soft_tokens[:1]}, 2)))

    assert keep_one_version(idle) == {}
    compact(idle, history(30))
    assert keep_one_version(idle) == {"versions": 1, "tensors": 2}
    assert of_slow_worker not in idle.objects()


@pytest.mark.parametrize(("owner", "step"), [(Series, "get"), (Session, "read_tensor")])
def test_fetch_gives_the_newer_version_if_the_one_it_listed_is_retired_meanwhile(idle, monkeypatch, owner, step):
    compact(idle, history(20))
    original = getattr(owner, step)

    def overtaken(*arguments):
        monkeypatch.undo()
        compact(idle, history(30))
        keep_one_version(idle)
        return original(*arguments)

    monkeypatch.setattr(owner, step, overtaken)

    assert idle.client().fetch("s").version == 2


@pytest.mark.parametrize("damage", ["flipped", "emptied", "deleted"])
def test_sending_the_whole_history_mends_any_of_its_segments(idle, damage):
    stored = Session.find_or_create(idle.bucket, "default", "s")
    messages = [user(f"{number} " * 6000) for number in range(12)]
    # A flag changes where a history is cut, and not its chain.
    earlier = stored.write_history([messages[0] | {"origin": "harness" * 3000}, *messages[1:9]])
    stored.write_history(messages[:9])

    for key in list(idle.bucket.keys(stored.keys.history)):
        sound = idle.bucket.get(key)
        if damage == "deleted":
            idle.bucket.delete(key)
        else:
            idle.bucket.mend(key, sound.replace(b" ", b"!", 1) if damage == "flipped" else b"")
        span = stored.write_history(messages[:9])
        assert stored.read_history(span) == messages[:9]

    assert len(stored.read_history(earlier)) == 9
    assert stored.read_history(stored.write_history(messages)) == messages


def test_a_sound_history_is_checked_by_one_listing(s3):
    stored = Session.find_or_create(s3.bucket, "default", "s")
    messages = [user(f"{number} " * 6000) for number in range(30)]
    stored.write_history(messages)
    s3.requests.clear()

    stored.write_history([*messages, user("More.")])

    assert [method for method, _ in s3.requests] == ["GET", "PUT"]


@pytest.mark.parametrize(
    ("status", "code"),
    [(400, "ExpiredToken"), (403, "RequestTimeTooSkewed"), (400, "KMS.ThrottlingException"), (409, "Conflict")],
)
def test_a_passing_refusal_of_s3s_costs_a_job_only_an_attempt(idle, s3, monkeypatch, status, code):
    pauses = []
    monkeypatch.setattr("remory.store.bucket.time", type("Clock", (), {"sleep": pauses.append}))
    job = idle.client().compact("s", history(20), budget=900)
    idle.bucket = s3.bucket
    s3.error = lambda method, path: method == "PUT" and "/tensors/" in path and (status, code)

    idle.work(retry_backoff_s=0.001)
    assert job.status() == "queued"
    s3.error = lambda *_: None
    wait_until(idle.work)

    assert job.result(timeout=0).version == 1
    assert len(pauses) == (4 if status == 409 else 0)
    assert pauses == sorted(pauses)


def test_credentials_that_come_late_are_found(idle, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    given = dict(idle.connection)
    keys = {f"aws_{name}": given.pop(f"s3_{name}") for name in ("access_key_id", "secret_access_key")}
    bucket = Bucket(ServiceSettings(**given))

    with pytest.raises(remory.UnavailableError, match="locate credentials") as caught:
        bucket.get("key")
    (tmp_path / "credentials").write_text(
        "[default]\n" + "".join(f"{name} = {value}\n" for name, value in keys.items())
    )

    assert isinstance(caught.value, remory.ConfigError)
    assert bucket.get("key") is None


@pytest.mark.parametrize(("fault", "named"), [("ignores_conditions", "If-None-Match"), ("lists_backwards", "in order")])
def test_a_server_that_breaks_a_promise_is_refused_by_name(idle, s3, fault, named):
    check_guarantees(s3.bucket)
    setattr(s3, fault, True)

    with pytest.raises(UnsuitableStoreError, match=named):
        check_guarantees(s3.bucket)
    assert idle.objects() == []


def test_a_worker_does_not_start_on_such_a_server(s3):
    s3.ignores_conditions = True
    variables = environment(**s3.connection | {"triton_url": None}, without_engine=True)
    command = [sys.executable, "-m", "celery", "--app", "worker.app", "worker"]

    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)

    assert done.returncode != 0
    assert "ignores `If-None-Match: *`" in done.stderr


def test_a_later_page_of_sessions_does_not_list_the_earlier_ones(s3):
    tenant = tenant_of(remory.Client(**s3.connection))
    for number in range(5):
        Session.find_or_create(s3.bucket, "default", f"s{number}")

    assert [row["session"] for row in tenant.sessions(after="s2")] == ["s3", "s4"]
    assert not {"v1/default/s0/", "v1/default/s1/"} & set(s3.bucket.folders("v1/default/", after="v1/default/s2/"))
