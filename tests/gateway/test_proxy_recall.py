"""The archive tools, which the proxy adds and answers unseen by the agent."""

import json

import pytest

from remory import archive_tools
from tests.support.agents import FUNCTION, SCHEMA, anthropic_client, audit, openai_client
from tests.support.scripted_model import RefusedError, Turn, history_of, tool_names

SEARCH = ("search_raw_history", {"query": "quince3x"})
OWN = ("read_report", {"step": 1})


def chat(url, messages, streams):
    """The reply's text, the names of its calls, and its output tokens."""
    request = {"model": "model", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
    completions = openai_client(url).chat.completions
    if streams:
        with completions.stream(**request, stream_options={"include_usage": True}) as stream:
            completion = stream.get_final_completion()
    else:
        completion = completions.create(**request)
    choice = completion.choices[0]
    names = [call.function.name for call in choice.message.tool_calls or ()]
    assert (choice.finish_reason == "tool_calls") == bool(names)
    return choice.message.content or "", names, completion.usage.completion_tokens


def responses(url, messages, streams):
    request = {"model": "model", "input": messages, "tools": [{"type": "function", **FUNCTION}]}
    if streams:
        with openai_client(url).responses.stream(**request) as stream:
            events = list(stream)
            response = stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [event.item.id for event in events if event.type == "response.output_item.done"] == [
            item.id for item in response.output
        ]
    else:
        response = openai_client(url).responses.create(**request)
    assert [tool.name for tool in response.tools] == ["read_report"]
    assert [item.type for item in response.output[-1:]] != ["reasoning"]
    names = [item.name for item in response.output if item.type == "function_call"]
    return response.output_text, names, response.usage.output_tokens


def messages(url, history, streams):
    tools = [{"name": "read_report", "input_schema": SCHEMA}]
    request = {"model": "model", "max_tokens": 9, "messages": history[1:], "tools": tools}
    if streams:
        with anthropic_client(url).messages.stream(**request) as stream:
            reply = stream.get_final_message()
    else:
        reply = anthropic_client(url).messages.create(**request)
    names = [block.name for block in reply.content if block.type == "tool_use"]
    assert (reply.stop_reason == "tool_use") == bool(names)
    return "".join(block.text for block in reply.content if block.type == "text"), names, reply.usage.output_tokens


@pytest.fixture(params=[chat, responses, messages])
def agent(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(request, native, agent):
    """Asks with a folded history, of a model that takes these turns."""
    gateway, upstream = native

    def ask(*turns):
        remaining = iter(turns)
        upstream.script = lambda _: next(remaining)
        return agent(gateway.url, audit(f"Recall by {agent.__name__}.", 16), request.param)

    return ask


def test_lookups_are_answered_and_the_agent_sees_one_reply(ask, native):
    reply = ask(Turn("Let me see. ", [SEARCH], "Hm."), Turn("It is 3.", [OWN], "So."))

    assert reply == ("Let me see. It is 3.", ["read_report"], 14)
    first, second = map(history_of, native[1].answered)
    assert second[: len(first)] == first
    assert "filed under quince3x" in str(second[-1])


def test_a_model_that_never_stops_looking_is_stopped(ask, native):
    reply = ask(*[Turn(calls=[SEARCH], thought="Hm.")] * 9)

    assert reply[:2] == ("", [])
    assert len(native[1].answered) <= 3
    assert tool_names(native[1].answered[-1]) == ["read_report"]


def test_beside_a_call_for_the_agent_a_lookup_is_left_out(ask, native):
    assert ask(Turn(calls=[SEARCH, OWN], thought="Hm.")) == ("", ["read_report"], 7)
    assert len(native[1].answered) == 1


def test_an_agent_that_has_the_tools_answers_them_itself(chat_only, session):
    gateway, upstream = chat_only
    upstream.script = lambda _: Turn(calls=[SEARCH])

    reply = openai_client(gateway.url).chat.completions.create(
        model="model", messages=audit(session, 16), tools=archive_tools()
    )

    assert reply.choices[0].message.tool_calls[0].function.name == SEARCH[0]
    assert upstream.answered[-1]["tools"] == archive_tools()


def test_an_upstream_that_takes_no_tools_still_serves_an_agent_that_has_none(chat_only, session):
    gateway, upstream = chat_only

    def without_tools(body):
        if "tools" in body:
            raise RefusedError('"auto" tool choice requires --enable-auto-tool-choice')
        return Turn("OK.")

    upstream.script = without_tools
    reply = openai_client(gateway.url).chat.completions.create(model="model", messages=audit(session, 16))

    assert reply.choices[0].message.content == "OK."


def test_an_upstream_that_fails_after_a_lookup_ends_the_same_response(native, session):
    gateway, upstream = native

    def fails_the_second_time(_):
        if upstream.answered:
            raise RefusedError("Overloaded.", 503)
        return Turn(calls=[SEARCH])

    upstream.script = fails_the_second_time
    first, *_, last = openai_client(gateway.url).responses.create(model="model", input=audit(session, 16), stream=True)

    assert (last.type, last.response.id) == ("response.failed", first.response.id)
    assert "Overloaded." in last.response.error.message


def test_a_lookup_finds_the_current_system_prompt_and_not_the_stored_one(chat_only, session):
    gateway, upstream = chat_only
    create = openai_client(gateway.url).chat.completions.create
    create(model="model", messages=audit(session, 16, system="The code is plum17."))
    turns = iter([Turn(calls=[("read_raw_history", {"position": 0})]), Turn("OK.")])
    upstream.script = lambda _: next(turns)

    create(model="model", messages=audit(session, 17, system="The code is pear42."))

    assert "pear42" in upstream.answered[-1]["messages"][-1]["content"]


@pytest.mark.parametrize("streams", [False, True])
def test_the_providers_signatures_go_back_with_a_lookup(chat_only, session, streams):
    gateway, upstream = chat_only
    details = [{"type": "reasoning.encrypted", "data": "sealed"}]
    turns = iter([Turn(calls=[SEARCH], edit=lambda message: message.update(reasoning_details=details)), Turn("OK.")])
    upstream.script = lambda _: next(turns)

    chat(gateway.url, audit(session, 16), streams)

    assert upstream.answered[-1]["messages"][-2]["reasoning_details"] == details


def test_replies_of_other_shapes_pass_after_a_fold(chat_only, session):
    gateway, upstream = chat_only
    custom = {"index": 0, "id": "c", "type": "custom", "custom": {"name": "patch", "input": "+x"}}
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "OK."}]
    upstream.script = lambda _: Turn(edit=lambda message: message.update(content=parts, tool_calls=[custom]))
    request = {"model": "model", "messages": audit(session, 16)}

    whole = gateway.http().post("/v1/chat/completions", json=request).json()["choices"][0]["message"]
    streamed = gateway.http().post("/v1/chat/completions", json=request | {"stream": True}).text

    assert (whole["content"], whole["tool_calls"]) == (parts, [custom])
    assert json.dumps(custom) in streamed
