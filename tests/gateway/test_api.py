import json
import socket
import subprocess
import sys
from dataclasses import asdict
from urllib.parse import quote

import httpx
import numpy as np
import pytest

from remory.jobs.queue import Queue
from remory.tensors import load_tensors
from tests.support.gateway import conversation, serving
from tests.support.histories import call, calls, history, result, user
from tests.support.stack import wait_until

BODY = {"messages": history(12), "budget": 800}
JSON = {"Content-Type": "application/json"}


def compact(http, session, body=BODY):
    accepted = http.post(f"/v1/sessions/{quote(session, safe='')}/compactions", content=json.dumps(body), headers=JSON)
    assert accepted.status_code == 202, accepted.text
    job = http.get(accepted.headers["Location"], params={"wait": 100}).json()
    assert (job["id"], job["session"]) == (accepted.json()["id"], session)
    return job


@pytest.fixture(scope="module")
def job(gateway):
    with gateway.http() as http:
        return compact(http, "shared")


def test_an_agent_without_credentials_gets_what_the_python_client_gets(http, client, job):
    memory, shown = client.fetch("shared"), http.get("/v1/sessions/shared/memory").json()
    tensor = load_tensors(http.get("/v1/sessions/shared/memory/tensor").content)["soft_tokens"]
    later = [*BODY["messages"], user("Go on.")]
    applied = http.post("/v1/sessions/shared/context", json={"messages": later, "format": "vllm"})

    assert (job["status"], job["version"]) == ("done", 1)
    assert shown["messages"] == memory.apply(BODY["messages"]).messages
    assert (shown["summary"], shown["ledger"]) == (memory.summary, memory.ledger)
    assert shown["num_soft_tokens"] == len(tensor) > 0
    assert np.array_equal(tensor, memory.soft_tokens)
    assert applied.json() == {"version": 1, "messages": memory.apply(later).for_vllm()}


def test_what_was_folded_can_be_searched_and_read(http, job):
    hit = http.get("/v1/sessions/shared/search", params={"query": "invoice 3 ok"}).json()["hits"][0]

    assert hit["exact"]
    assert http.get(f"/v1/sessions/shared/messages/{hit['position']}").json() == {"message": BODY["messages"][9]}


def test_search_says_how_it_ranked_and_a_named_method_never_falls_back(http, job):
    def search(**method):
        return http.get("/v1/sessions/shared/search", params={"query": "invoice", **method})

    assert (search().json()["method"], search(method="recency").json()["method"]) == ("bm25", "recency")
    assert (search(method="dense").status_code, search(method="magic").status_code) == (503, 422)


def test_research_without_an_endpoint_ends_and_says_so(http, job):
    accepted = http.post("/v1/sessions/shared/research", json={"question": "Why?"})
    ended = http.get(accepted.headers["Location"], params={"wait": 100}).json()

    assert (accepted.status_code, ended["status"], ended["answer"]) == (202, "failed", None)
    assert "REMORY_SUMMARY_URL" in ended["error"]
    assert http.get(f"/v1/sessions/shared/research/{job['id']}").status_code == 404


def test_a_repositorys_note_is_the_clients_and_stays_within_its_tenant(gateway, http, client, session):
    check = [calls(call("c", command="pytest tests/test_export.py")), result("c", "1 failed\n[exit code 1]")]
    compact(http, session, {"messages": [*history(1), *check]})

    filed = http.post(f"/v1/sessions/{session}/handover", json={"repository": "acme/ferry", "commit": "1a2b3c4"}).json()

    assert "pytest tests/test_export.py -> exit 1" in filed["text"]
    assert filed == http.get("/v1/handover?repository=acme/ferry").json()
    assert filed == asdict(client.handover(repository="acme/ferry"))
    with gateway.http("key-of-zenith") as other:
        assert other.get("/v1/handover?repository=acme/ferry").json()["text"] == ""


def test_an_etag_holds_until_the_memory_changes_even_by_deletion(http, session):
    def status(tag, **params):
        return http.get(f"/v1/sessions/{session}/memory", params=params, headers={"If-None-Match": tag}).status_code

    assert status("*") == 404
    compact(http, session)
    tag = http.get(f"/v1/sessions/{session}/memory").headers["ETag"]
    assert (status(tag), status(f'"other", W/{tag}'), status('"other"')) == (304, 304, 200)
    compact(http, session, BODY | {"budget": 700})
    assert (status(tag), status(tag, version=1), status(tag, version=3)) == (200, 304, 404)
    assert [http.delete(f"/v1/sessions/{session}").status_code for _ in range(2)] == [204, 404]
    compact(http, session)
    assert status(tag) == 200


def test_any_id_is_a_session_and_pages_list_each_once(gateway):
    ids = ["a", "a/memory", "a%2Fmemory", "a-b", "Ünï côde?#"]
    with gateway.http("key-of-zenith") as http:
        for each in ids:
            compact(http, each, {"messages": [user(f"half an emoji \ud83d in {each}")]})
        listed, after = [], ""
        while after is not None:
            page = http.get("/v1/sessions", params={"limit": 2, "after": after}).json()
            listed, after = listed + [row["session"] for row in page["sessions"]], page["next"]
        shown = http.get("/v1/sessions/a%2Fmemory/memory").json()

    assert sorted(listed) == sorted(ids)
    assert shown["messages"] == [user("half an emoji \ud83d in a/memory")]


