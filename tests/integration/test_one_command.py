"""`remory proxy` and `remory doctor`, on real Redis, S3 and Celery with no engine."""

import json
import signal
import socket
import time
from contextlib import contextmanager

import psutil
import pytest

from remory.client.memory import stored_memory_of
from remory.jobs.queue import Queue
from remory.store.bucket import Bucket
from tests.support.histories import history
from tests.support.proxy import running_proxy
from tests.support.stack import Stack, wait_until
from tests.support.tokenizers import tiny_tokenizer
from tests.support.upstream import SUMMARY, Upstream, asks_for_summary, error

KEY = "EXAMPLE-not-real-51c0ffee"
WINDOW = 2000
MODEL = "closed-model"


@pytest.fixture(scope="module")
def _closed_api():
    with Upstream([{"id": MODEL, "max_model_len": WINDOW}], kind="closed", key=KEY).running() as upstream:
        yield upstream


@pytest.fixture
def upstream(_closed_api):
    _closed_api.requests.clear()
    _closed_api.fault = None
    return _closed_api


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    """The stack that `proxy` runs."""
    with Stack(tmp_path_factory.mktemp("light") / "home", upstream_api_key=KEY).stopped_afterwards() as stack:
        yield stack


@pytest.fixture(scope="module")
def proxy(light, _closed_api):
    with running_proxy(light, _closed_api.url) as proxy:
        yield proxy


@pytest.fixture
def own(tmp_path):
    with Stack(tmp_path / "home").stopped_afterwards() as stack:
        yield stack


def manifest_of(stack, session):
    return stored_memory_of(stack.client().fetch(session)).manifest


def checks_of(printed):
    return {check["name"]: check for check in printed["checks"]}


@contextmanager
def frozen(stack, service):
    process = psutil.Process(stack.json("status")["services"][service]["pid"])
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def test_one_command_carries_a_conversation_to_three_times_a_closed_apis_window(proxy, light, upstream, session):
    proxy.converse(MODEL, num_steps=40, session=session)

    manifest = manifest_of(light, session)
    assert proxy.printed == {
        "url": proxy.printed["url"],
        "base_url": f"{proxy.printed['url']}/v1",
        "model": MODEL,
        "soft_tokens": False,
    }
    assert (manifest.summary_source, manifest.fold.summary) == ("endpoint", SUMMARY)
    assert manifest.history_tokens > 2 * WINDOW
    assert upstream.summary_requests[-1]["reasoning_effort"] == "none"
    assert "neither a folder nor a hub name" in manifest.notes["tokens_estimated"]


def test_it_says_why_there_are_no_soft_tokens_and_that_tokens_are_estimated(proxy):
    said = proxy.log.read_text()

    assert f"Soft tokens are off: REMORY_CHECKPOINT names no checkpoint for {MODEL}.\n" in said
    assert f"it estimates tokens, because the tokenizer of {MODEL} cannot be had" in said
    assert KEY not in said


@pytest.mark.parametrize("status", [403, 429, 503])
def test_rules_write_the_summary_at_once_when_the_upstream_will_not(proxy, light, upstream, session, status):
    upstream.fault = lambda body: asks_for_summary(body) and error(status, "No.")

    task = f"Fix the export that answers {status}."

    job = light.client().compact(session, history(20, task), budget=900)
    manifest = stored_memory_of(job.result(timeout=60)).manifest

    assert manifest.summary_source == "extractive"
    assert f"answered {status}" in manifest.notes["summary_fallback"]
    # An earlier test's conversation may have left a compaction running in the background.
    assert sum(task in json.dumps(body) for body in upstream.summary_requests) == 1


def test_a_memory_says_that_it_lacks_soft_tokens_for_want_of_an_engine(proxy, light, upstream, session):
    shown = light.json("compact", "-", "--session", session, "--budget", 900, input=json.dumps(history(20)))

    assert shown["notes"].keys() == {"text_only", "tokens_estimated"}
    assert "without an engine" in shown["notes"]["text_only"]
    assert 0.9 * 900 < shown["context_tokens"] <= 900
    assert "needs the engine" in light.json("ask", session, "Well?", code=1)["error"]
    assert Queue(light.services).served_actor() == MODEL


def test_search_uses_keywords_and_research_asks_the_upstream(proxy, light, upstream, session):
    light.client().compact(session, history(20), budget=900).result(timeout=60)
    upstream.requests.clear()

    found = light.json("search", session, "part7.py")
    light.client().research(session, "Which part was read first?").result(timeout=60)

    assert found["method"] == "bm25"
    assert "part7.py" in found["hits"][0]["text"]
    assert any("Which part was read first?" in json.dumps(body) for body in upstream.requests)


def test_status_counts_a_stack_without_an_engine_as_running(proxy, light):
    status = light.json("status")

    assert (status["running"], status["engine"]) == (True, None)
    assert status["services"]["triton"]["detail"].startswith("not needed")
    assert "triton  off" in light.run("status").stdout
    assert "triton_url" not in light.connection


def test_a_second_proxy_shares_the_stack_and_leaves_it_running(proxy, light, upstream):
    with running_proxy(light, upstream.url) as second:
        assert "Using the stack that is up" in second.log.read_text()
        assert second.stop(signal.SIGHUP) == 0

    assert light.json("status")["running"] is True


