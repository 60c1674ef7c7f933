"""An upstream that speaks the agent's protocol, and compaction on request."""

import json

import pytest

from tests.support.agents import SYSTEM, openai_client, read_report
from tests.support.scripted_model import Turn, prompt_of

MARK = {"cache_control": {"type": "ephemeral"}}


def responses_input(task, steps):
    items = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": task}]}] if task else []
    for step in steps:
        items += [
            {"type": "reasoning", "id": f"rs_{step}", "summary": [], "encrypted_content": f"sealed rs_{step}"},
            {
                "type": "custom_tool_call",
                "id": f"c_rs_{step}",
                "call_id": f"c{step}",
                "name": "run",
                "input": "cat",
                "novel": 1,
            },
            {"type": "custom_tool_call_output", "call_id": f"c{step}", "output": read_report(step)},
        ]
    return items


def anthropic_messages(task, steps):
    messages = [{"role": "user", "content": [{"type": "text", "text": task, **MARK}]}]
    for step in steps:
        ids = [f"t{step}a", f"t{step}b"]
        thought = {"type": "thinking", "thinking": "Hm.", "signature": "signed Hm."}
        uses = [{"type": "tool_use", "id": each, "name": "run", "input": {"step": step}} for each in ids]
        results = [
            {"type": "tool_result", "tool_use_id": ids[0], "content": read_report(step)[: 900 - 50 * step]},
            {"type": "tool_result", "tool_use_id": ids[1], "content": "Gone.", "is_error": True, **MARK},
        ]
        messages += [{"role": "assistant", "content": [thought, *uses]}, {"role": "user", "content": results}]
    return messages


def post(gateway, route, **fields):
    with gateway.http() as http:
        return http.post(f"/v1/{route}", json={"model": "model", **fields}).raise_for_status()


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("responses", '{"model":"model",  "input": "é", "tools": [{"type": "web_search"}]}'),
        ("responses", '{"model":"model",  "input": "é", "previous_response_id": "resp_1"}'),
        ("messages", '{"model":"model",  "messages": [{"role": "user", "content": [{"type": "hologram"}]}]}'),
    ],
)
def test_without_a_memory_the_very_bytes_go_up(native, route, body):
    gateway, upstream = native

    reply = gateway.http().post(f"/v1/{route}", content=body.encode(), headers={"anthropic-version": "2023-06-01"})

    (request,) = upstream.requests
    assert (request["route"], request["raw"], reply.json()["novel"]) == (route, body.encode(), 1)
    assert request["headers"]["x-api-key"] == ("key-of-upstream" if route == "messages" else None)


@pytest.mark.parametrize("stream", [False, True])
def test_all_but_the_folded_items_go_unchanged_and_a_providers_own_summary_stays(native, session, stream):
    gateway, upstream = native
    theirs = {"type": "compaction", "encrypted_content": "gAAA"}
    items = responses_input(session, range(16))
    items.insert(1, theirs)

    reply = post(gateway, "responses", input=items, instructions=SYSTEM, stream=stream, novel=[1])

    (sent,) = upstream.answered
    assert (reply.headers["X-Remory-Version"], sent["instructions"], sent["novel"]) == ("1", SYSTEM, [1])
    assert (sent["input"][0], sent["input"][-3:]) == (items[0], items[-3:])
    assert items[4] not in sent["input"]
    assert sent["input"].count(theirs) == 1


def test_all_but_the_folded_messages_go_unchanged(native, session):
    gateway, upstream = native
    messages = anthropic_messages(session, [*range(8), *range(8), 16])
    system = [{"type": "text", "text": SYSTEM, **MARK}]

    post(gateway, "messages", messages=messages, system=system, max_tokens=9)

    (sent,) = upstream.answered
    assert (sent["system"], sent["messages"][0], sent["messages"][-2:]) == (system, messages[0], messages[-2:])
    assert messages[2] not in sent["messages"]


