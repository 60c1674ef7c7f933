import gzip
import json

import pytest

from remory.errors import InvalidInputError
from remory.history.files import read_history, read_text
from tests.support.histories import history

MESSAGES = history(1, task="Répare 明細書\u2028 now")
TOOLS = [{"type": "function", "function": {"name": "run"}}]
DOCUMENT = json.dumps(MESSAGES, indent=2, ensure_ascii=False)
LINES = "\n".join(json.dumps(message, ensure_ascii=False) for message in MESSAGES)


def read(tmp_path, data):
    path = tmp_path / "log"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return read_history(path)


@pytest.mark.parametrize("text", [DOCUMENT, LINES], ids=["json", "jsonl"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: ("\n\n" + text.replace("\n", "\n \n") + "\n\x1a").encode(),
    ],
)
def test_however_it_was_saved_the_history_is_the_same(tmp_path, text, save):
    assert read(tmp_path, save(text)) == (MESSAGES, [])


def test_a_request_body_brings_its_tools(tmp_path):
    assert read(tmp_path, json.dumps({"model": "m", "messages": MESSAGES, "tools": TOOLS})) == (MESSAGES, TOOLS)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "empty"),
        ("[]", "no messages"),
        ("42", "not recognised"),
        ('{"steps": []}', "not recognised"),
        (LINES[:-9], "line 4, column"),
        (DOCUMENT + DOCUMENT, "2 conversations"),
        ("[" * 100_000, "recursion"),
        (DOCUMENT.encode("cp1252", "ignore"), "line 8: not valid utf-8"),
        (gzip.compress(DOCUMENT.encode())[:-20], "cannot be read"),
        (json.dumps({"system": "Be brief.", "messages": MESSAGES}), "would be lost"),
        (json.dumps({"messages": "hello"}), "must be a list"),
        (json.dumps({"messages": MESSAGES, "tools": [{}]}), "tool 0"),
        ('[{"role": "user", "content": "a"}, {"role": "robot", "content": "b"}]', "message 1 .* role is 'robot'"),
        ('[{"role": "user", "content": [{"type": "tool_result"}]}]', "unknown type 'tool_result'"),
        ('[{"role": "user", "content": [{"type": "text"}]}]', "no text"),
        ('[{"role": "user", "content": 7}]', "content is a int"),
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
