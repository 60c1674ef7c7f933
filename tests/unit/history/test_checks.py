import gzip
import itertools
import json

import pytest
from pydantic import BaseModel, ConfigDict

from remory.errors import InvalidInputError
from remory.history import limits
from remory.history.checks import check_messages, check_tools
from remory.history.messages import calls_of
from remory.transcripts.files import read_json_values, read_transcript
from tests.support.logs import ANTHROPIC, CALL, LANGCHAIN, OPENAI, RESPONSES, says, text, tool_result

APIS = {"anthropic": ANTHROPIC, "responses": RESPONSES, "langchain": LANGCHAIN}
PNG = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}}


class SdkObject(BaseModel):
    model_config = ConfigDict(extra="allow")


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def test_openai_messages_are_left_exactly_as_they_are():
    messages = [
        *OPENAI,
        says("user", [*text("Look"), PNG], name="ann", mine={"a": None}),
        says("assistant", "", function_call=CALL["function"], tool_calls=None, type="message"),
        says("function", None, name="bash"),
        {"role": "assistant"},
    ]

    assert json.dumps(check_messages(messages)) == json.dumps(messages)


@pytest.mark.parametrize("api", APIS)
def test_sdk_objects_give_the_same_messages_as_dicts(api):
    assert check_messages(SdkObject(**each) for each in APIS[api]) == check_messages(APIS[api])


@pytest.mark.parametrize(("first", "second"), list(itertools.product(APIS, repeat=2)))
def test_normalising_is_idempotent_and_a_longer_history_begins_with_the_shorter(first, second):
    history = [*APIS[first], *APIS[second][1:], *OPENAI]
    whole = check_messages(history)

    assert [message["role"] for message in whole[:4]] == ["user", "assistant", "tool", "assistant"]
    for end in range(1, len(history) + 1):
        # The items of one response arrive together.
        if history[end - 1].get("type") != "reasoning":
            beginning = check_messages(history[:end])
            assert beginning == whole[: len(beginning)]
            assert check_messages(beginning + history[end:]) == whole


def test_parallel_responses_calls_are_one_message():
    calls = [RESPONSES[2] | {"call_id": each} for each in "ab"]

    assert [[call.id for call in calls_of(message)] for message in check_messages(calls)] == [["a", "b"]]


def test_results_come_before_the_words_that_a_user_turn_adds():
    checked = check_messages([says("user", [*text("Then stop."), tool_result("c1", "OK")])])

    assert checked == [says("tool", "OK", tool_call_id="c1"), says("user", "Then stop.")]


@pytest.mark.parametrize(
    "items",
    [
        [{"type": "mcp_call", "id": "s", "name": "search", "arguments": "{}", "error": "Timed out"}],
        [
            says(
                "assistant",
                [
                    {"type": "server_tool_use", "id": "s", "name": "search", "input": {}},
                    {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"type": "search_error"}},
                ],
            )
        ],
    ],
)
def test_a_tool_that_ran_at_the_provider_is_a_call_with_a_result(items):
    reply, result = check_messages(items)

    assert (calls_of(reply), result["tool_call_id"], result["is_error"]) == ([("s", "search", "{}")], "s", True)


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QUJD"}},
        {"type": "image", "base64": "QUJD", "mime_type": "image/png"},
        {"type": "image", "data": "QUJD", "mimeType": "image/png"},
        {"type": "input_image", "image_url": "data:image/png;base64,QUJD"},
    ],
)
def test_images_become_image_url_parts(block):
    assert check_messages([says("user", [block])]) == [says("user", [PNG])]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("Hello", "it is text, not an object"),
        (says("tool", "a", tool_call_id=["c1"]), "call id that is a list"),
        (says("assistant", None, tool_calls=[CALL | {"id": {}}]), "call id that is an object"),
        (says("assistant", None, tool_calls=[{"function": {"name": 3}}]), "function.name"),
        (says("tool", "a", name=3), "its name is a number, not text"),
        (says("tool", "a", exit_code="1"), "its exit_code is text"),
        (says("robot", text("a", "input_text")), "its role is 'robot'"),
        (says("user", [{"type": "hologram"}]), "unknown type: hologram"),
        ({"type": "item_reference", "id": "msg_1"}, "unknown type: item_reference"),
    ],
)
def test_a_bad_message_is_refused_with_its_position_and_cause(message, cause):
    with pytest.raises(InvalidInputError, match=f"message 5: .*{cause}"):
        check_messages([*RESPONSES, message])


def test_anthropic_and_built_in_tools_become_openais_and_openais_stay():
    own = [{"type": "function", "function": {"name": "a"}}, {"name": "b", "parameters": {}}]
    others = [{"name": "c", "input_schema": {"type": "object"}, "cache_control": {}}, {"type": "web_search"}]

    assert check_tools(own + others) == [
        *own,
        {"type": "function", "function": {"name": "c", "parameters": {"type": "object"}}},
        {"type": "function", "function": {"name": "web_search"}},
    ]


def test_too_many_messages_are_refused_with_both_numbers():
    with pytest.raises(InvalidInputError, match="250,000 messages; the limit is 200,000"):
        check_messages([OPENAI[0]] * 250_000)


def test_an_endless_history_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_MESSAGES", 50)

    with pytest.raises(InvalidInputError, match="51 messages; the limit is 50"):
        check_messages(itertools.repeat(OPENAI[0]))


def test_nesting_is_accepted_up_to_the_limit():
    assert len(check_messages([says("user", "a", extra=nested(99))])) == 1
    with pytest.raises(InvalidInputError, match="message 0 is nested 101 levels deep; the limit is 100"):
        check_messages([says("user", "a", extra=nested(100))])
    with pytest.raises(InvalidInputError, match="tools is nested 102 levels deep"):
        check_tools([{"name": "a", "parameters": nested(100)}])


def test_the_byte_limit_holds_for_requests_and_transcripts_but_not_for_corpora(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    messages = [says("user", "a" * 600)] * 2
    (tmp_path / "plain").write_text(json.dumps(messages))
    (tmp_path / "packed").write_bytes(gzip.compress(json.dumps(messages).encode()))

    for refused in (
        lambda: check_messages(messages),
        lambda: check_tools([{"name": "a" * 1200}]),
        lambda: read_transcript(tmp_path / "plain"),
        lambda: read_transcript(tmp_path / "packed"),
    ):
        with pytest.raises(InvalidInputError, match=r"1,2\d\d bytes; the limit is 1,000"):
            refused()
    assert read_json_values(tmp_path / "packed") == [messages]
