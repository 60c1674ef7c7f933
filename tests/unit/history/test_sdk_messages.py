"""Converse and AI SDK messages, as `Client.compact` is given them."""

import pytest

from remory.errors import InvalidInputError
from remory.history.checks import check_messages, check_tools
from remory.history.messages import calls_of, text_of
from tests.support.logs import AI_SDK, AI_SDK_UI, CONVERSE, GEMINI, INVOCATION, SDK_CALL, STEP, UI_CALL, says, text

PNG = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}}


def ui_reply(*parts):
    return {"id": "1", "role": "assistant", "parts": list(parts)}


def outline(messages):
    return [(each["role"], text_of(each), [call.id for call in calls_of(each)]) for each in check_messages(messages)]


@pytest.mark.parametrize("history", [CONVERSE, AI_SDK, AI_SDK_UI])
def test_calls_and_failures_are_kept_and_converted_messages_may_come_first(history):
    whole = check_messages(history)

    assert [message["role"] for message in whole] == ["user", "assistant", "tool", "assistant"]
    assert (calls_of(whole[1])[0].id, whole[2]["tool_call_id"], whole[2]["is_error"]) == ("c1", "c1", True)
    for end in range(1, len(history) + 1):
        assert check_messages(check_messages(history[:end]) + history[end:]) == whole


@pytest.mark.parametrize(
    "message",
    [
        says("user", [{"image": {"format": "png", "source": {"bytes": "QUJD"}}}]),
        says("user", [{"image": {"format": "png", "source": {"bytes": b"ABC"}}}]),
        says("user", [{"type": "image", "image": "QUJD", "mediaType": "image/png"}]),
        says("user", [{"type": "file", "data": "QUJD", "mediaType": "image/png"}]),
        {"role": "user", "parts": [{"type": "file", "mediaType": "image/png", "url": PNG["image_url"]["url"]}]},
        says("user", None, experimental_attachments=[{"contentType": "image/png", "url": PNG["image_url"]["url"]}]),
    ],
)
def test_images_become_image_url_parts(message):
    assert check_messages([message]) == [says("user", [PNG])]


def test_a_converse_result_may_be_json_and_says_nothing_of_an_outcome_without_a_status():
    result = {"toolResult": {"toolUseId": "c1", "content": [{"json": {"left": 3}}]}}

    assert check_messages([says("user", [result, {"text": "Then stop."}])]) == [
        says("tool", '{"left": 3}', tool_call_id="c1"),
        says("user", "Then stop."),
    ]


def test_converse_tools_become_openais():
    tools = [{"toolSpec": {"name": "a", "inputSchema": {"json": {"type": "object"}}}}, {"cachePoint": {}}]

    assert check_tools(tools) == [{"type": "function", "function": {"name": "a", "parameters": {"type": "object"}}}]


@pytest.mark.parametrize(
    ("fields", "content", "is_error"),
    [
        ({"output": {"type": "json", "value": {"left": 3}}}, '{"left": 3}', None),
        ({"output": {"type": "error-json", "value": {"code": 5}}}, '{"code": 5}', True),
        ({"output": {"type": "execution-denied", "reason": "Not now"}}, "The call was denied: Not now", True),
        (
            {"output": {"type": "content", "value": [{"type": "media", "data": "QUJD", "mediaType": "image/png"}]}},
            [PNG],
            None,
        ),
        ({"result": "No", "isError": True}, "No", True),
    ],
)
def test_each_kind_of_model_result_is_read(fields, content, is_error):
    [result] = check_messages([says("tool", [{"type": "tool-result", **SDK_CALL, **fields}])])

    assert (result["tool_call_id"], result["content"], result.get("is_error")) == ("c1", content, is_error)


@pytest.mark.parametrize(
    ("fields", "results"),
    [
        ({"state": "output-available", "output": {"left": 3}}, [('{"left": 3}', None)]),
        ({"state": "output-denied", "approval": {"approved": False}}, [("The call was denied.", True)]),
        ({"state": "output-available", "output": "Half", "preliminary": True}, []),
        ({"state": "approval-requested", "approval": {"id": "a"}}, []),
        ({"type": "dynamic-tool", "toolName": "bash", "state": "input-available"}, []),
    ],
)
def test_a_ui_call_has_a_result_only_once_it_has_ended(fields, results):
    reply, *answers = check_messages([ui_reply(UI_CALL | fields)])

    assert [call.name for call in calls_of(reply)] == ["bash"]
    assert [(each["content"], each.get("is_error")) for each in answers] == results


def test_a_ui_reply_is_split_into_its_steps_whichever_way_they_are_written():
    first = INVOCATION | {"result": "A", "step": 0}
    second = INVOCATION | {"toolCallId": "c2", "result": "B", "step": 1}
    parts = [{"type": "tool-invocation", "toolInvocation": each} for each in (first, second)]
    marked = [STEP, parts[0], STEP, parts[1], {"type": "data-progress", "data": 1}, STEP, *text("Done")]
    expected = [
        *[("assistant", "", ["c1"]), ("tool", "A", [])],
        *[("assistant", "", ["c2"]), ("tool", "B", [])],
        ("assistant", "Done", []),
    ]

    assert outline([says("assistant", "Done", toolInvocations=[first, second])]) == expected
    assert outline([says("assistant", "Done", toolInvocations=[first, second], parts=marked)]) == expected


def test_a_ui_message_of_text_alone_stays_the_openai_message_that_it_also_is():
    messages = [says("user", "Go", id="1", parts=text("Go"))]

    assert check_messages(messages) == messages


@pytest.mark.parametrize("message", [GEMINI[0], GEMINI[1] | {"role": "assistant"}])
def test_geminis_messages_are_refused_by_name(message):
    with pytest.raises(InvalidInputError, match="Gemini's are read only from a log file"):
        check_messages([message])