def test_every_route_but_the_probes_needs_a_key(gateway, http):
    paths = http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    for key in (None, "key-of-acm", "key-of-acme2"):
        with gateway.http(key) as stranger:
            replies = {path: stranger.request(method, path, content="{") for method, path in routes}
        admitted = {path: reply.status_code for path, reply in replies.items() if reply.status_code != 401}

        assert admitted == {"/healthz": 200, "/readyz": 200, "/metrics": 200}
        assert replies["/v1/sessions"].headers["WWW-Authenticate"] == "Bearer"


def test_another_tenants_session_and_job_do_not_exist(gateway, http, job):
    shared = "/v1/sessions/shared"
    paths = [
        f"/v1/jobs/{job['id']}",
        *(f"{shared}/{x}" for x in ("memory", "memory/tensor", "search?query=ok", "handover")),
    ]
    with gateway.http("key-of-zenith") as other:
        replies = [*map(other.get, paths), other.get(f"{shared}/messages/0"), other.delete(shared)]
        replies.append(other.post(f"{shared}/context", json={"messages": BODY["messages"]}))
        replies.append(other.post(f"{shared}/research", json={"question": "Why?"}))
        replies.append(other.post(f"{shared}/handover", json={"repository": "ferry"}))

    assert {reply.status_code for reply in replies} == {404}
    assert {http.get(path).status_code for path in paths} == {200}


def test_any_replica_finds_a_job_however_it_was_submitted(text_replica, client, job, session):
    direct = client.compact(session, history(1))
    with text_replica.http() as other:
        assert other.get(f"/v1/jobs/{job['id']}").json() == job
        assert other.get(f"/v1/jobs/{direct.id}", params={"wait": 100}).json()["status"] == "done"


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("compactions", {"messages": [{"role": "wizard", "content": "secret"}]}, 422, "message 0: its role"),
        ("compactions", {"messages": [user("secret")], "budget": "9"}, 422, "body.budget"),
        ("compactions", {"messages": [user("secret")], "bugdet": 9}, 422, "body.bugdet"),
        ("context", {"messages": conversation(20)}, 409, "does not begin with"),
        ("context", {"messages": BODY["messages"], "format": "vllm", "model": "gpt-4o"}, 409, "not by 'gpt-4o'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(http, job, path, body, status, cause):
    reply = http.post(f"/v1/sessions/shared/{path}", json=body)

    assert reply.status_code == status
    assert cause in reply.json()["error"]["message"]
    assert "secret" not in reply.text


def test_a_job_that_fails_says_why(http, session):
    failed = compact(http, session, BODY | {"budget": 10})

    assert (failed["status"], failed["error_type"]) == ("failed", "BudgetError")


@pytest.mark.parametrize("path", ["/v1/sessions/s/compactions", "/v1/chat/completions"])
@pytest.mark.parametrize(
    "rest", [b"Content-Length: 9000000\r\n\r\n{", b"Transfer-Encoding: chunked\r\n\r\n50000\r\n" + b" " * 250_000]
)
def test_a_large_body_is_refused_before_it_has_all_been_sent(gateway, path, rest):
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer key-of-acme\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(gateway.url).port), timeout=60) as connection:
        connection.sendall(head.encode() + rest)

        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_full_queue_says_when_to_come_back(settings, stack, session):
    queue = Queue(stack.services)
    with (
        serving(**settings, queue_limit=1) as gateway,
        gateway.http("key-of-zenith") as http,
        queue.reserving("zenith", "another"),
    ):
        refused = http.post(f"/v1/sessions/{session}/compactions", json=BODY)

    assert (refused.status_code, refused.json()["error"]["type"]) == (429, "QueueFullError")
    assert int(refused.headers["Retry-After"]) >= 1


def test_logs_and_metrics_hold_no_key_and_no_text(gateway, http, job):
    http.get("/v1/sessions/shared/search", params={"query": "invoice 3 ok"})
    wait_until(lambda: "/search" in gateway.log.read_text())
    log, metrics = gateway.log.read_text(), http.get("/metrics").text

    assert all(json.loads(line) for line in log.splitlines())
    assert 'route="/v1/sessions/{session}/search",status="200"}' in metrics
    assert not any(secret in log + metrics for secret in ("key-of-", "invoice"))


def test_the_api_keeps_to_its_openapi_document(gateway, job, tmp_path):
    # Most strings name no session, so half of the cases get one that has a memory.
    known = {"session": "shared", "job": job["id"]}
    (tmp_path / "schemathesis.toml").write_text(
        "".join(f'[dictionaries.{name}]\nvalues = ["{value}"]\n' for name, value in known.items())
        + "[parameters]\n"
        + "".join(f'"path.{name}" = {{ dictionary = "{name}", probability = 0.5 }}\n' for name in known)
        # This stack has no embedder, so a search that insists on one is rightly a 503.
        + '"query.method" = "bm25"\n'
    )
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{gateway.url}/openapi.json", "--seed=1"]
    options = ["--max-examples=12", "--phases=examples,fuzzing", "--header=Authorization: Bearer key-of-acme"]
    # The schema cannot say which objects are messages. The proxy's replies are the upstream's.
    left_out = ["--exclude-checks=positive_data_acceptance", "--exclude-tag=proxy", "--suppress-health-check=all"]
    done = subprocess.run([*command, *options, *left_out], cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr


def test_the_routes_field_asks_for_text_only(http, session):
    compact(http, session, BODY | {"soft_tokens": False})
    shown = http.get(f"/v1/sessions/{session}/memory").json()
    refused = http.post(f"/v1/sessions/{session}/compactions", json=BODY | {"soft_tokens": "no"})

    assert (shown["num_soft_tokens"], shown["source_tokens"]) == (0, 0)
    assert 0.9 * BODY["budget"] < shown["context_tokens"] <= BODY["budget"]
    assert refused.status_code == 422
