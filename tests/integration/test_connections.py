"""TLS, passwords, Sentinel, encryption and deadlines, against servers that demand them."""

import os
import re
import traceback
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import boto3
import grpc
import pytest
from botocore.config import Config
from kombu.exceptions import OperationalError

import remory
from remory.client.memory import stored_memory_of
from remory.engine.client import TritonClient
from remory.errors import ConfigError, UnavailableError
from remory.jobs.queue import Queue
from remory.jobs.wakeup import CELERY_QUEUE, COMPACT_TASK, make_app
from remory.local.programs import why_triton_cannot_run
from remory.local.state import HOST
from remory.settings import ServiceSettings
from remory.store.bucket import Bucket
from tests.support import servers as site
from tests.support.histories import history

WRONG_PASSWORD = "Magpie@Jackdaw"
TASK = "Reconcile the Zanzibar accounts."
# Word by word, which finds a password however it was escaped or split.
SECRET_WORDS = re.findall(
    r"[A-Z][a-z]+",
    " ".join([site.REDIS_PASSWORD, site.SENTINEL_PASSWORD, site.DIRECT_PASSWORD, site.S3_SECRET, WRONG_PASSWORD]),
)


@pytest.fixture(scope="module")
def servers(tmp_path_factory, tiny):
    """Triton and the worker go on starting while the first tests, which need neither, run."""
    servers = site.Servers(tmp_path_factory.mktemp("servers"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in servers.aws_environment.items():
            patch.setenv(name, value)
        try:
            if not why_triton_cannot_run():
                servers.start_triton(tiny)
                # With no sweeps, a job that was queued in another database stays pending.
                chores = {"summary_source": "extractive", "sweep_interval_s": 0, "tidy_interval_s": 0}
                servers.start_worker(servers.through_sentinel() | servers.s3 | servers.triton | chores)
            servers.start_storage()
            servers.wait_for(lambda: Bucket(ServiceSettings(**servers.s3)).create_if_missing() is None)
            yield servers
        finally:
            servers.stop()


@pytest.fixture(scope="module")
def triton(servers):
    if reason := why_triton_cannot_run():
        pytest.skip(reason)
    servers.wait_for(TritonClient(ServiceSettings(**servers.triton)).describe)
    return servers.triton


@pytest.fixture(scope="module")
def agent(servers, triton):
    return remory.Client(**servers.through_sentinel(), **servers.s3)


@pytest.fixture(scope="module")
def first_memory(agent):
    return agent.compact("first", history(20, TASK), budget=900).result(timeout=120)


@pytest.fixture(scope="module")
def s3(servers):
    config = Config(s3={"addressing_style": "path"}, proxies={})
    return boto3.Session().client("s3", "us-east-1", endpoint_url=servers.s3["s3_endpoint_url"], config=config)


def secrets_in(text):
    return [word for word in SECRET_WORDS if word in text]


def assert_refused(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert not secrets_in("".join(traceback.format_exception(caught.value)))
    assert len(str(caught.value)) < 500


def queue_at(settings, **more):
    return Queue(ServiceSettings(**settings | more))


@pytest.mark.parametrize("route", ["direct", "through_sentinel"])
def test_the_queue_and_celery_reach_the_same_database_over_tls(servers, route):
    queue = queue_at(getattr(servers, route)(db=3))

    queue.wake(1)

    assert queue.redis.llen(CELERY_QUEUE) == 1


def test_a_password_needs_no_escaping_where_a_url_allows_that(servers):
    url = servers.direct(db=4)["redis_url"].replace(quote(site.DIRECT_PASSWORD, safe=""), site.DIRECT_PASSWORD)
    queue = queue_at({"redis_url": url})

    queue.wake(1)

    assert queue.redis.llen(CELERY_QUEUE) == 1


def test_a_sentinel_that_never_answers_is_passed_over(servers):
    with site.silent_server() as silent:
        sentinels = f"{silent}, {servers.address('sentinel')}"
        queue = queue_at(servers.through_sentinel(db=5), redis_sentinels=sentinels, redis_timeout_s=1)

        queue.wake(1)

        assert queue.redis.llen(CELERY_QUEUE) == 1


@pytest.mark.parametrize("route", ["direct", "through_sentinel"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"ca": "stranger"}, "certificate.*not trusted"),
        ({"name": "misnamed"}, "certificate.*not trusted.*mismatch"),
        ({"ca": "missing"}, "ssl_ca_certs.*missing.crt"),
        ({"password": WRONG_PASSWORD}, "password in REMORY_REDIS_URL"),
        ({"password": ""}, "password in REMORY_REDIS_URL"),
    ],
    ids=["untrusted", "another host", "no authority file", "wrong password", "no password"],
)
def test_a_wrong_redis_setting_is_named_without_its_secrets(servers, route, fault, message):
    settings = getattr(servers, route)(**fault)

    assert_refused(lambda: queue_at(settings).depths(), ConfigError, message)


@pytest.mark.parametrize("password", [WRONG_PASSWORD, None])
def test_a_wrong_sentinel_password_is_told_from_a_wrong_redis_password(servers, password):
    queue = queue_at(servers.through_sentinel(), redis_sentinel_password=password)

    assert_refused(queue.depths, ConfigError, "REMORY_REDIS_SENTINEL_PASSWORD")


def test_a_master_that_the_sentinels_do_not_know_is_named(servers):
    assert_refused(queue_at(servers.through_sentinel(master="Other")).depths, UnavailableError, "'Other'")


@pytest.mark.parametrize("route", ["direct", "through_sentinel"])
@pytest.mark.parametrize("fault", [{"ca": "stranger"}, {"name": "misnamed"}], ids=["untrusted", "another host"])
def test_celery_refuses_the_certificates_that_the_queue_refuses(servers, route, fault):
    with make_app(ServiceSettings(**getattr(servers, route)(**fault))) as app, app.connection_for_write() as broker:
        with pytest.raises(OperationalError, match="CERTIFICATE_VERIFY_FAILED") as caught:
            broker.ensure_connection(max_retries=0)

        assert not secrets_in(f"{caught.value} {broker.as_uri()}")


@pytest.mark.parametrize("scheme", ["redis", "rediss"])
@pytest.mark.parametrize("is_sentinel", [False, True], ids=["direct", "sentinel"])
def test_a_redis_that_never_answers_is_unavailable(scheme, is_sentinel):
    with site.silent_server() as silent:
        sentinel = {"redis_sentinels": silent, "redis_sentinel_password": site.SENTINEL_PASSWORD}
        url = f"{scheme}://:{quote(WRONG_PASSWORD)}@{site.MASTER_NAME if is_sentinel else silent}"
        queue = queue_at(sentinel if is_sentinel else {}, redis_url=url, redis_timeout_s=0.1)

        assert_refused(queue.depths, UnavailableError, "Redis did not answer")


def test_celery_gives_up_on_a_redis_that_never_answers():
    with (
        site.silent_server() as silent,
        make_app(ServiceSettings(redis_url=f"redis://{silent}", redis_timeout_s=0.1)) as app,
    ):
        assert_refused(lambda: app.send_task(COMPACT_TASK, ignore_result=True), OperationalError, "Timeout")


def test_a_job_that_ends_while_redis_is_frozen_frees_its_workers_slot(servers):
    settings = ServiceSettings(**servers.direct(db=6), redis_timeout_s=2)
    Queue(settings).wake(1)
    with make_app(settings) as app, app.connection_for_read() as broker:
        channel = broker.default_channel
        channel.basic_qos(prefetch_count=1)
        message = channel.basic_get(CELERY_QUEUE)
        assert not channel.qos.can_consume()

        with servers.frozen("direct"):
            message.ack()

        assert channel.qos.can_consume()


def test_an_s3_that_never_answers_is_unavailable(servers):
    with site.silent_server() as silent, ThreadPoolExecutor(8) as pool:
        plain, tls = (
            Bucket(ServiceSettings(**servers.s3 | {"s3_endpoint_url": f"{scheme}://{silent}", "s3_timeout_s": 0.1}))
            for scheme in ("http", "https")
        )
        calls = [
            pool.submit(tls.get, "key"),
            pool.submit(plain.get, "key"),
            pool.submit(plain.create, "key", b"data"),
            pool.submit(plain.first_key, "key"),
            pool.submit(plain.delete_all, ["key"]),
        ]

        for call in calls:
            assert_refused(call.result, UnavailableError, "S3 did not answer")


@pytest.mark.parametrize("tls", [False, True])
def test_a_triton_that_never_answers_is_unavailable(tls):
    with site.silent_server() as silent:
        engine = TritonClient(ServiceSettings(triton_url=silent, triton_tls=tls, triton_timeout_s=0.2))

        assert_refused(engine.describe, UnavailableError, "did not answer in time")


def test_credentials_in_the_environment_come_before_the_file(servers, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", site.S3_KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", WRONG_PASSWORD)
    assert_refused(lambda: Bucket(ServiceSettings(**servers.s3)).get("key"), ConfigError, "SignatureDoesNotMatch")

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", site.S3_SECRET)
    assert Bucket(ServiceSettings(**servers.s3)).get("key") is None


def test_an_untrusted_s3_is_refused(servers, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(servers.folder / "stranger.crt"))

    assert_refused(lambda: Bucket(ServiceSettings(**servers.s3)).get("key"), ConfigError, "certificate.*not trusted")


@pytest.mark.parametrize("encryption", [None, "AES256", "aws:kms"])
def test_both_kinds_of_write_are_encrypted_as_set(servers, s3, encryption):
    bucket = Bucket(ServiceSettings(**servers.s3 | {"s3_encryption": encryption, "s3_kms_key_id": None}))
    created, mended = f"{encryption}/created", f"{encryption}/mended"

    assert [bucket.create(created, data) for data in (b"first", b"second")] == [True, False]
    bucket.mend(mended, b"first")

    for key in (created, mended):
        assert s3.head_object(Bucket=site.BUCKET, Key=key).get("ServerSideEncryption") == encryption
        assert bucket.get(key) == b"first"


def test_a_triton_with_a_certificate_for_another_host_is_refused(servers):
    """The client hangs up after the handshake, so a bare gRPC server is all of Triton that it would meet."""
    pair = [(servers.folder / f"misnamed.{part}").read_bytes() for part in ("key", "crt")]
    server = grpc.server(ThreadPoolExecutor(1))
    port = server.add_secure_port(f"{HOST}:0", grpc.ssl_server_credentials([pair]))
    server.start()
    try:
        engine = TritonClient(ServiceSettings(**servers.triton | {"triton_url": f"{HOST}:{port}"}))
        assert_refused(engine.describe, ConfigError, "certificate.*not trusted")
    finally:
        server.stop(None).wait()


def test_an_untrusted_triton_is_refused(servers, triton):
    engine = TritonClient(ServiceSettings(**triton | {"triton_ca_file": servers.folder / "stranger.crt"}))

    assert_refused(engine.describe, ConfigError, "certificate.*not trusted")


@pytest.mark.parametrize("kept", [["triton_url"], ["triton_url", "triton_tls", "triton_ca_file"]], ids=["plain", "tls"])
def test_triton_serves_no_client_without_a_certificate(triton, kept):
    engine = TritonClient(ServiceSettings(**{name: triton[name] for name in kept}))

    assert_refused(engine.describe, UnavailableError, "Triton at .* is unavailable")


def test_a_worker_finishes_a_job_through_sentinel_and_mutual_tls(agent, first_memory):
    assert first_memory.version == 1
    assert len(agent.fetch("first").soft_tokens) > 0


def test_every_kind_of_object_is_encrypted(servers, s3, first_memory):
    remory.Client(**servers.direct(), **servers.s3).compact("waiting", history(20, TASK))

    keys = [each["Key"] for each in s3.list_objects_v2(Bucket=site.BUCKET, Prefix="v1/")["Contents"]]

    kinds = ["session.json", "/history/", "/tensors/", "/manifests/", "/submissions/", "request.json", "/states/"]
    assert [kind for kind in [*kinds, "/_pending/"] if not any(kind in key for key in keys)] == []
    # The worker may be removing the first job's pending record just now.
    waiting = [key for key in keys if "/_pending/" not in key or stored_memory_of(first_memory).manifest.job not in key]
    for head in (s3.head_object(Bucket=site.BUCKET, Key=key) for key in waiting):
        assert head["ServerSideEncryption"] == "aws:kms"
        assert head["SSEKMSKeyId"].endswith(site.KMS_KEY_ID)


@pytest.fixture(scope="module")
def memory_after_failover(servers, agent, first_memory):
    servers.kill(old := servers.master())
    servers.wait_for(lambda: servers.master() != old)
    return agent.compact("first", history(30, TASK), budget=900).result(timeout=120)


def test_the_same_client_and_worker_finish_a_job_after_a_failover(memory_after_failover):
    assert memory_after_failover.version == 2


@pytest.mark.usefixtures("memory_after_failover")
def test_the_workers_log_holds_no_secret_and_no_history(servers):
    log = servers.log("worker")

    assert log.count("version_committed") == 2
    assert "Connection to broker lost" in log
    assert not secrets_in(log)
    assert [words for words in ("Zanzibar", "invoice", "cat part", "PRIVATE KEY", "Credential=") if words in log] == []
