"""The rendered pods at work, as local processes in what their images install."""

import json
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import boto3
import httpx
import psutil
import pytest
from redis import Redis

import remory
from remory.cancellation import CallStoppedError, stopped_by
from remory.client.client import tenant_of
from remory.client.memory import stored_memory_of
from remory.engine.client import TritonClient
from remory.jobs.queue import Lease, Queue
from remory.settings import ServiceSettings
from remory.store.keys import session_prefix, tenant_prefix
from tests.release.helm.node import Node
from tests.release.helm.prometheus import queries_in, running_prometheus
from tests.release.helm.tools import HOST, OBSERVED, TRIAL, free_port, render
from tests.support.models import WIDTH, write_actor, write_checkpoint
from tests.support.paths import ROOT, SAMPLE
from tests.support.stack import wait_until
from worker import health, smoke
from worker.smoke import made_up_history

PODS = ("triton", "redis", "s3", "sweeper", "gateway", "worker")
# A job that was tried while the engine was away would fail within a second.
HASTY = {"worker": {"settings": {"REMORY_MAX_ATTEMPTS": 2, "REMORY_RETRY_BACKOFF_S": 0.1}}}
NEXT_MODEL = {
    "model": {"actor": "/next/actor", "checkpoint": "/next/checkpoint"},
    "triton": {
        "extraVolumes": [{"name": "next", "persistentVolumeClaim": {"claimName": "next"}}],
        "extraVolumeMounts": [{"name": "next", "mountPath": "/next"}],
    },
    "worker": {"settings": {"REMORY_SUMMARY_SOURCE": "extractive"}},
}
METRIC = re.compile(r"\w+\{[^}]*\}")


@pytest.fixture(scope="module")
def bare_node(tmp_path_factory, images):
    """A test may leave any of its pods stopped."""
    node = Node(tmp_path_factory.mktemp("node"), images)
    node.apply(render(TRIAL, OBSERVED, HASTY))
    write_actor(node.folder / "next" / "actor")
    write_checkpoint(node.folder / "next" / "checkpoint")
    yield node
    node.close()


@pytest.fixture
def node(bare_node):
    """With every pod ready. All start at once, as in a cluster."""
    bare_node.start(*PODS)
    return bare_node


@pytest.fixture
def triton(bare_node):
    bare_node.start("triton")
    return bare_node.running["triton"]


@pytest.fixture
def engine(bare_node, triton):
    return TritonClient(ServiceSettings(triton_url=bare_node.address("r-remory-triton", "grpc")))


@pytest.fixture
def services(node):
    given = {name.removeprefix("REMORY_").lower(): value for name, value in node.running["worker"].variables.items()}
    return {name: value for name, value in given.items() if name in ServiceSettings.model_fields}


@pytest.fixture
def client(services):
    return remory.Client(**services)


@pytest.fixture
def gateway(node):
    key = {"Authorization": f"Bearer {node.secrets['r-remory-gateway']['generated-key']}"}
    url = f"http://{node.address('r-remory-gateway', 80)}/v1/sessions"
    with httpx.Client(base_url=url, headers=key, trust_env=False, timeout=60) as http:
        yield http


def gauge(pod, name):
    return float(re.search(rf"^{name}(?:{{.*}})? (.+)", pod.get("metrics", "/metrics").text, re.MULTILINE)[1])


def submit(client, session):
    return client.compact(session, made_up_history(), summary="The invoices match.", budget=1600)


def test_helm_test_compacts_with_the_starter_and_leaves_nothing_behind(node, client):
    code, printed = node.pod("test").run()

    assert code == 0, printed
    assert json.loads(printed)["num_soft_tokens"] > 0
    assert all(pod.passes("liveness") for pod in node.running.values())
    wait_until(lambda: tenant_of(client).bucket.first_key("v1/helm-test/") is None)


def test_helm_test_fails_where_a_summary_server_is_named_and_writes_nothing(node, client, monkeypatch):
    memory = submit(client, "unsummarised").result(600)
    stored_memory_of(memory).manifest.notes["summary_fallback"] = (
        "The summary is extractive, because the server is down."
    )
    monkeypatch.setenv("REMORY_SUMMARY_URL", f"http://{HOST}:{free_port()}/v1")

    with pytest.raises(smoke.CheckFailedError, match="the server is down"):
        smoke.check_summary_server(stored_memory_of(memory))