def test_with_the_shadow_flag_prompts_go_unchanged_and_stats_shows_the_saving(
    proxy, light, upstream, session, tmp_path
):
    def shadow_stats():
        return json.loads(light.run("stats", session, "--json").stdout)["shadow"]

    num_steps = 10
    early = Stack(tmp_path / "unused", upstream_api_key=KEY, proxy_threshold=900, proxy_budget=700, **light.connection)
    with running_proxy(early, upstream.url, "--shadow") as shadow:
        shadow.converse(MODEL, num_steps, session=session)
        assert "Shadow mode" in shadow.log.read_text()
        wait_until(lambda: light.client().fetch(session))
        shadow.converse(MODEL, num_steps, session=session)
        shown = wait_until(lambda: (found := shadow_stats()) and found["calls"] == 2 * num_steps and found)

    own = [body for body in upstream.requests if session in json.dumps(body) and not asks_for_summary(body)]
    assert [len(body["messages"]) for body in own] == 2 * [2 + 2 * step for step in range(num_steps)]
    assert not any("tools" in body for body in own)
    assert shown["uncompacted_tokens"] > shown["prompt_tokens"]


def test_a_proxy_never_shares_a_worker_that_sends_histories_to_another_upstream(proxy, light):
    # With no model chosen, this proxy sets no summary server that could differ from the worker's.
    with Upstream([{"id": "one"}, {"id": "two"}]).running() as other:
        refusal = light.json("proxy", "--upstream", other.url, "--port", 0, code=1)["error"]

    assert "REMORY_SUMMARY_URL" in refusal
    assert "remory down" in refusal
    assert light.json("status")["running"] is True


def test_with_services_configured_it_uses_them_and_starts_none(proxy, light, upstream, session, tmp_path):
    elsewhere = Stack(tmp_path / "unused", upstream_api_key=KEY, **light.connection)

    with running_proxy(elsewhere, upstream.url) as second:
        second.converse(MODEL, num_steps=16, session=session)

    assert manifest_of(light, session).fold is not None
    assert not elsewhere.home.exists()


def test_doctor_passes_each_link_and_leaves_nothing_behind(proxy, light, upstream):
    printed = json.loads(light.run("doctor", "--upstream", upstream.url, "--json").stdout)

    assert printed["ok"] is True
    assert {name: check["status"] for name, check in checks_of(printed).items()} == {
        **dict.fromkeys(["redis", "s3", "worker", "worker summary"], "ok"),
        **dict.fromkeys(["listing", "completion", "context length", "tool calls", "summaries"], "ok"),
        **dict.fromkeys(["engine", "embeddings"], "skipped"),
        "tokenizer": "warning",
    }
    wait_until(lambda: Bucket(light.services).first_key("v1/remory-doctor/") is None, timeout_s=10)


@pytest.mark.parametrize("service", ["redis", "worker"])
def test_doctor_names_a_service_that_hangs_long_before_its_timeout(proxy, light, upstream, service):
    with frozen(light, service):
        started = time.monotonic()
        printed = json.loads(light.run("doctor", "--timeout", 600, "--json", code=1).stdout)

    check = checks_of(printed)[service]
    assert time.monotonic() - started < 60
    assert check["status"] == "failed"
    assert f"{service}.log" in check["fix"]


def test_doctor_names_wrong_credentials_and_prints_none(proxy, light, tmp_path):
    wrong = {"redis_url": light.connection["redis_url"].replace("//:", f"//:{KEY}"), "s3_secret_access_key": KEY}

    done = Stack(tmp_path / "unused", **light.connection | wrong).run("doctor", "--json", code=1)

    checks = checks_of(json.loads(done.stdout))
    assert "REMORY_REDIS_URL" in checks["redis"]["detail"]
    assert (checks["s3"]["status"], checks["worker"]["status"]) == ("failed", "skipped")
    assert KEY not in done.stdout + done.stderr


def test_a_worker_counts_with_a_folders_tokenizer_without_torch_and_ctrl_c_stops_it(own, tmp_path, session):
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    card = {"id": "alias", "root": str(tmp_path / "model"), "max_model_len": WINDOW}

    with Upstream([card]).running() as vllm, running_proxy(own, vllm.url) as proxy:
        memory = own.client().compact(session, history(20), budget=900, soft_tokens=False).result(timeout=60)
        libraries = [each.path for process in own.processes() for each in process.memory_maps()]
        assert proxy.stop(signal.SIGINT) == 0

    manifest = stored_memory_of(memory).manifest
    assert (manifest.model.actor, manifest.notes) == (card["root"], {})
    assert vllm.summary_requests[0]["model"] == "alias"
    assert vllm.summary_requests[0]["chat_template_kwargs"]["enable_thinking"] is False
    assert any("tokenizers" in path for path in libraries)
    assert [path for path in libraries if "libtorch" in path or "grpc" in path] == []
    assert own.processes() == []
    assert own.json("status", code=1)["services"]["triton"]["detail"] == "stopped"


def test_a_taken_port_is_reported_before_anything_starts(upstream, tmp_path):
    stack = Stack(tmp_path / "home", upstream_api_key=KEY)

    with socket.create_server(("127.0.0.1", 0)) as taken:
        printed = stack.json("proxy", "--upstream", upstream.url, "--port", taken.getsockname()[1], code=1)

    assert "choose another --port" in printed["error"]
    assert not stack.home.exists()
