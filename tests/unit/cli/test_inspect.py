import json

import pytest
from typer.testing import CliRunner

from remory.cli.main import app
from tests.support.logs import LOGS


@pytest.fixture
def inspect(tmp_path):
    def inspect(log, *flags):
        (tmp_path / "log").write_text(json.dumps(log))
        return CliRunner().invoke(app, ["inspect", str(tmp_path / "log"), *flags])

    return inspect


def test_json_has_the_messages_the_ledger_and_what_was_left_out(inspect):
    shown = json.loads(inspect([*LOGS["claude-code"], {"type": "hologram"}], "--json").stdout)

    assert (shown["format"], len(shown["messages"]), shown["conversations"]) == ("claude-code", 4, 1)
    assert [(entry["target"], entry["status"], entry["position"]) for entry in shown["ledger"]] == [
        ("make docs", "failed", 2)
    ]
    assert (shown["skipped"], shown["unknown"]) == ({"file-history-snapshot": 1}, {"hologram": 1})


def test_the_overview_is_on_stdout_and_notes_are_on_stderr(inspect):
    result = inspect([LOGS["anthropic"], LOGS["sharegpt"]])

    assert all(words in result.stdout for words in ("anthropic", "bash 1", "make docs"))
    assert "--conversation N" in result.stderr
    assert "sharegpt" in inspect([LOGS["anthropic"], LOGS["sharegpt"]], "--conversation", "2").stdout


def test_bad_input_exits_with_2_and_one_json_object(inspect):
    result = inspect({"name": "my-package"}, "--json")

    assert (result.exit_code, json.loads(result.stdout)["error_type"]) == (2, "InvalidInputError")