def test_the_generated_key_opens_the_gateway_as_the_notes_say(gateway):
    assert gateway.get("/first/memory", headers={"Authorization": "Bearer other"}).status_code == 401
    sample = json.loads(SAMPLE.read_text()) | {"budget": 1600}
    assert gateway.post("/first/compactions", json=sample).status_code == 202
    wait_until(lambda: gateway.get("/first/memory").is_success)
    assert gateway.get("/first/memory").json()["num_soft_tokens"] > 0


def test_a_checkpoint_upgrade_with_no_spare_replica_loses_no_job(node, client, engine, triton):
    worker = node.running["worker"]
    before = submit(client, "upgraded").result(600)
    waits = worker.log.read_text().count("engine_awaited")

    with ThreadPoolExecutor() as pool:
        call = pool.submit(engine.generate, engine.describe().model.fingerprint, list(range(5, 900)), 8)
        wait_until(lambda: call.done() or gauge(triton, "remory_engine_calls_in_flight"))
        assert node.stop("triton") == 0
    assert call.exception() is None
    wait_until(lambda: worker.log.read_text().count("engine_awaited") > waits)
    # A worker that is replaced meanwhile must wait too. The pauses give each the time to do wrong.
    time.sleep(2)
    jobs = [submit(client, f"upgraded-{number}") for number in range(3)]
    question = client.research("upgraded", "Did they match?")
    time.sleep(2)
    assert (worker.passes("liveness"), question.status()) == (True, "queued")
    assert node.stop("worker") == 0
    node.apply(render(TRIAL, OBSERVED, HASTY, NEXT_MODEL))
    node.start("worker")
    node.start("triton")

    assert [job.result(600).soft_tokens.shape[1] for job in jobs] == [WIDTH] * 3
    assert [job._log.state().attempt for job in jobs] == [1] * 3
    with pytest.raises(remory.ConfigError, match="REMORY_SUMMARY_URL"):
        question.result(60)
    assert client.fetch("upgraded").soft_tokens.tobytes() == before.soft_tokens.tobytes()


def test_every_query_finds_its_series_in_what_the_pods_export(node, client, gateway, tmp_path):
    panels, scalers, alerts = queries_in(node.rendered)
    submit(client, "measured").result(600)
    # A status has a series only once it has been answered, and a tenant only while it has a job.
    node.stop("redis")
    assert gateway.post("/refused/compactions", json={"messages": made_up_history()}).is_server_error
    node.start("redis")
    tenant_of(client).queue.hold(Lease(tenant_prefix("default"), session_prefix("default", "held"), "test", 600))
    held = submit(client, "held")

    with running_prometheus(node, tmp_path) as ask:
        for query in (*panels, *scalers, *alerts.values()):
            assert not re.findall(r"(?:remory|nv)_\w+|\bup\b", METRIC.sub("", query)), f"{query} reads other releases"
            for metric in METRIC.findall(query):
                assert ask(metric), f"nothing exports {metric}"
        assert [query for query in panels if not ask(query)] == []
        assert [len(ask(query)) for query in scalers] == [1, 1, 1]
        wait_until(lambda: not any(map(ask, alerts.values())))
        held.cancel()

        node.stop("redis")
        wait_until(lambda: ask(alerts["RemoryRedisDown"]))
        node.stop("gateway")
        wait_until(lambda: ask(alerts["RemoryGatewayDown"]))


def test_with_no_worker_the_sweeper_refills_an_emptied_redis_and_shows_the_backlog(node, client):
    sweeper = node.running["sweeper"]
    assert node.stop("worker") == 0
    job = submit(client, "swept")
    client.research("swept", "Which invoice is the largest?")

    tenant_of(client).queue.redis.flushall()

    assert "REMORY_TRITON_URL" not in sweeper.variables
    wait_until(lambda: gauge(sweeper, "remory_queue_depth") == gauge(sweeper, "remory_research_queue_depth") == 1)
    node.start("worker")
    assert job.result(600).version == 1


