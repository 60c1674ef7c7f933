"""The notes show no file as current that may not be, and no value other than as it was."""

import pytest

from remory.context.notes.note import short_pieces
from remory.context.notes.values import labelled_values
from tests.support.histories import call, calls, result
from tests.support.notes import chatter, context_of, tool


def after_a_view(command, exit_code=0):
    viewed = [calls(call("a", "cat sums.py")), result("a", "total = old_value\n")]
    ran = [calls(call("b", command)), result("b", "") | {"exit_code": exit_code}]
    return context_of([*viewed, *ran, *chatter(25)])


@pytest.mark.parametrize("command", ["git checkout -- sums.py", "git stash", "ruff format .", "git apply fix.diff"])
def test_a_view_is_doubted_after_a_command_that_rewrites_files(command):
    assert "cat sums.py (the file may have changed at #5)" in after_a_view(command)


def test_a_view_is_doubted_after_a_command_that_failed_past_its_edit():
    assert "cat sums.py (the file may have changed at #5)" in after_a_view("sed -i s/a/b/ sums.py && pytest", 1)


@pytest.mark.parametrize("command", ["git checkout other.py", "git stash list", "black --check .", "grep -r format ."])
def test_a_view_is_not_doubted_without_cause(command):
    assert "cat sums.py\n" in after_a_view(command)


def test_writing_a_namesake_in_another_folder_does_not_drop_a_file():
    read = tool("a", "read_file", "LIMIT = top_level\n", path="utils.py")
    written = tool("b", "write_file", "File written successfully", path="tests/utils.py", content="B = 1")

    assert "LIMIT = top_level" in context_of([*read, *written, *chatter(25)])


def test_a_record_keeps_its_digits_and_a_text_cannot_add_a_field():
    order = '{"id": "A17", "total": 19.90, "rate": 0.12345678901234567891, "note": "a\\", total: \\"5"}'

    text = context_of([*tool("a", "get_order", order), *chatter(25)])

    assert 'total 19.90, rate 0.12345678901234567891, note: "a\\", total: \\"5"' in text


@pytest.mark.parametrize("value", ["1,234,567.89", "https://a.test/report?part=" + "a1-" * 120])
@pytest.mark.parametrize("indent", [0, 114, 116, 118])
def test_a_long_line_is_not_cut_inside_a_value(value, indent):
    line = f"{'a ' * indent}{value} {'b ' * 200}"
    pieces = list(short_pieces(line))

    assert "".join(pieces) == line
    assert any(value in piece for piece in pieces)


@pytest.mark.parametrize("value", ["https://a.test/view?id=4417&tab=2", "ann+shop@a.test", "/data/résumé_v2.pdf"])
def test_a_mention_has_the_whole_value(value):
    assert {text for _, text in labelled_values(f"sent {value} today", "")} == {f"sent {value}"}
