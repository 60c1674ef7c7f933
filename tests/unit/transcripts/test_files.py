import gzip
import io
import json
import sys
import zlib
from pathlib import Path

import pytest

from remory.errors import InvalidInputError
from remory.transcripts.files import read_json_values, read_text, read_transcript
from tests.support.histories import history, user

MESSAGES = history(1, task="Répare 明細書\u2028 now")
TOOLS = [{"type": "function", "function": {"name": "run"}}]
DOCUMENT = json.dumps(MESSAGES, indent=2, ensure_ascii=False)
LINES = "\n".join(json.dumps(message, ensure_ascii=False) for message in MESSAGES)


def read(tmp_path, data, conversation=None):
    path = tmp_path / "log"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return read_transcript(path, conversation)


@pytest.mark.parametrize("text", [DOCUMENT, LINES], ids=["json", "jsonl"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: gzip.compress(text.encode(), mtime=0),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode("utf-16-le"),
        lambda text: f"// My agent, /* first */ run\n{text}\n/* The\nend */".encode(),
        lambda text: f"```json\n{text}\n```".encode(),
        lambda text: text.replace('agent."', 'agent.",\xa0').encode(),
        lambda text: ("\n\n" + text.replace("\n", "\n \n") + "\n\x1a").encode(),
    ],
)
def test_however_it_was_saved_the_history_is_the_same(tmp_path, text, save):
    transcript = read(tmp_path, save(text))

    assert (transcript.messages, transcript.tools, transcript.warnings) == (MESSAGES, [], [])


def test_windows_1252_is_read_with_a_note(tmp_path):
    transcript = read(tmp_path, '[{"role": "user", "content": "Répare “ça”"}]'.encode("cp1252"))

    assert transcript.messages == [user("Répare “ça”")]
    assert "Windows-1252" in transcript.notes[0]


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(LINES.encode("utf-16"), mtime=0))))

    assert read_transcript(Path("-")).messages == MESSAGES


def test_what_looks_like_a_comment_inside_a_string_stays(tmp_path):
    words = 'See https://example.com/*a*/ and "[1,]" \\'

    assert read(tmp_path, json.dumps([user(words)])[:-1] + ",] // mine").messages == [user(words)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("escaped", [True, False])
def test_a_live_log_may_stop_at_any_byte_of_its_last_line(tmp_path, encoding, escaped):
    last = json.dumps(user('明 😀 "q"') | {"more": [True, False, None, -1.5e-30]}, ensure_ascii=escaped)
    whole = f"{LINES}\n{last}".encode(encoding)

    for size in range(len(f"{LINES}\n{{".encode(encoding)), len(whole)):
        transcript = read(tmp_path, whole[:size])
        assert (transcript.messages, transcript.notes) == (MESSAGES, ["Line 5, the last, is cut off and was left out."])


def test_a_gzip_stream_that_is_still_being_written_gives_what_it_has(tmp_path):
    stream = zlib.compressobj(wbits=31)
    transcript = read(tmp_path, stream.compress(LINES[:-9].encode()) + stream.flush(zlib.Z_SYNC_FLUSH))

    assert transcript.messages == MESSAGES[:-1]
    assert "gzip stream is cut off" in transcript.notes[0]


def test_training_data_may_not_be_cut_off(tmp_path):
    (tmp_path / "log").write_bytes(LINES[:-9].encode())

    with pytest.raises(InvalidInputError, match="log, line 4: not JSON: it is cut off"):
        read_json_values(tmp_path / "log")


@pytest.mark.parametrize("join", [json.dumps, lambda runs: "\n".join(map(json.dumps, runs))], ids=["json", "jsonl"])
@pytest.mark.parametrize("wrap", [list, lambda messages: {"id": 1, "messages": messages}], ids=["bare", "wrapped"])
def test_of_several_conversations_the_first_is_read_and_any_can_be_picked(tmp_path, join, wrap):
    data = join([wrap(MESSAGES), wrap([user("Another.")])])
    first = read(tmp_path, data)
    second = read(tmp_path, data, conversation=2)

    assert (first.messages, first.conversations) == (MESSAGES, 2)
    assert "--conversation N" in first.notes[0]
    assert (second.messages, second.notes) == ([user("Another.")], [])
    with pytest.raises(InvalidInputError, match="no conversation 3; choose from 1 to 2"):
        read(tmp_path, data, conversation=3)


def test_a_request_body_brings_its_tools(tmp_path):
    transcript = read(tmp_path, json.dumps({"model": "m", "messages": MESSAGES, "tools": TOOLS}))

    assert (transcript.format, transcript.messages, transcript.tools) == ("openai-chat", MESSAGES, TOOLS)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "empty"),
        ("[]", "no messages"),
        ("42", "not recognised"),
        ('{"name": "my-package"}', "not recognised"),
        (DOCUMENT[:-9], r"line \d+, column"),
        (LINES.replace('now"}', 'now"'), "line 2, column .* not closed"),
        (LINES + "\nTraceback", "line 5, column 1: not JSON"),
        (LINES + '\n\n{"role": "user", "content": 7}', "line 6: its content is a number"),
        ("[" * 100_000, "nested hundreds of levels deep; the limit is 100"),
        (bytes(range(256)) * 4, "it is binary, or text in an unknown encoding"),
        (gzip.compress(DOCUMENT.encode(), mtime=0)[:-20], "gzip stream is cut off"),
        (gzip.compress(DOCUMENT.encode(), mtime=0)[:-8] + bytes(8), "cannot be read"),
        (json.dumps({"messages": "hello"}), "messages is text, not a list"),
        (json.dumps({"messages": MESSAGES, "tools": [{}]}), "tool 0"),
        ('[{"role": "user", "content": "a"}, {"role": "robot", "content": "b"}]', "message 1: its role is 'robot'"),
        ('[{"role": "user", "content": [{"type": "tool_result"}]}]', "message 0: it has no tool_use_id"),
        ('[{"role": "user", "content": [{"type": "text"}]}]', "no text"),
        ('[{"role": "user", "content": 7}]', "content is a number"),
        ('[{"role": "user", "text": "hello"}]', "no content"),
        ('[{"role": "assistant", "tool_calls": [{"name": "run"}]}]', "function.name"),
        ('[{"role": "user", "content": "a", "score": NaN}]', "message 0 cannot be written as JSON"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files_name_the_file_and_the_cause(tmp_path, data, cause):
    with pytest.raises(InvalidInputError, match=cause) as caught:
        read(tmp_path, data)

    assert str(tmp_path / "log") in str(caught.value)


def test_a_missing_file_or_a_folder_is_bad_input(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(InvalidInputError, match="cannot be read"):
            read_text(path)
