"""Responses and Messages in front of an upstream that speaks only chat completions."""

import json

import anthropic
import openai
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.agents import FUNCTION, SCHEMA, anthropic_client, openai_client
from tests.support.gateway import serving
from tests.support.scripted_model import CHAT, RefusedError, Turn

PIXEL = "iVBORw0KGgo="
IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}
HELLO = {
    "responses": {"model": "model", "input": "Hello."},
    "messages": {"model": "model", "max_tokens": 9, "messages": [{"role": "user", "content": "Hello."}]},
}
FULL_TURN = Turn("Fähre\u2028ahoy", [("read_report", {"step": 1}), ("read_report", {"step": 2})], "Hm.")


def post(gateway, route, **fields):
    with gateway.http() as http:
        return http.post(f"/v1/{route}", json=HELLO[route.partition("/")[0]] | fields)


def events_of(reply):
    blocks = [block.split("\n") for block in reply.text.strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event['type']}" for event in events]
    return events


def test_a_responses_request_becomes_the_chat_request_that_means_the_same(chat_only):
    gateway, upstream = chat_only
    patch = {"type": "custom", "name": "patch", "description": "Edits.", "format": {"definition": "start: x"}}
    post(
        gateway,
        "responses",
        instructions="Be brief.",
        input=[
            {"role": "developer", "content": [{"type": "input_text", "text": "No network."}]},
            {"role": "user", "content": [{"type": "input_image", "image_url": IMAGE["image_url"]["url"]}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "encrypted_content": "x"},
            {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "+x"},
            {"type": "function_call", "call_id": "b", "namespace": "files", "name": "read_report", "arguments": "{}"},
            {"type": "custom_tool_call_output", "call_id": "a", "output": "Done."},
            {"type": "function_call_output", "call_id": "b", "output": "Empty."},
            {"role": "developer", "content": "Hurry."},
        ],
        tools=[patch, {"type": "namespace", "name": "files", "tools": [{"type": "function", **FUNCTION}]}],
        tool_choice={"type": "custom", "name": "patch"},
        text={"format": {"type": "json_schema", "name": "step", "schema": SCHEMA}},
        reasoning={"effort": "low"},
        max_output_tokens=50,
        store=False,
        top_k=3,
    ).raise_for_status()

    (sent,) = upstream.answered
    messages = sent.pop("messages")
    custom, flat = sent.pop("tools")
    assert sent == {
        "model": "model",
        "max_tokens": 50,
        "reasoning_effort": "low",
        "top_k": 3,
        "tool_choice": {"type": "function", "function": {"name": "patch"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "step", "schema": SCHEMA}},
    }
    assert "start: x" in custom["function"]["description"]
    assert flat["function"] == FUNCTION | {"name": "files__read_report"}
    assert messages[:2] == [
        {"role": "system", "content": "Be brief.\n\nNo network."},
        {"role": "user", "content": [IMAGE]},
    ]
    assert messages[2]["reasoning_content"] == "Hm."
    assert [call["function"] for call in messages[2]["tool_calls"]] == [
        {"name": "patch", "arguments": '{"input": "+x"}'},
        {"name": "files__read_report", "arguments": "{}"},
    ]
    assert [(each["role"], each["content"]) for each in messages[3:]] == [
        ("tool", "Done."),
        ("tool", "Empty."),
        ("user", "Hurry."),
    ]


def test_custom_and_namespaced_calls_come_back_as_they_were_defined(chat_only):
    gateway, upstream = chat_only
    upstream.script = lambda _: Turn(calls=[("patch", {"input": "+x\n"}), ("files__read_report", {"step": 1})])
    files = {"type": "namespace", "name": "files", "description": "", "tools": [{"type": "function", **FUNCTION}]}

    custom, function = post(gateway, "responses", tools=[{"type": "custom", "name": "patch"}, files]).json()["output"]

    assert (custom["type"], custom["input"]) == ("custom_tool_call", "+x\n")
    assert (function["namespace"], function["name"]) == ("files", "read_report")


def test_a_messages_request_becomes_the_chat_request_that_means_the_same(chat_only):
    gateway, upstream = chat_only
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}
    uses = [{"type": "tool_use", "id": name, "name": "read_report", "input": {"step": 1}} for name in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Seen."}, image]},
        {"type": "tool_result", "tool_use_id": "b", "content": "Gone.", "is_error": True},
    ]
    anthropic_client(gateway.url).beta.messages.create(
        model="model",
        max_tokens=9,
        system=[{"type": "text", "text": "x-anthropic-billing-header: 1"}, {"type": "text", "text": "Be brief."}],
        messages=[
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, *uses]},
            {"role": "user", "content": [*results, {"type": "text", "text": "And?"}]},
        ],
        tools=[{"name": "read_report", "description": "Reads a report.", "input_schema": SCHEMA}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "enabled", "budget_tokens": 8000},
        stop_sequences=["END"],
    )

    request = upstream.requests[-1]
    messages = request["body"].pop("messages")
    assert (request["path"], request["headers"]["Authorization"]) == ("/v1/chat/completions", "Bearer key-of-upstream")
    assert "key-of-acme" not in str(request["headers"])
    assert request["body"] == {
        "model": "model",
        "max_tokens": 9,
        "stop": ["END"],
        "reasoning_effort": "medium",
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    assert [each["role"] for each in messages] == ["system", "user", "assistant", "tool", "tool", "user", "user"]
    assert (messages[0]["content"], messages[2]["reasoning_content"]) == ("Be brief.", "Hm.")
    assert messages[4]["content"] == "Gone.\n[call failed]"
    assert messages[5]["content"][-1] == IMAGE


def test_a_response_and_its_events_are_valid_by_the_sdks_types_and_agree(chat_only):
    gateway, upstream = chat_only
    upstream.script = lambda _: FULL_TURN

    whole = Response.model_validate(post(gateway, "responses").json())
    events = [
        TypeAdapter(ResponseStreamEvent).validate_python(each)
        for each in events_of(post(gateway, "responses", stream=True))
    ]

    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == FULL_TURN.text
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    for response in (whole, events[-1].response):
        thought, _, first, second = response.output
        assert (thought.summary[0].text, response.output_text) == ("Hm.", FULL_TURN.text)
        assert (first.arguments, second.arguments) == ('{"step": 1}', '{"step": 2}')
        assert (response.status, response.usage.output_tokens) == ("completed", 7)
        assert response.usage.input_tokens == upstream.requests[-1]["num_tokens"]


def test_a_message_and_its_events_are_valid_by_the_sdks_types_and_agree(chat_only):
    gateway, upstream = chat_only
    upstream.script = lambda _: FULL_TURN

    whole = Message.model_validate(post(gateway, "messages").json())
    for event in events_of(post(gateway, "messages", stream=True)):
        TypeAdapter(RawMessageStreamEvent).validate_python(event)
    with anthropic_client(gateway.url).messages.stream(**HELLO["messages"]) as stream:
        streamed = stream.get_final_message()

    for message in (whole, streamed):
        thought, text, first, second = message.content
        assert (thought.thinking, text.text, first.input, second.input) == (
            "Hm.",
            FULL_TURN.text,
            {"step": 1},
            {"step": 2},
        )
        assert (message.stop_reason, message.usage.cache_read_input_tokens) == ("tool_use", 2)
        assert message.usage.input_tokens == upstream.requests[-1]["num_tokens"] - 2


def test_a_reply_that_was_cut_off_says_so(chat_only):
    gateway, upstream = chat_only
    upstream.script = lambda _: Turn("Half", is_cut_off=True)

    assert post(gateway, "responses").json()["incomplete_details"] == {"reason": "max_output_tokens"}
    assert post(gateway, "messages").json()["stop_reason"] == "max_tokens"


@pytest.mark.parametrize(("route", "last"), [("responses", "response.failed"), ("messages", "error")])
def test_a_stream_that_breaks_off_ends_in_an_error_and_not_as_a_whole_reply(chat_only, route, last):
    gateway, upstream = chat_only
    upstream.events_sent = 2

    assert events_of(post(gateway, route, stream=True))[-1]["type"] == last


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"background": True}, "background"),
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", {"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ("responses", {"input": [{"type": "compaction", "encrypted_content": "gAAA"}]}, "another provider"),
        ("responses", {"input": [{"type": "compaction", "encrypted_content": "remory1.AAAA"}]}, "damaged"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]}, "file_id"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "hologram"}]}]}, "hologram"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "file", "file": None}]}]}, "file"),
        ("responses", {"input": 7}, "input"),
        ("responses", {"input": []}, "input"),
        ("responses", {"reasoning": "high"}, "reasoning"),
        ("messages", {"mcp_servers": [{"name": "x"}]}, "mcp_servers"),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ("messages", {"messages": [{"role": "assistant", "content": "{"}]}, "prefilled"),
        ("messages", {"messages": [{"content": "Hi."}]}, "role"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(chat_only, route, fields, named):
    gateway, upstream = chat_only

    reply = post(gateway, route, **fields)

    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert named in reply.json()["error"]["message"]
    assert CHAT not in [each["route"] for each in upstream.requests]


def test_errors_have_each_protocols_own_shape(chat_only):
    gateway, upstream = chat_only

    def overloaded(_):
        raise RefusedError("Slow down.", 429)

    upstream.script = overloaded
    with pytest.raises(anthropic.RateLimitError) as limited:
        anthropic_client(gateway.url).messages.create(**HELLO["messages"])
    with pytest.raises(anthropic.AuthenticationError) as unknown:
        anthropic_client(gateway.url).with_options(api_key="wrong").messages.create(**HELLO["messages"])
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        anthropic_client(gateway.url).messages.create(**HELLO["messages"], system="word " * 3000)
    with pytest.raises(openai.BadRequestError) as too_long:
        openai_client(gateway.url).responses.create(**HELLO["responses"], instructions="word " * 3000)

    assert limited.value.body == {"type": "error", "error": {"type": "rate_limit_error", "message": "Slow down."}}
    assert limited.value.response.headers["Retry-After"] == "7"
    assert unknown.value.body["error"]["type"] == "authentication_error"
    assert too_long.value.code == "context_length_exceeded"


def test_a_dial_that_the_model_lacks_is_left_out_and_named(chat_only):
    gateway, upstream = chat_only

    def without_dial(body):
        if "reasoning_effort" in body:
            raise RefusedError("Unrecognized request argument: reasoning_effort")
        return Turn("OK.")

    upstream.script = without_dial
    reply = post(gateway, "messages", thinking={"type": "disabled"})

    assert (reply.status_code, reply.headers["X-Remory-Left-Out"]) == (200, "reasoning_effort")


def test_tokens_are_counted_by_the_upstream_if_it_can_and_else_estimated(chat_only, native):
    text = {"system": "The invoice is in the statement. " * 100}
    exact = post(native[0], "messages/count_tokens", **text)
    estimated = post(chat_only[0], "messages/count_tokens", **text)

    assert exact.json() == {"input_tokens": native[1].count(HELLO["messages"] | text)}
    assert estimated.json()["input_tokens"] == pytest.approx(exact.json()["input_tokens"], rel=0.3)
    assert ("X-Remory-Estimated" in exact.headers, "X-Remory-Estimated" in estimated.headers) == (False, True)


def test_a_missing_route_is_tried_once_and_a_setting_never_tries_it(chat_only, native, any_agent_settings):
    gateway, upstream = chat_only
    post(gateway, "responses")
    upstream.reset()
    post(gateway, "responses")
    with serving(**any_agent_settings, upstream_url=native[1].url, upstream_chat_only=True) as translating:
        post(translating, "responses")

    assert [each["route"] for each in upstream.requests + native[1].requests] == [CHAT, CHAT]


def test_a_404_of_a_route_that_exists_is_the_agents_to_see(native):
    gateway, upstream = native

    def expired(_):
        raise RefusedError("Previous response not found.", 404)

    upstream.script = expired
    assert post(gateway, "responses", previous_response_id="resp_1").status_code == 404
    upstream.reset()
    assert post(gateway, "responses", tools=[{"type": "web_search"}]).status_code == 200


def test_a_model_that_wants_the_newer_name_for_max_tokens_gets_it(any_agent_settings, chat_only):
    _, upstream = chat_only

    def strict(body):
        if "max_tokens" in body:
            raise RefusedError("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return Turn("OK.")

    upstream.script = strict
    with serving(**any_agent_settings, upstream_url=upstream.url, upstream_chat_only=True) as gateway:
        statuses = [post(gateway, "messages").status_code for _ in range(2)]

    assert statuses == [200, 200]
    assert [each["body"].get("max_completion_tokens") for each in upstream.requests] == [None, 9, 9]


def test_what_chat_completions_has_no_field_for_is_kept_as_text_or_moved(chat_only):
    gateway, upstream = chat_only
    document = {"type": "document", "title": "Lease", "source": {"type": "text", "data": "Rent is 7."}}
    post(
        gateway,
        "messages",
        system="x-anthropic-billing-header: 1\nBe brief.",
        messages=[{"role": "user", "content": [document]}],
        tools=[{"name": "run", "input_schema": SCHEMA, "input_examples": [{"step": 4}]}],
    )
    call = {"type": "function_call", "call_id": "a", "name": "run", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "a", "output": "Done."}
    post(
        gateway,
        "responses",
        input=[{"role": "user", "content": "Go."}, call, {"role": "developer", "content": "Hurry."}, output],
    )

    of_messages, of_responses = upstream.answered
    assert [each["content"] for each in of_messages["messages"]] == ["Be brief.", "Lease\nRent is 7."]
    assert '{"step": 4}' in of_messages["tools"][0]["function"]["description"]
    assert [each["content"] for each in of_responses["messages"][2:]] == ["Done.", "Hurry."]
