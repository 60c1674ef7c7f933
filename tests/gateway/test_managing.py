"""The routes that list, fork, export, import, retry and cancel; and who may use the console."""

import httpx
import pytest

from remory.gateway.console.router import ROUTERS
from tests.support.gateway import serving
from tests.support.histories import history
from tests.support.idle import frozen_engine


@pytest.fixture
def made(http, session):
    body = {"messages": history(14), "budget": 700}
    job = http.post(f"/v1/sessions/{session}/compactions", json=body).json()
    assert http.get(f"/v1/jobs/{job['id']}", params={"wait": 100}).json()["status"] == "done"
    return job


def test_a_session_is_forked_exported_and_imported_by_another_tenant(gateway, http, session, made):
    forked = http.post(f"/v1/sessions/{session}/fork", json={"new_id": f"{session}-fork"})
    again = http.post(f"/v1/sessions/{session}/fork", json={"new_id": f"{session}-fork"})
    file = http.get(f"/v1/sessions/{session}-fork/export")

    assert (forked.status_code, forked.json()["version"], again.status_code) == (201, 1, 409)
    with gateway.http("key-of-zenith") as other:
        for route in ("versions", "stats", "export"):
            assert other.get(f"/v1/sessions/{session}/{route}").status_code == 404
        assert other.post(f"/v1/sessions/{session}/fork", json={"new_id": "x"}).status_code == 404
        assert other.post(f"/v1/jobs/{made['id']}/retry").status_code == 404
        assert other.post("/v1/sessions/a%2Fb/import", content=file.content[:-30]).status_code == 422
        assert other.post("/v1/sessions/a%2Fb/import", content=file.content).json()["session"] == "a/b"
        theirs = other.get("/v1/sessions/a%2Fb/memory").json()
        other.delete("/v1/sessions/a%2Fb")
    assert theirs["messages"] == http.get(f"/v1/sessions/{session}/memory").json()["messages"]
    (version,) = http.get(f"/v1/sessions/{session}/versions").json()["versions"]
    assert version["context_tokens"] == theirs["context_tokens"]


def test_an_import_has_a_limit_of_its_own(settings, session):
    with serving(**settings, max_body_bytes=100, max_import_bytes=1000) as gateway, gateway.http() as http:
        replies = [http.post(f"/v1/sessions/{session}/import", content=iter([b"[" * size])) for size in (999, 1001)]

    assert [reply.status_code for reply in replies] == [422, 413]
    assert "REMORY_MAX_IMPORT_BYTES" in replies[1].text


def test_jobs_are_listed_cancelled_and_retried(stack, http, client, session):
    with frozen_engine(stack):
        job = client.compact(session, history(14), budget=700)
        assert http.post(f"/v1/jobs/{job.id}/cancel").json()["status"] == "cancelled"
    assert http.post(f"/v1/jobs/{job.id}/retry").status_code == 202
    job.result(100)
    assert http.post(f"/v1/jobs/{job.id}/cancel").status_code == 409
    research = http.post(f"/v1/sessions/{session}/research", json={"question": "Why?"}).json()
    assert http.get(f"/v1/jobs/{research['id']}", params={"wait": 100}).json()["status"] == "failed"
    retried = http.post(f"/v1/jobs/{research['id']}/retry")

    listed = http.get("/v1/jobs", params={"session": session, "limit": 2}).json()
    assert [each["id"] for each in listed["jobs"]] == [retried.json()["id"], research["id"]]
    rest = http.get("/v1/jobs", params={"session": session, "after": listed["next"]}).json()
    assert ([(each["id"], each["kind"]) for each in rest["jobs"]], rest["next"]) == ([(job.id, "compaction")], None)


def test_the_route_takes_in_subagents(http, session, made):
    body = {"messages": history(1, "Lead."), "budget": 900, "subagents": [session]}
    job = http.post(f"/v1/sessions/{session}-lead/compactions", json=body).json()
    http.get(f"/v1/jobs/{job['id']}", params={"wait": 100})

    hits = http.get(f"/v1/sessions/{session}-lead/search", params={"query": "part9.py"}).json()["hits"]
    assert hits[0]["subagent"] == session
    message = http.get(f"/v1/sessions/{session}-lead/messages/{hits[0]['position']}")
    assert "part9.py" in message.text


@pytest.fixture
def browser(gateway):
    with httpx.Client(base_url=gateway.url) as http:
        signed_in = http.post("/console/sign-in", data={"key": "key-of-acme", "wanted": "//elsewhere.example"})
        assert (signed_in.status_code, signed_in.headers["location"]) == (303, "/console")
        yield http


def test_every_console_route_needs_a_key_but_the_way_in(gateway, session, made):
    values = {"name": session, "number": 1, "position": 1, "job_id": made["id"], "_": "x"}
    routes = [(method, route.path_format) for router in ROUTERS for route in router.routes for method in route.methods]
    with gateway.http(key=None) as http:
        answers = {(method, path): http.request(method, path.format(**values)) for method, path in routes}

    let_in = {path for (_, path), answer in answers.items() if answer.status_code != 401}
    assert let_in == {"/", "/console/", "/console/sign-out", "/console/static/{name}"}
    assert all("default-src 'none'" in answer.headers["content-security-policy"] for answer in answers.values())


def test_the_cookie_is_no_key_and_opens_only_the_console(gateway, browser):
    ticket = browser.cookies["remory_console"]
    expires_at, signature = ticket.split(".")

    def status(path, **headers):
        return httpx.get(gateway.url + path, headers=headers).status_code

    assert "key-of-acme" not in ticket
    assert status("/console", Cookie=f"remory_console={ticket}") == 200
    assert status("/console", Cookie=f"remory_console={int(expires_at) + 1}.{signature}") == 401
    assert status("/v1/sessions", Cookie=f"remory_console={ticket}") == 401
    assert status("/v1/sessions", Authorization=f"Bearer {ticket}") == 401


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}, {}],
)
def test_another_site_cannot_delete_a_session(browser, client, headers):
    client.compact("kept", history(1))

    assert browser.post("/console/sessions/kept/delete", headers=headers).status_code == 403
    assert client.jobs("kept")
