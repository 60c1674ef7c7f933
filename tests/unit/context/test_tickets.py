"""A ticket is the agent's brief while it is open, and history once the agent has closed it."""

import pytest

from remory.context.notes.working_set import steps_in
from tests.support.histories import history
from tests.support.notes import chatter, context_of, tool

TICKET = "Status: OPEN\nTotals are wrong on leap days.\nRound half to even."


def bash(call_id, command, output="ok"):
    return tool(call_id, "bash", output, command=command)


def first_step(*turns):
    return steps_in([*history(0), *turns], 2)[0]


@pytest.mark.parametrize(
    ("lookup", "closing"),
    [
        ("gh issue view 88", "gh issue close 88 --comment 'Fixed by 91'"),
        ("gh issue view '#88' --comments", "git push && gh issue close 87 88"),
        ("bd show app-fum.1 2>&1", "bd close app-fum.1 2>&1"),
        ("bd show app-fum.1", "bd update app-fum.1 --status=closed"),
        ("issues show 88", "issues resolved 88"),
    ],
)
def test_a_command_closes_a_ticket(lookup, closing):
    assert first_step(*bash("t", lookup, TICKET), *bash("c", closing)).is_closed


@pytest.mark.parametrize(
    "command",
    [
        "gh issue close 89 --comment 88",
        "gh issue close 881",
        "gh issue comment 88 --body done",
        "gh issue edit 88 --state open",
        "echo 'gh issue close 88'",
        "gh issue close 88 -R acme/web",
        "gh pr close 88",
        "task done 88",
        "gh issue close 88 --dry-run",
        "gh issue close 88 && gh issue reopen 88",
    ],
)
def test_other_commands_leave_it_open(command):
    assert first_step(*bash("t", "gh issue view 88", TICKET), *bash("c", command)).closed_at == {}


@pytest.mark.parametrize(
    ("name", "arguments", "is_closed"),
    [
        ("close_issue", {"number": 88}, True),
        ("update_issue", {"issue_number": "88", "state": "closed"}, True),
        ("update_issue", {"issue_number": 88, "title": "Done"}, False),
        ("close_issue", {"number": 88, "repo": "web"}, False),
        ("mcp__other__close_issue", {"number": 88}, False),
        ("resolve_issue_comment", {"issue_id": 88}, False),
        ("list_issues", {"number": 88, "state": "closed"}, False),
        ("close_tab", {"id": 88}, False),
    ],
)
def test_a_tool_closes_a_ticket(name, arguments, is_closed):
    lookup = tool("t", "get_issue", TICKET, number=88)

    assert first_step(*lookup, *tool("c", name, "ok", **arguments)).is_closed == is_closed


def test_a_close_that_failed_leaves_it_open():
    asked, refused = bash("c", "gh issue close 88", "permission denied")

    assert first_step(*bash("t", "gh issue view 88", TICKET), asked, refused | {"exit_code": 1}).is_current_ticket


@pytest.mark.parametrize(
    ("command", "output"),
    [("pytest -q && gh issue close 88; git status", "1 failed"), ("gh issue close 88 | tail", "Could not resolve")],
)
def test_a_failure_that_the_exit_code_hides_leaves_it_open(command, output):
    asked, answer = bash("c", command, output)

    assert not first_step(*bash("t", "gh issue view 88", TICKET), asked, answer | {"exit_code": 0}).is_closed


def test_a_variable_names_no_ticket():
    assert not first_step(*bash("t", "gh issue view $i", TICKET), *bash("c", "gh issue close $i")).is_closed


@pytest.mark.parametrize(("state", "is_closed"), [("CLOSED", True), ("OPEN", False)])
def test_a_look_after_the_close_settles_it(state, is_closed):
    turns = [*bash("c", "gh issue close 88"), *bash("t", "gh issue view 88", f"state: {state}\nTotals are wrong.")]

    assert steps_in([*history(0), *turns], 2)[-1].is_closed == is_closed


@pytest.mark.parametrize(
    ("output", "is_routine"),
    [
        ("10:00:01 INFO served 12 pages\n" * 5, True),
        ("[debug] served 12 pages\n" * 5, True),
        ("INFO served 12 pages\n" * 12 + "ERROR no payment for ORD-77120", False),
        ("INFORMATION FOR PASSENGERS: gate B12", False),
        ("TRACE_ID=abc123", False),
    ],
)
def test_only_a_log_without_news_counts_as_machine_output(output, is_routine):
    assert first_step(*tool("l", "get_logs", output)).shows_machine_output == is_routine


def test_a_view_of_several_tickets_names_the_one_that_was_closed_and_stays():
    text = context_of([*bash("t", "bd show a.1; bd show a.2", TICKET), *bash("c", "bd close a.1"), *chatter(40)], 1500)

    assert f"(you asked to close a.1 at #5)\n```\n{TICKET}" in text


def test_an_open_ticket_outlasts_a_newer_one_that_was_closed():
    def ticket(name):
        return "\n".join(f"The {name} page must show {'very ' * line}large totals." for line in range(12))

    turns = [*bash("a", "gh issue view 1", ticket("cart")), *bash("b", "gh issue view 2", ticket("login"))]

    text = context_of([*turns, *bash("c", "gh issue close 2"), *chatter(10)], 1000)

    assert ticket("cart") in text
    assert ticket("login") not in text


def test_the_id_of_a_ticket_is_kept_before_newer_routine_logs():
    found = tool("t", "find_ticket", {"subject": "printer", "ticket_id": "TK-8770"}, subject="printer")
    logs = [
        message
        for n in range(30)
        for message in tool(f"l{n}", "get_logs", f"2026-01-02 10:00:01 INFO rotated archive-{n}447.tar\n" * 4, pod=n)
    ]

    assert "ticket_id TK-8770" in context_of([*found, *logs], 500)


@pytest.mark.parametrize(
    ("commands", "current"),
    [
        (["bd show a", "bd show b"], ["bd show b"]),
        (["bd show a", "bd show b", "bd update a --status in_progress"], ["bd show a"]),
        (["bd show a", "bd update a --status in_progress", "bd show b"], ["bd show a", "bd show b"]),
        (["bd show a", "bd show b", "bd update a --status in_progress", "bd close a"], ["bd show b"]),
        (["bd show a", "bd update unread --status in_progress"], ["bd show a"]),
    ],
)
def test_the_current_ticket_is_the_one_that_was_taken_up_or_read_last(commands, current):
    turns = [message for command in commands for message in bash(command, command)]

    steps = steps_in([*history(0), *turns], 2)

    assert [step.action.target for step in steps if step.is_current_ticket] == current
