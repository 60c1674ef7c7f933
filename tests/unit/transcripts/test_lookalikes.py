"""A log that resembles a known format is read rightly, or refused with the true cause."""

import json
import re

import pytest
from typer.testing import CliRunner

from remory.cli.main import app
from tests.support.logs import CALL, LOGS, OPENAI, claude, pi, rollout, says, text
from tests.support.paths import DATA

FIELD = DATA / "field"
EXPECTED = json.loads((FIELD / "expected.json").read_text())
ASK = says("user", "Go")


def inspect(path):
    result = CliRunner().invoke(app, ["inspect", str(path), "--json"])
    return result.exit_code, json.loads(result.stdout)


@pytest.mark.parametrize(
    ("name", "log_format", "roles"),
    [
        ("converse-blocks.json", "converse", "system user assistant tool"),
        ("typed-records.jsonl", "events", "system user assistant tool"),
        ("ai-sdk-ui.json", "ai-sdk", "user assistant tool assistant"),
        ("wrapped-blocks.jsonl", "events", "user assistant tool"),
        ("typed-turns.json", "gemini-cli", "user assistant"),
    ],
)
def test_the_field_logs_are_read_with_every_turn_and_their_failures(name, log_format, roles):
    exit_code, shown = inspect(FIELD / name)
    failed = [entry["target"] for entry in shown["ledger"] if entry["status"] == "failed"]
    expected = EXPECTED[name].get("ledger_open", [])

    assert (exit_code, shown["format"], shown["unknown"]) == (0, log_format, {})
    assert [message["role"] for message in shown["messages"]] == roles.split()
    assert len(failed) == len(shown["ledger"]) == len(expected)
    assert all(part in target for part, target in zip(expected, failed, strict=True))


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ([{"type": "system", "content": "Hi"}, {"type": "user_input", "text": "Go"}], "line 2: its type 'user_input'"),
        ([ASK, {"type": "tool_use", "tool_name": "ls", "parameters": {"path": "."}}], "line 2: its type 'tool_use'"),
        ([*LOGS["events typed"], {"type": "ToolOutput", "output": "a.py"}], "line 5: its type 'ToolOutput'"),
        ([*LOGS["claude-code"], {"type": "note", "data": ASK}], "line 7: its type 'note'"),
        ([*LOGS["pi"], pi("5", "4", says("tool", "a.py"))], "line 6: its type 'tool message'"),
        ([*rollout(ASK), {"type": "turn", "payload": ASK}], "line 2: its type 'turn'"),
        ([*LOGS["gemini-cli lines"], {"id": "9", "type": "model", "content": "Hi"}], "line 9: its type 'model'"),
        ([ASK, says("assistant", "", toolCalls=[CALL])], "line 2: its toolCalls are in a form"),
        ([ASK, says("user", "", tool_results=[{"output": "a.py"}])], "line 2: its tool_results are in a form"),
        ([ASK, says("user", "a.py", tool_call_id="c1")], "line 2: it is a user's turn with a tool_call_id"),
        ([{"type": "user", "content": "a.py", "tool_call_id": "c1"}], "line 1: it is a user's turn"),
        ([{"request": {"messages": [ASK, says("assistant", "", toolCalls=[CALL])]}}], "its toolCalls"),
        ([ASK, says("user", [{"type": "function_result", "value": "a.py"}])], "line 2: .* 'function_result'"),
        ([ASK, says("assistant", [{"functionCall": {"name": "ls"}}])], "line 2: .* 'functionCall'"),
        ([claude("1", None, "user", "Go"), {"type": "assistant", "message": OPENAI[1]}], "line 2: its tool_calls"),
        ([{"from": "human", "value": "Go"}, {"from": "gpt", "body": "No"}], "line 2: it has no value"),
        ([{"from": "ann@example.com", "text": "Lunch?"}], "not recognised"),
        ([{"record_type": "invoice", "total": 3}], "not recognised"),
        ([{"type": "init", "items": []}, {"type": "said", "words": "Go"}], "not recognised"),
        ([{"messages": [{"type": "said", "words": "Go"}]}], "no reader knows its records, whose types are said"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_lost_or_misread_is_refused_by_name(tmp_path, log, cause):
    (tmp_path / "log").write_text("\n".join(map(json.dumps, log)))
    exit_code, shown = inspect(tmp_path / "log")

    assert exit_code == 2
    assert re.search(cause, shown["error"])


@pytest.mark.parametrize(
    "log",
    [
        [*LOGS["claude-code"], {"type": "tool_use_summary", "summary": "Ran make"}],
        [*LOGS["claude-code"], {"type": "banner", "content": "Welcome"}],
        [*LOGS["pi"], {"type": "turn_end", "message": says("assistant", text("Done")), "toolResults": [{}]}],
        [OPENAI[0], OPENAI[1] | {"toolCalls": [CALL]}, *OPENAI[2:]],
    ],
)
def test_bookkeeping_and_repeated_calls_are_no_reason_to_refuse(tmp_path, log):
    (tmp_path / "log").write_text(json.dumps(log))
    exit_code, shown = inspect(tmp_path / "log")

    assert (exit_code, len(shown["messages"])) == (0, 4)