def test_an_outage_makes_pods_unready_and_restarts_none(node, client):
    pods = [node.running[name] for name in ("worker", "sweeper", "gateway")]
    tenant_of(client).queue.redis.set("kept", "yes")
    for server in ("redis", "s3"):
        node.running.pop(server).kill()

        wait_until(lambda: not any(pod.passes("readiness") for pod in pods))
        assert all(pod.passes("liveness") for pod in pods)
        code, printed = node.pod("test").run()
        assert (code, printed.partition(":")[0]) == (1, "error")
        node.start(*PODS)

    assert tenant_of(client).queue.redis.get("kept") == "yes"
    assert submit(client, "after").result(600).version == 1


def test_a_loop_that_stands_still_fails_liveness_unless_redis_is_away(node, services, monkeypatch):
    answers = health.Probes(Queue(ServiceSettings(**services)))
    health.PULSE.beat()
    assert answers.why_not_alive() is None

    monkeypatch.setattr(health.Pulse, "silent_s", 31)
    assert "stood still" in answers.why_not_alive()
    node.stop("redis")
    assert answers.why_not_alive() is None


def test_production_needs_no_more_than_the_manuals_s3_policy_and_redis_user(node, services):
    manual, trial = (ROOT / "docs" / "deployment.md").read_text(), node.rendered
    policy = re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1].replace("BUCKET", "remory")
    admin = Redis.from_url(services["redis_url"])
    admin.execute_command(*re.search(r"^ACL SETUSER .*", manual, re.MULTILINE)[0].split())
    keys = {f"aws_{name}": services[f"s3_{name}"] for name in ("access_key_id", "secret_access_key")}
    endpoint = services["s3_endpoint_url"]
    role = boto3.client("sts", endpoint_url=endpoint, region_name="us-east-1", **keys).assume_role(
        RoleArn="arn:aws:iam::000000000000:role/remory", RoleSessionName="test", Policy=policy
    )["Credentials"]
    # boto3's own chain finds these, as it finds a workload identity.
    names = {"ACCESS_KEY_ID": "AccessKeyId", "SECRET_ACCESS_KEY": "SecretAccessKey", "SESSION_TOKEN": "SessionToken"}
    identity = {"extraEnv": [{"name": f"AWS_{name}", "value": role[key]} for name, key in names.items()]}
    node.secrets["redis"] = {"url": f"redis://remory:PASSWORD@{node.address('r-remory-redis', 6379)}/0"}
    external = {"redis": {"existingSecret": "redis"}, "s3": {"bucket": "remory", "endpointUrl": endpoint}}
    clients = ("worker", "sweeper", "gateway")
    for name in clients:
        node.stop(name)

    node.apply(render(external, NEXT_MODEL, {"worker": identity | {"concurrency": 1}, "gateway": identity}))
    try:
        node.start(*clients)
        code, printed = node.pod("test").run()
        logs = [node.running[name].log.read_text() for name in clients]
    finally:
        for name in clients:
            node.running.pop(name).kill()
        node.apply(trial)

    assert code == 0, printed
    assert admin.acl_log() == []
    assert not any("AccessDenied" in log for log in logs)


def test_the_liveness_probe_passes_a_busy_engine(triton, engine):
    fingerprint, stop = engine.describe().model.fingerprint, threading.Event()

    def keep_busy(seed):
        prompts = random.Random(seed)
        with stopped_by(stop), suppress(CallStoppedError):
            while not stop.is_set():
                engine.generate(fingerprint, prompts.choices(range(5, 500), k=3000), 1000)

    with ThreadPoolExecutor(8) as pool:
        try:
            callers = [pool.submit(keep_busy, seed) for seed in range(8)]
            wait_until(lambda: gauge(triton, "remory_engine_calls_in_flight") > 4)
            assert triton.passes("liveness")
        finally:
            stop.set()
    assert not any(each.exception() for each in callers)


def test_the_liveness_probe_fails_with_either_stub_dead_while_triton_reports_health(bare_node, triton):
    commands = {child: str(child.cmdline()) for child in psutil.Process(triton.process.pid).children(recursive=True)}
    try:
        # The probe names the first that fails, so one Triton serves for both.
        for model in ("embedder", "compactor"):
            for child in (child for child, command in commands.items() if f"/{model}/" in command):
                with suppress(psutil.NoSuchProcess):
                    child.kill()

            wait_until(lambda model=model: f"{model} failed" in (triton.why_failing("liveness") or ""))
            assert triton.get(8000, "/v2/health/ready").is_success
    finally:
        bare_node.running.pop("triton").kill()