def test_a_result_that_is_too_long_is_shortened_in_its_own_kind_of_item(native, session):
    gateway, upstream = native
    long = "\n".join(map(read_report, range(30)))
    items = responses_input(session, range(2))
    items[-1]["output"] = long
    messages = anthropic_messages(f"{session} too", range(2))
    messages[-1]["content"][0] |= {"content": long, **MARK}

    post(gateway, "responses", input=items)
    post(gateway, "messages", messages=messages, max_tokens=9)

    of_responses, of_messages = upstream.answered
    output = of_responses["input"][-1]
    shortened, kept = of_messages["messages"][-1]["content"]
    assert (of_responses["input"][-3:-1], output["type"]) == (items[-3:-1], "custom_tool_call_output")
    assert (shortened["cache_control"], kept) == (MARK["cache_control"], messages[-1]["content"][1])
    assert 0 < len(output["output"]) < len(long)
    assert 0 < len(shortened["content"]) < len(long)


@pytest.mark.parametrize("kind", ["chat_only", "native"])
def test_a_compaction_item_stands_for_its_input_and_leads_back_to_the_raw_history(request, kind, session, client):
    gateway, upstream = request.getfixturevalue(kind)
    agent = openai_client(gateway.url)
    request = {"model": "model", "instructions": SYSTEM}

    first = agent.responses.compact(**request, input=responses_input(session, range(16)))
    second = agent.responses.compact(**request, input=[*first.output, *responses_input("", range(16, 32))])
    later = [*second.output, *responses_input("", [32])]
    reply = agent.responses.with_raw_response.create(**request, input=later)

    found = reply.headers["X-Remory-Session"]
    prompt = prompt_of(upstream.answered[-1])
    assert [item.type for item in second.output] == ["compaction"]
    assert (prompt.count("[remory v"), prompt.count(session), "Report 32 ends" in prompt) == (1, 1, True)
    assert [client.read(found, 3 + 2 * step)["content"] for step in range(32)] == list(map(read_report, range(32)))

    client.delete(found)
    upstream.script = lambda body: Turn(str(session in prompt_of(body)))
    assert agent.responses.create(**request, input=later).output_text == "True"


def test_a_last_item_can_ask_for_the_compaction(chat_only, session):
    gateway, upstream = chat_only
    items = [*responses_input(session, range(16)), {"type": "compaction_trigger"}]

    with openai_client(gateway.url).responses.stream(model="model", input=items) as stream:
        (item,) = stream.get_final_response().output
    assert (item.type, upstream.requests) == ("compaction", [])
    reminder = {"role": "developer", "content": "The sandbox is now read-only."}
    post(gateway, "responses", input=[items[0], reminder, item.to_dict(), {"role": "user", "content": "Go on."}])

    prompt = json.dumps(upstream.answered[-1])
    assert (prompt.count(session), prompt.count(reminder["content"])) == (1, 1)


def test_a_reply_with_a_providers_own_tool_in_it_is_never_cut(native, session):
    gateway, upstream = native
    items = responses_input(session, [])
    messages = anthropic_messages(f"{session} too", range(12))
    for step in range(12):
        search = {"type": "web_search_call", "id": f"ws{step}", "status": "completed", "action": {"query": "q " * 200}}
        items += [search, *responses_input("", [step])]
        messages[1 + 2 * step]["content"][1:1] = [
            {"type": "server_tool_use", "id": f"s{step}", "name": "web_search", "input": {"query": "q " * 200}},
            {"type": "web_search_tool_result", "tool_use_id": f"s{step}", "content": []},
        ]

    post(gateway, "responses", input=items)
    post(gateway, "messages", messages=messages, max_tokens=9)

    of_responses, of_messages = upstream.answered
    assert of_responses["input"][-4:-1] == items[-4:-1]
    assert of_messages["messages"][-2] == messages[-2]


def test_a_history_with_items_that_only_the_provider_holds_is_not_folded(native, session):
    gateway, upstream = native
    upstream.count = lambda _: 100
    items = [*responses_input(session, range(30)), {"type": "item_reference", "id": "msg_1"}]

    post(gateway, "responses", input=items)

    assert upstream.answered[-1]["input"] == items
