"""Histories in which a user hands out one small request after another."""

import pytest

from remory.history.messages import text_of
from tests.support.contexts import MARKER, plan
from tests.support.histories import assistant, call, calls, result, user

REQUEST = user("Now deal with whatever is left of the release.")


def errand(number, request, command, output, report):
    return [user(request), calls(call(f"c{number}", command)), result(f"c{number}", output), assistant(report)]


def routine(start, stop, report="Nothing is amiss."):
    return [
        message
        for number in range(start, stop)
        for message in errand(number, f"Look at the log of host {number}.", "dmesg", "all is quiet here\n" * 40, report)
    ]


def context_of(history, tokens=700):
    _, fold = plan(history, tokens, rows=0)
    return fold.context(history, MARKER)


def test_the_report_on_a_once_only_action_outlasts_routine_requests_that_were_carried_out():
    pushed = errand(99, "Publish.", "git push", "To origin\n   1a2b3c4..5d6e7f8  main -> main", "The tag is to do.")
    history = [user("Help me."), assistant("Yes."), *pushed, *routine(0, 40), REQUEST]

    assert "The tag is to do." in "\n".join(map(text_of, context_of(history)))


@pytest.mark.parametrize(("report", "is_in_tail"), [("Nothing is amiss.", False), ("Shall I restart it?", True)])
def test_a_tail_without_a_call_opens_with_a_question_but_not_with_a_report(report, is_in_tail):
    history = [user("Help me."), assistant("Yes."), *routine(0, 40, report), REQUEST]

    context = context_of(history, 400)

    assert context[-1] == REQUEST
    assert (context[-2] == assistant(report)) == is_in_tail
    assert report in text_of(context[-2])
