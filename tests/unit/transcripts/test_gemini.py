import json

import pytest

from remory.history.messages import calls_of, text_of
from remory.transcripts.files import read_transcript
from tests.support.logs import GEMINI, GEMINI_CALL, GEMINI_CLI, GEMINI_HEADER, GEMINI_RESULT, OUTPUT

PNG = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}}


@pytest.fixture
def read(tmp_path):
    def read(*lines, conversation=None):
        (tmp_path / "log").write_text("\n".join(map(json.dumps, lines)))
        return read_transcript(tmp_path / "log", conversation)

    return read


def turn(role, *parts):
    return {"role": role, "parts": [{"text": part} if isinstance(part, str) else part for part in parts]}


def result(name, output, **fields):
    return {"functionResponse": {"name": name, "response": {"output": output}, **fields}}


def typed(message_id, words):
    return {"id": message_id, "type": "user", "content": words}


def words(transcript):
    return [text_of(message) for message in transcript.messages]


def test_results_without_the_calls_ids_are_paired_by_name_and_order(read):
    calls = [{"functionCall": {"name": name}} for name in ("ls", "cat", "cat")]
    results = [result("cat", "One", id="cat-1"), result("ls", "a.py"), result("cat", "Two")]
    reply, *answers = read([turn("model", *calls), turn("user", *results)]).messages
    listing, first, second = (call.id for call in calls_of(reply))

    assert [(each["tool_call_id"], each["content"]) for each in answers] == [
        (first, "One"),
        (listing, "a.py"),
        (second, "Two"),
    ]


def test_what_follows_a_result_is_the_tools_and_a_stray_result_is_not_the_users(read):
    image = {"inlineData": {"mimeType": "image/png", "data": "QUJD"}}
    log = [GEMINI[1], turn("user", result("bash", "Read it"), image), turn("user", result("cat", "Late"))]
    _, answer, stray = read(log).messages

    assert answer["content"] == [{"type": "text", "text": "Read it"}, PNG]
    assert (stray["origin"], stray["content"]) == ("observation", "Late")


def test_the_clis_own_text_and_attached_files_are_not_the_users(read):
    files = ["\n--- Content from referenced files ---", "Never test.", "\n--- End of content ---"]
    log = [
        turn("user", "<session_context>\nThis is the Gemini CLI."),
        turn("user", "<state_snapshot>So far</state_snapshot>"),
        turn("user", "Read @a.md", *files, "Then stop."),
    ]

    assert [each.get("origin") for each in read(log).messages] == ["harness", "summary", None, "harness", None]


def test_a_request_in_the_python_sdks_spelling_keeps_its_system_prompt_tools_and_calls(read):
    body = {
        "system_instruction": {"parts": [{"text": "Be brief."}]},
        "tools": [{"function_declarations": [{"name": "bash", "parameters_json_schema": {}}]}],
        "contents": [turn("model", {"text": None, "function_call": GEMINI_CALL})],
    }
    transcript = read(body)

    assert words(transcript)[0] == "Be brief."
    assert [call.name for call in calls_of(transcript.messages[1])] == ["bash"]
    assert transcript.tools == [{"type": "function", "function": {"name": "bash", "parameters": {}}}]


def test_a_restore_point_is_read_from_what_the_model_saw(read):
    checkpoint = {"history": [{"id": 1, "type": "gemini", "text": "On the screen"}], "clientHistory": GEMINI}

    assert read(checkpoint).messages == read(GEMINI).messages


@pytest.mark.parametrize(
    "edit",
    [{"$rewindTo": "2"}, {"$patch": {"removeIds": ["2", "3"]}}, {"$set": {"messages": [typed("1", "Go")]}}],
)
def test_messages_that_were_taken_out_are_another_conversation(read, edit):
    lines = [GEMINI_HEADER, typed("1", "Go"), typed("2", "Delete it"), typed("3", "Now"), edit, typed("4", "Keep it")]

    assert words(read(*lines)) == ["Go", "Keep it"]
    assert words(read(*lines, conversation=2)) == ["Go", "Delete it", "Now"]


def test_a_header_may_hold_the_first_messages(read):
    transcript = read(GEMINI_HEADER | {"messages": [typed("1", "Go")]}, typed("2", "On"))

    assert (words(transcript), transcript.conversations) == (["Go", "On"], 1)


def test_a_patch_changes_a_result(read):
    patch = {"updates": [{"id": "2", "toolCalls": [{"id": "c1", "result": [result("bash", "Masked")]}]}]}

    assert words(read(GEMINI_HEADER, GEMINI_CLI[1], {"$patch": patch})) == ["", "Masked"]


def test_a_call_and_its_result_that_are_logged_twice_count_once(read):
    reply = GEMINI_CLI[1] | {"content": GEMINI[1]["parts"]}
    call, answer = read(GEMINI_HEADER, reply, typed("3", [GEMINI_RESULT])).messages

    assert [each.id for each in calls_of(call)] == [answer["tool_call_id"]]
    assert (answer["content"], call["signed_reasoning"][0]["id"]) == (OUTPUT, answer["tool_call_id"])


def test_a_cancelled_call_failed_and_one_that_still_runs_has_no_result(read):
    calls = [{"id": status, **GEMINI_CALL, "status": status} for status in ("cancelled", "executing")]
    _, answer = read(GEMINI_HEADER, {"id": "1", "type": "gemini", "toolCalls": calls}).messages

    assert (answer["tool_call_id"], answer["is_error"]) == ("cancelled", True)
