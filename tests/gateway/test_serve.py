import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from remory.client.client import tenant_of
from remory.errors import ConfigError
from remory.gateway import server
from remory.gateway.guard import Keys
from remory.settings import GatewaySettings
from tests.support.gateway import dead_port, serving, unqueued_job
from tests.support.histories import user
from tests.support.stack import wait_until


@pytest.mark.parametrize("keys", ["", "{}"])
def test_without_keys_only_loopback_is_bound(monkeypatch, keys):
    monkeypatch.setenv("REMORY_API_KEYS", keys)

    with pytest.raises(ConfigError, match="loopback only: set REMORY_API_KEYS"):
        server.serve("0.0.0.0", 0, print)


@pytest.mark.parametrize("keys", ["hunter2", '["hunter2"]', '{"hunter2": 1}', '{"": "a"}', '{"hunter2 x": "a"}'])
def test_bad_keys_are_named_but_not_quoted(keys):
    with pytest.raises(ConfigError, match="REMORY_API_KEYS") as caught:
        Keys(GatewaySettings(api_keys=keys))

    assert "hunter2" not in str(caught.value)


def test_a_key_file_is_rotated_without_a_restart_and_never_opens_the_door(tmp_path, monkeypatch):
    monkeypatch.setattr("remory.gateway.guard._REREAD_S", 0)
    (file := tmp_path / "keys.json").write_text('{"old": "acme"}')
    keys = Keys(GatewaySettings(api_keys_file=file))

    def tenants_with(text):
        file.write_text(text)
        return keys.tenant_of("old"), keys.tenant_of("new"), keys.tenant_of("")

    assert tenants_with('{"new": "acme"}') == (None, "acme", None)
    assert tenants_with('{"ne') == (None, "acme", None)
    assert tenants_with("{}") == (None, None, None)
    assert keys.are_required


def test_a_keyless_server_serves_localhost_and_says_what_is_down(settings):
    with dead_port() as port:
        changes = {
            "tenant": "keyless",
            "api_keys": None,
            "upstream_url": None,
            "redis_url": f"redis://127.0.0.1:{port}",
        }
        with serving(**settings | changes) as gateway, gateway.http(None) as http:
            ready, submitted = (
                http.get("/readyz"),
                http.post("/v1/sessions/s/compactions", json={"messages": [user("")]}),
            )

            assert (ready.status_code, ready.json()) == (503, {"status": "unavailable", "s3": True, "redis": False})
            assert (submitted.status_code, submitted.headers["Retry-After"]) == (503, "5")
            assert http.get("/healthz").status_code == http.get("/v1/sessions").status_code == 200
            assert http.get("/v1/sessions", headers={"Host": "pages.example"}).status_code == 403
            assert http.get("/v1/sessions", headers={"Origin": "https://pages.example"}).status_code == 403
            assert "REMORY_UPSTREAM_URL" in http.post("/v1/chat/completions", json={}).text


def test_waits_hold_no_threads_and_sigterm_ends_them_but_lets_streams_finish(settings, client, upstream, session):
    job = unqueued_job(client, session, [user("Hello.")])
    tenant_of(client).queue.redis.set(f"remory:job:v1/acme/{job.id}", job.session.folder, ex=600)
    upstream.may_finish.clear()
    num_waits, has_begun = 120, threading.Event()

    def stream():
        request = {"model": "alias", "messages": [user("Hello.")], "stream": True}
        with http.stream("POST", "/v1/chat/completions", json=request) as reply:
            has_begun.set()
            return reply.read()

    with serving(**settings) as gateway, ThreadPoolExecutor(num_waits + 1) as pool:
        headers, limits = {"Authorization": "Bearer key-of-acme"}, httpx.Limits(max_connections=None)
        http, waits = httpx.Client(base_url=gateway.url, headers=headers, limits=limits, timeout=200), []
        streamed = pool.submit(stream)
        has_begun.wait(60)
        for count in range(12, num_waits + 3, 10):  # With the stream, and the request that asks.
            waits += [pool.submit(http.get, f"/v1/jobs/{job.id}?wait=190") for _ in range(10)]
            wait_until(lambda count=count: f"remory_http_in_flight {count}.0" in http.get("/metrics").text)
        assert http.get("/v1/sessions").status_code == 200
        assert psutil.Process(gateway.process.pid).num_threads() < num_waits

        gateway.process.terminate()
        assert {each.result(60).json()["status"] for each in waits} == {"queued"}
        upstream.may_finish.set()
        assert streamed.result(60).endswith(b"data: [DONE]\n\n")
        assert gateway.process.wait(60) == 0


@pytest.mark.parametrize("module", ["remory.gateway.server", "remory.client.memory"])
def test_neither_the_gateway_nor_for_vllm_loads_a_model_library(module):
    code = f"import json, sys, {module}; print(json.dumps(list(sys.modules)))"
    loaded = set(json.loads(subprocess.check_output([sys.executable, "-c", code])))

    assert not loaded & {"torch", "transformers", "tritonclient", "jinja2", "langchain", "langchain_core"}
