"""The todo list is shown as it last stood, whichever tool keeps it."""

import pytest

from tests.support.notes import chatter, context_of, tool

LISTED = tool("a", "todo_write", "ok", todos=[{"id": 1, "title": "Read"}, {"id": 2, "title": "Mend"}])


def plan_after(*turns):
    text = context_of([*turns, *chatter(25)])
    return [line for line in text.partition("Your plan:")[2].splitlines() if line.startswith("- [")]


def test_an_emptied_list_is_gone():
    assert plan_after(*LISTED, *tool("b", "todo_write", "ok", todos=[])) == []


@pytest.mark.parametrize("change", [{"updates": [{"id": 1, "status": "done"}]}, {"todo_id": 1, "state": "done"}])
def test_a_change_of_status_keeps_the_other_items(change):
    assert plan_after(*LISTED, *tool("b", "todo_update", "ok", **change)) == ["- [done] Read", "- [pending] Mend"]


@pytest.mark.parametrize("name", ["todoist_create_task", "add_todo"])
def test_an_items_labels_do_not_replace_the_list(name):
    added = tool("b", name, "ok", content="Buy milk", labels=["home"])

    assert plan_after(*LISTED, *added) == ["- [pending] Read", "- [pending] Mend"]


def test_an_id_that_came_as_json_finds_its_item():
    created = tool("a", "TaskCreate", {"task": {"id": "7"}}, subject="Mend")
    closed = tool("b", "TaskUpdate", "ok", taskId="7", status="completed")

    assert plan_after(*created, *closed) == ["- [completed] Mend"]


def test_a_list_in_an_unknown_form_is_shown_as_its_call():
    assert "Mend totals" in context_of([*tool("a", "write_todos", "ok", todos=[{"was": "Mend totals"}]), *chatter(25)])
