import asyncio
import json
from dataclasses import asdict

import pytest

import remory
from remory.store.session import Session
from tests.support.histories import history, user
from tests.support.paths import DATA

SEARCH_CALL = {"id": "c", "function": {"name": "search_raw_history", "arguments": '{"query": "part3.py"}'}}


def test_what_was_folded_is_found_with_s3_alone(stack, client, session):
    context = client.compact(session, history(20), budget=900).result(timeout=120).apply(history(20))
    client.compact(session, [*context.messages, user("Now berth QX-7.")], budget=900)
    reader = stack.client(redis_url=None)

    folded, added = reader.search(session, "part3.py")[0], reader.search(session, "QX-7")[0]

    assert (folded.position, folded.text) == (8, '{"command": "cat part3.py"}')
    assert history(20)[8] not in context.messages
    assert reader.read(session, 8) == history(20)[8]
    assert (added.position, added.role) == (42, "user")


def test_the_history_submitted_last_is_searched_even_if_its_job_failed(client, session):
    client.compact(session, history(20), budget=900).result(timeout=120)
    with pytest.raises(remory.BudgetError):
        client.compact(session, history(2, task="Find berth QX-7."), budget=1).result(timeout=120)

    assert client.search(session, "QX-7")[0].text == "Find berth QX-7."

    assert client.compact(session, history(20), budget=900).status() == "done"
    assert client.read(session, 1) == history(20)[1]


def test_an_unchanged_history_is_downloaded_once(client, session, monkeypatch):
    client.compact(session, history(5))
    downloads, read_history = [], Session.read_history
    monkeypatch.setattr(Session, "read_history", lambda *both: downloads.append(both) or read_history(*both))

    assert client.search(session, "part3.py")[0].text in client.call_tool(session, SEARCH_CALL)
    assert len(downloads) == 1


def test_an_unknown_session_is_an_error_for_a_program_and_a_reply_for_a_model(client, session):
    with pytest.raises(remory.InvalidInputError, match="no history has been submitted"):
        client.search(session, "anything")

    assert client.call_tool(session, SEARCH_CALL).startswith("Nothing has been archived yet")


def test_the_async_client_gives_the_same(stack, client, session):
    client.compact(session, history(5))
    twin = remory.AsyncClient(**stack.connection)

    async def look_up():
        return await asyncio.gather(
            twin.search(session, "invoice", budget=200), twin.read(session, 3), twin.call_tool(session, SEARCH_CALL)
        )

    assert asyncio.run(look_up()) == [
        client.search(session, "invoice", budget=200),
        history(5)[3],
        client.call_tool(session, SEARCH_CALL),
    ]


def test_the_commands_search_and_read_broken_text(stack, client, session):
    messages = json.loads((DATA / "awkward" / "broken-unicode.json").read_text())["messages"]
    client.compact(session, messages)

    hits = stack.json("search", session, "Gale warning at Noss", "--budget", 100)["hits"]

    assert hits == [asdict(hit) for hit in client.search(session, "Gale warning at Noss", budget=100)]
    position = hits[0]["position"]
    assert stack.json("read", session, position) == {"message": messages[position]}
    assert "Gale warning at Noss" in stack.run("read", session, position).stdout
    assert "\x1b" not in stack.run("search", session, "--", "berth=12").stdout
    assert "from 0 to 24" in stack.json("read", session, 25, code=2)["error"]
