import asyncio

import pytest

from tests.support.histories import call, calls, history, result, steps, user
from tests.support.mcp import over_http, over_stdio, replies
from tests.support.stack import Stack

SESSION = "Fähre/null"
LINE = 'berth {"id": 7} is QX-4417'
CHECK = [calls(call("check", "pytest tests/test_export.py")), result("check", "1 failed\n[exit code 1]")]
MESSAGES = [*history(0), calls(call("b", "cat berths")), result("b", f"{LINE} \ud83d"), *CHECK, *steps(0, 20)]
SEARCH, READ = "search_raw_history", "read_raw_history"


@pytest.fixture(scope="module", autouse=True)
def memory(client):
    return client.compact(SESSION, MESSAGES, budget=800).result(timeout=120)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_client_finds_and_reads_a_folded_line(gateway, client, memory, mode):
    search = {"name": SEARCH, "arguments": {"query": "QX-4417"}}

    found, as_json, read = replies(
        over_http(gateway, mode=mode),
        (SEARCH, {"session": SESSION, "query": "QX-4417"}),
        (SEARCH, {"session": SESSION, "query": '{"id": 7}'}),
        (READ, {"session": SESSION, "position": 3}),
    )

    assert MESSAGES[3] not in memory.apply(MESSAGES).messages
    assert found == client.call_tool(SESSION, search)
    assert all(LINE in each for each in (found, as_json, read))
    assert read.startswith("[message 3, tool, offset 0]")


def test_only_handing_over_is_listed_as_a_change(gateway):
    async def listed():
        async with over_http(gateway) as mcp:
            return (await mcp.list_tools()).tools

    tools = asyncio.run(listed())

    assert {tool.name: bool(tool.annotations.read_only_hint) for tool in tools} == {
        SEARCH: True,
        READ: True,
        "research_raw_history": True,
        "read_handover_note": True,
        "hand_over": False,
    }
    assert all("context" not in tool.input_schema["properties"] for tool in tools)


def test_a_connection_that_names_its_session_reaches_no_other(gateway, client):
    client.compact("neighbour", [user("The neighbour's code is 9911.")])

    own, *others = replies(
        over_http(gateway, session=SESSION),
        (SEARCH, {"query": "QX-4417"}),
        (SEARCH, {"session": "neighbour", "query": "code"}),
        (READ, {"session": "neighbour", "position": 0}),
        ("research_raw_history", {"session": "neighbour", "question": "Which code?"}),
        ("read_handover_note", {"session": "neighbour"}),
        ("hand_over", {"session": "neighbour", "repository": "r"}),
    )
    (early,) = replies(over_http(gateway, session="not folded yet"), (SEARCH, {"query": "code"}))

    assert LINE in own
    assert all(each.startswith("refused") and "has its own session" in each for each in others)
    assert early.startswith("Nothing has been archived yet")


def test_it_needs_a_key_and_shows_only_that_keys_tenant(gateway):
    (reply,) = replies(over_http(gateway, "key-of-zenith"), (SEARCH, {"session": SESSION, "query": "QX-4417"}))
    with gateway.http(None) as stranger:
        refused = stranger.post("/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "tools/list"})

    assert "there is no session" in reply
    assert refused.status_code == 401


def test_it_answers_under_a_deployments_host_name(http):
    listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    headers = {"Host": "remory.example.com", "Accept": "application/json, text/event-stream"}

    assert http.post("/mcp", json=listing, headers=headers).json()["result"]["tools"]


def test_a_mistake_is_an_error_that_names_its_cause_and_stays_out_of_the_log(gateway):
    causes = {
        "pass `session`": (SEARCH, {"query": "berth"}),
        "there is no session 'mistyped'": (SEARCH, {"session": "mistyped", "query": "berth"}),
        "query must be some text": (SEARCH, {"session": SESSION, "query": " "}),
        "position": (READ, {"session": SESSION, "position": 999}),
        "valid integer": (READ, {"session": SESSION, "position": "mistyped"}),
        "REMORY_SUMMARY_URL": ("research_raw_history", {"session": SESSION, "question": "Why?"}),
    }

    for cause, reply in zip(causes, replies(over_http(gateway), *causes.values()), strict=True):
        assert reply.startswith("refused")
        assert cause in reply
    assert "mistyped" not in gateway.log.read_text()


def test_a_note_reaches_a_repository_only_by_handing_over(gateway, client):
    repository = {"repository": "acme/berths"}

    own, before, filed, after = replies(
        over_http(gateway, session=SESSION),
        ("read_handover_note", {}),
        ("read_handover_note", repository),
        ("hand_over", repository | {"commit": "1a2b3c4"}),
        ("read_handover_note", repository),
    )

    assert "pytest tests/test_export.py -> exit 1" in own
    assert before == "No task has left a note yet."
    assert filed == after == client.handover(**repository).text
    assert "1a2b3c4" in after


def test_the_command_serves_the_same_on_stdio(stack):
    as_acme = Stack(stack.home, tenant="acme")

    found, other = replies(
        over_stdio(as_acme, "--session", SESSION),
        (SEARCH, {"query": "QX-4417"}),
        (SEARCH, {"session": "neighbour", "query": "code"}),
    )

    assert LINE in found
    assert "has its own session" in other


def test_the_command_starts_before_the_stack_and_a_call_says_what_is_missing(tmp_path):
    (reply,) = replies(over_stdio(Stack(tmp_path / "home")), (SEARCH, {"session": "s", "query": "berth"}))

    assert "no stack is running" in reply
